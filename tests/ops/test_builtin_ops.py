"""`tff.add` and `tff.softmax`: layouts, dtypes, gradients and bad input."""

import random

import pytest
import torch

import torch_triton_ffi as tff
from torch_triton_ffi.ops.add import reference as add_reference
from torch_triton_ffi.ops.softmax import reference as softmax_reference

from helpers import DEVICE, assert_identical, natively, randn, warm_call

f16, bf16, f32, f64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
i32, i64 = torch.int32, torch.int64

LAYOUTS = {
    "flat": lambda: (randn(2500), randn(2500)),
    "one element": lambda: (randn(1), randn(1)),
    "scalars": lambda: (randn(), randn()),
    "scalar and matrix": lambda: (randn(), randn(3, 5)),
    "row": lambda: (randn(6, 7), randn(7)),
    "outer": lambda: (randn(6, 1), randn(1, 7)),
    "smaller first": lambda: (randn(7), randn(2, 6, 7)),
    "both transposed": lambda: (randn(6, 7).t(), randn(6, 7).t()),
    "one transposed": lambda: (randn(6, 7).t(), randn(7, 6)),
    "sliced": lambda: (randn(6, 14)[:, ::2], randn(12, 9)[::2, 2:]),
    "expanded": lambda: (randn(7).expand(6, 7), randn(6, 1).expand(6, 7)),
    "overlapping": lambda: (randn(20).unfold(0, 4, 2), randn(9, 4)),
    "channels last": lambda: (randn(2, 4, 5, 3).permute(0, 3, 1, 2), randn(3, 1, 1)),
    "size-1 slice": lambda: (randn(4, 1, 9)[:, :, :5], randn(1, 9)[:, 4:]),
    "rank 4": lambda: (randn(2, 1, 4, 1), randn(1, 3, 1, 5)),
    "rank 6": lambda: (randn(2, 1, 2, 1, 2, 1), randn(1, 3, 1, 3, 1, 3)),
    "no rows": lambda: (randn(0, 8), randn(8)),
    "no columns": lambda: (randn(4, 0), randn(4, 1)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_add_layouts_and_gradients(layout):
    x, y = (operand.requires_grad_() for operand in LAYOUTS[layout]())
    ours, theirs = warm_call(tff.add, x, y), add_reference(x, y)
    assert_identical(ours, theirs)
    grad = torch.randn_like(theirs)
    torch.testing.assert_close(*(torch.autograd.grad(z, (x, y), grad) for z in (ours, theirs)))


@pytest.mark.parametrize(
    "x_dtype, y_dtype, out_dtype",
    [
        *[
            (dtype, dtype, None)
            for dtype in (f16, bf16, f32, f64, i32, i64, torch.int8, torch.bool)
        ],
        *[(f16, bf16, None), (i32, i64, None), (i64, f16, None), (f32, f64, None)],
        *[(torch.uint8, torch.int8, None), (torch.bool, i32, None)],
        *[(f32, f32, f16), (f16, f16, f32), (i32, i32, f64), (f64, f64, f16)],
    ],
    ids=str,
)
def test_add_dtypes(x_dtype, y_dtype, out_dtype):
    x, y = (
        randn(1500) > 0 if dtype == torch.bool else randn(1500, dtype=dtype)
        for dtype in (x_dtype, y_dtype)
    )
    ours, theirs = warm_call(tff.add, x, y, out_dtype), add_reference(x, y, out_dtype)
    assert_identical(ours, theirs)


def test_add_promotes_a_scalar_tensor_as_torch_does():
    x, y = randn(9, dtype=f16), randn(dtype=f64)
    assert_identical(warm_call(tff.add, x, y), x + y)


def test_add_keeps_large_integers_exact():
    x = torch.tensor([2**62 + 1, -(2**63), 2**63 - 1], device=DEVICE)
    assert_identical(warm_call(tff.add, x, x + 2), x + (x + 2))


def test_add_keeps_channels_last():
    x = randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert warm_call(tff.add, x, randn(3, 1, 1)).stride() == x.stride()


def test_add_gives_each_gradient_its_inputs_dtype():
    x, y = randn(4, 3, requires_grad=True), randn(3, dtype=f16, requires_grad=True)
    grads = [torch.autograd.grad(f(x, y, f16).sum(), (x, y)) for f in (tff.add, add_reference)]
    assert_identical(*grads)


def test_add_serves_a_thousand_lengths_with_few_traces():
    x, y = randn(5000), randn(5000)
    for length in [*random.Random(0).sample(range(2, 5000), 998), 0, 1]:
        assert_identical(tff.add(x[:length], y[:length]), (x + y)[:length])
    stats = tff.stats(tff.add)
    assert stats.traces == stats.python_calls <= 8
    assert stats.compiles <= 8


@pytest.mark.parametrize(
    "shape, dim",
    [
        *[((37, 781), -1), ((5, 1), 1), ((1, 9), 1), ((300, 3), -1), ((11,), 0), ((), 0), ((), -1)],
        *[((6, 5), 0), ((2, 70, 67), 1), ((2, 3, 4, 5), -3), ((3, 5, 1), 1)],
        *[((2, 20_000), 1), ((2, 40_001), 1), ((2, 270_001), 1), ((0, 8), 1), ((4, 0), 1)],
    ],
    ids=str,
)
def test_softmax_shapes_and_gradients(shape, dim):
    x = (randn(*shape) * 4).requires_grad_()
    ours, theirs = warm_call(tff.softmax, x, dim), softmax_reference(x.double(), dim).float()
    torch.testing.assert_close(ours, theirs, atol=1e-9, rtol=1e-5)
    grad = torch.randn_like(x)
    torch.autograd.grad(ours, x, grad, retain_graph=True)
    with natively(tff.softmax):
        torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (ours, theirs)))


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("dtype", [f16, bf16, f64], ids=str)
def test_softmax_dtypes(dtype, dim):
    x = randn(40, 33, dtype=dtype).t()[1:, ::2]
    tolerance = {"atol": 1e-15, "rtol": 1e-13} if dtype == f64 else {}
    torch.testing.assert_close(warm_call(tff.softmax, x, dim), x.softmax(dim), **tolerance)


