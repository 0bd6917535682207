"""`tff.op` on an autograd.Function class."""

import collections
import dataclasses
import enum

import pytest
import torch
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

import torch_triton_ffi as tff

from functions import Exp, Norm, Scale, norm_reference
from helpers import (
    DEVICE,
    assert_identical,
    check_gradients,
    define,
    falls_back,
    gradients,
    leaf,
    natively,
    packet,
    randn,
    undecorated,
    warm_call,
)
from sample_kernels import affine


def test_intermediates_stay_hidden():
    op, x, weight = define(Norm), leaf(2, 3, 8), leaf(8)
    assert str(packet(op).default._schema).endswith("float eps=1.0000000000000001e-05) -> Tensor")
    expected = norm_reference(x, weight, 0.5)
    for entry in (op, op.apply, packet(op)):
        torch.testing.assert_close(entry(x, weight, 0.5), expected)
        with torch.no_grad():
            torch.testing.assert_close(entry(x, weight, eps=0.5), expected)
    with torch.inference_mode():
        torch.testing.assert_close(warm_call(op, x, weight, 0.5), expected)
    assert op.__wrapped__ is Norm


def test_both_styles_over_changing_shapes_and_layouts():
    norm, scale = define(Norm), define(Scale)
    inputs = [leaf(2, 3, 8), leaf(5, 2, 40), leaf(7, 9), leaf(9, 7).t(), leaf(1, 1, 3), leaf(4)]
    for x in inputs:
        check_gradients(norm, norm_reference, x, leaf(x.shape[-1]))
        check_gradients(scale, torch.mul, x, 3.0)
    x, weight = leaf(9, 4, 130), leaf(130)
    with natively(norm):
        torch.testing.assert_close(*(gradients(f, x, weight) for f in (norm, norm_reference)))
    check_gradients(norm, norm_reference, x.detach(), weight)


def test_gradcheck():
    x, weight = leaf(3, 4, dtype=torch.float64), leaf(4, dtype=torch.float64)
    assert torch.autograd.gradcheck(define(Norm), (x, weight, 0.5))
    assert torch.autograd.gradgradcheck(define(Exp), (x,))


@pytest.mark.parametrize(
    "view",
    [
        lambda x, out: x.t(),
        lambda x, out: x[1:, ::2],
        lambda x, out: out.flatten(),
        lambda x, out: x.narrow(1, 1, 3).detach().T,
        lambda x, out: out[2].expand(3, 6),
        lambda x, out: out.view(torch.int8),
        lambda x, out: (x + 1)[1:],
    ],
)
@pytest.mark.parametrize("layout", [lambda: leaf(5, 6)[1:], lambda: leaf(4, 12)[:, ::2]])
def test_a_saved_view_comes_back_as_it_was(view, layout):
    class SavesView(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor) -> Tensor:
            out = affine(x)
            ctx.save_for_backward(view(x, out))
            return out

        @staticmethod
        def backward(ctx, grad):
            (saved,) = ctx.saved_tensors
            return grad * saved[0].flatten()[-1] + saved.float().sum()

    op, x, grad = define(SavesView), layout(), randn(4, 6)
    saved = view(x.detach(), x.detach().contiguous() * 2)
    factor, offset = saved[0].flatten()[-1], saved.float().sum()
    gradients(op, x)
    with natively(op):
        torch.testing.assert_close(gradients(op, x, grad=grad)[1], (grad * factor + offset,))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.t().contiguous(), lambda t: t.t()):
        torch.testing.assert_close(gradients(op, x, grad=grad)[1], (grad * factor + offset,))


class Rounding(enum.Enum):
    UP = 1


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Options:
    factor: float
    rounding: Rounding


def test_what_a_native_context_can_hold():
    def kept(x):
        numbers = {"size": x.shape, "big": 2**70, "even": x.shape[0] % 2 == 0, 3: [-0.0, None]}
        names = (x.dtype, x.device, torch.channels_last, tl.float16, affine, "a\n'\"")
        return numbers, names, Pair(slice(1, x.shape[0]), Options(1 / x.shape[0], Rounding.UP))

    class Keeps(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor) -> Tensor:
            ctx.kept, ctx.tensor, ctx.unread = kept(x), x + 1, lambda meta: (x.numel(),)
            return affine(x)

        @staticmethod
        def backward(ctx, grad):
            assert ctx.kept == kept(grad)
            return ctx.tensor * ctx.kept[2].second.factor

    op = define(Keeps)
    for size in (4, 5, 6):
        x = leaf(size)
        gradients(op, x)
        with natively(op):
            assert_identical(gradients(op, x)[1], ((x + 1) * (1 / size),))


def keeping_a_closure():
    class KeepsClosure(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor, factor: float) -> Tensor:
            ctx.scale = lambda grad: affine(grad, factor)
            return affine(x, factor)

        @staticmethod
        def backward(ctx, grad):
            return ctx.scale(grad), None

    return define(KeepsClosure)


def test_any_other_object_on_the_context_runs_as_python_and_stays_with_its_call():
    op, x = keeping_a_closure(), leaf(3)
    with falls_back(op, "keeps a function on ctx"), torch.autograd.graph.save_on_cpu():
        outs = [op(x, factor) for factor in (2.0, 3.0, 4.0)]
    with pytest.warns(RuntimeWarning, match="runs as Python.*on ctx"):
        assert [torch.autograd.grad(out.sum(), x)[0][0].item() for out in outs] == [2, 3, 4]
        assert_identical(torch.func.grad(lambda x: op(x, 5.0).sum())(x), torch.full_like(x, 5))
    with pytest.raises(RuntimeError, match="test::KeepsClosure.*compiled graph"):
        torch.compile(lambda x: op(x, 2.0), backend="aot_eager", fullgraph=True)(x)


