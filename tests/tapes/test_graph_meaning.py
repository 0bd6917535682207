"""The node of a plain function acts, towards the caller, as eager mode's many nodes would."""

import gc
import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import torch_triton_ffi as tff

from eager import check_step, eager, in_plans, step, warmed
from functions import Exp, Norm
from helpers import DEVICE, assert_identical, falls_back, leaf, natively, randn


def block(x, w):
    return (Norm.apply(x.sin(), w) * x).tanh()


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


def test_nothing_is_kept_that_eager_mode_would_free():
    launcher = warmed(lambda x, w: [x.exp(), (x + w).tanh()][1], leaf(64), leaf(64))
    x = leaf(64) * 1
    memory = StorageWeakRef(x.untyped_storage())
    with natively(launcher):
        out = launcher(x, leaf(64))
    del x
    assert memory.expired()
    memory, loss = StorageWeakRef(out.untyped_storage()), out.sum()
    del out
    assert not memory.expired()
    loss.backward()
    assert memory.expired()


_probed = []


@torch.library.custom_op("test_tapes::probe", mutates_args=())
def probe(x: torch.Tensor) -> torch.Tensor:
    _probed.append(_probed[0].expired())
    return x.clone()


probe.register_fake(torch.empty_like)
probe.register_autograd(lambda ctx, grad: probe(grad))


def test_the_backward_frees_a_saved_tensor_after_its_last_use():
    def fn(x, factor):
        return probe(x) * factor

    def run(function):
        factor = randn(64)
        _probed[:] = [StorageWeakRef(factor.untyped_storage())]
        loss = function(leaf(64), factor).sum()
        del factor
        loss.backward()
        return _probed[1:]

    launcher = tff.launcher(fn, strict=True)
    assert run(launcher) == run(launcher) == [False, True]
    with in_plans(launcher):
        assert run(launcher) == run(fn) == [False, True]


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


def test_a_node_outlives_its_launcher():
    launcher, x, w = warmed(block, leaf(4, 8), leaf(8)), leaf(4, 8), leaf(8)
    out, gone = launcher(x, w), weakref.ref(launcher)
    del launcher
    gc.collect()
    assert gone() is None
    assert_identical(*(torch.autograd.grad(y.sum(), (x, w)) for y in (out, eager(block)(x, w))))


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
        (lambda x: checkpoint(torch.sin, x, use_reentrant=False), ""),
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


def test_a_module_that_has_trained_is_freed():
    run, module = tff.launcher(lambda module, x: module(x)), torch.nn.Linear(4, 4).to(DEVICE)
    for _ in range(3):
        run(module, leaf(3, 4)).sum().backward()
    assert tff.stats(run).native_calls == 3
    weight = weakref.ref(module.weight)
    del module
    gc.collect()
    assert weight() is None


def test_a_write_through_a_view_of_a_saved_tensor_raises():
    def fn(x, weight, buffer):
        product = x * weight
        buffer.add_(1)
        return product

    run, weight = tff.launcher(fn), randn(4)
    with falls_back(run, "may be a view of a tensor that autograd has saved"):
        for _ in range(3):
            run(leaf(4), weight, randn(4)).sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run(leaf(4), weight, weight[:]).sum().backward()
