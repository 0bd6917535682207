"""What importing and tracing cost, and a call among many ops, plans or arguments."""

import functools
import gc
import itertools
import resource
import statistics
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import triton

import torch_triton_ffi as tff
from torch_triton_ffi.runtime.trace_policy import MAX_PLANS, MAX_PLANS_PER_KEY

from plain import plain_add
from timing import Benchmark, Figures, batch_of, host_microseconds, seconds_of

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
    range(len(x))  # each length gets a plan, and each label a key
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


def among_tensors(device: str) -> Figures:
    launcher = tff.launcher(lambda tensors: plain_add(tensors[0], tensors[-1]), strict=True)
    lists = {
        f"{n:,} tensors": [torch.randn(8, device=device) for _ in range(n)] for n in (100, 1000)
    }
    return host_microseconds({name: batch_of("f(x)", f=launcher, x=x) for name, x in lists.items()})


def _with_torch(x: torch.Tensor, label: str) -> torch.Tensor:
    return x + x


def _with_triton(x: torch.Tensor, label: str) -> torch.Tensor:
    return plain_add(x, x)


def past_plan_limit(device: str, host: Callable[..., torch.Tensor]) -> Figures:
    """Each function is full of plans for other labels, and gets a new label on every call."""
    x = torch.randn(16, device=device)
    name = f"bench_scale::full{host.__name__}"
    full = {"tff.launcher": tff.launcher(host), "tff.op": tff.op(name, host, mutates_args=())}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for function in full.values():
            for label in range(MAX_PLANS + 1):
                for _ in range(3):
                    function(x, str(label))
            assert tff.stats(function).traces == MAX_PLANS
    cases = {"undecorated": host, **full}
    return host_microseconds(
        {
            name: batch_of("f(x, str(next(labels)))", f=f, x=x, labels=itertools.count(10**6))
            for name, f in cases.items()
        }
    )


def trace_of_splits(device: str) -> Figures:
    def sizes(x: torch.Tensor, count: int) -> list[int]:
        left, parts = x.shape[0], []
        for index in range(count):
            parts.append(triton.cdiv(left, count - index))
            left -= parts[-1]
        return parts

    def pieces(x: torch.Tensor, count: int) -> list[torch.Tensor]:
        return [plain_add(piece, piece) for piece in x.split(sizes(x, count))]

    x = torch.randn(64 * 1024, device=device)
    tff.launcher(pieces)(x, 2)  # This pays for the imports and the compile.
    return {
        f"{count} {host.__name__}": seconds_of(tff.launcher(host, strict=True), x, count)
        for host in (sizes, pieces)
        for count in (64, 256)
    }


def growth_over_traces(device: str, count: int = 10_000) -> Figures:
    """Resident memory, after so many traces of ever new sizes, each followed by a reset."""
    launcher = tff.launcher(lambda x: plain_add(x[1:], x[:-1]) * x.shape[0], strict=True)
    memory, figures = torch.randn(count + 10, device=device), {}
    for done in range(1, count + 1):
        launcher(memory[: done + 2])
        assert tff.stats(launcher).traces == 1
        tff.reset()
        if done in (count // 10, count // 2, count):
            gc.collect()
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            figures[f"after {done:,}"] = pages * resource.getpagesize() / 2**20
    return figures


def benchmarks(device: str) -> tuple[Benchmark, ...]:
    """They come last, because they leave so many ops and plans."""
    # Undecorated, Triton launches no kernel on the CPU.
    hosts = {"a torch op": _with_torch} | ({"a kernel": _with_triton} if device == "cuda" else {})
    return (
        ("Import, after torch's, s", import_seconds, False),
        (
            "First call, of chained cdiv splits, s",
            functools.partial(trace_of_splits, device),
            False,
        ),
        ("Host time, by the number of tensors, us", functools.partial(among_tensors, device), True),
        *(
            (
                f"Past the plan limit, {name}, us",
                functools.partial(past_plan_limit, device, host),
                True,
            )
            for name, host in hosts.items()
        ),
        ("Host time, by the plan's place, us", functools.partial(among_plans, device), True),
        ("Host time, x torch.add's", functools.partial(among_ops, device), True),
    )


if __name__ == "__main__":  # This takes minutes, so `run.py` leaves it out.
    for when, size in growth_over_traces("cuda" if torch.cuda.is_available() else "cpu").items():
        print(f"{when:16}{size:10.2f} MiB")