@pytest.mark.parametrize("width", [8, 100_000, 300_000])
def test_softmax_of_infinities_and_nans(width):
    x = torch.full((4, width), -torch.inf, device=DEVICE)
    x[0, width // 2], x[2, 1], x[3, 1], x[3, 2] = 3.0, torch.inf, torch.nan, 0.0
    assert_identical(warm_call(tff.softmax, x), x.softmax(-1))


def test_softmax_needs_one_trace_for_every_resident_width():
    for width in (3, 16, 100, 781, 5000):
        x = randn(2, width)
        torch.testing.assert_close(tff.softmax(x), x.softmax(-1))
    assert tff.stats(tff.softmax).traces == 1


def test_second_derivatives():
    x, y = (randn(*shape, dtype=f64, requires_grad=True) for shape in ((2, 3), (3,)))
    assert torch.autograd.gradgradcheck(lambda x, y: tff.softmax(tff.add(x, y)), (x, y))


@pytest.mark.parametrize(
    "op, arguments, error, message",
    [
        (
            tff.add,
            lambda: (randn(2, 3), randn(4)),
            RuntimeError,
            r"'x' has shape \[2, 3\].*'y' .*\[4\]",
        ),
        (tff.add, lambda: (randn(2), randn(2) * 1j), NotImplementedError, "'y'.*complex64"),
        (tff.add, lambda: (randn(2), randn(2).to_sparse()), NotImplementedError, "'y'.*sparse"),
        (tff.add, lambda: (randn(2), randn(2), i32), RuntimeError, "'out_dtype'.*float32.*int32"),
        (tff.add, lambda: (randn(2), "two"), RuntimeError, "'Tensor' for argument 'y'.*'str'"),
        (tff.add, lambda: (randn(2),), RuntimeError, "missing value for argument 'y'"),
        (tff.softmax, lambda: (randn(2, 3), 2), IndexError, r"'dim'.*\[-2, 1\].*got 2"),
        (tff.softmax, lambda: (randn(2, dtype=i64),), NotImplementedError, "'x'.*float32.*int64"),
    ],
)
def test_bad_input_is_named_and_leaves_the_op_usable(op, arguments, error, message):
    good = (randn(2, 3),) * (2 if op is tff.add else 1)
    expected = warm_call(op, *good)
    for entry in (op, getattr(torch.ops.tff, op.__name__)):
        with pytest.raises(error, match=f"tff::{op.__name__}.*{message}"):
            entry(*arguments())
    with natively(op):
        assert_identical(op(*good), expected)


@pytest.mark.gpu
def test_add_takes_a_cpu_scalar_and_no_other_cpu_tensor():
    x, scalar = randn(5), torch.tensor(2.5)
    assert_identical(warm_call(tff.add, scalar, x), scalar + x)
    with pytest.raises(RuntimeError, match="tff::add.*'x' is on cuda:0 and 'y' is on cpu"):
        tff.add(x, torch.ones(5))


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.randn(2**23 + 16, 256, dtype=bf16, device="cuda")
    tail = x[-16:]
    assert_identical(warm_call(tff.add, x, x)[-16:], tail + tail)
    assert_identical(warm_call(tff.add, x, x[0])[-16:], tail + x[0])
    torch.testing.assert_close(warm_call(tff.softmax, x)[-16:], tail.softmax(-1))
    grouped = warm_call(tff.softmax, x.view(-1, 16, 256), 1)
    torch.testing.assert_close(grouped[-1], tail.softmax(0))
