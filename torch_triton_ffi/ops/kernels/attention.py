"""The kernels of `tff.attention`, for a few queries over any number of keys, and short prompts.

A row is one query of one head. The query heads that share a key head form a group, and a program
takes the rows of a group together, so that it loads each key and value once for all of them.

The softmax is computed online. For the keys seen so far, each row keeps `peak`, its highest score,
`total`, the sum of `exp(score - peak)`, and `mixed`, the sum of the values under those weights.
"""

import triton
import triton.language as tl

from .arithmetic import aligned, divide, exp, product
from .interpreter import loop

# Triton would compile a new variant when one of these becomes, or stops being, a multiple of 16.
# They all may change with the number of tokens, which is new for every prompt and every token.
_FOLLOW_THE_TOKENS = (
    *("queries", "keys", "lookahead"),
    *("k_batch", "k_head", "k_token", "v_batch", "v_head", "v_token"),
    *("mask", "mask_batch", "mask_head", "mask_query", "mask_key"),
)


@triton.jit
def _finite(peak: tl.tensor) -> tl.tensor:
    """What to subtract from a row's scores. If all are -inf, their peak would give NaN."""
    return tl.where(peak == -float("inf"), 0.0, peak)


@triton.jit
def _average(mixed: tl.tensor, total: tl.tensor, RESULT: tl.constexpr) -> tl.tensor:
    """A row that sees no key has a total of 0, and gives zeros as it does in PyTorch."""
    return divide(mixed, tl.where(total == 0, 1.0, total), RESULT).to(RESULT)


@triton.jit(do_not_specialize=_FOLLOW_THE_TOKENS)
def attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    mask: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    scale: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    queries: tl.tensor,
    keys: tl.int64,
    lookahead: tl.int64,
    q_batch: tl.int64,
    q_head: tl.int64,
    q_token: tl.int64,
    k_batch: tl.int64,
    k_head: tl.int64,
    k_token: tl.int64,
    v_batch: tl.int64,
    v_head: tl.int64,
    v_token: tl.int64,
    mask_batch: tl.int64,
    mask_head: tl.int64,
    mask_query: tl.int64,
    mask_key: tl.int64,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    V_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
    V_BLOCK: tl.constexpr,
) -> None:
    """Attends from ROWS rows of one group to one split of the keys, KEYS keys at a time.

    The grid is (batch * kv_heads * tiles of rows, splits). Query `i` sees the keys up to
    `i + lookahead`. The arguments from `q_batch` to `mask_key` are strides. UNIT divides those of
    `k` and `v`, and the columns of `q`, `k` and `v` have a stride of 1.

    If `sums` is None, there is one split, and `out` is the result, as [batch, queries, heads,
    V_WIDTH]. Otherwise `out` gets each split's `mixed`, as [batch, queries, heads, splits,
    V_WIDTH], and `sums` gets its `peak` and `total`, for `combine_splits`.
    """
    RESULT: tl.constexpr = q.dtype.element_ty
    tiles = (group * queries + ROWS - 1) // ROWS
    row = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    batch = (tl.program_id(0) // tiles // kv_heads).to(tl.int64)
    kv_head = (tl.program_id(0) // tiles % kv_heads).to(tl.int64)
    head, query = kv_head * group + row % group, (row // group).to(tl.int64)
    has_row = row < group * queries
    column, v_column = tl.arange(0, BLOCK), tl.arange(0, V_BLOCK)

    q += batch * q_batch + head[:, None] * q_head + query[:, None] * q_token + column[None, :]
    q_tile = tl.load(q, mask=has_row[:, None] & (column[None, :] < WIDTH), other=0.0)
    k += batch * aligned(k_batch, UNIT) + kv_head * aligned(k_head, UNIT)
    v += batch * aligned(v_batch, UNIT) + kv_head * aligned(v_head, UNIT)
    k_step, v_step = aligned(k_token, UNIT), aligned(v_token, UNIT)
    if mask is not None:
        mask += batch * mask_batch + head[:, None] * mask_head + query[:, None] * mask_query

    split, splits = tl.program_id(1), tl.num_programs(1)
    span = tl.cdiv(tl.cdiv(keys.to(tl.int64), splits), KEYS) * KEYS
    end = tl.minimum(tl.minimum((split + 1) * span, keys), tl.max(query) + lookahead + 1)
    peak = tl.full((ROWS,), -float("inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, V_BLOCK), tl.float32)
    for start in loop(split * span, end, KEYS):
        key = start + tl.arange(0, KEYS)
        has_key = key < end
        k_inside = has_key[None, :] & (column[:, None] < WIDTH)
        k_tile = tl.load(k + key[None, :] * k_step + column[:, None], mask=k_inside, other=0.0)
        scores = product(q_tile, k_tile) * scale
        seen = has_row[:, None] & has_key[None, :] & (key[None, :] <= query[:, None] + lookahead)
        if mask is not None:
            given = tl.load(mask + key[None, :] * mask_key, mask=seen, other=0)
            if mask.dtype.element_ty == tl.int1:
                seen = seen & (given != 0)
            else:
                scores += given.to(tl.float32)
        scores = tl.where(seen, scores, -float("inf"))

        # The peak is subtracted before `exp` converts to base 2. In the other order, a row whose
        # mask is the lowest float32 throughout would overflow.
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = exp(scores - _finite(new_peak)[:, None], RESULT)
        shrink = exp(peak - _finite(new_peak), RESULT)
        v_inside = has_key[:, None] & (v_column[None, :] < V_WIDTH)
        v_tile = tl.load(v + key[:, None] * v_step + v_column[None, :], mask=v_inside, other=0.0)
        mixed = mixed * shrink[:, None] + product(weights.to(RESULT), v_tile)
        total = total * shrink + tl.sum(weights, 1)
        peak = new_peak

    place = ((batch * queries + query) * kv_heads * group + head) * splits + split
    out += place[:, None] * V_WIDTH + v_column[None, :]
    inside = has_row[:, None] & (v_column[None, :] < V_WIDTH)
    if sums is None:
        tl.store(out, _average(mixed, total[:, None], RESULT), mask=inside)
    else:
        tl.store(out, mixed, mask=inside)
        tl.store(sums + 2 * place, peak, mask=has_row)
        tl.store(sums + 2 * place + 1, total, mask=has_row)


@triton.jit(do_not_specialize=("splits",))
def combine_splits(
    parts: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    V_WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Merges what `attend` has left for each split of one row, in BLOCK of the row's columns.

    The peaks and totals are kept apart, because as one logarithm a huge peak would absorb a total.
    """
    RESULT: tl.constexpr = out.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place, has_split = row * splits + tl.arange(0, SPLITS), tl.arange(0, SPLITS) < splits
    peaks = tl.load(sums + 2 * place, mask=has_split, other=-float("inf"))
    totals = tl.load(sums + 2 * place + 1, mask=has_split, other=0.0)
    shrink = exp(peaks - _finite(tl.max(peaks, 0)), RESULT)
    inside = has_split[:, None] & (column[None, :] < V_WIDTH)
    mixed = tl.load(parts + place[:, None] * V_WIDTH + column[None, :], mask=inside, other=0.0)
    result = _average(tl.sum(mixed * shrink[:, None], 0), tl.sum(totals * shrink, 0), RESULT)
    tl.store(out + row * V_WIDTH + column, result, mask=column < V_WIDTH)
