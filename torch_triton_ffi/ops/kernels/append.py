"""The kernel that appends tokens to a key-value cache."""

import triton
import triton.language as tl


# The numbers of tokens change from call to call, so they must not select a variant.
@triton.jit(do_not_specialize=("old_count", "count"))
def append_tokens(
    old: tl.tensor,
    new: tl.tensor,
    out: tl.tensor,
    heads: tl.tensor,
    old_count: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    old_strides: tl.tuple,
    new_strides: tl.tuple,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copies ROWS tokens of one head to `out`, a contiguous [batch, heads, count, width].

    The first `old_count` tokens come from `old`, and the others from `new`. BLOCK covers `width`.
    """
    tiles = (count + ROWS - 1) // ROWS
    sequence = (tl.program_id(0) // tiles).to(tl.int64)
    batch, head = sequence // heads, sequence % heads
    token = (tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside, is_old = (token < count) & (column < width), token < old_count

    old += batch * old_strides[0] + head * old_strides[1] + token * old_strides[2]
    new += batch * new_strides[0] + head * new_strides[1] + (token - old_count) * new_strides[2]
    old_tile = tl.load(old + column, mask=inside & is_old)
    new_tile = tl.load(new + column, mask=inside & ~is_old)
    out += (sequence * count + token) * width + column
    tl.store(out, tl.where(is_old, old_tile, new_tile), mask=inside)
