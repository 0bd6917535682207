"""A plain function gets one plan each way, and eager mode's results and gradients bit for bit."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import torch_triton_ffi as tff

from eager import check_step, eager, in_plans, step, warmed
from functions import Exp, Norm, Project, Scale, projection
from helpers import DEVICE, assert_identical, define, leaf, python_frames, randn
from sample_kernels import affine, differentiable_affine

ours = differentiable_affine()
our_class = define(Norm)
launched_norm = tff.launcher(Norm)
apply_norm = Norm.apply


@torch.library.custom_op("test_tapes::scaled", mutates_args=())
def scaled(x: Tensor, factor: float, *, negated: bool = False) -> Tensor:
    return affine(x, -factor if negated else factor)


def _set_up_scaled(ctx, inputs, keyword_only_inputs, output):
    ctx.factor, ctx.negated = inputs[1], keyword_only_inputs["negated"]


scaled.register_fake(lambda x, factor, *, negated=False: torch.empty_like(x))
scaled.register_autograd(
    lambda ctx, grad: (scaled(grad, ctx.factor, negated=ctx.negated), None),
    setup_context=_set_up_scaled,
)


@torch.library.custom_op("test_tapes::sine", mutates_args=())
def sine(x: Tensor) -> Tensor:
    return x.sin()


sine.register_fake(torch.empty_like)
sine.register_autograd(
    lambda ctx, grad: grad * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class Nested(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return Scale.apply(x, 2.0) * weight, x.argmax(-1), 7

    @staticmethod
    def backward(ctx, grad, *_):
        return Scale.apply(grad, 2.0) * ctx.weight, None


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class Reversed(torch.autograd.Function):
    """It returns its input, and still has a gradient of its own."""

    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def wrapped_norm(x, w):
    return Norm.apply(x.reshape(-1, x.shape[-1]), w).reshape(x.shape)


def writes_temporaries(x, w):
    y = x * w
    y.add_(1).mul_(w)
    y[0] = w
    y[:, 1:].mul_(3)
    return y.relu_()


def fills_a_constant(x, w):
    out = torch.zeros_like(x)
    early = out[1]
    out[0] = x[1] * w
    out[1:].copy_(x[:-1])
    return out.sum(0) + early


def partly_without_grad(x, w):
    with torch.no_grad():
        scale = (x * w).abs().amax(-1, keepdim=True)
    return x / scale + x.detach() * w


def attention(x, w):
    heads = (x * w).unsqueeze(0)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


FUNCTIONS = {
    "a wrapped Function": wrapped_norm,
    "an alias of apply": lambda x, w: apply_norm(*(x, w, 1e-3)) + x,
    "a launcher of a Function": lambda x, w: launched_norm(x.tanh(), w),
    "a Function with setup_context": lambda x, w: Scale.apply(x * w, 3.0),
    "a Function that saves its output": lambda x, w: Exp.apply(x) * w,
    "nested Functions": lambda x, w: Nested.apply(x, w.detach()),
    "a Function that writes": lambda x, w: DoubleInPlace.apply(x + w),
    "a Function that returns its input": lambda x, w: Reversed.apply(x) * w,
    "our op": lambda x, w: ours(x * w, 3.0).sin(),
    "our op from a class": lambda x, w: our_class(x, w) * x,
    "built-in ops": lambda x, w: tff.swiglu(tff.rms_norm(x, w), tff.softmax(tff.add(x, x))),
    "a custom op that launches": lambda x, w: scaled(x * w, 3, negated=True),
    "a custom op of torch calls": lambda x, w: sine(x * w),
    "matmuls": lambda x, w: F.linear(x, x[0] * w) @ x + x @ w[:, None],
    "numbers from sizes": lambda x, w: (x * w / x.shape[0] ** 0.5 - 1 / x.shape[1]).mean(1),
    "norms and losses": lambda x, w: F.layer_norm(x, w.shape, w).log_softmax(-1).logsumexp(0),
    "pieces": lambda x, w: torch.cat([(x * w).flip(0), *x.chunk(2)]).transpose(0, 1)[1:, ::2],
    "indices": lambda x, w: (x * w)[[0, 1]].gather(2, x[:2].detach().argsort(-1)),
    "dropout": lambda x, w: F.dropout(x, 0.5) * w + torch.randn_like(x),
    "attention": attention,
    "writes to temporaries": writes_temporaries,
    "writes to a constant": fills_a_constant,
    "parts without a gradient": partly_without_grad,
    "unused work": lambda x, w: [(x * w).exp(), x.cos()][1],
    "several results": lambda x, w: {"a": x * w, "b": (x.sin(), x > 0, None), "c": x.detach()},
    "an argument as a result": lambda x, w: (x, w.exp()),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_both_passes_are_native_for_other_sizes_too(name):
    launcher = warmed(FUNCTIONS[name], leaf(4, 3, 8), leaf(8))
    nodes = 2 if name == "several results" else 1
    check_step(launcher, leaf(4, 3, 8), leaf(8), nodes=nodes)
    for rows in (6, 10):
        x, w = leaf(rows, 5, 16), leaf(16)
        for _ in range(2):
            assert_identical(step(launcher, (x, w)), step(eager(FUNCTIONS[name]), (x, w)))
        check_step(launcher, x, w, nodes=nodes)


@pytest.mark.parametrize("name", ["a wrapped Function", "matmuls", "numbers from sizes", "our op"])
def test_one_plan_each_way_serves_many_sizes(name):
    launcher = warmed(FUNCTIONS[name], leaf(4, 3, 8), leaf(8))
    for shape in ((5, 7), (9, 2), (6, 11)):
        check_step(launcher, leaf(*shape, 8), leaf(8))


def test_a_warm_step_runs_no_python():
    launcher, x, w = warmed(wrapped_norm, leaf(4, 3, 8), leaf(8)), leaf(4, 3, 8), leaf(8)
    grad, engine = randn(4, 3, 8), torch.autograd.Variable._execution_engine

    def run():
        engine.run_backward((launcher(x, w),), (grad,), False, False, (), True, True)

    assert python_frames(run) == []
    assert launcher(x, w).grad_fn.name() == "wrapped_normBackward"


@pytest.mark.parametrize("frozen", [0, 1])
def test_frozen_arguments(frozen):
    args = [leaf(4, 3, 8), leaf(8)]
    launcher = warmed(FUNCTIONS["matmuls"], *args)
    args[frozen].requires_grad_(False)
    for _ in range(2):
        step(launcher, args)
    check_step(launcher, *args)


def test_a_float_that_changes():
    def fn(x, scale):
        return (x * scale).sin() / scale + Scale.apply(x, scale)

    launcher = warmed(fn, leaf(5), 2.0)
    for _ in range(2):
        step(launcher, (leaf(5), 3.0))
    for scale in (0.25, 7.5):
        check_step(launcher, leaf(5), scale)


@pytest.mark.parametrize("kind", ["plain", "rule", "class"])
@pytest.mark.parametrize("is_leaf", [True, False])
def test_autocast(kind, is_leaf):
    project = projection(kind)

    def fn(x, w):
        return F.linear(x, w).softmax(-1) + F.linear(x, w * 2) + Project.apply(x, w) + project(x, w)

    def under_autocast(function):
        def call(x, w):
            with torch.autocast(DEVICE, torch.bfloat16):
                return function(x if is_leaf else x * 1, w)

        return call

    launcher, args = tff.launcher(fn, strict=True), (leaf(4, 8), leaf(6, 8))
    expected = step(under_autocast(eager(fn)), args)
    for _ in range(2):
        step(under_autocast(launcher), args)
    with in_plans(launcher):
        assert_identical(step(under_autocast(launcher), args), expected)


def test_a_module_whose_weights_are_updated_replaced_and_frozen():
    layers = torch.nn.Linear(8, 16), torch.nn.LayerNorm(16), torch.nn.GELU(), torch.nn.Linear(16, 4)
    model = torch.nn.Sequential(*layers).to(DEVICE)
    launcher = warmed(model, randn(5, 8), parameters=list(model.parameters()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    launcher(randn(5, 8)).sum().backward()
    optimizer.step()
    model[0].bias.data = randn(16)
    check_step(launcher, randn(7, 8), parameters=list(model.parameters()))
    for change in (
        lambda: setattr(model[3], "weight", torch.nn.Parameter(randn(4, 16))),
        lambda: model[0].requires_grad_(False),
    ):
        change()
        for _ in range(2):
            step(launcher, (randn(5, 8),), list(model.parameters()))
        check_step(launcher, randn(5, 8), parameters=list(model.parameters()))


def test_batch_norm_updates_its_statistics_once_a_call():
    model, twin = (torch.nn.BatchNorm1d(8).to(DEVICE) for _ in range(2))
    launcher = tff.launcher(model, strict=True)
    for count in range(4):
        x = leaf(5, 8)
        expected = step(twin, (x,), list(twin.parameters()))
        assert_identical(step(launcher, (x,), list(model.parameters())), expected)
        assert_identical(model.state_dict(), twin.state_dict())
        assert model.num_batches_tracked == count + 1
    assert tff.stats(launcher).native_calls == 5
