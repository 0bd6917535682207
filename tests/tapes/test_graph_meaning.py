"""The node of a plain function acts, towards the caller, as eager mode's many nodes would."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_triton_ffi as tff

from eager import check_step, eager, warmed
from functions import Exp, block
from helpers import assert_identical, leaf, natively


def same_in_both(fn, scenario, *shapes, warm_ups=2):
    """Runs `scenario(function, *leaves)` in eager mode, and with a warm launcher."""
    launcher, args = tff.launcher(fn, strict=True), [leaf(*shape) for shape in shapes]

    def run(function):
        return scenario(function, *(arg.detach().clone().requires_grad_() for arg in args))

    expected = run(eager(fn))
    for _ in range(warm_ups):
        assert_identical(run(launcher), expected)
    with natively(launcher):
        assert_identical(run(launcher), expected)


def test_results_that_do_not_depend_on_each_other_have_separate_backwards():
    def scenario(fn, x, y):
        first, second = fn(x, y)
        first.sum().backward()
        untouched = y.grad is None
        first.detach().zero_()  # Only the backward that has run needed this.
        second.sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            second.sum().backward()
        return untouched, x.grad, y.grad

    same_in_both(lambda x, y: (x.exp(), y.sin()), scenario, (5,), (4,))


def test_an_unused_argument_gets_no_edge():
    def scenario(fn, x, y):
        fn(x, Exp.apply(y)).sum().backward()
        return x.grad, y.grad is None

    same_in_both(lambda x, y: [y.sin(), x.cos()][1], scenario, (5,), (4,))


def test_only_the_gradients_that_are_asked_for():
    def scenario(fn, x, w):
        out = fn(x, w).sum()
        return [torch.autograd.grad(out, each, retain_graph=True) for each in (x, w, (x, w))]

    same_in_both(block, scenario, (4, 8), (8,))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: (y := x * w, block(y, w)),
        lambda x, w: (y := (h := x.sin()) * w, z := y.exp() * h, (z * y).sum(0) + h),
    ],
)
def test_a_hook_on_a_result_that_is_used_inside_sees_its_whole_gradient(fn):
    def scenario(fn, x, w):
        first, *others = fn(x, w)
        first.retain_grad()
        first.register_hook(lambda grad: grad * 2)
        sum(other.sum() for other in others).backward()
        return first.grad, x.grad, w.grad

    launcher, x, w = tff.launcher(fn, strict=True), leaf(4, 8), leaf(8)
    copies = lambda: (t.detach().clone().requires_grad_() for t in (x, w))  # noqa: E731
    expected = scenario(eager(fn), *copies())
    for _ in range(2):
        scenario(launcher, *copies())
    with natively(launcher):
        torch.testing.assert_close(scenario(launcher, *copies()), expected)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: ((y := x * 2)[1:], y[:2]),
        lambda x: ((y := x * 2).t(), y),
        lambda x: (x[1:], x * 3),
        lambda x: ((x * 2).view(-1), x.detach().cos()),
    ],
)
def test_writing_a_result_that_is_a_view(fn):
    def scenario(fn, source):
        x = source * 1
        first, second = fn(x)
        first.mul_(3)
        (first.sum() + (second * second).sum() + x.sum()).backward()
        return first, second, source.grad

    def guarded(fn, source):
        try:
            return scenario(fn, source)
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            return None

    same_in_both(fn, guarded, (4, 3))


def test_the_pieces_of_a_split_may_not_be_written():
    launcher = warmed(lambda x: (x * 2).chunk(2), leaf(4, 3))
    check_step(launcher, leaf(4, 3))
    with natively(launcher), pytest.raises(RuntimeError, match="is a view and is being modified"):
        launcher(leaf(4, 3))[0].mul_(2)


def test_two_gradients_never_share_memory():
    def scenario(fn, x, y):
        for _ in range(2):
            (fn(x, y) * 2).sum().backward()
        return x.grad, y.grad

    same_in_both(lambda x, y: (x + y.view(2, 3)) * 3, scenario, (2, 3), (6,))


@pytest.mark.parametrize("written", ["argument", "result"])
def test_a_saved_tensor_that_is_written_later_raises(written):
    launcher, x, w = warmed(block, leaf(4, 8), leaf(8)), leaf(4, 8), leaf(8)
    with natively(launcher):
        out = launcher(x, w)
    (w if written == "argument" else out).detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_saved_tensor_hooks_see_what_eager_mode_saves():
    def fn(x, w):
        x.exp()  # Eager mode packs this one too.
        return block(x, w) @ x.t()

    def scenario(fn, x, w):
        packed = []

        def pack(tensor):
            packed.append(tensor.detach().clone())
            return tensor.detach().half()

        with torch.autograd.graph.saved_tensors_hooks(pack, torch.Tensor.float):
            out = fn(x, w)
        return packed, torch.autograd.grad(out.sum(), (x, w))

    same_in_both(fn, scenario, (4, 8), (8,))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    def scenario(fn, x, w):
        checkpoint(lambda x, w: fn(fn(x, w), w), x, w, use_reentrant=use_reentrant).sum().backward()
        return x.grad, w.grad

    same_in_both(block, scenario, (4, 8), (8,), warm_ups=3)


class KeepsAnAttribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.x


def test_higher_derivatives():
    def fn(x, w):
        y = KeepsAnAttribute.apply(Exp.apply(x * w).sin())
        y[0] = y[1].tanh()
        return tff.add(y @ x.t() @ x, x).sigmoid()

    def derivatives(function, x, w):
        found, loss = [], function(x * 1, w).square().sum()
        for _ in range(3):
            found.append(grads := torch.autograd.grad(loss, (x, w), create_graph=True))
            loss = sum(grad.square().sum() for grad in grads)
        return found

    x, w = leaf(4, 3, dtype=torch.float64), leaf(3, dtype=torch.float64)
    launcher = tff.launcher(fn, strict=True)
    derivatives(launcher, x, w)
    before = tff.stats(launcher).native_calls
    torch.testing.assert_close(derivatives(launcher, x, w), derivatives(fn, x, w))
    assert tff.stats(launcher).native_calls > before


def _two_stages(x, first, second):
    return ((x * first).sin() * second).square()


def test_a_second_derivative_for_other_inputs_than_the_first():
    args = leaf(3), leaf(3), leaf(3)

    def derivatives(function):
        (by_second,) = torch.autograd.grad(function(*args).sum(), args[2], create_graph=True)
        return torch.autograd.grad(by_second.square().sum(), args)

    launcher = warmed(_two_stages, *args)
    before = tff.stats(launcher).native_calls
    torch.testing.assert_close(derivatives(launcher), derivatives(_two_stages))
    assert tff.stats(launcher).native_calls > before


def test_an_overwritten_tensor_fails_only_the_second_derivative_that_reads_it():
    launcher = warmed(_two_stages, leaf(3), leaf(3), leaf(3))
    before = tff.stats(launcher).native_calls
    for function in (_two_stages, launcher):
        x, first, second = leaf(3), leaf(3), leaf(3)
        loss = function(x, first, second).sum()
        x.detach().add_(1)
        (by_second,) = torch.autograd.grad(loss, second, create_graph=True)
        torch.autograd.grad(by_second.sum(), second, retain_graph=True)
        with pytest.raises(RuntimeError, match="modified by an inplace|freed or overwritten"):
            torch.autograd.grad(by_second.sum(), first)
    assert tff.stats(launcher).native_calls > before


def test_vmap_over_a_backward():
    args = leaf(3), leaf(3), leaf(3)

    def jacobian(function):
        out = function(*args)
        rows = torch.eye(3, device=out.device)
        return torch.vmap(lambda row: torch.autograd.grad(out, args, row, retain_graph=True))(rows)

    launcher = warmed(_two_stages, *args)
    before = tff.stats(launcher).native_calls
    assert_identical(jacobian(launcher), jacobian(_two_stages))
    assert tff.stats(launcher).native_calls > before


def test_batched_gradients_and_anomaly_mode():
    def fn(x):
        return (x * x).sqrt().sum(0)

    launcher, x = warmed(fn, leaf(3, 4)), leaf(3, 4)
    jacobian = torch.autograd.functional.jacobian
    assert_identical(jacobian(launcher, x, vectorize=True), jacobian(fn, x))
    out = launcher(torch.zeros_like(x, requires_grad=True))
    with torch.autograd.set_detect_anomaly(True), pytest.raises(RuntimeError, match="nan values"):
        out.sum().backward()
    check_step(launcher, x)


@pytest.mark.parametrize("alias", [lambda y: y, lambda y: y.data], ids=["itself", "data"])
def test_a_backward_that_returns_a_saved_input(alias):
    class Dot(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.save_for_backward(y)
            return (x * y).sum()

        @staticmethod
        def backward(ctx, grad):
            return alias(ctx.saved_tensors[0]), None

    def outcome(dot):
        x, y = leaf(4), leaf(4)
        dot(x, y).backward()
        (gradient,) = torch.autograd.grad(dot(x, y), x)
        return x.grad.data_ptr() == y.data_ptr(), gradient.requires_grad

    def host(x, y):
        return Dot.apply(x, y) * 1

    run = tff.launcher(host)
    for _ in range(3):
        assert outcome(run) == outcome(host)
    with natively(run):
        assert outcome(run) == outcome(host)


def test_a_backward_under_inference_mode():
    x, w = leaf(3, 4), leaf(4)
    run, expected = tff.launcher(block), torch.autograd.grad(eager(block)(x, w).sum(), (x, w))
    for _ in range(3):
        loss = run(x, w).sum()
        with torch.inference_mode():
            assert_identical(torch.autograd.grad(loss, (x, w)), expected)


def two_heads(x, y):
    shared = x.sin()
    return shared.exp(), (shared * y).tanh()


@pytest.mark.parametrize("shares_calls", [False, True])
def test_a_backward_reaches_nothing_that_only_an_unused_result_depends_on(shares_calls):
    def scenario(fn, x, y):
        calls = []
        hooks = y.register_hook(calls.append), y.register_post_accumulate_grad_hook(calls.append)
        first, second = fn(x, Exp.apply(y))
        second.register_hook(lambda grad: calls.append("second"))
        first.sum().backward(retain_graph=shares_calls)
        untouched = y.grad is None and not calls
        second.sum().backward()
        for hook in hooks:
            hook.remove()
        return untouched, len(calls), x.grad, y.grad

    same_in_both(
        two_heads if shares_calls else lambda x, y: (x.sin(), y.cos()), scenario, (4,), (4,)
    )


def test_heads_that_share_a_cast_and_a_checkpoint():
    def heads(x, first, second):
        return (x @ first).tanh(), (x @ second).sin(), (x @ first).exp()

    def scenario(fn, *args):
        with torch.autocast(args[0].device.type, torch.bfloat16):
            results = checkpoint(fn, *args, use_reentrant=False)
        return torch.autograd.grad(results[1].sum() + results[2].sum(), args)

    same_in_both(heads, scenario, (4, 8), (8, 8), (8, 8))


def test_a_gradient_for_one_input_leaves_what_the_other_needs():
    def scenario(fn, x, y):
        loss = fn(x, y).sum()
        return torch.autograd.grad(loss, x), torch.autograd.grad(loss, y)

    same_in_both(lambda x, y: x.sin() + y.cos(), scenario, (4,), (4,))
