"""Loads a bundle of bundle_cases.py and calls each op once, in a process that has no Triton."""

import sys
import time

from timing import Figures

sys.modules["triton"] = None  # type: ignore[assignment]


def measure(path: str, device: str, length: int) -> Figures:
    import torch

    import torch_triton_ffi as tff

    x = torch.randn(length, device=device)
    wait = torch.get_device_module(device).synchronize
    wait()
    with tff.frozen():
        start = time.perf_counter()
        ops = tff.load(path)
        loaded = time.perf_counter()
        results = [op(x) for op in ops.values()]
        wait()
        end = time.perf_counter()
    torch.testing.assert_close(results, [x * int(name.rpartition("_")[2]) for name in ops])
    return {
        "load and first calls": (end - start) * 1000,
        "load alone": (loaded - start) * 1000,
    }
