"""The kernel of `tff.rope` and of its backward, over [batch, heads, tokens, width] tensors."""

import triton
import triton.language as tl

from .arithmetic import KEEP, load, widen
from .interpreter import loop


@triton.jit
def _rotate_heads(
    x: tl.tensor,
    out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    strides: tl.tuple,
    sizes: tl.tuple,
    heads: tl.tensor,
    rest: tl.tensor,
    TRANSPOSED: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Rotates this program's tile of `x`. Each row of the tile is one head of one token."""
    RESULT: tl.constexpr = out.dtype.element_ty
    positions, tokens, groups, half = sizes
    row = tl.arange(0, TOKENS * HEADS)[:, None]
    # `0 * positions` makes this 64-bit only if `positions` is, because 64-bit division is slow.
    position = (tl.program_id(0) // groups + 0 * positions) * TOKENS
    if TOKENS > 1:
        position += row // HEADS
    head = (tl.program_id(0) % groups).to(tl.int64) * HEADS + row % HEADS
    batch, token = (position // tokens).to(tl.int64), (position % tokens).to(tl.int64)
    x += batch * strides[0][0] + head * strides[0][1] + token * strides[0][2]
    out += batch * strides[1][0] + head * strides[1][1] + token * strides[1][2]
    cos += batch * strides[2][0] + token * strides[2][2]
    sin += batch * strides[3][0] + token * strides[3][2]
    exists = (position < positions) & (head < heads)
    lane = tl.arange(0, BLOCK)[None, :].to(tl.int64)
    for start in loop(0, half, BLOCK):
        low, high = start + lane, start + lane + half
        inside, has_angle = exists & (low < half), (position < positions) & (low < half)
        first = load(x + low * strides[0][3], inside, RESULT)
        second = load(x + high * strides[0][3], inside, RESULT)
        cos_low = load(cos + low * strides[2][3], has_angle, RESULT, KEEP)
        cos_high = load(cos + high * strides[2][3], has_angle, RESULT, KEEP)
        sin_low = load(sin + low * strides[3][3], has_angle, RESULT, KEEP)
        sin_high = load(sin + high * strides[3][3], has_angle, RESULT, KEEP)
        if TRANSPOSED:
            sin_low, sin_high = -sin_high, -sin_low
        tl.store(out + low * strides[1][3], first * cos_low - second * sin_low, mask=inside)
        tl.store(out + high * strides[1][3], second * cos_high + first * sin_high, mask=inside)
    if rest is not None:
        for start in loop(0, rest, BLOCK):
            column, inside = 2 * half + start + lane, exists & (start + lane < rest)
            kept = tl.load(x + column * strides[0][3], mask=inside)
            tl.store(out + column * strides[1][3], widen(kept, RESULT), mask=inside)


@triton.jit
def rope_rotate(
    q: tl.tensor,
    k: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    strides: tl.tuple,
    sizes: tl.tuple,
    q_heads: tl.tensor,
    k_heads: tl.tensor,
    rest: tl.tensor,
    TRANSPOSED: tl.constexpr,
    TOKENS: tl.constexpr,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Rotates `q` and `k`. A program takes TOKENS tokens, and one group of heads in both tensors.

    `strides` has the strides of the six tensors, in order. `sizes` holds the total number of
    tokens, the tokens in one sequence, the number of groups of heads, and the distance between two
    columns that rotate together. `rest`, unless None, is the number of last columns to copy
    unchanged.
    """
    of_q = (strides[0], strides[2], strides[4], strides[5])
    of_k = (strides[1], strides[3], strides[4], strides[5])
    _rotate_heads(
        q, q_out, cos, sin, of_q, sizes, q_heads, rest, TRANSPOSED, TOKENS, Q_HEADS, BLOCK
    )
    _rotate_heads(
        k, k_out, cos, sin, of_k, sizes, k_heads, rest, TRANSPOSED, TOKENS, K_HEADS, BLOCK
    )
