"""Ops under torch.compile and opcheck."""

import pytest
import torch
from torch import Tensor
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

import torch_triton_ffi as tff

from functions import Norm, Scale, norm_reference, projection
from helpers import (
    DEVICE,
    assert_identical,
    define,
    gradients,
    leaf,
    natively,
    packet,
    randn,
    undecorated,
)
from sample_kernels import affine, differentiable_affine, launch_affine, row_sum, stored


@pytest.mark.parametrize("dynamic, through_torch_ops", [(False, True), (True, False)])
def test_fullgraph_forward_and_backward(dynamic, through_torch_ops):
    ops = (differentiable_affine(), define(Norm), tff.add, tff.softmax)
    scale, norm, add, softmax = (packet(op) if through_torch_ops else op for op in ops)
    counter = CompileCounterWithBackend("inductor")

    @torch.compile(fullgraph=True, dynamic=dynamic, backend=counter)
    def model(x, y):
        x = scale(x, 3.0)
        return softmax(add(norm(x, y) if through_torch_ops else norm.apply(x, y), y))

    for rows, width in ((4, 9), (7, 33)):
        x, y = leaf(2, rows, width), leaf(width)
        expected = gradients(lambda x, y: (norm_reference(x * 3, y) + y).softmax(-1), x, y)
        gradients(model, x, y)
        with natively(*ops[:2]):  # Inductor has compiled the built-in ops itself.
            torch.testing.assert_close(gradients(model, x, y), expected)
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
    assert compiled.stride() == eager.stride()
    # Inductor compiles softmax's formula, which rounds differently from our kernel.
    compare = torch.testing.assert_close if name == "softmax" else assert_identical
    compare(compiled, eager)
    compare(*(torch.autograd.grad(y, base, grad) for y in (compiled, eager)))


def scaling_in_place():
    @define(mutates_args=["x"])
    def scale_(x: Tensor, factor: float) -> None:
        launch_affine(x, x, factor)

    return scale_


def test_opcheck():
    x, y = randn(3, 8, requires_grad=True), randn(8, requires_grad=True)
    cases = [
        (tff.add, (x, y)),
        (tff.softmax, (x, 0)),
        (differentiable_affine(), (x, 0.5)),
        (define(Norm), (leaf(2, 3, 8), y)),
        (define(Scale), (x, -0.5)),
        (scaling_in_place(), (randn(4), 2.0)),
    ]
    for op, args in cases:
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


def test_built_in_ops_compile_once_for_all_sizes_and_take_unbacked_ones():
    counter = CompileCounterWithBackend("aot_eager")

    def model(add, softmax, x, y):
        chosen = x[x[:, 0] > 0]
        return softmax(add(add(chosen, y), chosen), -1).sum(0) + softmax(add(x, y), 0).sum(0)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for rows, width in ((4, 9), (2, 2), (40, 2000), (3, 40_000)):
        x, y = leaf(rows, width), leaf(width)
        actual = gradients(compiled, tff.add, tff.softmax, x, y)
        torch.testing.assert_close(actual, gradients(model, torch.add, torch.softmax, x, y))
    assert counter.frame_count == 1


def test_a_formula_that_launches_and_writes_its_gradient():
    op = define(affine)

    def setup_context(ctx, inputs, output):
        ctx.factor, ctx.shape = inputs[1], output.shape

    def backward(ctx, grad):
        grad = grad.contiguous().add_(1)
        return launch_affine(grad, grad, ctx.factor).view(ctx.shape), None, None

    op.register_autograd(backward, setup_context=setup_context)
    compiled = torch.compile(lambda x: op(x, -0.5) + x, fullgraph=True, dynamic=True)
    for size in (5, 9):
        x, grad = leaf(size), randn(size)
        expected = (grad + 1) * -0.5 + grad
        torch.testing.assert_close(gradients(compiled, x, grad=grad)[1], (expected,))


def test_a_mutating_op():
    op = scaling_in_place()

    def model(x):
        hidden = x + 1
        op(hidden[1:], 2.0)
        op(x, 3.0)
        return hidden + x

    x = randn(6)
    copy, version = x.clone(), x._version
    assert_identical((torch.compile(model, fullgraph=True)(x), x), (model(copy), copy))
    assert x._version > version


