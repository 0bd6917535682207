"""The CPU back end's short cuts along a row: masked-off ends, folds and updates in place."""

import math

import pytest
import torch
import triton
import triton.language as tl

from helpers import assert_identical
from on_cpu import run


@triton.jit(do_not_specialize=["n", "m"])
def masked_ends(x, out, n, m):
    row, column = tl.arange(0, 64)[:, None], tl.arange(0, 128)[None, :]
    place = row * 128 + column
    # Each of these is used twice, so it is held in an array. The first has rows of many lengths.
    a = tl.load(x + place, column < n - row, other=3)
    b = tl.load(x + place, (row < 50) & (column < m), other=row)
    counting = tl.load(x + place, column < n, other=column)
    either = tl.load(x + place, (column < m) | (column > 120), other=5)
    down = tl.load(x + tl.arange(0, 64), tl.arange(0, 64) < m, other=7)[:, None]
    results = (
        a * b, tl.where(column < m, a, 9), a + column, counting * 2, either + a, down + b,
        tl.cumsum(a, 1) * 2, a + tl.load(x + place, column < m, other=1),
    )  # fmt: skip
    for k in tl.static_range(len(results)):
        tl.store(out + k * 8192 + place, results[k] - tl.max(results[k], 1, keep_dims=True))


@pytest.mark.parametrize(
    "n, m", [(0, 0), (1, 127), (31, 32), (64, 33), (100, 5), (128, 96), (300, 300)]
)
def test_masked_off_lanes_hold_what_they_would_compute(n, m):
    x = torch.randint(-99, 99, (64, 128), dtype=torch.int32)
    row, column = torch.arange(64)[:, None], torch.arange(128)
    a, b = x.where(column < n - row, 3), x.where((row < 50) & (column < m), row)
    down = x[0, :64, None].where(row < m, 7)
    results = [a * b, a.where(column < m, 9), a + column, x.where(column < n, column) * 2]
    results += [x.where((column < m) | (column > 120), 5) + a, down + b, a.cumsum(1) * 2]
    expected = torch.stack([*results, a + x.where(column < m, 1)]).int()
    out = run(masked_ends, x, torch.zeros_like(expected), n, m)[1]
    assert_identical(out, expected - expected.amax(2, keepdim=True))


@triton.jit
def _sum_and_peak(a, b, c, d):
    return c + a, tl.maximum(b, d)


@triton.jit
def _crossed(a, b, c, d):
    return a + d, b + c


@triton.jit
def _twice_the_first(a, b):
    return a + a


@triton.jit
def folds(x, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr, AXIS: tl.constexpr):
    tile = tl.load(x + tl.arange(0, ROWS * COLUMNS)).reshape(ROWS, COLUMNS)
    total, peak = tl.reduce((tile * 3, tile + 1), AXIS, _sum_and_peak)
    results = total, peak, tl.min(tile, AXIS), tl.xor_sum(tile, AXIS), tl.sum(tile * tile, AXIS)
    for k in tl.static_range(len(results)):
        tl.store(out + k * total.numel + tl.arange(0, total.numel), results[k])


@pytest.mark.parametrize(
    "rows, columns, axis", [(2, 8192, 1), (4, 256, 1), (8, 16, 1), (512, 4, 0), (32, 32, 0)]
)
def test_commutative_reductions_see_each_element_once(rows, columns, axis):
    x = torch.randint(-(2**20), 2**20, (rows, columns))
    parity = (x[..., None] >> torch.arange(64) & 1).sum(axis) % 2
    expected = [3 * x.sum(axis), x.amax(axis) + 1, x.amin(axis)]
    expected = torch.stack([*expected, (parity << torch.arange(64)).sum(-1), (x * x).sum(axis)])
    assert_identical(run(folds, x, torch.zeros_like(expected), rows, columns, axis)[1], expected)


def test_a_combine_function_that_only_looks_commutative_is_not_folded():
    @triton.jit
    def lookalikes(x, out):
        first, second = tl.load(x + tl.arange(0, 2)), tl.load(x + 2 + tl.arange(0, 2))
        left, right = tl.reduce((first, second), 0, _crossed)
        tl.store(out, left)
        tl.store(out + 1, right)
        tl.store(out + 2, tl.reduce(first, 0, _twice_the_first))

    x = torch.tensor([1, 10, 100, 1000])
    assert run(lookalikes, x, x[:3], compare_with_gpu=False)[1].tolist() == [1001, 110, 2]


def test_folds_keep_nans_and_the_signs_of_zeros():
    @triton.jit
    def extremes(x, out):
        row = tl.arange(0, 4)
        tile = tl.load(x + row[:, None] * 256 + tl.arange(0, 256)[None, :])
        tl.store(out + row, tl.max(tile, 1))
        tl.store(out + 4 + row, tl.min(tile, 1))
        tl.store(out + 8 + row, tl.sum(tile, 1))

    nan, tiny = math.nan, 2.0**-149
    x = torch.tensor([-0.0, -0.0, nan, tiny])[:, None].repeat(1, 256)
    x[1, 77], x[2, 201] = 0.0, -5
    out = run(extremes, x, torch.ones(3, 4), compare_with_gpu=False)[1]
    expected = [[-0.0, 0.0, -5.0, tiny], [-0.0, -0.0, -5.0, tiny], [-0.0, 0.0, nan, 256 * tiny]]
    assert repr(out.tolist()) == repr(expected)


def test_a_loop_reads_the_old_values_of_all_that_it_carries():
    @triton.jit
    def recur(x, count):
        place = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        a, b, c = tl.load(x + place), place.to(tl.int64), tl.load(x + place)
        step = count.to(tl.int64)
        for _ in range(count):
            a, b, c, step = a + b, b - a, c * 3 + step, step * 2
        tl.store(x + place, a + 5 * b + 7 * c)

    x = torch.randint(-99, 99, (64, 64))
    a, b, c, step = x, torch.arange(4096).view(64, 64), x, 5
    for _ in range(5):
        a, b, c, step = a + b, b - a, c * 3 + step, step * 2
    assert_identical(run(recur, x, 5)[0], a + 5 * b + 7 * c)


@pytest.mark.parametrize("skips", [0, 1])
def test_a_branch_may_store_rows_and_return(skips):
    @triton.jit
    def zero_or_increment(x, skip):
        place = tl.arange(0, 4)[:, None] * 16 + tl.arange(0, 16)[None, :]
        if tl.load(skip) != 0:
            tl.store(x + place, 0.0)
            return
        tl.store(x + place, tl.load(x + place) + 1)

    out = run(zero_or_increment, torch.ones(64), torch.tensor([skips]))[0]
    assert_identical(out, torch.full((64,), 0.0 if skips else 2.0))
