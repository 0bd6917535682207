"""The benchmarks for the CPU back end."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

import torch_triton_ffi as tff

import first_calls
import launch_cases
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
# Beside the first, attention scores, the hidden states of two models, and logits.
ROW_SHAPES = (SOFTMAX_SHAPE, (8192, 128), (512, 2560), (256, 4096), (16, 50257))
EPS = 1e-5

RowOp = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
# Torch's way and ours, each as a function of the input, a residual, a weight and a bias.
ROW_OPS: dict[str, tuple[RowOp, RowOp]] = {
    "softmax": (lambda x, r, w, b: x.softmax(-1), lambda x, r, w, b: tff.softmax(x)),
    "rms_norm": (
        lambda x, r, w, b: functional.rms_norm(x, w.shape, w, EPS),
        lambda x, r, w, b: tff.rms_norm(x, w, EPS),
    ),
    "layer_norm": (
        lambda x, r, w, b: functional.layer_norm(x, w.shape, w, b, EPS),
        lambda x, r, w, b: tff.layer_norm(x, w, b, EPS),
    ),
    "add_rms_norm": (
        lambda x, r, w, b: functional.rms_norm(x + r, w.shape, w, EPS),
        lambda x, r, w, b: tff.add_rms_norm(x, r, w, EPS)[0],
    ),
}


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


def _row_call(op: RowOp, inputs: list[Tensor], grad: Tensor | None) -> Callable[[], Tensor]:
    """A call of the op's forward, or of its backward alone if there is a `grad`."""
    if grad is None:
        return lambda: op(*inputs)
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = op(*leaves)
    return lambda: torch.autograd.grad(out, leaves, grad, retain_graph=True, allow_unused=True)[0]


def row_op(name: str, dtype: torch.dtype, is_backward: bool) -> Figures:
    """Our time over torch's, for each shape."""
    figures = {}
    for shape in ROW_SHAPES:
        inputs = [torch.randn(size, dtype=dtype) for size in (shape, shape, shape[1:], shape[1:])]
        grad = torch.randn(shape, dtype=dtype) if is_backward else None
        theirs, ours = (_row_call(op, inputs, grad) for op in ROW_OPS[name])
        expected = theirs().float()
        assert (ours() - expected).norm() <= 8 * torch.finfo(dtype).eps * expected.norm()
        times = wall_seconds({"torch": theirs, "tff": ours})
        figures["{} x {}".format(*shape)] = times["tff"] / times["torch"]
    return figures


BENCHMARKS: tuple[Benchmark, ...] = (
    ("First call, with no kernel cached, s", functools.partial(first_calls.measure, "cpu"), False),
    ("fp32 add of 16 elements, us", small_add, True),
    *(
        (f"fp32 add of 2^{power} elements, GB/s", functools.partial(add_bandwidth, 2**power), True)
        for power in range(20, 28)
    ),
    ("fp32 softmax of {} x {}, ms".format(*SOFTMAX_SHAPE), softmax, True),
    *(
        (
            f"{label} {name}, {direction}, times torch's time",
            functools.partial(row_op, name, dtype, direction == "backward"),
            False,
        )
        for direction in ("forward", "backward")
        for label, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16))
        for name in ROW_OPS
    ),
    (launch_cases.WRAPPED_KERNELS, functools.partial(launch_cases.wrapped_kernels, "cpu"), True),
    *state_cases.benchmarks("cpu"),
    *scale_cases.benchmarks("cpu"),
)
