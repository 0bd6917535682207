"""`tff.launcher` on an autograd.Function, beside that class's own `apply`."""

import contextlib

import pytest
import torch
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

import torch_triton_ffi as tff

from functions import Exp, Norm, Scale, norm_reference
from helpers import (
    assert_identical,
    check_gradients,
    falls_back,
    gradients,
    leaf,
    natively,
    python_frames,
    randn,
    undecorated,
)
from sample_kernels import affine, launch_affine


def test_both_styles_keywords_and_defaults(each_back_end):
    norm, scale = tff.launcher(Norm), tff.launcher(Scale.apply)
    for x in (leaf(2, 3, 8), leaf(9, 7).t()):
        check_gradients(norm, norm_reference, x, leaf(x.shape[-1]))
        check_gradients(scale.apply, torch.mul, x, 3.0)
    x, weight = leaf(3, 8), leaf(8)
    assert_identical(norm(x, eps=0.5, weight=weight), norm(x, weight, 0.5))
    assert norm(x, weight).grad_fn.name() == "NormBackward"
    with pytest.raises(TypeError, match="Norm.*weight"):
        norm(x, eps=0.5)
    assert tff.explain(norm, x, weight).count("The backward of Norm runs natively") == 2


def test_forward_and_backward_run_no_python():
    norm, x, weight, grad = tff.launcher(Norm), leaf(4, 8), leaf(8), randn(4, 8)
    norm(x, weight).backward(grad)
    ours = python_frames(lambda: norm(x, weight).backward(grad))
    assert ours == python_frames(lambda: (x * weight).backward(grad))


class Overwrites(Function):
    """As much of Liger does: results and gradients take the memory of what was given."""

    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(y.view(-1))
        return launch_affine(x, x, 2.0, y).t().t(), None, x.numel()

    @staticmethod
    def backward(ctx, grad, *_):
        by_y = launch_affine(grad, ctx.saved_tensors[0], 1.0).view(grad.shape)
        return launch_affine(grad, grad, 2.0), by_y


