"""Times ops between pointwise ops under Inductor, in bfloat16 on a GPU.

The first table decides which built-in ops are lowered to formulas. It has each op as it is
compiled, as a call of its own kernels, and as PyTorch's own code. The second table has a user's op
with `inline=True` beside the same `triton_op`.
"""

import argparse
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils._pytree import tree_leaves

import torch_triton_ffi as tff

import turns
from op_peers import OPS, Memory, arguments, compiled_alone, implementations
from ops import elapsed, gpu_time, round_trip

TURNS = 7
# The rows and the width of each op's input.
SHAPES = ((256, 1024), (8192, 4096), (512, 65536))
BUILT_IN_VARIANTS = ("compiled", "PyTorch", "our kernels")
# Many short turns, because the host's speed drifts by more than these variants differ.
INLINE_TURNS = 101
INLINE_COUNTS = (2**12, 2**26)
INLINE_OPTIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "cpp_wrapper": {"options": {"cpp_wrapper": True}},
    "reduce-overhead": {"mode": "reduce-overhead"},
}


def forget_lowerings() -> None:
    """Makes later graphs call our kernels, and keeps those graphs out of AOTAutograd's cache."""
    from torch._inductor import decomposition

    for op in [op for op in decomposition.decompositions if str(op).startswith("tff.")]:
        del decomposition.decompositions[op]
    decomposition.fast_random_decomps.cache_clear()
    torch._functorch.config.enable_autograd_cache = False


def compiled_block(op: Callable[..., Any], is_alone: bool) -> Callable[..., list[Tensor]]:
    def block(first: Tensor, *others: Tensor) -> list[Tensor]:
        if is_alone:
            return tree_leaves(op(first, *others))
        return [result * 0.5 for result in tree_leaves(op(first * 1.5, *others))]

    return compiled_alone(block, fullgraph=True)


def cases_of(name: str) -> list[tuple[tuple[int, int], bool]]:
    """Each shape, and whether the op has no neighbours, as for a loss after a matmul."""
    alone = [(shape, True) for shape in SHAPES] if name == "cross_entropy" else []
    return [*((shape, False) for shape in SHAPES), *alone]


def prepare_built_in(name: str) -> turns.Samplers:
    memory, samplers = Memory(), {}
    for variant in BUILT_IN_VARIANTS:
        if variant == "our kernels":
            forget_lowerings()
        for (rows, width), is_alone in cases_of(name):
            args = arguments(name, rows, width, memory)
            leaves = [arg for arg in args if arg.requires_grad]
            memory.refill(leaves)
            op = implementations(name, width)["ATen" if variant == "PyTorch" else "ours"]
            block = compiled_block(op, is_alone)
            grads = list(map(torch.randn_like, block(*args)))
            call = functools.partial(round_trip, block, args, leaves, grads)
            call()
            key = (name, f"{rows} x {width}" + ", alone" * is_alone, variant, "µs on the GPU")
            samplers[key] = functools.partial(gpu_time, call, lambda: None, 5)
    return samplers


@triton.jit
def scale_kernel(x: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(x + index, mask=index < count) * 3, mask=index < count)


def users_op(variant: str) -> Callable[[Tensor], Tensor]:
    """An op whose body has torch calls before and after its kernel."""

    def body(x: Tensor) -> Tensor:
        shifted, out, count = x + 1, torch.empty_like(x), x.numel()
        kernel = torch.library.wrap_triton(scale_kernel) if variant == "triton_op" else scale_kernel
        kernel[(triton.cdiv(count, 1024),)](shifted, out, count, BLOCK=1024)
        return out.relu()

    if variant == "triton_op":
        return torch.library.triton_op("benchmark::theirs", body, mutates_args=())
    name = f"benchmark::{variant}"
    return tff.op(name, body, mutates_args=(), inline=variant == "inline")


def between_sine_and_cosine(op: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: op(x.sin()).cos()


def kernel_count(call: Callable[[], object]) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return sum(event.device_type.name == "CUDA" for event in profile.events())


def prepare_inline(mode: str) -> turns.Samplers:
    """The variants share a process, because processes differ by more than these variants do."""
    samplers: turns.Samplers = {}
    for variant in ("inline", "triton_op", "opaque"):
        op = users_op(variant)
        for count in INLINE_COUNTS:
            compiled = compiled_alone(between_sine_and_cosine(op), **INLINE_OPTIONS[mode])
            call = functools.partial(compiled, torch.randn(count, device="cuda").bfloat16())
            for _ in range(5):
                call()
            key = (mode, f"{count} elements", variant)
            sample = functools.partial(elapsed, call, lambda: None, 20)
            samplers[(*key, "µs")] = functools.partial(turns.second_sample, sample)
            samplers[(*key, "kernels")] = functools.partial(float, kernel_count(call))
    return samplers


def print_table(figures: dict[turns.Job, float]) -> None:
    rows: dict[tuple[str, ...], dict[str, float]] = {}
    for (name, shape, variant, unit), value in figures.items():
        rows.setdefault((name, shape, unit), {})[variant] = value
    for (name, shape, unit), values in rows.items():
        cells = "".join(f"{variant:>14}{value:9.1f}" for variant, value in values.items())
        print(f"{name:22}{shape:19}{unit:14}{cells}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="*", choices=OPS, default=OPS)
    options = parser.parse_args()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The processes fill the cores already.
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print_table(turns.medians(prepare_built_in, [(name,) for name in options.ops], TURNS))
    print_table(turns.medians(prepare_inline, [(mode,) for mode in INLINE_OPTIONS], INLINE_TURNS))


if __name__ == "__main__":
    main()
