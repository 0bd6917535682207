"""Kernels of `tff.add`. Both treat `out` as a flat array, and write it in memory order."""

import torch
import triton
import triton.language as tl


def triton_dtype(dtype: torch.dtype) -> tl.dtype:
    return tl.int1 if dtype == torch.bool else getattr(tl, str(dtype).removeprefix("torch."))


@triton.jit
def _cast(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    # Convert to a 16-bit float by way of float32, as torch does, so that the rounding is the same.
    if value.dtype != DTYPE and (DTYPE.primitive_bitwidth == 16 and DTYPE.is_floating()):
        value = value.to(tl.float32)
    return value.to(DTYPE)


@triton.jit
def _sum(x: tl.tensor, y: tl.tensor, SUM_DTYPE: tl.constexpr, OUT_DTYPE: tl.constexpr) -> tl.tensor:
    a, b = _cast(x, SUM_DTYPE), _cast(y, SUM_DTYPE)
    if tl.int1 == SUM_DTYPE:
        total = a | b
    elif SUM_DTYPE.primitive_bitwidth == 16 and SUM_DTYPE.is_floating():
        total = (a.to(tl.float32) + b.to(tl.float32)).to(SUM_DTYPE)
    else:
        total = a + b
    return _cast(total, OUT_DTYPE)


@triton.jit
def add_flat(
    x: tl.tensor,
    y: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    SUM_DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds operands that are dense, and have the same memory order as `out`."""
    start = tl.program_id(0).to(tl.int64) * BLOCK
    index = start + tl.arange(0, BLOCK)
    # Full blocks use no mask, because a mask prevents vectorised loads whenever `count` is odd.
    if start + BLOCK <= count:
        total = _sum(tl.load(x + index), tl.load(y + index), SUM_DTYPE, out.dtype.element_ty)
        tl.store(out + index, total)
    else:
        inside = index < count
        a, b = tl.load(x + index, mask=inside), tl.load(y + index, mask=inside)
        tl.store(out + index, _sum(a, b, SUM_DTYPE, out.dtype.element_ty), mask=inside)


@triton.jit
def add_strided(
    x: tl.tensor,
    y: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    dims: tl.tuple,
    RANK: tl.constexpr,
    WIDE: tl.constexpr,
    SUM_DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds strided or broadcast operands of RANK dimensions, of which 0 is the innermost.

    `dims` has (size, x stride, y stride) for each dimension. WIDE selects 64-bit indices. They are
    used only when needed, because dividing them is slower.
    """
    program = tl.program_id(0)
    if WIDE:
        program = program.to(tl.int64)
    index = program * BLOCK + tl.arange(0, BLOCK)
    rest = index
    for dim in tl.static_range(RANK):
        size, x_stride, y_stride = dims[dim]
        position = rest if dim == RANK - 1 else rest % size
        rest = rest // size
        x = x + position * x_stride
        y = y + position * y_stride
    inside = index < count
    a, b = tl.load(x, mask=inside), tl.load(y, mask=inside)
    tl.store(out + index, _sum(a, b, SUM_DTYPE, out.dtype.element_ty), mask=inside)
