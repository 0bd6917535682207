"""The benchmarks for the CPU back end."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import torch_triton_ffi as tff

import peers
from timing import Benchmark, Figures, batch_of, host_microseconds, wall_seconds

SOFTMAX_SHAPE = (1823, 781)


def _seconds_of(function: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def _in_a_new_process(function: str, **environment: str) -> Figures:
    code = f"import json, cpu_cases; print(json.dumps(cpu_cases.{function}()))"
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": path, **environment}
    return json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment))


def cold_calls() -> Figures:
    x = torch.randn(16, 100)
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["TFF_CACHE_DIR"] = empty_cache  # the native libraries are loaded already
        return {
            "the process's first op": _seconds_of(peers.user_add, x, x),
            "tff.add, after it": _seconds_of(tff.add, x, x),
            "tff.softmax, after it": _seconds_of(tff.softmax, x),
        }


def cold_custom_op() -> Figures:
    op = torch.library.custom_op(
        "bench::clone", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    return {"a first custom_op": _seconds_of(op, torch.randn(16))}


def first_calls() -> Figures:
    subprocess.run(
        [sys.executable, "-m", "torch_triton_ffi", "build"], check=True, capture_output=True
    )
    return _in_a_new_process("cold_calls") | _in_a_new_process("cold_custom_op")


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
    return {"Triton's interpreter": _seconds_of(tff.softmax, x)}


def softmax() -> Figures:
    x = torch.randn(SOFTMAX_SHAPE)
    torch.testing.assert_close(tff.softmax(x), x.softmax(-1))
    times = wall_seconds(
        {"tff.softmax": lambda: tff.softmax(x), "torch.softmax": lambda: x.softmax(-1)}
    )
    times |= _in_a_new_process("interpreted_softmax", TRITON_INTERPRET="1")
    return {name: seconds * 1000 for name, seconds in times.items()}


BENCHMARKS: tuple[Benchmark, ...] = (
    ("First call, with no kernel cached, s", first_calls, False),
    ("fp32 add of 16 elements, us", small_add, True),
    *(
        (f"fp32 add of 2^{power} elements, GB/s", functools.partial(add_bandwidth, 2**power), True)
        for power in range(20, 28)
    ),
    ("fp32 softmax of {} x {}, ms".format(*SOFTMAX_SHAPE), softmax, True),
)
