"""The benchmarks for the CPU back end."""

import functools

import torch

import torch_triton_ffi as tff

import first_calls
import scale_cases
import state_cases
from timing import (
    Benchmark,
    Figures,
    batch_of,
    host_microseconds,
    in_a_new_process,
    seconds_of,
    wall_seconds,
)

SOFTMAX_SHAPE = (1823, 781)


def small_add() -> Figures:
    x, y = torch.randn(16), torch.randn(16)
    torch.testing.assert_close(tff.add(x, y), x + y)
    names = {"torch": torch, "tff": tff, "x": x, "y": y}
    routes = ("torch.add", "tff.add", "torch.ops.tff.add")
    return host_microseconds({name: batch_of(f"{name}(x, y)", **names) for name in routes})


def add_bandwidth(count: int) -> Figures:
    """Each route allocates its result."""
    x, y = torch.randn(count), torch.randn(count)
    a, b = x.numpy(), y.numpy()
    assert torch.equal(tff.add(x, y), x + y)
    times = wall_seconds(
        {"NumPy": lambda: a + b, "tff.add": lambda: tff.add(x, y), "torch.add": lambda: x + y}
    )
    return {name: 3 * x.nbytes / seconds / 1e9 for name, seconds in times.items()}


def interpreted_softmax() -> Figures:
    x = torch.randn(SOFTMAX_SHAPE)
    torch.testing.assert_close(tff.softmax(x), x.softmax(-1))
    return {"Triton's interpreter": seconds_of(tff.softmax, x)}


def softmax() -> Figures:
    x = torch.randn(SOFTMAX_SHAPE)
    torch.testing.assert_close(tff.softmax(x), x.softmax(-1))
    times = wall_seconds(
        {"tff.softmax": lambda: tff.softmax(x), "torch.softmax": lambda: x.softmax(-1)}
    )
    times |= in_a_new_process("cpu_cases", "interpreted_softmax()", TRITON_INTERPRET="1")
    return {name: seconds * 1000 for name, seconds in times.items()}


BENCHMARKS: tuple[Benchmark, ...] = (
    ("First call, with no kernel cached, s", functools.partial(first_calls.measure, "cpu"), False),
    ("fp32 add of 16 elements, us", small_add, True),
    *(
        (f"fp32 add of 2^{power} elements, GB/s", functools.partial(add_bandwidth, 2**power), True)
        for power in range(20, 28)
    ),
    ("fp32 softmax of {} x {}, ms".format(*SOFTMAX_SHAPE), softmax, True),
    *state_cases.benchmarks("cpu"),
    *scale_cases.benchmarks("cpu"),
)
