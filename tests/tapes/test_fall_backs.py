"""Where no backward can be derived, autograd makes its usual nodes and the answer is the same."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_triton_ffi as tff

from eager import step
from helpers import assert_identical, falls_back, leaf, natively, randn


class ReadsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * grad.max().item()


def test_a_backward_with_no_plan_gives_the_graph_back_to_autograd():
    def fn(x):
        return ReadsItsGradient.apply(x.sin()).cos()

    launcher, x = tff.launcher(fn), leaf(5)
    with pytest.warns(tff.FallbackWarning, match="reads a tensor's data"):
        for _ in range(5):
            assert_identical(step(launcher, (x,)), step(fn, (x,)))
    assert launcher(x).grad_fn.name() == "CosBackward0"


kept = {}


def hooks_an_inner_tensor(x):
    y = x.sin()
    y.register_hook(lambda grad: grad * 2)
    return y.cos()


def keeps_an_inner_tensor(x):
    kept["y"] = x.sin()
    return kept["y"].cos()


def uses_a_view_from_no_grad(x):
    with torch.no_grad():
        view = x[1:]
    return view * x[:-1]


def defines_its_function(x):
    y = x.detach().exp()

    class Local(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * y

    return Local.apply(x)


def sets_hooks(x):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
        return x.sin()


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (hooks_an_inner_tensor, "register_hook"),
        (keeps_an_inner_tensor, "leaves a tensor in `kept"),
        (uses_a_view_from_no_grad, "history a trace cannot follow"),
        (defines_its_function, "history a trace cannot follow"),
        (sets_hooks, "saved-tensor hooks"),
        (lambda x: checkpoint(torch.sin, x, use_reentrant=False), "calls checkpoint"),
        (lambda x: x * torch.ones_like(x, requires_grad=True), "history a trace cannot follow"),
    ],
)
def test_what_a_tape_cannot_hold_runs_as_python(fn, reason):
    launcher = tff.launcher(fn)
    with falls_back(launcher, reason):
        for _ in range(3):
            x = leaf(5)
            assert_identical(step(launcher, (x,)), step(fn, (x,)))
    assert type(kept.get("y", x)) is torch.Tensor


def test_a_write_that_gives_an_outside_tensor_a_history_runs_as_python():
    total = randn(5)

    def fn(x):
        total.add_(x)

    launcher, x = tff.launcher(fn), leaf(5)
    with falls_back(launcher, ""):
        for _ in range(3):
            launcher(x)
    assert torch.autograd.grad(total.sum(), x)[0].tolist() == [3] * 5


class FusedWeightGradient(torch.autograd.Function):
    """It accumulates into the weight's `main_grad` if there is one, as Megatron's layers do."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        if hasattr(weight, "main_grad"):
            weight.main_grad += grad * x
            return grad * weight, None
        return grad * weight, grad * x


def test_a_backward_gets_the_saved_argument_itself():
    run = tff.launcher(lambda x, weight: FusedWeightGradient.apply(x.sin(), weight) + 1)
    x, weight = leaf(4), torch.nn.Parameter(randn(4))
    with pytest.warns(tff.FallbackWarning, match="main_grad"):
        for _ in range(5):
            weight.main_grad = torch.zeros_like(weight)
            run(x, weight).sum().backward()
            assert weight.grad is None
            assert_identical(weight.main_grad, x.detach().sin())


def test_a_write_through_a_view_of_a_saved_tensor_raises():
    def fn(x, weight, buffer):
        product = x * weight
        buffer.add_(1)
        return product

    run, weight = tff.launcher(fn), randn(4)

    def check_separate_buffer():
        x, buffer = leaf(4), torch.zeros_like(weight)
        run(x, weight, buffer).sum().backward()
        assert_identical((x.grad, buffer), (weight, torch.ones_like(weight)))

    for _ in range(3):
        check_separate_buffer()
    with falls_back(run, "may be a view of a tensor that autograd has saved"):
        for view in (weight[:], weight.detach(), weight[:]):
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                run(leaf(4), weight, view).sum().backward()
    with natively(run):
        check_separate_buffer()
