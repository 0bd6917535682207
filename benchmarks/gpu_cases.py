"""The benchmarks for a GPU."""

import functools
import mmap
import random
from collections.abc import Callable
from pathlib import Path

import torch

import torch_triton_ffi as tff

import bundle_cases
import decoding_cases
import first_calls
import graph_cases
import launch_cases
import peers
import scale_cases
import state_cases
import training_cases
from bare_launch import bare_batch
from plain import ADD_LENGTH
from timing import (
    CALLS,
    Batch,
    Benchmark,
    Figures,
    batch_of,
    gpu_microseconds,
    host_microseconds,
)

SOFTMAX_SHAPE = (1823, 781)
CHAIN_LENGTH = 32
# More would fill the GPU's queue, and the host would wait for it.
CHAIN_CALLS = 10
DIFFERENTIABLE_ADDS = {
    "torch.add": "torch.add",
    "tff.add": "tff.add",
    "a user's tff.op": "user_add",
    "tff.op on a Function": "class_add",
    "torch.ops.tff.add": "torch.ops.tff.add",
    "autograd.Function": "AddFunction.apply",
    "custom_op": "custom_add",
    "triton_op": "triton_add",
}


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device="cuda")


def many_lengths() -> Figures:
    before = tff.stats(tff.add)
    for length in [*random.Random(0).sample(range(2, 200_000), 998), 0, 1]:
        x, y = randn(length), randn(length)
        torch.testing.assert_close(tff.add(x, y), x + y)
    after = tff.stats(tff.add)
    return {name: after[name] - before[name] for name in ("traces", "compiles")}


def checked_batches(
    routes: dict[str, str], expected: object, calls: int = CALLS, /, **names: object
) -> dict[str, Batch]:
    """Checks each statement's result, and gives its batch."""
    names |= {"torch": torch, "tff": tff, **vars(peers)}
    for statement in routes.values():
        torch.testing.assert_close(eval(statement, names), expected)
    return {name: batch_of(statement, calls, **names) for name, statement in routes.items()}


def add_host_time() -> Figures:
    x, y, out = (randn(ADD_LENGTH) for _ in range(3))
    routes = {
        "torch.add": "torch.add(x, y)",
        "tff.add": "tff.add(x, y)",
        "a user's tff.op": "user_add(x, y)",
        "torch.ops.tff.add": "torch.ops.tff.add(x, y)",
        "plain Triton": "plain_add(x, y)",
        "Library.impl": "torch.ops.bench.library_add(x, y)",
        "custom_op": "custom_add(x, y)",
        "triton_op": "triton_add(x, y)",
    }
    batches = checked_batches(routes, x + y, x=x, y=y)
    figures = host_microseconds(batches | {"bare driver launch": bare_batch(x, y, out)})
    torch.testing.assert_close(out, x + y)
    return figures


def softmax_host_time() -> Figures:
    x = randn(*SOFTMAX_SHAPE)
    routes = {
        "torch.softmax": "torch.softmax(x, -1)",
        "tff.softmax": "tff.softmax(x)",
        "torch.ops.tff.softmax": "torch.ops.tff.softmax(x)",
    }
    return host_microseconds(checked_batches(routes, x.softmax(-1), x=x))


def add_with_grad_host_time() -> Figures:
    x, y = (randn(ADD_LENGTH).requires_grad_() for _ in range(2))
    routes = {name: f"{add}(x, y)" for name, add in DIFFERENTIABLE_ADDS.items()}
    return host_microseconds(checked_batches(routes, x + y, x=x, y=y))


def chained(add: str) -> str:
    """An expression that adds `y` to `x`, CHAIN_LENGTH times over."""
    return f"{add}(" * CHAIN_LENGTH + "x" + ", y)" * CHAIN_LENGTH


def time_chains(routes: dict[str, str], expected: object, **names: object) -> Figures:
    batches = checked_batches(routes, expected, CHAIN_CALLS, **names)
    return host_microseconds(batches, CHAIN_CALLS)


def chain_training_host_time() -> Figures:
    x, y = (randn(ADD_LENGTH).requires_grad_() for _ in range(2))
    grad = torch.ones_like(x)
    routes = {
        name: f"torch.autograd.grad({chained(add)}, (x, y), grad)"
        for name, add in DIFFERENTIABLE_ADDS.items()
    }
    return time_chains(routes, (grad, grad * CHAIN_LENGTH), x=x, y=y, grad=grad)


