"""Calls at and past the limits of docs/reference/limits.md."""

import functools
import re

import pytest
import torch
import triton
from torch import Tensor

import torch_triton_ffi as tff
from torch_triton_ffi.autograd import layout, values
from torch_triton_ffi.direct import launch as direct
from torch_triton_ffi.runtime import trace_policy
from torch_triton_ffi.trace import inputs, planner

from helpers import (
    assert_identical,
    check,
    define,
    falls_back,
    gradients,
    leaf,
    natively,
    python_frames,
    randn,
    warm_call,
)
from sample_kernels import affine, affine_kernel


@pytest.mark.parametrize("rank", [9, 65, 500])
def test_any_rank(rank):
    x = randn(2, *[1] * (rank - 2), 3)
    out = warm_call(define(affine), x)
    assert out.shape == x.shape
    assert_identical(out.view(6), x.view(6) * 2)


def test_too_many_sizes_and_numbers_run_as_python():
    @define
    def counts(tensors: list[Tensor], numbers: list[int]) -> Tensor:
        return affine(tensors[-1], float(len(numbers)))

    x = randn(3)
    check(counts, [x], [0] * planner.MAX_NUMBERS)
    with falls_back(counts, "over 10,000 numbers"):
        for count in (planner.MAX_NUMBERS + 1, 30_000):
            assert_identical(counts([x], [0] * count), x * count)
    with falls_back(counts, "over 10,000 tensors"):
        assert_identical(counts([x.clone() for _ in range(planner.MAX_TENSORS + 1)], [0]), x)


def test_the_most_tensors_that_a_plan_takes():
    last = tff.launcher(lambda tensors: affine(tensors[-1]) + tensors[0])
    check(last, [randn(2 + i % 3) for i in range(planner.MAX_TENSORS)])


def test_many_tensors_share_their_equal_sizes_until_those_differ():
    def total(tensors):
        return torch.cat([affine(tensor) for tensor in tensors])

    run, count = tff.launcher(total), inputs.TENSORS_TO_SHARE
    for size in (5, 7):
        check(run, [randn(size) for _ in range(count)])
    assert tff.stats(run).traces == 1
    for first in (3, 4, 20):
        check(run, [randn(first + i) for i in range(count)])
    assert tff.stats(run).traces == 2


def test_too_many_launches_run_as_python(monkeypatch):
    monkeypatch.setattr(planner, "MAX_CALLS", 30)

    def repeat(x, times):
        for _ in times:
            x = affine(x)
        return x

    x, launcher = randn(3), tff.launcher(repeat)
    check(launcher, x, "ab")
    with falls_back(launcher, "over 30 launches and calls"):
        assert_identical(launcher(x, "a" * 31), x * 2**31)


def test_as_many_arguments_as_an_op_may_have_and_one_more():
    def define_with(count):
        schema = f"({', '.join(f'Tensor a{i}' for i in range(count))}) -> Tensor"
        return tff.op("test::many", lambda *args: affine(args[-1]), mutates_args=(), schema=schema)

    op, tensors = define_with(63), [randn(2) for _ in range(63)]
    check(op, *tensors)
    with pytest.raises(ValueError, match="test::many: expected at most 63 arguments.*64.*list"):
        define_with(64)
    with natively(op):
        assert_identical(op(*tensors), tensors[-1] * 2)


@pytest.mark.parametrize("name", ["softmax", "rms_norm", "layer_norm"])
def test_built_in_ops_take_more_rows_than_a_grid_has_on_axis_y(name):
    x, weight = leaf(70_001, 8), leaf(8)
    ours, torchs, weights = getattr(tff, name), getattr(torch.nn.functional, name), [weight]
    if name == "softmax":
        reference, weights = lambda x: torchs(x, -1), []
    else:
        reference = lambda x, weight: torchs(x, (8,), weight, eps=1e-3)  # noqa: E731
        ours = functools.partial(ours, eps=1e-3)
    gradients(ours, x, *weights)
    with natively(getattr(tff, name)):
        actual = gradients(ours, x, *weights)
    torch.testing.assert_close(actual, gradients(reference, x, *weights), rtol=1e-3, atol=5e-2)


def test_a_launcher_takes_more():
    check(tff.launcher(lambda *args: affine(args[-1])), *(randn(2) for _ in range(100)))


@pytest.mark.filterwarnings("ignore:.*runs as Python")
def test_a_new_string_on_every_ctx_stops_making_layouts(monkeypatch):
    monkeypatch.setattr(values, "MAX_CONSTANTS", 5)

    class Labelled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor, label: str) -> Tensor:
            ctx.label = label
            return affine(x)

        @staticmethod
        def backward(ctx, grad):
            return affine(grad, float(len(ctx.label))), None

    op, x, grad = tff.op("test::labelled", Labelled, mutates_args=()), leaf(4), randn(4)
    before = len(layout._by_number)
    for length in range(1, 15):
        assert_identical(gradients(op, x, "a" * length, grad=grad)[1][0], grad * length)
    assert len(layout._by_number) - before <= 5
    with natively(op):
        assert_identical(gradients(op, x, "a", grad=grad)[1][0], grad)


