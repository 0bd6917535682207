"""`tff.launcher` on functions."""

import collections
import contextlib
import copy
import enum
import gc
import pickle
import random
import weakref

import pytest
import torch
import triton.language as tl
from torch.utils.flop_counter import FlopCounterMode

import torch_triton_ffi as tff

from helpers import (
    DEVICE,
    assert_identical,
    check,
    falls_back,
    leaf,
    natively,
    python_frames,
    randn,
    undecorated,
    warm_call,
)
from sample_kernels import affine, launch_affine

Pair = collections.namedtuple("Pair", "first second")
Mode = enum.Enum("Mode", "PLAIN NEGATED")


@tff.launcher
def scaled(x, factor=2.0, *, bias=None):
    return affine(x, factor, bias)


def test_keywords_and_defaults(each_back_end):
    x, bias = randn(9), randn(9)
    check(scaled, x)
    check(scaled, x, 3)
    check(scaled, factor=0.5, x=x)
    check(scaled, bias, bias=x)
    check(scaled, bias=bias, x=x)
    check(scaled, x=bias, bias=x)
    with pytest.raises(TypeError, match="unexpected keyword"):
        scaled(x, scale=1)
    x = randn(500)
    with natively(scaled):
        assert_identical(scaled(x), x * 2)


def test_a_warm_call_runs_no_python():
    x = randn(9)
    scaled(x)
    assert python_frames(lambda: scaled(x)) == []


def test_arguments_that_look_alike_are_told_apart():
    describe = tff.launcher(lambda x, *rest, **named: (affine(x), repr((rest, named))))
    values = [None, True, False, 1, 0, 1.0, "", "1", (), [], {}, (1,), [1], torch.Size([1])]
    values += [Pair(1, 2), (1, 2), ((1,), 2), {"a": 1}, {"b": 1}, Mode.PLAIN, Mode.NEGATED]
    values += [torch.half, torch.float, tl.float16, torch.device("cpu"), affine, torch.relu]
    calls = [((value,), {}) for value in values]
    calls += [((True, "a"), {}), (("a", True), {}), ((), {"a": 1}), ((), {"b": 1}), ((), {})]
    x = randn(2)
    for args, kwargs in calls:
        assert warm_call(describe, x, *args, **kwargs)[1] == repr((args, kwargs))


def test_nested_arguments_and_results():
    @tff.launcher
    def nested(pair, options):
        xs, factor = pair
        outs = [affine(x, factor) for x in xs]
        return Pair(outs, {"shape": outs[0].shape, "dtype": options["dtype"]}), (None, factor > 2)

    for count, factor in ((3, 2.0), (5, 2.5), (9, 7.0)):
        xs = [randn(count), randn(count, 2)]
        (outs, facts), last = result = warm_call(nested, Pair(xs, factor), {"dtype": torch.int8})
        assert_identical(outs, [x * factor for x in xs])
        assert facts == {"shape": (count,), "dtype": torch.int8} and last == (None, factor > 2)
        assert (type(result[0]), type(outs), type(facts["shape"])) == (Pair, list, torch.Size)


def test_results_that_are_arguments_or_views():
    @tff.launcher
    def views(x):
        new = affine(x)
        return x, x.view_as(x), x.t()[1:], x.detach(), x.view(torch.int32), new, new, new[1:]

    for warm, x in enumerate([randn(4, 5), randn(9, 6)[2:], randn(3, 3)]):
        with natively(views) if warm == 2 else contextlib.nullcontext():
            results = views(x)
        expected = undecorated(views, x)
        assert_identical(results, expected)
        assert results[0] is x
        assert results[5] is results[6]
        assert results[7]._base is results[5]
        for ours, theirs in zip(results[1:5], expected[1:5], strict=True):
            assert ours is not x and ours._base is theirs._base
            assert (ours.data_ptr(), ours.stride()) == (theirs.data_ptr(), theirs.stride())
            version = x._version
            ours.add_(0)
            assert x._version == version + 1