def softmax_training_host_time() -> Figures:
    x, grad = randn(*SOFTMAX_SHAPE).requires_grad_(), randn(*SOFTMAX_SHAPE)
    forwards = {
        "torch.softmax": "torch.softmax(x, -1)",
        "tff.softmax": "tff.softmax(x)",
        "torch.ops.tff.softmax": "torch.ops.tff.softmax(x)",
    }
    routes = {name: f"torch.autograd.grad({call}, x, grad)" for name, call in forwards.items()}
    expected = torch.autograd.grad(x.softmax(-1), x, grad)
    return host_microseconds(checked_batches(routes, expected, x=x, grad=grad))


def chain_function(add: str) -> Callable[..., torch.Tensor]:
    return eval(f"lambda x, y: {chained(add)}", {"torch": torch, "tff": tff, **vars(peers)})


def chain_in_one_op_host_time() -> Figures:
    x, y, schema = randn(ADD_LENGTH), randn(ADD_LENGTH), "(Tensor x, Tensor y) -> Tensor"
    chain = chain_function("tff.add")
    one_op = tff.op("bench::chain", chain, mutates_args=(), schema=schema, strict=True)
    routes = {
        "torch.add": chained("torch.add"),
        "tff.add": chained("tff.add"),
        "tff.add inside one op": "one_op(x, y)",
    }
    return time_chains(routes, chain(x, y), x=x, y=y, one_op=one_op)


def chain_compiled_host_time() -> Figures:
    x, y = randn(ADD_LENGTH), randn(ADD_LENGTH)
    adds = {
        "triton_op": "triton_add",
        "tff.add": "tff.add",
        "a user's tff.op": "user_add",
        "custom_op": "custom_add",
    }
    compiled = {
        name: torch.compile(chain_function(add), fullgraph=True) for name, add in adds.items()
    }
    names = {f"chain_{index}": chain for index, chain in enumerate(compiled.values())}
    routes = {name: f"{variable}(x, y)" for name, variable in zip(adds, names, strict=True)}
    return time_chains(routes, chain_function("torch.add")(x, y), x=x, y=y, **names)


def add_gpu_time() -> Figures:
    x, y = randn(2**27), randn(2**27)
    torch.testing.assert_close(tff.add(x, y), x + y)
    return gpu_microseconds(
        {"torch.add": lambda: torch.add(x, y), "tff.add": lambda: tff.add(x, y)}
    )


def softmax_gpu_time() -> Figures:
    x = randn(2**15, 4096)
    torch.testing.assert_close(tff.softmax(x), x.softmax(-1))
    return gpu_microseconds(
        {"torch.softmax": lambda: torch.softmax(x, -1), "tff.softmax": lambda: tff.softmax(x)}
    )


def memory_growth() -> Figures:
    x, y = randn(ADD_LENGTH), randn(ADD_LENGTH)

    def used_after(calls: int) -> tuple[int, int]:
        for _ in range(calls):
            tff.add(x, y)
        torch.cuda.synchronize()
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        return resident_pages * mmap.PAGESIZE, torch.cuda.memory_reserved()

    before, after = used_after(10_000), used_after(1_000_000)
    return {"host": (after[0] - before[0]) / 1024, "GPU": (after[1] - before[1]) / 1024}


# The count of traces must come before any other call of tff.add.
BENCHMARKS: tuple[Benchmark, ...] = (
    (
        "First call beyond Triton's compile, s",
        functools.partial(first_calls.measure, "cuda"),
        False,
    ),
    ("tff.add on 1,000 lengths", many_lengths, False),
    (f"Host time, fp32 add of {ADD_LENGTH:,} elements, us", add_host_time, True),
    ("Host time, fp32 softmax of {} x {}, us".format(*SOFTMAX_SHAPE), softmax_host_time, True),
    ("Host time, add with requires_grad, us", add_with_grad_host_time, True),
    ("Host time, 32 chained adds, forward and backward, us", chain_training_host_time, True),
    ("Host time, softmax, forward and backward, us", softmax_training_host_time, True),
    ("Host time, 32 chained adds, us", chain_in_one_op_host_time, True),
    ("Host time, 32 chained adds under torch.compile, us", chain_compiled_host_time, True),
    *launch_cases.BENCHMARKS,
    *bundle_cases.BENCHMARKS,
    ("GPU time, fp32 add of 2^27 elements, us", add_gpu_time, True),
    ("GPU time, fp32 softmax of 32768 x 4096, us", softmax_gpu_time, True),
    ("Memory growth over a million calls, KiB", memory_growth, False),
    *decoding_cases.BENCHMARKS,
    *training_cases.BENCHMARKS,
    *state_cases.benchmarks("cuda"),
    *scale_cases.benchmarks("cuda"),
    *graph_cases.BENCHMARKS,
)
