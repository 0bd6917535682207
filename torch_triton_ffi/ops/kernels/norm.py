"""Forward kernels of the norms. The inputs are matrices whose last stride is 1.

The kernels compute an RMS norm, or a layer norm if CENTERED is set. Given a `residual`, they
normalise `x + residual`, and write that sum to `total`. The result is scaled by `weight + OFFSET`.
Optional tensors are passed as None when absent.
"""

import triton
import triton.language as tl

from .arithmetic import (
    DEFAULT,
    DROP,
    KEEP,
    divide,
    inverse_root,
    load,
    tile_rows,
    widen,
    widen_float,
)
from .interpreter import loop


@triton.jit
def _load_row(
    x: tl.tensor,
    residual: tl.tensor,
    total: tl.tensor,
    strides: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    inside: tl.tensor,
    RESULT: tl.constexpr,
    CACHE: tl.constexpr,
) -> tl.tensor:
    if residual is None:
        value = load(x + row * strides[0] + column, inside, RESULT, CACHE)
    else:
        value = load(x + row * strides[0] + column, inside, RESULT)
        value += load(residual + row * strides[1] + column, inside, RESULT)
        # Normalise the sum as rounded for storage, because the backward will see only that.
        value = value.to(total.dtype.element_ty)
        tl.store(total + row * width + column, value, mask=inside, eviction_policy=CACHE)
        value = widen(value, RESULT)
    return value


@triton.jit
def load_weight(
    weight: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    OFFSET: tl.constexpr,
    RESULT: tl.constexpr,
    CACHE: tl.constexpr = KEEP,
) -> tl.tensor:
    if weight is None:
        value = 1.0
    else:
        value = load(weight + column, column < width, RESULT, CACHE)
        if OFFSET != 0:
            value += OFFSET
    return value


@triton.jit
def _scale_and_shift(
    normed: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    OFFSET: tl.constexpr,
    RESULT: tl.constexpr,
) -> tl.tensor:
    normed *= load_weight(weight, column, width, OFFSET, RESULT)
    if bias is not None:
        normed += load(bias + column, column < width, RESULT, KEEP)
    return normed


@triton.jit
def centre(
    value: tl.tensor, total: tl.tensor, inside: tl.tensor, width: tl.tensor, RESULT: tl.constexpr
) -> tl.tensor:
    """Subtracts each row's mean, given the row's sum in `total`.

    A constant row must become exactly zero. For results wider than 16 bits, a second subtraction
    removes the rounding error of the first.
    """
    value = tl.where(inside, value - divide(total, width, total.dtype), 0.0)
    if RESULT.primitive_bitwidth > 16:
        value -= tl.where(inside, divide(tl.sum(value, 1, keep_dims=True), width, RESULT), 0.0)
    return value


@triton.jit
def merge_lanes(
    means: tl.tensor, squares: tl.tensor, width: tl.tensor, RESULT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A row's mean and variance, from the running sums of Welford's algorithm in each lane."""
    BLOCK: tl.constexpr = means.shape[1]
    counts = (width // BLOCK + (tl.arange(0, BLOCK)[None, :] < width % BLOCK)).to(means.dtype)
    mean = divide(tl.sum(counts * means, 1, keep_dims=True), width, RESULT)
    mean += divide(tl.sum(counts * (means - mean), 1, keep_dims=True), width, RESULT)
    squares += counts * (means - mean) * (means - mean)
    return mean, divide(tl.sum(squares, 1, keep_dims=True), width, RESULT)


@triton.jit
def norm_resident(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    strides: tl.tuple,
    count: tl.tensor,
    width: tl.tensor,
    eps: tl.float64,
    CENTERED: tl.constexpr,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Normalises rows that fit in registers, reading each row once."""
    RESULT: tl.constexpr = out.dtype.element_ty
    row, column = tile_rows(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    inside = (row < count) & (column < width)
    value = _load_row(x, residual, total, strides, row, column, width, inside, RESULT, DEFAULT)
    if CENTERED:
        value = centre(value, tl.sum(value, 1, keep_dims=True), column < width, width, RESULT)
    variance = divide(tl.sum(value * value, 1, keep_dims=True), width, RESULT)
    value *= inverse_root(variance + widen_float(eps, RESULT), RESULT)
    value = _scale_and_shift(value, weight, bias, column, width, OFFSET, RESULT)
    tl.store(out + row * width + column, value, mask=inside)


@triton.jit
def norm_looped(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    strides: tl.tuple,
    width: tl.tensor,
    eps: tl.float64,
    CENTERED: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Normalises one row that is too wide for registers, reading it twice.

    The second pass runs backward, so that much of the row is still in the cache.
    """
    RESULT: tl.constexpr = out.dtype.element_ty
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    blocks = (width - 1) // BLOCK + 1
    squares = widen(tl.zeros((1, BLOCK), tl.float32), RESULT)
    means = squares
    for block in loop(0, blocks):
        column = block * BLOCK + lane
        inside = column < width
        value = _load_row(x, residual, total, strides, row, column, width, inside, RESULT, KEEP)
        if CENTERED:
            step = tl.where(inside, value - means, 0.0)
            means += step * (1 / widen(block + 1, RESULT))
            squares += step * (value - means)
        else:
            squares += value * value
    if CENTERED:
        mean, variance = merge_lanes(means, squares, width, RESULT)
    else:
        variance = divide(tl.sum(squares, 1, keep_dims=True), width, RESULT)
    scale = inverse_root(variance + widen_float(eps, RESULT), RESULT)
    if residual is None:
        source = x + row * strides[0]
    else:
        source = total + row * width
        tl.debug_barrier()  # this thread may load values that another thread stored
    for block in loop(0, blocks):
        column = (blocks - 1 - block) * BLOCK + lane
        value = load(source + column, column < width, RESULT, DROP)
        if CENTERED:
            value -= mean
        value = _scale_and_shift(value * scale, weight, bias, column, width, OFFSET, RESULT)
        tl.store(out + row * width + column, value, mask=column < width, eviction_policy=DROP)