def test_writes_move_a_version_counter_only_where_they_would_undecorated():
    @tff.launcher
    def writes(by_kernel, by_torch, by_data):
        launch_affine(by_kernel, by_kernel, 2.0)
        by_torch[1:].mul_(2)
        by_data.data.mul_(2)

    for _ in ("cold", "warm"):
        tensors = [torch.ones_like(randn(3)) for _ in range(3)]
        assert writes(*tensors) is None
        assert [(t[-1].item(), t._version) for t in tensors] == [(2, 0), (2, 1), (2, 0)]
    assert tff.stats(writes).native_calls == 1


def test_a_write_to_an_argument_that_autograd_records_runs_as_python():
    x = leaf(4)
    write = tff.launcher(lambda x, y: x.mul_(y).numel())
    with falls_back(write, "autograd records"):
        for _ in range(2):
            write(ones := torch.ones_like(x), x)
            assert ones.grad_fn is not None


RNG = random.Random(0)


class Holder:
    factor = 3.0

    def closure(self):
        return lambda: self.factor

    @tff.launcher
    def scale(self, x):
        return affine(x, self.factor)


@pytest.mark.parametrize(
    "fn, make_argument, reason",
    [
        (lambda x, factors: affine(x, min(factors)), lambda: {3.0}, "gets a set"),
        (lambda x, outs: outs.append(x) or affine(x, 3.0), list, "changes a list"),
        (lambda x, meta: meta.update(n=x.numel()) or affine(x, 3.0), lambda: {"n": 4}, "changes a"),
        (lambda x, f: affine(x, f()), lambda: Holder().closure(), "gets a function"),
        (lambda x, f: affine(x, f()), lambda: [3.0].pop, "gets a builtin"),
        (lambda x, _: setattr(x, "mark", 1) or affine(x, 3.0), tuple, "assigns to a tensor's mark"),
        (lambda x, _: affine(x, 3.0 + (RNG.randrange(9) > 9)), tuple, "random numbers"),
        (lambda x, _: affine(x, 3.0 + (torch.initial_seed() < 0)), tuple, "random numbers"),
        (lambda x, cls: affine(x, cls.factor), lambda: Holder, "gets a type"),
        (lambda x, big: affine(x, big / 2**70), lambda: 3 * 2**70, "gets a int"),
        (lambda x, y: affine(x, y.item()), lambda: torch.tensor(3.0), "reads a tensor's data"),
    ],
)
def test_fall_backs(fn, make_argument, reason):
    run, x = tff.launcher(fn), randn(4)
    with falls_back(run, reason):
        for _ in range(3):
            assert_identical(run(x, make_argument()), x * 3)
    assert tff.stats(run).python_calls == 3
    assert reason in tff.explain(run, x, make_argument())
    strict = tff.launcher(strict=True)(fn)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"strict=True.*{reason}"):
            strict(x, make_argument())


def test_a_list_that_is_returned_and_effects_on_autograd_are_never_lost():
    x, items = leaf(3), [1]
    for fn, reason in [
        (lambda x, items: items, "returns a list"),
        (lambda x, items: (x.register_hook(lambda grad: grad * 2), items)[1], "register_hook"),
    ]:
        with falls_back(run := tff.launcher(fn), reason):
            assert run(x, items) is run(x, items) is items
    assert torch.autograd.grad(x.sum(), x)[0].tolist() == [4] * 3
    with falls_back(run := tff.launcher(lambda x: x.detach_().numel()), "detaches"):
        for x in (leaf(3), leaf(3)):
            assert run(x) == 3 and not x.requires_grad


def test_an_optimiser_s_step():
    @tff.launcher
    @torch.no_grad()
    def step(weight, grad):
        weight.add_(affine(grad))
        return weight[1:]

    weight, grad = torch.zeros_like(randn(4), requires_grad=True), randn(4)
    assert warm_call(step, weight, grad).grad_fn is None
    assert_identical(weight, grad * 4)


