"""Times models with random bfloat16 weights on a GPU: stock, with Liger, and with `tff.patch`."""

import argparse
import functools
import importlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import timing
import turns

Mode = dict[str, Any]

TURNS = 7
NEW_TOKENS = 32
# Prompts of new lengths start at the first of these and grow. The second is in the midst of those.
FIRST_PROMPT, REPEATED_PROMPT = 32, 200
LONGEST_STATIC_CACHE = 512
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_SIZES += ("num_attention_heads", "num_key_value_heads", "head_dim")
SHAPES = {
    # Those of SmolLM2-135M, Llama-3.2-1B and Qwen3-0.6B.
    "135M": ("llama", (49152, 576, 1536, 30, 9, 3, 64)),
    "1B": ("llama", (128256, 2048, 8192, 16, 32, 8, 64)),
    "Qwen3": ("qwen3", (151936, 1024, 3072, 28, 16, 8, 128)),
}


class Task(NamedTuple):
    shape: str
    # The tokens in each of a training batch's 4 rows, or None for generation.
    tokens: int | None = None
    has_lora: bool = False


DECODING = "135M, generate at batch 1"
SMALL_STEP = "135M, step of 4 x 256 tokens"
LARGE_STEP = "1B, step of 4 x 2048 tokens"
QWEN_DECODING = "Qwen3, generate at batch 1"
QWEN_STEP = "Qwen3, LoRA step of 4 x 256"
TASKS = {
    DECODING: Task("135M"),
    SMALL_STEP: Task("135M", 256),
    LARGE_STEP: Task("1B", 2048),
    QWEN_DECODING: Task("Qwen3"),
    QWEN_STEP: Task("Qwen3", 256, has_lora=True),
}
# The `graphs` option of each variant that is patched.
PATCHED = {"patched": None, "graphs=True": True}
# `cpp_wrapper` implies the other two options, but torch 2.11 drops them for a backward.
CPP_WRAPPER_OPTIONS = {
    "cpp_wrapper": True,
    "triton.store_cubin": True,
    "triton.autotune_at_compile_time": True,
}
# The arguments of `torch.compile` for each way to run a model compiled.
COMPILE_MODES: dict[str, Mode] = {
    "compiled": {"mode": "default"},
    "CUDA graphs": {"mode": "reduce-overhead"},
    "cpp_wrapper": {"mode": None, "options": CPP_WRAPPER_OPTIONS},
}
SEEN_LENGTHS = "ms at seen lengths"


def stock_model(shape: str, variant: str) -> Any:
    model_type, sizes = SHAPES[shape]
    if variant == "Liger":
        import liger_kernel.transformers

        getattr(liger_kernel.transformers, f"apply_liger_kernel_to_{model_type}")()
    settings = dict(zip(_SIZES, sizes, strict=True))
    config = transformers.AutoConfig.for_model(
        model_type, **settings, tie_word_embeddings=True, eos_token_id=None
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def model_for(task: Task, variant: str) -> Any:
    model = stock_model(task.shape, variant)
    if task.has_lora:
        import peft

        lora = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, lora)
    return model


def patch(model: Any, variant: str) -> None:
    import torch_triton_ffi as tff

    if skipped := tff.patch(model, graphs=PATCHED[variant]).skipped:
        raise RuntimeError(f"expected the whole model to be patched, but not {skipped}")


def check_layers_ran_as_plans() -> None:
    import torch_triton_ffi as tff

    table = tff.stats()
    layers = [stats for name, stats in table.items() if "DecoderLayer" in name]
    if not any(stats.native_calls for stats in layers) or "runs as Python" in str(table):
        raise RuntimeError(f"expected every layer to run as a plan:\n{table}")


def milliseconds(call: Callable[[], object], calls: int, divisor: int) -> float:
    def run() -> None:
        for _ in range(calls):
            call()
        torch.cuda.synchronize()

    torch.cuda.synchronize()
    return timing.seconds_of(run) * 1e3 / calls / divisor


def peak_gigabytes(call: Callable[[], object]) -> float:
    torch.cuda.reset_peak_memory_stats()
    call()
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated() / 1e9


def generation(
    model: Any, mode: Mode | None, prompt_lengths: Iterator[int]
) -> Callable[[], object]:
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    if mode:
        options["cache_implementation"] = "static"
        options["max_cache_len"] = LONGEST_STATIC_CACHE
        options["compile_config"] = transformers.CompileConfig(**mode)
    model.eval()

    def generate() -> object:
        prompt = torch.randint(model.config.vocab_size, (1, next(prompt_lengths)), device="cuda")
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)

    return generate


def new_lengths() -> Iterator[int]:
    """No prompt of these lengths, nor any token after it, has a length that an earlier call had."""
    lengths = itertools.count(FIRST_PROMPT, NEW_TOKENS)
    return (length for length in lengths if abs(length - REPEATED_PROMPT) >= NEW_TOKENS)


