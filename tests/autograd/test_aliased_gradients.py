"""Backward formulas that write, when their arguments share memory.

tests/autograd/test_generated_backward.py tries many more of these.
"""

import contextlib

import pytest
import torch
from torch import Tensor
from torch.autograd import Function
from torch.utils.flop_counter import FlopCounterMode

from helpers import DEVICE, assert_identical, define, gradients, leaf, natively, randn


def full(value, **options):
    return torch.full((4,), value, device=DEVICE, **options)


class Product(Function):
    @staticmethod
    def forward(ctx, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a.view(2, -1), b.view(2, -1))
        return a * b

    @staticmethod
    def backward(ctx, grad):
        a, b = (saved.view(-1) for saved in ctx.saved_tensors)
        return b.mul_(grad), a.mul_(grad)


def product_with_formula():
    def product(a: Tensor, b: Tensor) -> Tensor:
        return a * b

    op = define(product)
    op.register_autograd(
        Product.backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
    )
    return op


@pytest.mark.parametrize("make", [lambda: define(Product), product_with_formula])
@pytest.mark.parametrize("second", [lambda y: y, lambda y: y[:]], ids=["same", "view"])
@pytest.mark.parametrize("route", ["native", "create_graph", "compiled"])
def test_each_saved_argument_has_its_own_copy(make, second, route):
    op, y = make(), full(3.0, requires_grad=True)

    def model(y):
        return op(y, second(y))

    if route == "compiled":
        model = torch.compile(model, fullgraph=True, backend="aot_eager")
    for way in (
        contextlib.nullcontext(),
        natively(op) if route == "native" else torch.enable_grad(),
    ):
        with way:
            found = torch.autograd.grad(
                model(y), y, full(2.0), create_graph=route == "create_graph"
            )
        assert_identical((found[0], y), (full(12.0), full(3.0)))


def test_a_tensor_that_is_saved_twice_has_two_copies():
    @define
    class Square(Function):
        @staticmethod
        def forward(ctx, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            ctx.again = x
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return ctx.saved_tensors[0].mul_(grad) + ctx.again.mul_(grad)

    for _ in range(2):
        _, found = gradients(Square, full(3.0, requires_grad=True), grad=full(2.0))
        assert_identical(found, (full(12.0),))


def test_a_saved_detach_belongs_to_the_argument_that_it_was_taken_from():
    @define
    class Detaches(Function):
        @staticmethod
        def forward(ctx, a: Tensor, b: Tensor) -> Tensor:
            ctx.save_for_backward(a, b.detach())
            return a * b

        backward = staticmethod(Product.backward)

    y = full(3.0, requires_grad=True)
    for way in (contextlib.nullcontext(), natively(Detaches)):
        with way:
            assert_identical(torch.autograd.grad(Detaches(y, y[:]), y, full(2.0)), (full(12.0),))


def test_views_that_the_forward_took_still_alias_their_base():
    @define
    class Halves(Function):
        @staticmethod
        def forward(ctx, x: Tensor) -> Tensor:
            slope = x * 2
            ctx.save_for_backward(slope[:2], slope, slope[2:])
            return x * x

        @staticmethod
        def backward(ctx, grad):
            low, slope, high = ctx.saved_tensors
            low.mul_(grad[:2]), high.mul_(grad[2:])
            return slope

    x, grad = leaf(4), randn(4)
    for _ in range(2):
        assert_identical(gradients(Halves, x, grad=grad)[1], (x * 2 * grad,))


@pytest.mark.parametrize("way", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)])
def test_a_write_is_blamed_only_on_the_argument_that_it_went_through(way):
    """Writing `weight`, which needs no gradient, would be refused as a lost update."""

    def scale(x: Tensor, weight: Tensor) -> Tensor:
        return x * weight

    op = define(scale)
    op.register_autograd(
        lambda ctx, grad: (grad.mul_(ctx.saved_tensors[0]), None),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
    )
    x, weight = leaf(4), full(3.0)
    for grad in (weight, weight, full(2.0)):
        with way():
            assert_identical(gradients(op, x, weight, grad=grad)[1], (grad * 3,))
    assert_identical(weight, full(3.0))
