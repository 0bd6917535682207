"""Kernels of `tff.softmax`, over contiguous tensors seen as [outer, width, inner].

The resident kernels hold whole rows in registers, and need `inner == 1`. The looped kernels take
any shape, and read their input twice.
"""

import triton
import triton.language as tl

from .arithmetic import DROP, KEEP, load, load_logits, tile_rows


@triton.jit
def _rows(
    count: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of this program's rows, and the mask of those that lie within the tensor."""
    row = tile_rows(tl.program_id(0), ROWS)
    column = tl.arange(0, BLOCK)[None, :]
    return row * width + column, (row < count) & (column < width)


@triton.jit
def _tile(
    start: tl.tensor, width: tl.tensor, inner: tl.tensor, BLOCK: tl.constexpr, INNER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets and mask of a [BLOCK, INNER] tile, from `start` along the softmax dimension."""
    program = tl.program_id(0).to(tl.int64)
    lane_blocks = (inner - 1) // INNER + 1
    position = start + tl.arange(0, BLOCK)[:, None]
    lane = program % lane_blocks * INNER + tl.arange(0, INNER)[None, :]
    offsets = (program // lane_blocks * width + position) * inner + lane
    return offsets, (position < width) & (lane < inner)


@triton.jit
def forward_resident(
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    RESULT: tl.constexpr = out.dtype.element_ty
    offsets, inside = _rows(count, width, ROWS, BLOCK)
    logits = load_logits(x + offsets, inside, RESULT)
    weights = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    tl.store(out + offsets, weights / tl.sum(weights, 1, keep_dims=True), mask=inside)


@triton.jit
def forward_looped(
    x: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    BLOCK: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    RESULT: tl.constexpr = out.dtype.element_ty
    total = tl.zeros((1, INNER), tl.float64 if tl.float64 == RESULT else tl.float32)
    peak = total - float("inf")
    start = tl.zeros((), tl.int64)
    while start < width:
        offsets, inside = _tile(start, width, inner, BLOCK, INNER)
        logits = load_logits(x + offsets, inside, RESULT, KEEP)
        new_peak = tl.maximum(peak, tl.max(logits, 0, keep_dims=True))
        # While every logit so far is -inf, shifting by the peak would give NaN.
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        total = total * tl.exp(peak - shift) + tl.sum(tl.exp(logits - shift), 0, keep_dims=True)
        peak = new_peak
        start += BLOCK
    while start > 0:  # backward, because the tiles read last are the likeliest to be cached
        start -= BLOCK
        offsets, inside = _tile(start, width, inner, BLOCK, INNER)
        logits = load_logits(x + offsets, inside, RESULT, DROP)
        tl.store(out + offsets, tl.exp(logits - peak) / total, mask=inside, eviction_policy=DROP)


@triton.jit
def backward_resident(
    grad: tl.tensor,
    probs: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    RESULT: tl.constexpr = out.dtype.element_ty
    offsets, inside = _rows(count, width, ROWS, BLOCK)
    g = load(grad + offsets, inside, RESULT)
    p = load(probs + offsets, inside, RESULT)
    tl.store(out + offsets, p * (g - tl.sum(g * p, 1, keep_dims=True)), mask=inside)


@triton.jit
def backward_looped(
    grad: tl.tensor,
    probs: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    inner: tl.tensor,
    BLOCK: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    RESULT: tl.constexpr = out.dtype.element_ty
    dot = tl.zeros((1, INNER), tl.float64 if tl.float64 == RESULT else tl.float32)
    start = tl.zeros((), tl.int64)
    while start < width:
        offsets, inside = _tile(start, width, inner, BLOCK, INNER)
        g = load(grad + offsets, inside, RESULT, KEEP)
        p = load(probs + offsets, inside, RESULT, KEEP)
        dot += tl.sum(g * p, 0, keep_dims=True).to(dot.dtype)
        start += BLOCK
    while start > 0:
        start -= BLOCK
        offsets, inside = _tile(start, width, inner, BLOCK, INNER)
        g = load(grad + offsets, inside, RESULT, DROP)
        p = load(probs + offsets, inside, RESULT, DROP)
        tl.store(out + offsets, p * (g - dot), mask=inside, eviction_policy=DROP)
