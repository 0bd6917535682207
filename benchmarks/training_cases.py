"""The benchmarks of training through launchers, for a GPU.

A figure is NaN where it would have to be that of a native call, and the call ran as Python.
"""

import copy
import functools
import gc
import importlib.util
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

import torch_triton_ffi as tff

from graph_cases import LONG_CALLS, moving, time_routes
from plain import BLOCK, plain_add
from timing import Benchmark, Figures, batch_of, host_microseconds, in_a_new_process, seconds_of

DEVICE = "cuda"
NORMS, NORM_SHAPE = 16, (4, 16, 576)
LLAMA_BATCH = (4, 256)
LLAMA_ROUNDS, LLAMA_WARM_UP_STEPS, LLAMA_SAMPLES, LLAMA_STEPS_IN_A_SAMPLE = 3, 5, 5, 3
ADAM_PARAMETERS, ADAM_FIRST_STEPS, GRADIENT_SETS = 290, 8, 7
# Ends the first steps early if each of them is traced anew.
ADAM_FIRST_SECONDS = 20
MLP_LAYERS, MLP_ROWS, MLP_WIDTH, MLP_WARM_CALLS = 4, 8192, 1024, 50

Step = Callable[..., Sequence[Tensor]]


def runs_natively(launcher: Any, call: Callable[[], object]) -> bool:
    before = tff.stats(launcher)
    call()
    after = tff.stats(launcher)
    ran_python = (after.python_calls, after.traces) != (before.python_calls, before.traces)
    return after.native_calls > before.native_calls and not ran_python


def leaf(*shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape, dtype=torch.bfloat16, device=DEVICE) * scale).requires_grad_()


