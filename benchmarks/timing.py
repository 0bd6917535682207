"""The ways in which the benchmarks take a time."""

import gc
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

BATCHES = 41
CALLS = 200

Batch = Callable[[], object]
Figures = dict[str, float]
# A title, its measurement, and whether to show ratios to the first row.
Benchmark = tuple[str, Callable[[], Figures], bool]


def seconds_of(function: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def in_a_new_process(module: str, call: str, **environment: str) -> Figures:
    code = f"import json, {module}; print(json.dumps({module}.{call}))"
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": path, **environment}
    return json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment))


def batch_of(statement: str, calls: int = CALLS, /, **names: object) -> Batch:
    """A function that runs `statement` `calls` times, with no wrapper frame around each."""
    exec(f"def batch():\n    for _ in range({calls}):\n        {statement}", names)
    return names["batch"]  # type: ignore[return-value]


def wall_seconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Median time of one call. The cases take turns, and a GPU's queue is drained in between."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(BATCHES):
        for name, call in calls.items():
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            samples[name].append(seconds_of(call))
    return {name: statistics.median(times) for name, times in samples.items()}


def host_microseconds(batches: dict[str, Batch], calls: int = CALLS) -> dict[str, float]:
    """Median host time of each call in a batch."""
    for batch in batches.values():
        batch()
    gc.collect()
    return {name: seconds / calls * 1e6 for name, seconds in wall_seconds(batches).items()}


def gpu_microseconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Median time between CUDA events around 10 calls, for calls that outlast their launch."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(BATCHES):
        for name, call in calls.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            call()  # keeps the GPU busy, so that the first event waits for no launch
            start.record()
            for _ in range(10):
                call()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) * 100)
    return {name: statistics.median(times) for name, times in samples.items()}
