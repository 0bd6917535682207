"""The kernel of the small linear layer."""

import triton
import triton.language as tl

from .arithmetic import aligned, product
from .interpreter import loop


# The number of rows is new for every prompt, so it must not select a variant.
@triton.jit(do_not_specialize=("count",))
def multiply(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    x_row: tl.tensor,
    x_column: tl.tensor,
    weight_row: tl.tensor,
    weight_column: tl.tensor,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Computes one tile of `x @ weight.T + bias` in float32, and rounds it once.

    `x` is [count, depth], `weight` is [width, depth], and `out` is a contiguous [count, width]. The
    arguments from `x_row` to `weight_column` are strides. There is a program for each tile, and
    each step of its loop takes DEPTH columns of `x` and `weight`. UNIT divides `count`.
    """
    tiles_in_a_row = (width + BLOCK - 1) // BLOCK
    column = tl.program_id(0) % tiles_in_a_row * BLOCK + tl.arange(0, BLOCK)
    row = tl.program_id(0) // tiles_in_a_row * ROWS + tl.arange(0, ROWS)
    has_row, has_column = row[:, None] < aligned(count, UNIT), column[None, :] < width
    x += row[:, None].to(tl.int64) * x_row
    weight += column[None, :].to(tl.int64) * weight_row

    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in loop(0, depth, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        x_tile = tl.load(
            x + inner[None, :].to(tl.int64) * x_column,
            mask=has_row & (inner[None, :] < depth),
            other=0.0,
        )
        weight_tile = tl.load(
            weight + inner[:, None].to(tl.int64) * weight_column,
            mask=has_column & (inner[:, None] < depth),
            other=0.0,
        )
        total += product(x_tile, weight_tile)
    if bias is not None:
        total += tl.load(bias + column[None, :], mask=has_column).to(tl.float32)
    out += row[:, None].to(tl.int64) * width + column[None, :]
    tl.store(out, total.to(out.dtype.element_ty), mask=has_row & has_column)
