"""What importing costs, and a call among many ops or many plans."""

import functools
import statistics
import subprocess
import sys
from collections.abc import Callable

import torch

import torch_triton_ffi as tff
from torch_triton_ffi.library.plan_cache import MAX_PLANS, MAX_PLANS_PER_KEY

from plain import plain_add
from timing import Benchmark, Figures, batch_of, host_microseconds

_IMPORT = "import time, torch; t = time.time(); import torch_triton_ffi; print(time.time() - t)"


def import_seconds() -> Figures:
    times = (float(subprocess.check_output([sys.executable, "-c", _IMPORT])) for _ in range(7))
    return {"torch_triton_ffi": statistics.median(times)}


def _op(name: str, fn: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return tff.op(f"bench_scale::{name}", fn, mutates_args=(), strict=True)


def among_ops(device: str) -> Figures:
    """Ops cannot be undefined, so each turn is a ratio to torch.add's time in that turn."""
    x, op = torch.randn(16, device=device), _op("first", plain_add)

    def ratio() -> float:
        batches = {f: batch_of("f(x, x)", f=f, x=x) for f in (torch.add, op)}
        theirs, ours = host_microseconds({str(f): batch for f, batch in batches.items()}).values()
        return ours / theirs

    alone = ratio()
    for index in range(1000):
        _op(f"other_{index}", plain_add)(x, x)
    return {"alone": alone, "among 1,000 warm ops": ratio()}


def _tied_to_length(x: torch.Tensor, label: str) -> torch.Tensor:
    len(x)  # each length gets a plan, and each label a key
    return plain_add(x, x)


def among_plans(device: str) -> Figures:
    lone, full = _op("lone", _tied_to_length), _op("full", _tied_to_length)
    tensors = [torch.randn(2 + n, device=device) for n in range(MAX_PLANS_PER_KEY)]
    labels = [f"{n:04}" for n in range(MAX_PLANS // MAX_PLANS_PER_KEY)]
    for label in labels:
        for x in tensors:
            for _ in range(3):  # plans that are not used again stop being made
                full(x, label)
    assert tff.stats(full).traces == MAX_PLANS
    cases = {
        "the only plan": (lone, tensors[-1], labels[-1]),
        f"the first of {MAX_PLANS}": (full, tensors[0], labels[0]),
        f"the last of {MAX_PLANS}": (full, tensors[-1], labels[-1]),
    }
    return host_microseconds(
        {name: batch_of("f(x, s)", f=f, x=x, s=s) for name, (f, x, s) in cases.items()}
    )


def benchmarks(device: str) -> tuple[Benchmark, ...]:
    """They come last, because they leave so many ops and plans."""
    return (
        ("Import, after torch's, s", import_seconds, False),
        ("Host time, by the plan's place, us", functools.partial(among_plans, device), True),
        ("Host time, x torch.add's", functools.partial(among_ops, device), True),
    )
