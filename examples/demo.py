"""A user's own op: called eagerly, compiled and differentiated, with its plan and its cost."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import torch_triton_ffi as tff

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def scale_kernel(
    x: tl.tensor, out: tl.tensor, factor: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    tl.store(out + index, tl.load(x + index, mask=inside) * factor, mask=inside)


def plain_scale(x: Tensor, factor: float) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    scale_kernel[(triton.cdiv(x.numel(), 1024),)](x, out, factor, x.numel(), BLOCK=1024)
    return out


# The same as writing @tff.op(...) above the function, which is kept plain here for comparison.
scale = tff.op("demo::scale", plain_scale, mutates_args=())


def remember_factor(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
    ctx.factor = inputs[1]


scale.register_autograd(
    lambda ctx, grad: (scale(grad, ctx.factor), None), setup_context=remember_factor
)


def check(what: str, ours: Tensor, theirs: Tensor) -> None:
    torch.testing.assert_close(ours, theirs)
    print(f"  {what}: matches PyTorch")


def microseconds(routes: dict[str, Callable[[], Tensor]], calls: int) -> dict[str, float]:
    """Each route's median host time a call. The routes take turns."""
    samples: dict[str, list[float]] = {name: [] for name in routes}
    for _ in range(11):
        for name, call in routes.items():
            start = time.perf_counter()
            for _ in range(calls):
                call()
            samples[name].append((time.perf_counter() - start) / calls * 1e6)
            if DEVICE == "cuda":
                torch.cuda.synchronize()
    return {name: statistics.median(times) for name, times in samples.items()}


def main() -> None:
    x = torch.randn(64, 100, device=DEVICE)
    print(f"demo::scale on {DEVICE}")
    check("eager", scale(x, 2.0), x * 2.0)
    check("through torch.ops, transposed", torch.ops.demo.scale(x.t(), 2.0), x.t() * 2.0)
    compiled = torch.compile(lambda x: scale(x, 2.0), fullgraph=True, dynamic=True)
    check("compiled", compiled(x), x * 2.0)
    leaf = x.clone().requires_grad_()
    ours, theirs = (
        torch.autograd.grad(y.sin().sum(), leaf)[0] for y in (scale(leaf, 2.0), leaf * 2)
    )
    check("gradient", ours, theirs)

    print(f"\n{tff.explain(scale, x, 2.0)}\n")

    routes = {
        "torch.mul": lambda: torch.mul(x, 2.0),
        "torch.ops.demo.scale": lambda: torch.ops.demo.scale(x, 2.0),
        "scale": lambda: scale(x, 2.0),
    }
    if DEVICE == "cuda":  # Triton alone takes no CPU tensors
        routes["plain Triton"] = lambda: plain_scale(x, 2.0)
    times = microseconds(routes, calls=200)
    print("Host time a call")
    for name, time_taken in times.items():
        print(f"  {name:22} {time_taken:9.1f} us {time_taken / times['torch.mul']:9.2f} x")
    print(tff.stats(scale))


if __name__ == "__main__":
    main()