@pytest.mark.parametrize("as_class", [False, True])
def test_requires_grad_reads_the_same_in_eager_and_compiled_code(as_class):
    def reads(x: Tensor) -> Tensor:
        return affine(x, 2.0 if x.requires_grad else 5.0)

    class Reads(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor) -> Tensor:
            assert ctx.needs_input_grad == (x.requires_grad,)
            return reads(x)

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    op = define(Reads if as_class else reads)
    if not as_class:
        op.register_autograd(Reads.backward)
    compiled = torch.compile(lambda x: op(x + 1), fullgraph=True, backend="aot_eager")
    for x in (leaf(4), randn(4)):
        expected = (x + 1) * (2 if x.requires_grad else 5)
        assert_identical([compiled(x), op(x + 1)], [expected] * 2)


def test_a_float_argument_has_the_same_bits():
    @define
    def kept(x: Tensor, value: float) -> Tensor:
        return stored(x, value, torch.float64)

    compiled, x = torch.compile(lambda x, value: kept(x, value), fullgraph=True), randn(1)
    for value in (0.1, 1 / 3, 1e-50):
        assert_identical([compiled(x, value), kept(x, value)], [undecorated(kept, x, value)] * 2)


@pytest.mark.parametrize("kind", ["formula", "rule", "class"])
def test_autocast(kind):
    op, x, weight = projection(kind), leaf(3, 8), leaf(5, 8)
    in_autocast = torch.autocast(DEVICE, torch.bfloat16)
    compiled = torch.compile(lambda *args: op(*args), fullgraph=True, backend="aot_eager")
    expected = gradients(in_autocast(torch.nn.functional.linear), x, weight)
    torch.testing.assert_close(gradients(in_autocast(compiled), x, weight), expected)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(in_autocast(compiled)(x, weight), expected[0])


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_compiled_autograd(backend):
    norm, scale = define(Norm), differentiable_affine()
    compiler = torch.compile(backend=backend, fullgraph=True)
    for rows, factor in ((3, 2.0), (3, -0.5), (5, 7.0)):
        x, weight = leaf(2, rows, 8), leaf(8)
        loss = tff.softmax(tff.add(norm(x, weight), scale(x, factor))).square().sum()
        with torch._dynamo.compiled_autograd._enable(compiler):
            loss.backward()
        expected = (norm_reference(x, weight) + x * factor).softmax(-1).square().sum()
        torch.testing.assert_close(
            (x.grad, weight.grad), torch.autograd.grad(expected, (x, weight))
        )


@pytest.mark.gpu
def test_reduce_overhead():
    norm, scale, weight = define(Norm), differentiable_affine(), leaf(64)
    compiled = torch.compile(
        lambda x, weight: tff.softmax(scale(norm(x, weight))),
        mode="reduce-overhead",
        fullgraph=True,
    )
    for _ in range(5):
        before, x = dict(tff.stats(norm)), leaf(2, 4, 64)
        expected = gradients(lambda *args: (norm_reference(*args) * 2).softmax(-1), x, weight)
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(gradients(compiled, x, weight), expected)
    assert dict(tff.stats(norm)) == before, "the last step was not a replay"


def test_a_new_definition_may_have_another_schema():
    def scale_in_place(x: Tensor, factor: float) -> Tensor:
        return affine(launch_affine(x, x, factor))

    op, x = tff.op("test::reshaped", affine, mutates_args=()), torch.ones(3, device=DEVICE)
    assert_identical(torch.compile(lambda x: op(x), backend="aot_eager", fullgraph=True)(x), x * 2)
    op = tff.op("test::reshaped", scale_in_place, mutates_args=["x"])
    compiled = torch.compile(lambda x: op(x, 3.0) + x, backend="aot_eager", fullgraph=True)
    assert compiled(x).tolist() == [9] * 3 and x.tolist() == [3] * 3


def test_compiled_code_follows_a_new_definition():
    def define_with(length, slope):
        op = tff.op(
            "test::edited",
            lambda x: affine(x[:length]),
            mutates_args=(),
            schema="(Tensor x) -> Tensor",
        )
        use_slope(op, slope)
        return op

    def use_slope(op, slope):
        op.register_autograd(lambda ctx, grad: grad.sum().expand(6) * slope)

    first, x = define_with(2, 1.0), leaf(6)
    entries = (lambda x: first(x).sum(), lambda x: torch.ops.test.edited(x).sum())
    compiled = [torch.compile(entry, fullgraph=True, backend="aot_eager") for entry in entries]

    def slopes():
        return {torch.autograd.grad(entry(x), x)[0][0].item() for entry in compiled}

    assert slopes() == {2}
    second = define_with(3, 10.0)
    assert slopes() == {30}
    use_slope(second, 100.0)
    assert slopes() == {300}