def wrapped_norm() -> Callable[[Tensor, Tensor], Tensor]:
    """A public function as libraries write them."""
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    def norm(x: Tensor, weight: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        return LigerRMSNormFunction.apply(rows, weight, 1e-6).reshape(x.shape)

    return norm


def with_backward(forward: Callable[[Tensor, list[Tensor]], Tensor]) -> Step:
    def step(x: Tensor, weights: list[Tensor]) -> Sequence[Tensor]:
        out = forward(x, weights)
        # Liger's backward writes over the gradient that it gets, so each call needs its own.
        return out, *torch.autograd.grad(out, (x, *weights), torch.ones_like(out))

    return step


def chained_norms_host_time() -> Figures:
    def chain_of(norm: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
        def chain(x: Tensor, weights: list[Tensor]) -> Tensor:
            for weight in weights:
                x = norm(x, weight)
            return x

        return chain

    norm, weights = wrapped_norm(), [leaf(NORM_SHAPE[-1]) for _ in range(NORMS)]
    routes = {
        "undecorated": with_backward(chain_of(norm)),
        "one launcher around all": with_backward(tff.launcher(chain_of(norm))),
        f"{NORMS} calls of a launcher": with_backward(chain_of(tff.launcher(norm))),
    }
    inputs = moving(*NORM_SHAPE, dtype=torch.bfloat16)
    return time_routes(routes, ((x.requires_grad_(), weights) for x in inputs), LONG_CALLS)


def llama_step_milliseconds() -> Figures:
    """Needs a process of its own, because Liger's patches change transformers for good."""
    import liger_kernel

    import models

    model = models.stock_model("135M", "Liger").train()
    parameters = list(model.parameters())

    def measure() -> tuple[list[float], Tensor]:
        """Each time it sees the same batches, in new tensors."""
        torch.manual_seed(0)
        losses = []

        def step() -> None:
            ids = torch.randint(model.config.vocab_size, LLAMA_BATCH, device=DEVICE)
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            losses.append(loss.detach())
            for parameter in parameters:
                parameter.grad = None

        for _ in range(LLAMA_WARM_UP_STEPS):
            step()
        gc.collect()
        samples = [
            models.milliseconds(step, LLAMA_STEPS_IN_A_SAMPLE, 1) for _ in range(LLAMA_SAMPLES)
        ]
        return samples, torch.stack(losses)

    before, after = [], []
    for done in range(1, LLAMA_ROUNDS + 1):
        samples, expected = measure()
        before += samples
        report = tff.accelerate(liger_kernel)
        samples, losses = measure()
        after += samples
        if done == LLAMA_ROUNDS:
            print(report, file=sys.stderr)  # the standard output carries the figures
        report.undo()
        torch.testing.assert_close(losses, expected, rtol=0, atol=0)
    return {"Liger": statistics.median(before), "after tff.accelerate": statistics.median(after)}


@triton.jit
def adam_kernel(
    parameter: tl.tensor,
    gradient: tl.tensor,
    mean: tl.tensor,
    square: tl.tensor,
    count: tl.tensor,
    step_size: tl.tensor,
    correction: tl.tensor,
    beta1: tl.tensor,
    beta2: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    slope = tl.load(gradient + index, mask=inside)
    new_mean = beta1 * tl.load(mean + index, mask=inside) + (1 - beta1) * slope
    new_square = beta2 * tl.load(square + index, mask=inside) + (1 - beta2) * slope * slope
    change = step_size * new_mean / (tl.sqrt(new_square) / correction + eps)
    tl.store(parameter + index, tl.load(parameter + index, mask=inside) - change, mask=inside)
    tl.store(mean + index, new_mean, mask=inside)
    tl.store(square + index, new_square, mask=inside)


def adam_step(
    parameters: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    step: int,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
) -> None:
    step_size = lr / (1 - beta1**step)
    correction = math.sqrt(1 - beta2**step)
    for parameter, gradient, mean, square in zip(
        parameters, gradients, means, squares, strict=True
    ):
        count = parameter.numel()
        adam_kernel[(triton.cdiv(count, BLOCK),)](
            parameter,
            gradient,
            mean,
            square,
            count,
            step_size,
            correction,
            beta1,
            beta2,
            eps,
            BLOCK=BLOCK,
        )


def llama_parameters(count: int) -> list[Tensor]:
    """Those of SmolLM2-135M, with each dimension an eighth as long, and any number of layers."""
    vocabulary, width, inner, keys = 6144, 72, 192, 24
    attention = [(width, width), (keys, width), (keys, width), (width, width)]
    layer = [*attention, (inner, width), (inner, width), (width, inner), (width,), (width,)]
    shapes = [(vocabulary, width), *itertools.islice(itertools.cycle(layer), count - 2), (width,)]
    return [torch.randn(shape, device=DEVICE) for shape in shapes]


class Adam:
    """Its gradients are at other addresses from one step to the next."""

    def __init__(self, function: Callable[..., None], count: int = ADAM_PARAMETERS) -> None:
        torch.manual_seed(0)
        self.function, self.steps = function, 0
        self.parameters = llama_parameters(count)
        self.gradients = [llama_parameters(count) for _ in range(GRADIENT_SETS)]
        self.means = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.squares = copy.deepcopy(self.means)

    def step(self) -> None:
        self.steps += 1
        gradients = self.gradients[self.steps % GRADIENT_SETS]
        self.function(self.parameters, gradients, self.means, self.squares, self.steps)

    def check_against(self, other: "Adam") -> None:
        ours, theirs = ((adam.parameters, adam.means, adam.squares) for adam in (self, other))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@functools.cache
def adam_after_first_steps() -> tuple[Adam, Adam, Figures]:
    plain, launched = Adam(adam_step), Adam(tff.launcher(adam_step))
    plain.step()  # This pays for the compile.
    start, last_slow_step = time.perf_counter(), 0
    while launched.steps < ADAM_FIRST_STEPS:
        if not runs_natively(launched.function, launched.step):
            last_slow_step = launched.steps
            if launched.steps >= 3 and time.perf_counter() - start > ADAM_FIRST_SECONDS:
                break
    figures = {
        "native from step": last_slow_step + 1 if last_slow_step < launched.steps else math.nan,
        "traces": tff.stats(launched.function).traces,
        "seconds in all": time.perf_counter() - start,
    }
    while plain.steps < launched.steps:
        plain.step()
    launched.check_against(plain)
    return plain, launched, figures


def adam_first_steps() -> Figures:
    return adam_after_first_steps()[-1]


def adam_host_time() -> Figures:
    plain, launched, first_steps = adam_after_first_steps()
    # A third step in a batch could fill the GPU's queue, and the host would wait for it.
    calls = 2
    batches = {"undecorated": batch_of("step()", calls, step=plain.step)}
    if math.isnan(first_steps["native from step"]):
        return host_microseconds(batches, calls) | {"tff.launcher": math.nan}
    batches["tff.launcher"] = batch_of("step()", calls, step=launched.step)
    figures = host_microseconds(batches, calls)
    launched.check_against(plain)
    return figures


def milliseconds_to_trace(function: Callable[..., object], *args: object) -> float:
    """The time of a first call, provided that it makes the second one native."""
    launcher = tff.launcher(function)
    gc.collect()
    seconds = seconds_of(launcher, *args)
    return seconds * 1e3 if runs_natively(launcher, lambda: launcher(*args)) else math.nan


def tracing_time_per_step() -> Figures:
    def chain(x: Tensor, y: Tensor, count: int) -> Tensor:
        for index in range(count):
            x = torch.mul(x, y) if index % 2 else plain_add(x, y)
        return x

    x, y = torch.rand(2, BLOCK, device=DEVICE)
    # This pays for the imports and the compile.
    milliseconds_to_trace(lambda x, y: plain_add(x, y).relu(), x, y)
    return {
        f"{count:,} ops": milliseconds_to_trace(chain, x, y, count) / count for count in (500, 2000)
    }


def tracing_time_per_tensor() -> Figures:
    def using_two(tensors: list[Tensor]) -> Tensor:
        return plain_add(tensors[1], tensors[4])

    def per_tensor(count: int) -> Figures:
        # Adam takes four tensors for each parameter.
        state = [llama_parameters(count // 4) for _ in range(4)]
        times = {
            "two used": milliseconds_to_trace(using_two, llama_parameters(count)),
            "all used": milliseconds_to_trace(adam_step, *state, 2),
        }
        return {f"{count:,}, {use}": value / count for use, value in times.items()}

    per_tensor(24)  # This pays for the imports and the compiles.
    return per_tensor(300) | per_tensor(1200)


def peak_mebibytes(kind: str) -> Figures:
    """Beyond what was in use before any call of the launcher, so what that keeps is counted.

    It needs a process of its own, whose allocator has reserved nothing yet.
    """
    norm = wrapped_norm()

    def mlp(x: Tensor, weights: list[Tensor]) -> Tensor:
        for start in range(0, len(weights), 3):
            gain, up, down = weights[start : start + 3]
            x = x + F.linear(F.gelu(F.linear(norm(x, gain), up)), down)
        return x

    shapes = [(MLP_WIDTH,), (4 * MLP_WIDTH, MLP_WIDTH), (MLP_WIDTH, 4 * MLP_WIDTH)] * MLP_LAYERS
    weights = [leaf(*shape, scale=shape[-1] ** -0.5) for shape in shapes]
    x, launcher = leaf(MLP_ROWS, MLP_WIDTH), tff.launcher(mlp)
    eager, launched = with_backward(mlp), with_backward(launcher)
    expected = eager(x, weights)  # This also makes cuBLAS take its workspaces.

    def restart_count() -> int:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_stats()[f"{kind}_bytes.all.current"]

    baseline = restart_count()

    def peak(step: Step, calls: int) -> float:
        restart_count()
        for _ in range(calls):
            step(x, weights)
        return (torch.cuda.memory_stats()[f"{kind}_bytes.all.peak"] - baseline) / 2**20

    figures = {
        "eager": peak(eager, MLP_WARM_CALLS),
        "launcher, first calls": peak(launched, 3),
        "launcher, warm": peak(launched, MLP_WARM_CALLS),
    }
    if not runs_natively(launcher, lambda: launched(x, weights)):
        figures["launcher, warm"] = math.nan
    torch.testing.assert_close(launched(x, weights), expected, rtol=0, atol=0)
    return figures


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


BENCHMARKS: list[Benchmark] = [
    ("Training: tracing time for each op of a chain, ms", tracing_time_per_step, True),
    ("Training: tracing time for each tensor argument, ms", tracing_time_per_tensor, False),
    (f"Training: first steps of Adam on {ADAM_PARAMETERS} parameters", adam_first_steps, False),
    (f"Training: host time, Adam on {ADAM_PARAMETERS} parameters, us", adam_host_time, True),
]
if is_installed("liger_kernel"):
    BENCHMARKS += [
        (
            f"Training: host time, {NORMS} chained wrapped norms, forward and backward, us",
            chained_norms_host_time,
            True,
        ),
        *(
            (
                f"Training: peak {kind} memory of an MLP, forward and backward, MiB",
                functools.partial(in_a_new_process, "training_cases", f"peak_mebibytes({kind!r})"),
                True,
            )
            for kind in ("allocated", "reserved")
        ),
    ]
if is_installed("liger_kernel") and is_installed("transformers"):
    BENCHMARKS.append(
        (
            "Training: step of a Liger-patched 135M Llama, {} x {}, ms".format(*LLAMA_BATCH),
            functools.partial(in_a_new_process, "training_cases", "llama_step_milliseconds()"),
            True,
        )
    )
