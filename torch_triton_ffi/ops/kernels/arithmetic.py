"""Arithmetic and indexing that the kernels share.

The GPU's fast `exp` and division are accurate enough for a 16-bit result, but not for a wider one.
The functions here take the result's dtype as RESULT, and use the accurate forms when it is wider.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .interpreter import INTERPRETED

# Eviction policies for loads and stores: KEEP data that will be read again, and DROP the rest.
DEFAULT = tl.constexpr("")
KEEP = tl.constexpr("evict_last")
DROP = tl.constexpr("evict_first")


@triton.jit
def widen(value: tl.tensor, RESULT: tl.constexpr) -> tl.tensor:
    """Converts `value` to the dtype to compute in: float64 for a float64 result, else float32."""
    return value.to(tl.float64 if tl.float64 == RESULT else tl.float32)


@triton.jit
def widen_float(value: tl.float64, RESULT: tl.constexpr) -> tl.tensor:
    """`widen` for a kernel's float argument, which stays a Python float in the interpreter."""
    return widen(tl.full((), value, tl.float64), RESULT)


@triton.jit
def load(
    pointer: tl.tensor, inside: tl.tensor, RESULT: tl.constexpr, CACHE: tl.constexpr = DEFAULT
) -> tl.tensor:
    """Loads and widens a block. Masked-off elements are 0."""
    return widen(tl.load(pointer, mask=inside, other=0.0, eviction_policy=CACHE), RESULT)


@triton.jit
def load_logits(
    pointer: tl.tensor, inside: tl.tensor, RESULT: tl.constexpr, CACHE: tl.constexpr = DEFAULT
) -> tl.tensor:
    """Loads and widens a block. Masked-off elements are -inf, which a softmax ignores."""
    return widen(tl.load(pointer, mask=inside, other=-float("inf"), eviction_policy=CACHE), RESULT)


@triton.jit
def exp(value: tl.tensor, RESULT: tl.constexpr) -> tl.tensor:
    if RESULT.primitive_bitwidth == 16:
        result = tl.exp2(value * 1.4426950408889634)
    elif INTERPRETED:
        result = tl.exp(value)
    else:
        result = libdevice.exp(value)
    return result


@triton.jit
def log(value: tl.tensor) -> tl.tensor:
    return tl.log(value) if INTERPRETED else libdevice.log(value)


@triton.jit
def divide(top: tl.tensor, bottom: tl.tensor, RESULT: tl.constexpr) -> tl.tensor:
    return tl.div_rn(top, tl.cast(bottom, tl.float32)) if tl.float32 == RESULT else top / bottom


@triton.jit
def inverse_root(value: tl.tensor, RESULT: tl.constexpr) -> tl.tensor:
    if RESULT.primitive_bitwidth == 16:
        result = tl.rsqrt(value)
    else:
        result = (1 / tl.sqrt(value.to(tl.float64))).to(value.dtype)
    return result


@triton.jit
def _add_pairs(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return a + c, b + d


@triton.jit
def two_row_sums(first: tl.tensor, second: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Sums the rows of two blocks in one reduction, so that the warps exchange data only once."""
    if INTERPRETED:  # the interpreter's `tl.reduce` would call `_add_pairs` for each element
        sums = tl.sum(first, 1, keep_dims=True), tl.sum(second, 1, keep_dims=True)
    else:
        sums = tl.reduce((first, second), 1, _add_pairs, keep_dims=True)
    return sums


@triton.jit
def tile_rows(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The row numbers of a tile, as a column. They are int64, so that offsets cannot overflow."""
    return tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def tile_of_program(
    width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows and the first column of this program's tile, when a 1-D grid covers a matrix."""
    blocks = tl.cast((width - 1) // BLOCK + 1, tl.int32)
    start = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK
    return tile_rows(tl.program_id(0) // blocks, ROWS), start


@triton.jit
def product(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """A matrix product with a float32 result, which never rounds its factors to TF32."""
    if INTERPRETED:  # The interpreter would multiply the bits of bfloat16 numbers as integers.
        left, right = left.to(tl.float32), right.to(tl.float32)
    if left.dtype == tl.float32:
        result = tl.dot(left, right, input_precision="ieee")
    else:
        result = tl.dot(left, right)
    return result


@triton.jit
def aligned(number: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """`number` unchanged, in a form from which the compiler sees that UNIT divides it."""
    return number // UNIT * UNIT
