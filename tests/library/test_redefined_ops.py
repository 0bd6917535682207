"""An op that a plan calls is defined again, or its library is destroyed."""

import gc

import pytest
import torch
from torch import Tensor

import torch_triton_ffi as tff

from helpers import assert_identical, check, define, gradients, leaf, natively, randn, warm_call
from sample_kernels import affine

NAME = "redefined::inner"


def doubled(x: Tensor) -> Tensor:
    return x * 2


def scaled(x: Tensor, factor: float = 5.0) -> Tensor:
    return x * factor


def scaled_more(x: Tensor, factor: float = 7.0) -> Tensor:
    return x * factor


def shortened(x: Tensor, factor: float = 7.0) -> Tensor:
    return x[1:] * factor


def as_custom_op(fn):
    torch.library.custom_op(NAME, fn, mutates_args=()).register_fake(fn)


def as_our_op(fn):
    tff.op(NAME, fn, mutates_args=())


@pytest.fixture(autouse=True)
def _no_inner_op():
    yield
    if defined := torch._library.custom_ops.OPDEFS.pop(NAME, None):
        defined._lib._destroy()


def outer_function(x: Tensor) -> Tensor:
    return affine(torch.ops.redefined.inner(x))


@pytest.mark.parametrize("wrap", [tff.launcher, define])
@pytest.mark.parametrize(
    "ways", [(as_custom_op, as_custom_op), (as_our_op, as_custom_op), (as_custom_op, as_our_op)]
)
def test_a_plan_follows_a_new_schema_default_or_shape(wrap, ways):
    outer, x = wrap(outer_function), randn(4)
    for turn, fn in enumerate((doubled, scaled, scaled_more, shortened, doubled)):
        ways[turn % 2](fn)
        assert_identical(outer(x), fn(x) * 2)
        assert_identical(warm_call(outer, x), fn(x) * 2)


def test_a_plan_never_takes_a_default_from_the_first_definition():
    """The dispatcher keeps handing modes the first overload that they saw, so this name is new."""
    outer, x = tff.launcher(lambda x: affine(torch.ops.redefined.fresh(x))), randn(4)
    for fn in (scaled, scaled_more):
        torch.library.custom_op("redefined::fresh", fn, mutates_args=()).register_fake(fn)
        assert_identical(warm_call(outer, x), fn(x) * 2)


@pytest.mark.parametrize("overload", ["", ".named"])
def test_a_library_that_is_destroyed_or_collected(overload):
    def library_with(schema, fn):
        library = torch.library.Library("collected", "FRAGMENT")
        library.define(f"inner{overload}{schema} -> Tensor")
        library.impl(f"inner{overload}", fn, "CompositeExplicitAutograd")
        return library

    outer, x = tff.launcher(lambda x: affine(torch.ops.collected.inner(x))), randn(4)
    library = library_with("(Tensor x)", doubled)
    assert_identical(check(outer, x), x * 4)
    library._destroy()
    with pytest.raises(AttributeError, match="inner"):
        outer(x)
    library = library_with("(Tensor x, float factor=5.0)", scaled)
    assert_identical(check(outer, x), x * 10)
    del library
    gc.collect()
    with pytest.raises((AttributeError, RuntimeError), match="inner"):
        outer(x)


@pytest.mark.parametrize("wrap", [tff.launcher, define])
def test_a_backward_s_plan_follows_a_change_made_after_the_forward(wrap):
    class Outer(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor) -> Tensor:
            return affine(x)

        @staticmethod
        def backward(ctx, grad):
            return torch.ops.redefined.inner(grad)

    outer, x, grad = wrap(Outer), leaf(4), randn(4)
    as_custom_op(doubled)
    gradients(outer, x, grad=grad)
    with natively(outer):
        gradients(outer, x, grad=grad)
        out = outer(x)
    as_custom_op(scaled)
    assert_identical(torch.autograd.grad(out, x, grad), (grad * 5,))


def test_an_unrelated_op_costs_no_plan():
    outer, x = tff.launcher(affine), randn(4)
    outer(x)
    for fn in (doubled, scaled):
        torch.library.custom_op("redefined::unrelated", fn, mutates_args=())
        with natively(outer):
            outer(x)
