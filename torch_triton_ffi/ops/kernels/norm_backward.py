"""Backward kernels of the norms. norm.py explains CENTERED and OFFSET.

Each row's statistics are recomputed instead of saved. That costs no extra memory traffic, because
the backward must sum over the row anyway. The parameters' gradients are deterministic: they are
summed in a fixed order, first within each program and then over the programs.
"""

import triton
import triton.language as tl

from .arithmetic import (
    DEFAULT,
    DROP,
    divide,
    inverse_root,
    load,
    tile_rows,
    two_row_sums,
    widen,
    widen_float,
)
from .interpreter import loop
from .norm import centre, load_weight, merge_lanes


@triton.jit
def norm_statistics(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    statistics: tl.tensor,
    strides: tl.tuple,
    width: tl.tensor,
    eps: tl.float64,
    CENTERED: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes four statistics of a row that is too wide for `norm_gradients` to hold.

    They are the factor that normalises the row (`scale`), the mean of `grad * weight` times the
    normalised row (`slope`), and, if CENTERED, the means of `x` and of `grad * weight`.
    """
    RESULT: tl.constexpr = grad.dtype.element_ty
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    grad += row * strides[0]
    x += row * strides[1]
    zeros = widen(tl.zeros((1, BLOCK), tl.float32), RESULT)
    means, squares, weighted_sums, products = zeros, zeros, zeros, zeros
    for block in loop(0, (width - 1) // BLOCK + 1):
        column = block * BLOCK + lane
        value = load(x + column, column < width, RESULT)
        weighted = load(grad + column, column < width, RESULT)
        weighted *= load_weight(weight, column, width, OFFSET, RESULT)
        if CENTERED:  # squares and products are taken relative to each lane's running mean
            step = tl.where(column < width, value - means, 0.0)
            move = step * (1 / widen(block + 1, RESULT))
            means += move
            squares += step * (value - means)
            products += weighted * (value - means) - weighted_sums * move
            weighted_sums += weighted
        else:
            squares += value * value
            products += weighted * value
    statistics += row * 4 + tl.zeros((1, 1), tl.int32)
    if CENTERED:
        mean, variance = merge_lanes(means, squares, width, RESULT)
        weighted_sum, product = two_row_sums(
            weighted_sums, products + weighted_sums * (means - mean)
        )
        tl.store(statistics + 2, mean)
        tl.store(statistics + 3, divide(weighted_sum, width, RESULT))
    else:
        variance, product = two_row_sums(squares, products)
        variance = divide(variance, width, RESULT)
    scale = inverse_root(variance + widen_float(eps, RESULT), RESULT)
    tl.store(statistics, scale)
    tl.store(statistics + 1, divide(product, width, RESULT) * scale)


@triton.jit
def norm_gradients(
    grad: tl.tensor,
    x: tl.tensor,
    extra: tl.tensor,
    weight: tl.tensor,
    statistics: tl.tensor,
    by_x: tl.tensor,
    by_weight: tl.tensor,
    by_bias: tl.tensor,
    strides: tl.tuple,
    count: tl.tensor,
    width: tl.tensor,
    eps: tl.float64,
    CENTERED: tl.constexpr,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
    RELOADS: tl.constexpr,
) -> None:
    """Writes the gradient of `x`, plus `extra`, and partial sums of the parameters' gradients.

    The programs form groups that take turns at the tiles of rows. Each program handles one block of
    columns, and each group writes one row of `by_weight` and `by_bias`. If `statistics` is None,
    one block must hold the whole row.

    With RELOADS, an RMS norm loads the row again from the cache after computing its sums, and so
    needs fewer registers. The second loads have a different eviction policy, because Triton would
    otherwise merge them with the first.
    """
    RESULT: tl.constexpr = grad.dtype.element_ty
    if statistics is None:
        group, groups = tl.program_id(0), tl.num_programs(0)
        column = tl.arange(0, BLOCK)[None, :]
    else:
        blocks = tl.cast((width - 1) // BLOCK + 1, tl.int32)
        group, groups = tl.program_id(0) // blocks, tl.num_programs(0) // blocks
        column = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    if not RELOADS:
        factor = load_weight(weight, column, width, OFFSET, RESULT)
    # A running float32 sum would be the largest error in a float32 gradient.
    SUM: tl.constexpr = tl.float32 if RESULT.primitive_bitwidth == 16 else tl.float64
    weight_sums, bias_sums = tl.zeros((ROWS, BLOCK), SUM), tl.zeros((ROWS, BLOCK), SUM)
    tiles = (count - 1) // ROWS + 1
    for tile in loop(group, tiles, groups, num_stages=STAGES):
        # Start at the last rows, which are the likeliest to be in the cache.
        row = tile_rows(tiles - 1 - tile, ROWS)
        inside = (row < count) & (column < width)
        value = load(x + row * strides[1] + column, inside, RESULT)
        incoming = load(grad + row * strides[0] + column, inside, RESULT)
        if RELOADS:
            factor = load_weight(weight, column, width, OFFSET, RESULT)
        weighted = incoming * factor
        if statistics is None:
            if CENTERED:
                total, weighted_mean = two_row_sums(value, weighted)
                weighted_mean = divide(weighted_mean, width, RESULT)
                value = centre(value, total, column < width, width, RESULT)
            variance, slope = two_row_sums(value * value, weighted * value)
            scale = inverse_root(divide(variance, width, RESULT) + widen_float(eps, RESULT), RESULT)
            # If eps is 0, a masked-off row has an infinite scale, which would put NaN in the sums.
            scale = tl.where(row < count, scale, 0.0)
            slope = divide(slope, width, RESULT) * scale
        else:
            scale = load(statistics + row * 4, row < count, RESULT)
            slope = load(statistics + row * 4 + 1, row < count, RESULT)
            if CENTERED:
                value -= load(statistics + row * 4 + 2, row < count, RESULT)
                weighted_mean = load(statistics + row * 4 + 3, row < count, RESULT)
        if RELOADS:
            value = load(x + row * strides[1] + column, inside, RESULT, DROP)
            incoming = load(grad + row * strides[0] + column, inside, RESULT, DROP)
            weighted = incoming * load_weight(weight, column, width, OFFSET, RESULT, DEFAULT)
        value *= scale
        if CENTERED:
            weighted -= weighted_mean
        result = (weighted - value * slope) * scale
        if extra is not None:
            result += load(extra + row * strides[2] + column, inside, RESULT)
        tl.store(by_x + row * width + column, result, mask=inside)
        if by_weight is not None:
            weight_sums += incoming * value
        if by_bias is not None:
            bias_sums += incoming
    offsets = group.to(tl.int64) * width + column
    if by_weight is not None:
        tl.store(by_weight + offsets, tl.sum(weight_sums, 0, keep_dims=True), mask=column < width)
    if by_bias is not None:
        tl.store(by_bias + offsets, tl.sum(bias_sums, 0, keep_dims=True), mask=column < width)


@triton.jit
def _sum_columns(
    parts: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    SUM: tl.constexpr = tl.float32 if out.dtype.element_ty.primitive_bitwidth == 16 else tl.float64
    sums = tl.zeros((ROWS, BLOCK), SUM)
    for start in loop(0, count, ROWS):
        row = start + tl.arange(0, ROWS)[:, None].to(tl.int64)
        sums += load(parts + row * width + column, (row < count) & (column < width), SUM)
    tl.store(out + column, tl.sum(sums, 0, keep_dims=True), mask=column < width)


@triton.jit
def norm_sum_parts(
    weight_parts: tl.tensor,
    bias_parts: tl.tensor,
    by_weight: tl.tensor,
    by_bias: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds up the partial sums from `norm_gradients`. Grid axis 1 selects the weight or bias."""
    if by_weight is not None:  # noqa: SIM102 (only this outer test is made at compile time)
        if tl.program_id(1) == 0:
            _sum_columns(weight_parts, by_weight, count, width, ROWS, BLOCK)
    if by_bias is not None:  # noqa: SIM102
        if tl.program_id(1) == tl.num_programs(1) - 1:
            _sum_columns(bias_parts, by_bias, count, width, ROWS, BLOCK)