def training_step(model: Any, mode: Mode | None, tokens: int) -> Callable[[], None]:
    ids = torch.randint(model.config.vocab_size, (4, tokens), device="cuda")
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr=1e-5, fused=True)
    forward = torch.compile(model, **mode) if mode else model

    def step() -> None:
        forward(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def timer(model: Any, task: Task, mode: Mode | None) -> Callable[[], float]:
    """Gives the milliseconds of a token at new lengths, or of a step."""
    if task.tokens is None:
        generate = generation(model, mode, new_lengths())
        return functools.partial(milliseconds, generate, 1, NEW_TOKENS)
    return functools.partial(milliseconds, training_step(model, mode, task.tokens), 3, 1)


def prepare(name: str, variant: str, execution: str) -> turns.Samplers:
    task, mode, key = TASKS[name], COMPILE_MODES.get(execution), (name, variant, execution)
    model = model_for(task, variant)
    if variant in PATCHED:
        patch(model, variant)
    samplers: turns.Samplers = {(*key, "ms"): timer(model, task, mode)}
    if task.tokens is None:
        generate = generation(model, mode, itertools.repeat(REPEATED_PROMPT))
        samplers[(*key, SEEN_LENGTHS)] = functools.partial(milliseconds, generate, 1, NEW_TOKENS)
    for sample in [*samplers.values()] * 2:
        sample()
    if variant in PATCHED and mode is None:
        check_layers_ran_as_plans()
    if name != LARGE_STEP:
        return samplers
    three_steps = samplers[(*key, "ms")]
    peak = peak_gigabytes(three_steps)
    torch.cuda.empty_cache()
    sample = functools.partial(turns.second_sample, three_steps)
    return {(*key, "ms"): sample, (*key, "GB"): lambda: peak}


def prepare_together(name: str, execution: str, *variants: str) -> turns.Samplers:
    """Two processes that run the same code differ by more than a patch changes a compiled model."""
    samplers: turns.Samplers = {}
    for variant in variants:
        samplers |= prepare(name, variant, execution)
    at_new_lengths = (key for key in samplers if TASKS[name].tokens is None and key[-1] == "ms")
    kept = {key: samplers.pop(key) for key in list(at_new_lengths)}
    return {
        key: functools.partial(turns.second_sample, each) for key, each in samplers.items()
    } | kept


def compiled_figures() -> dict[turns.Job, float]:
    pairs = [(mode, "stock", "patched") for mode in ("compiled", "CUDA graphs")]
    # Two of these compiles in a row would take too long.
    singles = [("cpp_wrapper", variant) for variant in ("stock", "patched")]
    jobs = [(name, *row) for name in (DECODING, SMALL_STEP) for row in (*pairs, *singles)]
    return turns.medians(prepare_together, jobs, TURNS)


def eager_figures() -> dict[turns.Job, float]:
    eager = [(variant, "eager") for variant in ("stock", "Liger", *PATCHED)]
    jobs = [(name, *row) for name in (DECODING, SMALL_STEP) for row in eager]
    figures = turns.medians(prepare, jobs, TURNS)
    jobs = [(name, *row) for name in (QWEN_DECODING, QWEN_STEP) for row in eager]
    figures |= turns.medians(prepare, jobs, TURNS)
    # The processes' activations might not fit at once.
    figures |= turns.medians(prepare, [(LARGE_STEP, *row) for row in eager], 5, frees_memory=True)
    # These come last, when Triton's cache has every kernel.
    jobs = [(name, variant) for name in (DECODING, SMALL_STEP) for variant in PATCHED]
    return figures | turns.medians(warm_up_cost, jobs, 1)


def warm_up_cost(name: str, variant: str) -> turns.Samplers:
    """The seconds that `patch` and the first calls take, beyond what warm calls would."""
    task = TASKS[name]
    model = model_for(task, variant)
    sample = timer(model, task, None)
    sample()  # The stock model pays for starting CUDA and its libraries.
    importlib.import_module("torch_triton_ffi")  # The figure starts at `patch`, after this import.
    patching = timing.seconds_of(lambda: patch(model, variant))
    seconds = [timing.seconds_of(sample) for _ in range(6)]
    cost = patching + sum(seconds) - len(seconds) * min(seconds)
    return {(name, variant, "eager", "s to full speed"): lambda: cost}


def print_figures(figures: dict[turns.Job, float]) -> None:
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}")
    for (name, variant, execution, unit), value in figures.items():
        line = f"{name:30}{variant:13}{execution:13}{value:8.2f} {unit:20}"
        if stock := figures.get((name, "stock", "eager", unit)):
            line += f"{stock / value:6.2f} x stock's"
        if unit == "ms" and (seen := figures.get((name, variant, execution, SEEN_LENGTHS))):
            line += f"; {value / seen:.2f} x the time at seen lengths"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures, for plots.py")
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile's minutes")
    parser.add_argument("--compiled", action="store_true", help="time only the compiled models")
    options = parser.parse_args()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the processes fill the cores already
    figures = {} if options.compiled else eager_figures()
    figures |= {} if options.eager else compiled_figures()
    if options.json:
        options.json.write_text(json.dumps([[*key, value] for key, value in figures.items()]))
    print_figures(figures)


if __name__ == "__main__":
    main()
