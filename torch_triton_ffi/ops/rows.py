"""Views tensors as matrices, and chooses the tiles that a launch covers them with.

The arithmetic uses `torch.sym_min` and `torch.sym_max`. Unlike `min` and `max` they add no guard to
a trace, so one plan serves every size. The tile sizes that the ops ask for were the fastest in a
sweep on an H100, in bfloat16.
"""

import math
from typing import TypedDict

import torch
from torch import Tensor

# The widest row that a kernel can keep in registers, in bytes of the accumulator's dtype.
RESIDENT_BYTES = 128 * 1024
# How many 16-bit elements fill a GPU's widest load.
WIDEST_LOAD = 8


class Tiling(TypedDict):
    """Launch arguments that give each program a tile of ROWS rows and BLOCK columns."""

    ROWS: int
    BLOCK: int
    num_warps: int


def as_rows(tensor: Tensor) -> Tensor:
    """`tensor` as a matrix whose last stride is 1. It is a view if possible, or else a copy."""
    if tensor.stride(-1) != 1:
        tensor = tensor.contiguous()
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor[None]


def row_count(tensor: Tensor) -> int:
    """The number of rows in `as_rows(tensor)`. `Size.numel` would fix the sizes in a trace."""
    return math.prod(tensor.shape[:-1])


def row_strides(*matrices: Tensor | None) -> tuple[int, ...]:
    return tuple(0 if matrix is None else matrix.stride(0) for matrix in matrices)


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def cdiv(count: int, size: int) -> int:
    return (count + size - 1) // size


# Newer torch types `sym_min` and `sym_max` as returning `int | SymInt`, but our sizes pass as ints.
def clamp(value: int, lowest: int, highest: int) -> int:
    return torch.sym_min(torch.sym_max(value, lowest), highest)  # type: ignore[return-value]


def block_for(width: int, widest: int) -> int:
    """The power of 2 that covers `width`, but at most `widest`."""
    from triton import next_power_of_2

    return clamp(next_power_of_2(width), 1, widest)


def tiling(width: int, widest: int, smallest_tile: int, per_warp: int) -> Tiling:
    """Chooses a tile for rows of `width` elements.

    The tile has at most `widest` columns, and enough rows to hold at least `smallest_tile`
    elements. There is one warp for every `per_warp` elements.
    """
    block = block_for(width, widest)
    rows = torch.sym_max(smallest_tile // block, 1)
    warps = clamp(torch.sym_max(block, smallest_tile) // per_warp, 1, 32)  # type: ignore[arg-type]
    return {"ROWS": rows, "BLOCK": block, "num_warps": warps}  # type: ignore[typeddict-item]


def whole_rows(width: int, device: torch.device, widest: int = RESIDENT_BYTES) -> Tiling:
    """The tiling for a kernel that holds whole rows in registers, and reduces over each row."""
    # On a CPU each intermediate result is an array, and together they should fit the nearest cache.
    tiles = tiling(width, widest, 1024 if device.type == "cpu" else 2048, 512)
    warps = tiles["num_warps"]
    return tiles | {"num_warps": clamp(tiles["BLOCK"] // 1024, torch.sym_min(warps, 8), 32)}  # type: ignore[return-value, arg-type]


def tile_count(count: int, width: int, tiles: Tiling) -> int:
    """The number of tiles that cover a matrix of `count` rows and `width` columns."""
    return cdiv(count, tiles["ROWS"]) * cdiv(width, tiles["BLOCK"])