def test_a_shared_version_counter_leaves_no_mark_on_the_plan():
    run, memory = tff.launcher(lambda x, y: x.add_(y).numel()), randn(8)
    run(memory[:4], memory[4:])
    x, y = randn(4), randn(4)
    with natively(run):
        run(x, y)
    assert (x._version > 0, y._version) == (True, 0)


def test_a_tuple_with_a_constructor_of_its_own():
    class Point(tuple):
        __slots__ = ()

        def __new__(cls, x, y):
            return super().__new__(cls, (x, y))

    run = tff.launcher(lambda point: Point(affine(point[0]), point[1]))
    assert type(warm_call(run, Point(randn(2), 3))) is Point


def test_a_launcher_is_collected_with_what_it_holds():
    holder = Holder()
    holder.fast = tff.launcher(lambda x, holder=holder: affine(x, holder.factor))
    check(holder.fast, randn(3))
    gone = weakref.ref(holder)
    del holder
    gc.collect()
    assert gone() is None


def test_a_method_and_a_result_that_is_an_object():
    x, run = randn(4), tff.launcher(lambda x: (affine(x), Holder()))
    holder = Holder()
    holder.scale(x)
    with natively(Holder.scale):
        assert_identical(holder.scale(x), x * 3)
    with falls_back(run, "returns a Holder"):
        assert run(x)[1] is not run(x)[1]


def test_modes_subclasses_and_tangents_see_the_function_s_own_calls():
    class Marked(torch.Tensor):
        pass

    run, x = tff.launcher(lambda x: x @ x), randn(4, 4)
    check(run, x)
    with FlopCounterMode(display=False) as counter:
        run(x)
    assert counter.get_total_flops() == 128
    assert type(run(x.as_subclass(Marked))) is Marked
    with torch.autograd.forward_ad.dual_level():
        dual = run(torch.autograd.forward_ad.make_dual(x, x))
        torch.testing.assert_close(torch.autograd.forward_ad.unpack_dual(dual).tangent, 2 * x @ x)
    torch.testing.assert_close(torch.vmap(run)(x[None])[0], x @ x)
    assert tff.stats(run).native_calls == 1


def test_under_a_default_device():
    x, implicit = randn(4), tff.launcher(lambda x: torch.empty(3).device)
    with torch.device("meta"):
        check(scaled, x)
        with falls_back(implicit, "default device"):
            assert [implicit(x).type for _ in range(2)] == ["meta"] * 2
    assert implicit(x).type == "cpu"


def test_it_is_inlined_into_ops_and_launchers():
    outer = tff.launcher(lambda x: scaled(scaled(x, 3.0)))
    op = tff.op("test::around", lambda x: outer(x), mutates_args=(), schema="(Tensor x) -> Tensor")
    x = randn(5)
    assert_identical([warm_call(outer, x), warm_call(op, x)], [x * 6] * 2)
    assert tff.explain(op, x).count("affine_kernel[") == 2
    assert tff.stats(scaled).native_calls == 0


def test_explain_writes_no_argument():
    run, x = tff.launcher(lambda xs: launch_affine(xs[0], xs[0], 2.0)), randn(4)
    before = x.clone()
    for _ in range(2):
        assert "runs natively" in tff.explain(run, (x,))
    assert_identical(x, before)


def test_pickling_and_bad_definitions():
    assert pickle.loads(pickle.dumps(scaled)) is copy.deepcopy(scaled) is scaled
    check(pickle.loads(pickle.dumps(tff.launcher(affine))), randn(3))
    for bad in (3, Holder):
        with pytest.raises(TypeError, match="tff.launcher.*host function"):
            tff.launcher(bad)


@pytest.mark.parametrize("kernels", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_compile_sees_the_undecorated_function(kernels):
    run = scaled if kernels else tff.launcher(lambda x, factor: x * factor)
    x = torch.arange(5.0, device=DEVICE)
    check(run, x, 3.0)
    for fn in (run, lambda *args: run(*args)):
        torch.compiler.reset()
        compiled = torch.compile(fn, fullgraph=True, backend="aot_eager")
        assert_identical(compiled(x, 3.0), x * 3)
    assert tff.stats(run).native_calls == 1