@pytest.mark.filterwarnings("ignore:.*runs as Python")
def test_a_full_cache_keeps_its_plans_and_takes_no_more(monkeypatch):
    monkeypatch.setattr(trace_policy, "MAX_PLANS", 3)
    x, launcher = randn(3), tff.launcher(lambda x, text: affine(x, float(len(text))))
    for length in range(1, 9):
        assert_identical(launcher(x, "a" * length), x * length)
    assert tff.stats(launcher).traces == 3
    with natively(launcher):
        assert_identical(launcher(x, "aaa"), x * 3)


def test_each_of_many_plans_with_one_key_serves_its_own_calls():
    @define
    def by_length(x: Tensor, bias: Tensor) -> Tensor:
        return affine(x, float(len(x)), bias[: len(x)])

    tensors, memory = [randn(n).round() for n in range(2, 10)], randn(5000).round()
    for x in tensors:
        by_length(x, memory[:10])
    with natively(by_length):
        # More distinct calls than are remembered, and then the first of them again.
        for start in (*range(900), *range(20)):
            for x in tensors:
                expected = x * len(x) + memory[start : start + len(x)]
                assert torch.equal(by_length(x, memory[start : start + 10]), expected)


def test_a_kernel_remembers_only_so_many_kinds_of_launch(monkeypatch):
    monkeypatch.setattr(direct, "MAX_KNOWN_LAUNCHES", 2)
    kernel, x, out = tff.jit(affine_kernel), randn(40), randn(40)
    for count in (1, 16, 17) * 2:
        kernel[(1,)](x, None, out.zero_(), 2.0, count, BLOCK=1024)
        assert_identical(out[:count], x[:count] * 2)
    assert (tff.stats(kernel).native_calls, tff.stats(kernel).python_calls) == (2, 4)


@pytest.mark.filterwarnings("ignore:.*runs as Python")
@pytest.mark.parametrize("limit", ["MAX_PLANS", "PLANS_ON_TRUST"])
@pytest.mark.parametrize("wrap", [define, tff.launcher], ids=["op", "launcher"])
def test_a_call_past_a_limit_is_not_considered_for_a_plan(monkeypatch, wrap, limit):
    monkeypatch.setattr(trace_policy, limit, 3)
    monkeypatch.setattr(trace_policy, "UNREPEATED_IN_PYTHON", 2)

    @wrap
    def host(x: Tensor, text: str) -> Tensor:
        return x * len(text)

    x = randn(3)
    for length in range(1, 9):
        assert_identical(host(x, "a" * length), x * length)
    frames = python_frames(lambda: assert_identical(host(x, "b" * 9), x * 9))
    assert "host" in frames and "_read_call" not in frames
    assert tff.stats(host).traces == 3
    assert re.search("limit of plans|seldom used", tff.explain(host, x, "c"))
    if limit == "MAX_PLANS":
        tff.reset()
    for _ in range(2):
        host(x, "again")
    assert_identical(warm_call(host, x, "again"), x * 5)


def test_the_same_tensor_twice_among_many_is_told_from_two_tensors():
    launcher = tff.launcher(lambda tensors: 1 if tensors[-1] is tensors[20] else 0)
    tensors = [randn(2) for _ in range(100)]
    for last, is_same in ((tensors[20], 1), (randn(2), 0), (tensors[21], 0), (tensors[20], 1)):
        assert warm_call(launcher, [*tensors, last]) == is_same


def even_parts(total, count):
    parts = []
    for index in range(count):
        parts.append(triton.cdiv(total, count - index))
        total -= parts[-1]
    return parts


def shuffled(x, count):
    for _ in range(count):
        x = torch.cat([x[::2], x[1::2]])
    return x


def peeled(x, count):
    sums = []
    for index in range(count):
        size = triton.cdiv(x.shape[0], count - index)
        sums.append(x[:size].sum())
        x = x[size:]
    return sums


@pytest.mark.parametrize(
    "host",
    [lambda x: even_parts(x.shape[0], 1500), lambda x: shuffled(x, 40), lambda x: peeled(x, 40)],
    ids=["arithmetic", "slices", "both"],
)
def test_a_long_chain_of_divisions_gets_one_plan_for_every_size(host):
    """With nested formulas, each would take years to trace or overflow the stack."""
    launcher = tff.launcher(host)
    launcher(randn(5000))
    assert "for every size" in tff.explain(launcher, randn(5000))
    x = randn(7001)
    with natively(launcher):
        assert_identical(launcher(x), host(x))
