"""The native autograd node, for ops with `register_autograd`."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_triton_ffi as tff

from functions import Norm, norm_reference
from helpers import (
    DEVICE,
    assert_identical,
    check_gradients,
    define,
    falls_back,
    gradients,
    leaf,
    natively,
    python_frames,
    randn,
    warm_call,
)
from sample_kernels import affine, differentiable_affine, launch_affine


def product():
    @define
    def multiply(x: Tensor, y: Tensor) -> Tensor:
        return affine(x * y, 1.0)

    def setup_context(ctx, inputs, output):
        needs_x, needs_y = ctx.needs_input_grad
        ctx.save_for_backward(inputs[0] if needs_y else None, inputs[1] if needs_x else None)

    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return tuple(None if other is None else grad * other for other in (y, x))

    multiply.register_autograd(backward, setup_context=setup_context)
    return multiply


def test_forward_and_backward_run_no_python(each_back_end):
    x, weight, grad = leaf(4, 8), leaf(8), randn(4, 8)
    norm, scale = define(Norm), differentiable_affine()

    def frames_of(forward):
        return python_frames(lambda: forward().backward(grad))

    def ours():
        return tff.softmax(norm(scale(tff.add(x, x), 3.0), weight))

    frames_of(ours)
    with each_back_end.silent() if each_back_end else contextlib.nullcontext():
        assert frames_of(ours)[1:] == frames_of(lambda: x * weight)[1:]


def test_one_pair_of_plans_serves_every_size_and_float():
    op = differentiable_affine()
    for size, factor in ((5, 3.0), (9, -0.5)):
        check_gradients(op, torch.mul, leaf(size), factor)
    with natively(op):
        for size, factor in ((700, -1e-3), (2000, 1e30), (3, 0.0)):
            x = leaf(size)
            assert_identical(gradients(op, x, factor), gradients(torch.mul, x, factor))


@pytest.mark.parametrize("needs", [(True, False), (False, True), (True, True)])
def test_needs_input_grad(needs):
    op = product()
    gradients(op, leaf(6), leaf(6))
    check_gradients(op, torch.mul, *(randn(6, requires_grad=need) for need in needs))


def test_the_same_tensor_twice_then_two_tensors():
    op, x, y = product(), leaf(6), leaf(6)
    check_gradients(op, torch.mul, x, x)
    check_gradients(op, torch.mul, x, y)


@pytest.mark.parametrize(
    "make_grad",
    [
        lambda: randn(5, 4).t(),
        lambda: randn(1).expand(4, 5),
        lambda: randn(4, 11)[:, 1::2],
        lambda: randn(21)[1:].view(4, 5),
    ],
    ids=["transposed", "expanded", "sliced", "unaligned"],
)
def test_gradients_of_any_stride(make_grad):
    x = leaf(4, 5)
    gradients(tff.softmax, x)
    check_gradients(tff.softmax, lambda x: x.softmax(-1), x, grad=make_grad())


def several_outputs(materialize):
    @define
    def split(x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, int]:
        return affine(x, 2.0), affine(x, 3.0), x.sign(), x.argsort(), x.numel()

    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output[2])
        ctx.set_materialize_grads(materialize)

    def backward(ctx, first, second, sign, order, count):
        assert count is None
        assert (sign is not None) == (order is not None) == materialize
        return affine(first, 2.0) + (100 if second is None else 3 * second)

    split.register_autograd(backward, setup_context=setup_context)
    return split


@pytest.mark.parametrize("materialize", [True, False])
def test_missing_gradients_and_non_differentiable_outputs(materialize):
    op, x, grad = several_outputs(materialize), leaf(6), randn(6)
    for way in (contextlib.nullcontext(), natively(op), FlopCounterMode(display=False)):
        with way:
            *tensors, count = op(x)
            assert [tensor.requires_grad for tensor in tensors] == [True, True, False, False]
            assert count == 6
            (by_x,) = torch.autograd.grad(tensors[0], x, grad)
        assert_identical(by_x, grad * 2 + (0 if materialize else 100))


def test_lists_optionals_defaults_and_keyword_only_arguments():
    @define
    def scaled(
        xs: list[Tensor],
        bias: Tensor | None = None,
        dtype: torch.dtype = torch.float64,
        *,
        factor: float = 2.0,
    ) -> list[Tensor]:
        return [affine(x, factor, bias).to(dtype) for x in xs]

    def setup_context(ctx, inputs, keyword_only_inputs, output):
        assert inputs[2] is torch.float64
        ctx.factor = keyword_only_inputs["factor"]

    def backward(ctx, grads):
        by_xs = [
            g * ctx.factor if n else None
            for g, n in zip(grads, ctx.needs_input_grad[0], strict=True)
        ]
        return by_xs, sum(grads) if ctx.needs_input_grad[1] else None, None

    scaled.register_autograd(backward, setup_context=setup_context)
    xs, bias = [leaf(4), randn(4), leaf(4)], leaf(4)
    for given, options in ((None, {}), (bias, {"factor": 5.0})):
        for way in (contextlib.nullcontext(), natively(scaled)):
            with way:
                total = sum(scaled(xs, given, **options)).sum()
                grads = torch.autograd.grad(total, (xs[0], xs[2], bias), allow_unused=True)
            each = torch.full_like(bias, options.get("factor", 2.0))
            assert_identical(
                grads, (each, each, None if given is None else torch.full_like(bias, 3))
            )


def test_a_gradient_passed_through_is_not_shared_between_leaves():
    for _ in ("cold", "warm"):
        x, y = leaf(5), leaf(5)
        (tff.add(x, y) * 2).sum().backward()
        x.grad.zero_()
        assert_identical(y.grad, torch.full_like(y, 2))


def test_saved_tensor_hooks_see_each_tensor_and_may_restride_it():
    op, x, weight = define(Norm), leaf(2, 3, 8), leaf(8)
    packed = []

    def pack(tensor):
        packed.append(tensor.shape)
        return tensor.detach().cpu().transpose(0, -1).contiguous()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t.transpose(0, -1).to(DEVICE)):
        out = op(x, weight)
    assert packed == [x.shape, weight.shape, (6,)]
    expected = norm_reference(x, weight)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), (x, weight)) for y in (out, expected))
    )


@pytest.mark.parametrize("changed", ["input", "output", "view"])
def test_changing_a_saved_tensor_makes_backward_raise(changed):
    op = {"input": product(), "output": lambda x, y: tff.softmax(x), "view": define(Norm)}[changed]
    for _ in ("cold", "warm"):
        x = leaf(2, 3, 8) * 1
        out = op(x, leaf(8))
        (out if changed == "output" else x).mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


def test_a_result_that_is_not_saved_may_be_changed_in_place():
    op, x, weight = define(Norm), leaf(2, 3, 8), leaf(8)
    for _ in ("cold", "warm"):
        actual, expected = (
            gradients(lambda *a, f=f: f(*a).mul_(2), x, weight) for f in (op, norm_reference)
        )
        torch.testing.assert_close(actual, expected)


def test_retain_graph_and_when_saved_tensors_are_freed():
    op, x = product(), leaf(6)
    gc.disable()
    try:
        for _ in ("cold", "warm"):
            other = randn(6)
            expected, storage = other.clone(), weakref.ref(other.untyped_storage())
            out = op(x, other).sum()
            del other
            assert_identical(torch.autograd.grad(out, x, retain_graph=True), (expected,))
            assert storage() is not None
            assert_identical(torch.autograd.grad(out, x), (expected,))
            assert storage() is None
            with pytest.raises(RuntimeError, match="second time"):
                out.backward()

            out = tff.softmax(x)
            storage = weakref.ref(out.untyped_storage())
            del out
            assert storage() is None
    finally:
        gc.enable()


def test_a_long_chain_is_freed_without_recursion():
    x = out = leaf(2)
    for _ in range(100_000):
        out = tff.add(out, x)
    out.sum().backward()
    del out
    assert_identical(x.grad, torch.full_like(x, 100_001))


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_mode_names_the_op_and_the_line_of_its_call():
    op, x = differentiable_affine(), leaf(3)
    gradients(op, x, torch.nan)
    with natively(op), torch.autograd.detect_anomaly():
        out = op(x, torch.nan)
        with (
            pytest.warns(UserWarning, match=r"out = op\(x, torch.nan\)"),
            pytest.raises(RuntimeError, match=r"test::affine_\d+Backward.*nan"),
        ):
            out.backward(torch.ones_like(out))


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(reentrant):
    op, x, weight = define(Norm), leaf(2, 3, 8), leaf(8)
    expected = torch.autograd.grad(
        norm_reference(x, weight).softmax(-1).square().sum(), (x, weight)
    )
    for way in (contextlib.nullcontext(), natively(op, tff.softmax)):
        x.grad = weight.grad = None
        with way:
            out = checkpoint(lambda x: tff.softmax(op(x, weight)), x, use_reentrant=reentrant)
            out.square().sum().backward()
        torch.testing.assert_close((x.grad, weight.grad), expected)


def test_create_graph_differentiates_the_formula():
    op, x, y = product(), leaf(4), leaf(4)
    check_gradients(op, torch.mul, x, y)
    (by_x,) = torch.autograd.grad(op(x, y).square().sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(by_x.sum(), y), (4 * x * y,))


def test_a_backward_gets_copies_of_what_it_writes():
    op = define(affine)

    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    def backward(ctx, grad):
        (out,) = ctx.saved_tensors
        grad *= 2
        return launch_affine(out, out, 0.0, grad), None, None

    op.register_autograd(backward, setup_context=setup_context)
    x, grad = leaf(5), randn(5)
    before = grad.clone()
    for create_graph in (False, False, True):
        out = op(x)
        assert_identical(
            torch.autograd.grad(out, x, grad, create_graph=create_graph), (before * 2,)
        )
        assert_identical((out, grad), (x * 2, before))
    check_gradients(op, lambda x: x * 2, x)


def test_a_backward_that_cannot_be_planned_runs_as_python_beside_a_native_forward():
    op, x = define(affine), leaf(3)
    op.register_autograd(lambda ctx, grad: (grad * grad.max().item(), None, None))
    outs = [op(x), warm_call(op, x)]
    with falls_back(op, "reads a tensor's data") as caught:
        for out, value in zip(outs, (2.0, 3.0), strict=True):
            (by_x,) = torch.autograd.grad(out, x, torch.full_like(x, value))
            assert_identical(by_x, torch.full_like(x, value**2))
    assert "the backward of test::affine" in str(caught[0].message)
    assert caught[0].filename == __file__


def test_a_graph_keeps_the_formula_that_it_was_built_with():
    x, name = leaf(3), "test::redefined_backward"
    op = tff.op(name, affine, mutates_args=())
    op.register_autograd(lambda ctx, grad: (affine(grad, 2.0), None, None))
    outs = [op(x)]
    op.register_autograd(lambda ctx, grad: (affine(grad, 3.0), None, None))
    outs.append(op(x))
    op = tff.op(name, affine, mutates_args=())
    op.register_autograd(lambda ctx, grad: (affine(grad, 4.0), None, None))
    outs.append(op(x))
    tff.op(name, affine, mutates_args=())
    assert [torch.autograd.grad(out.sum(), x)[0][0].item() for out in outs] == [2, 3, 4]


def test_a_registered_kernel_serves_training_too():
    op, x = define(affine), leaf(3)
    op.register_autograd(lambda ctx, grad: (grad * 2, None, None))
    check_gradients(op, torch.mul, x, 2.0)
    op.register_kernel(DEVICE, lambda x, factor=2.0, bias=None: x * factor + 1)
    check_gradients(op, lambda x, factor: x * factor + 1, x, 2.0)


def test_an_op_with_no_backward_says_so_when_one_is_needed():
    op, x = define(affine), leaf(3)
    outs = [op(x), warm_call(op, x)]
    with FlopCounterMode(display=False):
        outs.append(op(x))
    assert python_frames(lambda: op(x)) == []
    for out in outs:
        with pytest.raises(RuntimeError, match="test::affine.*no backward.*register_autograd"):
            (out + x).sum().backward()


@pytest.mark.parametrize(
    "returned, message",
    [
        (lambda grad: grad, "to return 2 values.*got 1"),
        (lambda grad: (grad, grad, grad), "to return 2 values.*got 3"),
        (lambda grad: (grad, 1.0), "a tensor or None for argument 1, but got a float"),
        (lambda grad: (grad, grad[:2]), "invalid gradient at index 1"),
    ],
)
def test_a_backward_that_returns_the_wrong_things(returned, message):
    op = product()
    op.register_autograd(lambda ctx, grad: returned(grad))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"test::multiply.*{message}"):
            gradients(op, leaf(3), leaf(3))


def doubling_in_place():
    @define(mutates_args=["x"])
    def double_(x: Tensor) -> None:
        launch_affine(x, x, 2.0)

    return double_


def test_a_mutating_op_is_never_passed_over_by_a_gradient():
    op, x = doubling_in_place(), leaf(3)
    with pytest.raises(RuntimeError, match="test::double_.*leaf.*'x'.*no_grad"):
        op(x)
    with pytest.raises(RuntimeError, match="test::double_.*writes 'x'.*clone"):
        op.register_autograd(lambda ctx: None)
    for target in (lambda h: h, lambda h: h[1:]):
        hidden = x * 1
        saved_it = hidden.sin()
        op(target(hidden))
        assert_identical(hidden[1:], x[1:] * 2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved_it.sum().backward()
        with pytest.raises(RuntimeError, match="test::double_.*no backward"):
            hidden.sum().backward()


def test_explain_shows_the_backward_too():
    op, x = differentiable_affine(), leaf(3)
    gradients(op, x)
    forward, backward = tff.explain(op, x).split("\n\n")
    assert "runs natively" in forward and "affine_kernel" in forward
    assert "The backward of test::affine" in backward and "affine_kernel" in backward