class ReturnsInputs(Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.mark_non_differentiable(y)
        ctx.set_materialize_grads(False)
        return x, y, [affine(x)], "text"

    @staticmethod
    def backward(ctx, grad, *others):
        assert others == (None,) * 3
        return grad * 3, None


class Dirty(Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return (launch_affine(x, x, 2.0),)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


class KeepsAttributes(Function):
    @staticmethod
    def forward(ctx, x, y):
        out = x * y
        ctx.y, ctx.out, ctx.flags = y, out, ctx.needs_input_grad
        ctx.save_for_backward(x.view(-1))
        y.add_(1)
        return (out,)

    @staticmethod
    def backward(ctx, grad):
        ctx.scratch = grad * ctx.y + ctx.saved_tensors[0].requires_grad
        return ctx.scratch + ctx.out, grad * ctx.flags[1]


def _describe(value):
    if isinstance(value, list | tuple):
        return list(map(_describe, value))
    if isinstance(value, torch.Tensor):
        return value.tolist(), value.requires_grad, value.is_leaf, value._version
    return value


def _history(apply, needs, mode):
    torch.manual_seed(0)
    leaves = [randn(3, 4, requires_grad=need) for need in needs]
    inputs, grad = [tensor * 1 for tensor in leaves], randn(3, 4)
    with mode():
        results = apply(*inputs)
    facts = [_describe(results), [result is given for result in results for given in inputs]]
    if results[0].grad_fn:
        results[0].backward(grad)
    return facts, _describe([inputs, grad, [tensor.grad for tensor in leaves]])


@pytest.mark.parametrize("cls", [Overwrites, ReturnsInputs, Dirty, KeepsAttributes])
def test_it_does_what_apply_does(cls):
    launcher = tff.launcher(cls)
    for needs in ((True, True), (True, False), (False, False)):
        for mode in (torch.enable_grad, torch.no_grad):
            expected = undecorated(_history, cls.apply, needs, mode)
            assert _history(launcher, needs, mode) == expected
            with natively(launcher):
                assert _history(launcher, needs, mode) == expected


def test_it_refuses_what_apply_refuses():
    for _ in ("cold", "warm"):
        for written in (leaf(3), leaf(4)[1:]):
            with pytest.raises(RuntimeError, match="leaf Variable.*in-place"):
                DIRTY(written, None)
        with pytest.raises(RuntimeError, match="view.*custom Function"):
            RETURNS_INPUTS(leaf(3) * 1, randn(3))[0].mul_(2)
        x = leaf(2, 3, 8) * 1
        out = NORM(x, leaf(8))
        x.mul_(2)
        with pytest.raises(RuntimeError, match="modified"):
            out.sum().backward()


DIRTY, RETURNS_INPUTS, NORM = map(tff.launcher, (Dirty, ReturnsInputs, Norm))


def test_second_derivatives_forward_mode_and_checkpointing():
    x = leaf(3, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(tff.launcher(Exp), (x,))
    scale, x = tff.launcher(Scale), leaf(3)
    with torch.autograd.forward_ad.dual_level():
        dual = scale(torch.autograd.forward_ad.make_dual(x, x), 3.0)
        assert_identical(torch.autograd.forward_ad.unpack_dual(dual).tangent, x * 3)
    args = leaf(2, 3, 8), leaf(8)
    for way in (contextlib.nullcontext(), natively(NORM)):
        with way:
            actual = gradients(lambda *args: checkpoint(NORM, *args, use_reentrant=False), *args)
        torch.testing.assert_close(actual, gradients(norm_reference, *args))


@pytest.mark.filterwarnings("ignore:.*runs as Python")
def test_checkpointing_may_recompute_by_the_other_route():
    class SavesTwice(Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            ctx.out = a * b + 0 * a.sum().item()
            return ctx.out

        @staticmethod
        def backward(ctx, grad):
            a, b = ctx.saved_tensors
            return grad * b, grad * a

    launcher, x = tff.launcher(SavesTwice), leaf(3)
    actual = gradients(
        lambda x: checkpoint(lambda x: launcher(x, x).sin(), x, use_reentrant=False), x
    )
    torch.testing.assert_close(actual, gradients(lambda x: (x * x).sin(), x))


def test_an_output_that_is_an_attribute_is_neither_checked_nor_freed():
    class Keeps(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.out = x.exp()
            return ctx.out

        @staticmethod
        def backward(ctx, grad):
            ctx.unread = grad
            return grad * ctx.out

    launcher, x = tff.launcher(Keeps), leaf(3, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(launcher, (x,))
    with natively(launcher):
        out = launcher(x)
    out.detach().add_(1)
    for _ in range(2):
        assert_identical(torch.autograd.grad(out, x, torch.ones_like(x)), (x.exp() + 1,))


def test_a_dict_on_ctx_stays_the_caller_s():
    class Reports(Function):
        @staticmethod
        def forward(ctx, x, shared):
            ctx.shared = shared
            return affine(x)

        @staticmethod
        def backward(ctx, grad):
            ctx.shared["seen"] = True
            return grad * ctx.shared["scale"], None

    launcher, x = tff.launcher(Reports), leaf(1)
    with falls_back(launcher, "keeps a dict on ctx"):
        for _ in range(3):
            out = launcher(x, shared := {"scale": 1.0})
            shared["scale"] = 5.0
            assert torch.autograd.grad(out, x)[0].item() == 5 and shared["seen"]


def test_a_graph_that_the_forward_builds_is_kept():
    class Inner(Function):
        @staticmethod
        def forward(ctx, x):
            with torch.enable_grad():
                ctx.save_for_backward(x, out := x.sin())
            return out.detach()

        @staticmethod
        def backward(ctx, grad):
            return torch.autograd.grad(ctx.saved_tensors[1], ctx.saved_tensors[0], grad)

    launcher, x = tff.launcher(Inner), leaf(3)
    with falls_back(launcher, "autograd records"):
        for _ in range(2):
            assert_identical(gradients(launcher, x), gradients(torch.sin, x))


def test_a_forward_that_falls_back_warns_once_and_becomes_apply():
    class Reads(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.factor = x.max().item()
            return affine(x, ctx.factor)

        @staticmethod
        def backward(ctx, grad):
            return affine(grad, ctx.factor)

    launcher = tff.launcher(Reads)
    with falls_back(launcher, "reads a tensor's data"):
        for x in (leaf(3), leaf(3), leaf(3)):
            assert_identical(gradients(launcher, x), gradients(torch.mul, x, x.max().item()))


def test_a_backward_that_falls_back_beside_a_native_forward():
    class Reads(Exp):
        @staticmethod
        def backward(ctx, grad):
            return affine(grad, grad.max().item())

    launcher, x = tff.launcher(Reads), leaf(3)
    with pytest.warns(RuntimeWarning, match="the backward of Reads runs as Python"):
        for value in (2.0, 3.0, 4.0):
            (by_x,) = gradients(launcher, x, grad=torch.full_like(x, value))[1]
            assert by_x.tolist() == [value**2] * 3
    assert tff.stats(launcher).native_calls == 2


def test_a_backward_that_changes_ctx_runs_once():
    class Counts(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.runs = [0]
            return affine(x)

        @staticmethod
        def backward(ctx, grad):
            ctx.runs[0] += 1
            return grad * ctx.runs[0]

    launcher, x = tff.launcher(Counts), leaf(3)
    for _ in ("cold", "warm"):
        out = launcher(x).sum()
        assert torch.autograd.grad(out, x, retain_graph=True)[0].tolist() == [1] * 3
        with pytest.raises(RuntimeError, match="Counts.*changes its ctx"):
            out.backward()


@pytest.mark.parametrize("has", [hasattr, lambda ctx, name: hasattr(ctx, name)])
def test_a_backward_that_looks_for_an_attribute_and_then_adds_it_runs_once(has):
    class Remembers(Exp):
        @staticmethod
        def backward(ctx, grad):
            factor = 2 if has(ctx, "has_run") else 1
            ctx.has_run = True
            return grad * factor

    launcher, x = tff.launcher(Remembers), leaf(3)
    for _ in ("cold", "warm"):
        out = launcher(x).sum()
        assert torch.autograd.grad(out, x, retain_graph=True)[0].tolist() == [1] * 3
        with pytest.raises(RuntimeError, match="Remembers.*changes its ctx"):
            out.backward()


def test_a_backward_that_adds_what_another_branch_looks_for_runs_once():
    class Branches(Exp):
        @staticmethod
        def backward(ctx, grad):
            if grad.stride(0) == 0:
                ctx.factor = 2
                return grad * 1
            return grad * getattr(ctx, "factor", 1)

    launcher, x = tff.launcher(Branches), leaf(3)
    out = launcher(x)
    torch.autograd.grad(out.sum(), x, retain_graph=True)
    with pytest.raises(RuntimeError, match="Branches.*changes its ctx"):
        out.backward(torch.ones_like(x))


def test_an_attribute_that_a_backward_adds_without_looking_for_it_is_no_change():
    class Notes(Exp):
        @staticmethod
        def backward(ctx, grad):
            ctx.scratch = grad * 3
            return ctx.scratch

    launcher, x = tff.launcher(Notes), leaf(3)
    for _ in ("cold", "warm"):
        out = launcher(x).sum()
        for _ in range(2):
            assert torch.autograd.grad(out, x, retain_graph=True)[0].tolist() == [3] * 3


@tff.launcher
class NamesItself(Function):
    FACTOR = 3.0
    forward = staticmethod(lambda ctx, *args: args[0] * NamesItself.FACTOR)
    backward = staticmethod(lambda ctx, grad: grad * NamesItself.FACTOR)


def test_as_a_decorator():
    check_gradients(NamesItself.apply, lambda x: x * 3, leaf(4))


@pytest.mark.parametrize("cls", [Exp, pytest.param(Norm, marks=pytest.mark.gpu)])
def test_compile_and_compiled_autograd(cls):
    launcher = tff.launcher(cls)
    args = (leaf(4),) if cls is Exp else (leaf(2, 3, 8), leaf(8))
    expected = gradients(launcher, *args)
    for fn in (lambda *args: launcher(*args), lambda *args: launcher.apply(*args)):
        torch.compiler.reset()
        compiled = torch.compile(fn, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(gradients(compiled, *args), expected)
    assert tff.stats(launcher).native_calls == 0
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        torch.testing.assert_close(gradients(launcher, *args), expected)
