"""Ops under torch.func, forward mode, modes, subclasses, lazy views and autocast."""

import contextlib

import pytest
import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.func import grad, jacrev, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_triton_ffi as tff

from functions import Exp, Norm, Scale, norm_reference, projection
from helpers import (
    DEVICE,
    assert_identical,
    check,
    check_gradients,
    define,
    gradients,
    leaf,
    natively,
    packet,
    randn,
    warm_call,
)
from sample_kernels import affine, differentiable_affine


def with_weight(fn):
    weight = torch.linspace(1, 2, 4, device=DEVICE).requires_grad_()
    return lambda x: fn(x, weight)


def with_factor(fn):
    return lambda x: fn(x, 3.0)


# Each op beside its reference, and whether it has a second derivative.
CASES = {
    "add": lambda: (with_weight(tff.add), with_weight(torch.add), True),
    "softmax": lambda: (tff.softmax, lambda x: x.softmax(-1), True),
    "formula": lambda: (with_factor(differentiable_affine()), with_factor(torch.mul), True),
    "differentiable class": lambda: (define(Exp), torch.exp, True),
    "launching class": lambda: (with_weight(define(Norm)), with_weight(norm_reference), False),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]()


def test_torch_func(case):
    op, reference, twice = case
    x = randn(3, 4)

    def transformed(fn):
        def loss(x):
            return fn(x).sin().sum()

        results = [vmap(fn)(x), vmap(fn, 1, 1)(x.t()), grad(loss)(x), vmap(grad(loss))(x)]
        results += [jacrev(fn)(x), grad(lambda x: vmap(loss)(x).sum())(x)]
        if twice:
            results.append(grad(lambda x: grad(loss)(x).square().sum())(x))
            results.append(gradients(grad(loss), x.clone().requires_grad_()))
        return results

    torch.testing.assert_close(transformed(op), transformed(reference), atol=1e-4, rtol=1e-4)


def test_built_in_ops_take_a_batch_in_one_launch():
    x, y, scalars = randn(5, 3, 4), randn(4, 5), randn(5, dtype=torch.float64)
    cases = [
        (tff.add, torch.add, (0, 1), (x, y)),
        (tff.add, torch.add, (None, 0), (x, x[:, 0])),
        (tff.add, lambda x, y: x + y.float(), (0, 0), (x, scalars)),
        *[(tff.softmax, torch.softmax, (2, None), (x, dim)) for dim in (0, 1, -2)],
        (tff.softmax, torch.softmax, (0, None), (scalars, 0)),
    ]
    for op, reference, in_dims, args in cases:
        tff.reset()
        torch.testing.assert_close(vmap(op, in_dims)(*args), vmap(reference, in_dims)(*args))
        assert tff.stats(op).native_calls + tff.stats(op).python_calls == 1
    with pytest.raises(IndexError, match=r"tff::softmax.*\[-2, 1\]"):
        vmap(tff.softmax, (0, None))(x, 2)


def test_a_class_s_own_vmap_rule_is_used():
    class Batched(Scale):
        @staticmethod
        def vmap(info, in_dims, x, factor):
            return op(x, factor), in_dims[0]

    op, x = define(Batched), randn(3, 4)
    assert_identical(vmap(op, (0, None))(x, 2.0), x * 2)
    assert tff.stats(op).native_calls + tff.stats(op).python_calls == 1


def test_forward_mode_raises_rather_than_drop_the_tangent(case):
    op, x = case[0], randn(4)
    op(x)
    with (
        forward_ad.dual_level(),
        pytest.raises(NotImplementedError, match="'x' has a forward-mode"),
    ):
        op(forward_ad.make_dual(x, x))
    for transformed in (op, grad(lambda x: op(x).sum())):
        with pytest.raises(NotImplementedError, match="'x' has a forward-mode"):
            jvp(transformed, (x,), (x,))


def test_forward_mode_uses_a_jvp():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return affine(x * x, 1.0)

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]

        jvp = backward

    scale, square, x, tangent = define(Scale), define(Square), randn(4), randn(4)
    for op, reference in ((with_factor(scale), with_factor(torch.mul)), (square, torch.square)):
        expected = jvp(reference, (x,), (tangent,))
        torch.testing.assert_close(jvp(op, (x,), (tangent,)), expected)
        with forward_ad.dual_level():
            dual = op(forward_ad.make_dual(x, tangent))
            torch.testing.assert_close(tuple(forward_ad.unpack_dual(dual)), expected)
    hessians = (torch.func.hessian(lambda x, f=f: f(x).sin().sum()) for f in (square, torch.square))
    torch.testing.assert_close(*(hessian(x) for hessian in hessians))


def test_a_tangent_of_a_gradient_is_not_dropped():
    x, grad = leaf(4), randn(4)
    for op, carries in ((define(Exp), True), (with_weight(define(Norm)), False)):
        gradients(op, x)
        out = op(x)
        refusal = pytest.raises(NotImplementedError, match="second derivative")
        with forward_ad.dual_level(), contextlib.nullcontext() if carries else refusal:
            (by_x,) = torch.autograd.grad(out, x, forward_ad.make_dual(grad, grad))
            assert_identical(*forward_ad.unpack_dual(by_x))


