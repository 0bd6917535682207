"""Ops under torch.compile and opcheck."""

import pytest
import torch
from torch import Tensor
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

import torch_triton_ffi as tff

from helpers import assert_identical, define, natively, packet, randn, undecorated
from kernels import affine, differentiable_affine, row_sum


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()
    # Torch's caches are keyed on an op's name, and these tests reuse names across runs.
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("through_torch_ops", [False, True])
def test_fullgraph_forward_and_backward(dynamic, through_torch_ops):
    op = differentiable_affine()
    scale, add, softmax = (
        packet(f) if through_torch_ops else f for f in (op, tff.add, tff.softmax)
    )
    counter = CompileCounterWithBackend("inductor")

    @torch.compile(fullgraph=True, dynamic=dynamic, backend=counter)
    def model(x, y):
        return softmax(add(scale(x, 3.0), y))

    for rows, width in ((4, 9), (7, 33)):
        x, y = randn(rows, width, requires_grad=True), randn(width, requires_grad=True)
        model(x, y)
        with natively(op, tff.add, tff.softmax):
            ours = model(x, y)
        theirs, grad = (x * 3 + y).softmax(-1), randn(rows, width)
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(z, (x, y), grad) for z in (ours, theirs)))
    assert counter.frame_count == (1 if dynamic else 2)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_compiling_the_op_object_itself(backend):
    op = define(row_sum)
    compiled = torch.compile(op, fullgraph=True, dynamic=True, backend=backend)
    for width in (5, 40, 9):
        x = randn(3, width)
        torch.testing.assert_close(compiled(x), x.sum(1))
    assert tff.stats(op).native_calls >= 1


def test_a_derived_fake_keeps_its_guards():
    @define
    def clipped(x: Tensor) -> Tensor:
        return affine(x[:8] if x.shape[0] > 8 else x[1:])

    compiled = torch.compile(
        lambda x: (clipped(x), clipped(x).shape[0]), fullgraph=True, dynamic=True
    )
    for n in (20, 5, 8, 9):
        x = randn(n)
        expected = undecorated(clipped, x)
        assert_identical(compiled(x), (expected, len(expected)))


@pytest.mark.parametrize("name", ["add", "softmax", "user"])
def test_fake_and_real_strides_agree(name):
    op = {"add": lambda x: tff.add(x, x), "softmax": tff.softmax, "user": differentiable_affine()}[
        name
    ]
    base = randn(2, 128, 8, 64, requires_grad=True)
    x, grad = base.transpose(1, 2), randn(2, 8, 128, 64)
    eager = op(x)
    with FakeTensorMode():
        assert (
            op(torch.empty_strided(x.shape, x.stride(), device=x.device)).stride() == eager.stride()
        )
    # Inductor asserts the strides of each op's result.
    compiled = torch.compile(lambda x: op(x), fullgraph=True)(x)
    assert_identical(compiled, eager)
    assert_identical(*(torch.autograd.grad(y, base, grad) for y in (compiled, eager)))


def test_opcheck():
    x, y = randn(3, 8, requires_grad=True), randn(8, requires_grad=True)
    for op, args in ((tff.add, (x, y)), (tff.softmax, (x, 0)), (differentiable_affine(), (x, 0.5))):
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_a_derived_fake_sees_sizes_as_ints_and_may_hash_them():
    @define
    def per_row(x: Tensor) -> Tensor:
        rows, width = x.shape
        assert width in {8, 16}
        return row_sum(x)[: rows if isinstance(rows, int) else 1]

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        lambda x: per_row(x).shape[0], fullgraph=True, dynamic=True, backend=counter
    )
    assert [compiled(randn(rows, 8)) for rows in (5, 6, 30)] == [5, 6, 30]
    assert counter.frame_count == 1
