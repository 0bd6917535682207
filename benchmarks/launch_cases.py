"""The benchmarks of autotuning, `tff.jit`, C++ hosts and fall-backs, for a GPU.

`wrapped_kernels` runs on the CPU too.
"""

import functools
import importlib
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import torch_triton_ffi as tff

from plain import ADD_LENGTH, BLOCK, add_kernel, plain_add
from timing import Benchmark, Figures, batch_of, host_microseconds

T = tl.tensor
DEVICE = "cuda"
WRAPPED_KERNELS = "Host time, a C++ host's launch with heuristics or a pre_hook, us"

tuned_kernel = triton.autotune(
    [triton.Config({"BLOCK": block}) for block in (256, 512, BLOCK, 2048)], key=["count"]
)(add_kernel)


def tuned_add(x: Tensor, y: Tensor) -> Tensor:
    out = torch.empty_like(x)
    count = out.numel()
    tuned_kernel[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](x, y, out, count)
    return out


def untraceable_add(x: Tensor, y: Tensor) -> Tensor:
    """It falls back for about the cheapest reason that there is."""
    assert x.grad_fn is None
    return plain_add(x, y)


@triton.jit
def four_kernel(p: T, n: T, m: T, f: T) -> None:
    tl.store(p, n + m + f)


# fmt: off
@triton.jit
def forty_kernel(
    p0: T, n0: T, m0: T, f0: T, p1: T, n1: T, m1: T, f1: T,
    p2: T, n2: T, m2: T, f2: T, p3: T, n3: T, m3: T, f3: T,
    p4: T, n4: T, m4: T, f4: T, p5: T, n5: T, m5: T, f5: T,
    p6: T, n6: T, m6: T, f6: T, p7: T, n7: T, m7: T, f7: T,
    p8: T, n8: T, m8: T, f8: T, p9: T, n9: T, m9: T, f9: T,
) -> None:
    tl.store(p0, n0 + m0 + f0)
    tl.store(p1, n1 + m1 + f1)
    tl.store(p2, n2 + m2 + f2)
    tl.store(p3, n3 + m3 + f3)
    tl.store(p4, n4 + m4 + f4)
    tl.store(p5, n5 + m5 + f5)
    tl.store(p6, n6 + m6 + f6)
    tl.store(p7, n7 + m7 + f7)
    tl.store(p8, n8 + m8 + f8)
    tl.store(p9, n9 + m9 + f9)
# fmt: on


def time_adds(**routes: Any) -> Figures:
    x, y = (torch.randn(ADD_LENGTH, device=DEVICE) for _ in range(2))
    for add in routes.values():
        torch.testing.assert_close(add(x, y), x + y)
    return host_microseconds(
        {name: batch_of("add(x, y)", add=add, x=x, y=y) for name, add in routes.items()}
    )


def autotuned() -> Figures:
    options: dict[str, Any] = {"mutates_args": (), "strict": True}
    routes = {
        "tff.op, untuned": tff.op("bench::untuned", plain_add, **options),
        "tff.op, autotuned": tff.op("bench::tuned", tuned_add, **options),
        "tff.launcher, untuned": tff.launcher(plain_add, strict=True),
        "tff.launcher, autotuned": tff.launcher(tuned_add, strict=True),
        "Triton, autotuned": tuned_add,
    }
    return time_adds(**routes)


def cpp_hosts() -> Figures:
    sys.path.append(str(Path(__file__).parent.parent / "examples/cpp"))
    routes = {
        "torch.add": torch.add,
        "compatible macros": importlib.import_module("add").add,
        "typed API, as an op": importlib.import_module("typed_add").typed_add,
        "Python host, as an op": tff.op(
            "bench::in_python", plain_add, mutates_args=(), strict=True
        ),
    }
    return time_adds(**routes)


_LAUNCH_IN_CPP = """
#include <tff/launch.h>

void Add(tff::TensorView x, tff::TensorView y, tff::TensorView out) {
  const auto grid = [&](const tff::Meta& meta) {
    return tff::GridSize{tff::CeilDiv(x.numel(), meta.Get("BLOCK"))};
  };
  TFF_KERNEL(add_kernel).Launch(grid, x, y, out, x.numel()%s);
}
TFF_HOST(Add);
"""


def wrapped_kernels(device: str) -> Figures:
    """One launch from a C++ host. The hook zeroes the output, which is a second launch on a GPU."""
    guessed = triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["count"])})
    zeroing = triton.Config({"BLOCK": BLOCK}, pre_hook=lambda args: args["out"].zero_())
    kernels = {
        "plain kernel": (add_kernel, f', tff::Named("BLOCK", {BLOCK})'),
        "heuristics": (guessed(add_kernel), ""),
        "pre_hook": (triton.autotune([zeroing], key=["count"])(add_kernel), ""),
    }
    x, y, out = (torch.randn(BLOCK, device=device) for _ in range(3))
    batches = {}
    for name, (kernel, block) in kernels.items():
        add = tff.wrap([kernel], _LAUNCH_IN_CPP % block)("add")
        for _ in range(2):
            add(x, y, out.zero_())
            torch.testing.assert_close(out, x + y)
        batches[name] = batch_of("add(x, y, out)", add=add, x=x, y=y, out=out)
    return host_microseconds(batches)


def launches(kernel: Any) -> Figures:
    outs = [torch.zeros(1, device=DEVICE) for _ in range(len(kernel.arg_names) // 4)]
    statement = f"kernel[(1,)]({', '.join(f'out{i}, 32, 7, 0.5' for i in range(len(outs)))})"
    names = {f"out{i}": out for i, out in enumerate(outs)}
    batches = {
        name: batch_of(statement, kernel=launched, **names)
        for name, launched in (("tff.jit", tff.jit(kernel)), ("Triton", kernel))
    }
    figures = host_microseconds(batches)
    for out in outs:
        out.zero_()
    batches["tff.jit"]()
    assert torch.cat(outs).tolist() == [39.5] * len(outs)
    return figures


def fall_backs(**routes: Any) -> Figures:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*runs as Python")
        figures = time_adds(**routes)
    assert tff.stats([*routes.values()][-1]).native_calls == 0
    return figures


def launcher_fall_back() -> Figures:
    return fall_backs(undecorated=untraceable_add, launcher=tff.launcher(untraceable_add))


def op_fall_back() -> Figures:
    return fall_backs(
        custom_op=torch.library.custom_op("bench::custom_slow", untraceable_add, mutates_args=()),
        op=tff.op("bench::slow", untraceable_add, mutates_args=()),
    )


BENCHMARKS: tuple[Benchmark, ...] = (
    ("Host time, an autotuned add, us", autotuned, True),
    ("Host time, an add whose host is C++, us", cpp_hosts, True),
    (WRAPPED_KERNELS, functools.partial(wrapped_kernels, DEVICE), True),
    ("Host time, a launch with 4 arguments, us", functools.partial(launches, four_kernel), True),
    ("Host time, a launch with 40 arguments, us", functools.partial(launches, forty_kernel), True),
    ("Host time, a launcher that falls back, us", launcher_fall_back, True),
    ("Host time, an op that falls back, us", op_fall_back, True),
)