class FunctionLog(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(str(func).removesuffix(".default"))
        return func(*args, **(kwargs or {}))


class DispatchLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    __torch_dispatch__ = FunctionLog.__torch_function__


@pytest.mark.parametrize("log", [FunctionLog, DispatchLog])
@pytest.mark.parametrize("make", [differentiable_affine, lambda: define(Scale)])
def test_modes_see_the_op_by_either_entry(log, make):
    op, x = make(), leaf(3)
    for given in (x.detach(), x):
        for entry in (op, packet(op)):
            with log():
                entry(given, 3.0)
            with natively(op), log() as mode:
                out = entry(given, 3.0)
            seen = [name.removesuffix("__forward") for name in mode.names if "aten" not in name]
            assert seen == [str(packet(op))]
            assert_identical(out, x * 3)
    with log():
        assert_identical(torch.autograd.grad(out, x, x), (x * 3,))


def test_a_trace_of_real_tensors_misses_no_launch(case):
    op, reference, _ = case
    graph = make_fx(lambda x: gradients(op, x))(leaf(3, 4))
    x = leaf(3, 4)
    torch.testing.assert_close(graph(x), gradients(reference, x))


def test_subclasses(case):
    class Marked(Tensor):
        pass

    op, reference, _ = case
    first, second = leaf(3, 4), leaf(3, 4)
    for _ in ("cold", "warm"):
        out, by_x = gradients(op, first.as_subclass(Marked))
        assert type(out) is Marked
        torch.testing.assert_close((out, by_x), gradients(reference, first))

    pair = TwoTensor(first.detach(), second.detach()).requires_grad_()
    out, (by_pair,) = gradients(op, pair, grad=pair.detach())
    for x, actual in ((first, (out.a, (by_pair.a,))), (second, (out.b, (by_pair.b,)))):
        torch.testing.assert_close(actual, gradients(reference, x, grad=x.detach()))


def test_selective_checkpointing_can_keep_the_op_s_result():
    op, x = differentiable_affine(), leaf(4)

    def contexts():
        return create_selective_checkpoint_contexts([packet(op).default])

    def checkpointed(x):
        return checkpoint(lambda x: op(x).sin().cos(), x, use_reentrant=False, context_fn=contexts)

    expected = gradients(lambda x: (x * 2).sin().cos(), x)
    torch.testing.assert_close(gradients(checkpointed, x), expected)
    assert tff.stats(op).native_calls + tff.stats(op).python_calls == 3


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_meta_and_fake_tensors_forward_and_backward(kind):
    norm, scale = define(Norm), differentiable_affine()
    with FakeTensorMode() if kind == "fake" else contextlib.nullcontext():
        device = DEVICE if kind == "fake" else "meta"
        x, weight = (torch.empty(s, device=device, requires_grad=True) for s in ((2, 3, 8), 8))
        out = tff.softmax(scale(norm(tff.add(x, weight), weight)))
        grads = torch.autograd.grad(out.sum(), (x, weight))
    assert [t.shape for t in (out, *grads)] == [(2, 3, 8), (2, 3, 8), (8,)]
    assert not any(tff.stats(norm).values())


def test_inference_mode(case):
    op, reference, _ = case
    with torch.inference_mode():
        x = randn(3, 4)
        for _ in ("cold", "warm"):
            out = op(x)
            assert out.is_inference() and not out.requires_grad
            torch.testing.assert_close(out, reference(x))


def test_an_inference_tensor_cannot_be_saved():
    op = define(Norm)
    with torch.inference_mode():
        x = randn(3, 4)
    for _ in ("cold", "warm"):
        with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
            op(x, leaf(4))


def test_negated_views(case):
    op, reference, _ = case
    x = leaf(3, 4)
    gradients(op, x)
    negated = torch._neg_view(randn(3, 4))
    actual, expected = (
        gradients(lambda x, f=f: f(torch._neg_view(x)), x, grad=negated) for f in (op, reference)
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(op(negated), reference(negated))


def test_conjugated_views():
    @define
    def doubled(z: Tensor) -> Tensor:
        return torch.view_as_complex(affine(torch.view_as_real(z)))

    doubled.register_autograd(lambda ctx, grad: doubled(grad))
    z = torch.randn(5, dtype=torch.complex64, device=DEVICE, requires_grad=True)
    check(doubled, z.detach())
    assert_identical(warm_call(doubled, z.detach().conj()), z.conj() * 2)
    for given in (z.detach(), z.detach().conj()):
        actual = gradients(lambda z: doubled(z.conj()), z, grad=given)
        assert_identical(actual, gradients(lambda z: z.conj() * 2, z, grad=given))


@pytest.mark.parametrize("kind", ["formula", "rule", "class"])
def test_autocast_with_float32_parameters(kind):
    op, x, weight = projection(kind), leaf(3, 8, dtype=torch.bfloat16), leaf(5, 8)
    in_autocast = torch.autocast(DEVICE, torch.bfloat16)
    expected = gradients(in_autocast(torch.nn.functional.linear), x, weight)
    assert [t.dtype for t in (expected[0], *expected[1])] == [x.dtype, x.dtype, weight.dtype]
    gradients(in_autocast(op), x, weight)
    for way in (natively(op), DispatchLog()):
        with way:
            torch.testing.assert_close(gradients(in_autocast(op), x, weight), expected)
    check_gradients(op, torch.nn.functional.linear, x.float(), weight)


def test_a_first_call_under_autocast_leaves_a_shared_weight_its_gradient():
    op, x, weight = projection("formula"), randn(3, 8), leaf(5, 8)
    with torch.autocast(DEVICE, torch.bfloat16):
        op(x, weight)
        assert torch.nn.functional.linear(x, weight).requires_grad