@pytest.mark.filterwarnings("ignore:.*runs as Python")
def test_a_method_may_use_autograd_itself():
    class Recomputes(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            return torch.func.grad(lambda x: x.sin().sum())(x)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                x = ctx.saved_tensors[0].detach().requires_grad_()
                return torch.autograd.grad(x.cos(), x, grad)

    op, x = define(Recomputes), leaf(4)
    for _ in range(2):
        torch.testing.assert_close(gradients(op, x), gradients(torch.cos, x))


class UsesIntermediate(Exp):
    @staticmethod
    def forward(ctx, x: Tensor) -> Tensor:
        ctx.save_for_backward(x.exp())
        return x.exp()


class Once(Exp):
    backward = staticmethod(once_differentiable(Exp.backward))


class Launches(Exp):
    @staticmethod
    def backward(ctx, grad):
        return affine(grad * ctx.saved_tensors[0], 1.0)


class LaunchesWithIntermediate(UsesIntermediate, Launches):
    pass


@pytest.mark.parametrize(
    "cls, why",
    [
        (UsesIntermediate, "neither an input nor an output"),
        (Once, "no_grad"),
        (Launches, "launches a kernel"),
        (LaunchesWithIntermediate, "launches a kernel"),
    ],
)
def test_a_second_derivative_raises_rather_than_miss_a_term(cls, why):
    op, x = define(cls), leaf(4)
    for _ in ("cold", "warm"):
        (first,) = torch.autograd.grad(op(x).sum(), x, create_graph=True)
        torch.testing.assert_close(first, x.exp())
        with pytest.raises(RuntimeError, match=f"test::{cls.__name__}.*second derivative.*{why}"):
            torch.autograd.grad((first + x).sum(), x)
    first = torch.func.grad(lambda x: op(x).sum())
    torch.testing.assert_close(first(x), x.exp())
    with pytest.raises(RuntimeError, match=f"second derivative.*{why}"):
        torch.func.grad(lambda x: (first(x) + x).sum())(x)


def test_a_backward_may_be_differentiable_through_another_function():
    class Twice(Exp):
        @staticmethod
        def backward(ctx, grad):
            return Scale.apply(grad * ctx.saved_tensors[0], 1.0)

    op, x = define(Twice), leaf(4)
    (first,) = torch.autograd.grad(op(x).sum(), x, create_graph=True)
    torch.testing.assert_close(undecorated(torch.autograd.grad, first.sum(), x), (x.exp(),))


class ReturnsInput(Exp):
    @staticmethod
    def forward(ctx, x: Tensor) -> Tensor:
        return x.view(-1)


class MarksDirty(Exp):
    @staticmethod
    def forward(ctx, x: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        return x


class WritesInput(Exp):
    @staticmethod
    def forward(ctx, x: Tensor) -> Tensor:
        return x.mul_(2).clone()


class SavesNumber(Exp):
    @staticmethod
    def forward(ctx, x: Tensor) -> Tensor:
        ctx.save_for_backward(x, 3)
        return x.clone()


@pytest.mark.parametrize(
    "cls, message",
    [
        (ReturnsInput, "aliases argument 'x'.*clone"),
        (MarksDirty, "mark_dirty.*clone"),
        (WritesInput, "writes to argument 'x'.*clone"),
        (SavesNumber, "argument 1 of ctx.save_for_backward.*attribute"),
    ],
)
def test_a_forward_that_no_op_may_have(cls, message):
    op, x = define(cls), leaf(3)
    before = x.detach().clone()
    for given in (x, x, x.detach()):
        with pytest.raises((RuntimeError, TypeError), match=f"test::{cls.__name__}.*{message}"):
            op(given)
    assert_identical(x, before)


def test_definitions():
    class Bare(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: affine(x))

    with pytest.raises(ValueError, match="test::Bare.*annotation"):
        define(Bare)
    with pytest.raises(ValueError, match=r"test::Exp.*mutates_args=\(\).*clones"):
        define(Exp, mutates_args=["x"])
    with pytest.raises(TypeError, match="test::Function.*define forward"):
        define(torch.autograd.Function)
    op = define(Bare, schema="(Tensor x) -> Tensor")
    with pytest.raises(RuntimeError, match="test::Bare.*no backward"):
        warm_call(op, leaf(3)).sum().backward()
    assert tff.stats(op).traces == 1


@define
class NamesItself(torch.autograd.Function):
    FACTOR = 3.0

    @classmethod
    def scale(cls, x):
        return affine(x, cls.FACTOR)

    @staticmethod
    def forward(ctx, x: Tensor) -> Tensor:
        return affine(x, NamesItself.FACTOR)

    @staticmethod
    def backward(ctx, grad):
        return NamesItself.scale(grad)


def test_a_decorated_class_keeps_its_constants_and_helpers():
    check_gradients(NamesItself, lambda x: x * 3, leaf(4))


def test_device_types_hold_when_a_gradient_is_needed():
    op, x = define(Exp, device_types="cuda"), torch.ones(3, requires_grad=True)
    for given in (x, x, x.detach()):
        with pytest.raises((NotImplementedError, RuntimeError), match="test::Exp"):
            op(given)
    check_gradients(define(Exp, device_types=DEVICE), torch.exp, leaf(3))
