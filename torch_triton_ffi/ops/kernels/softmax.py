"""Kernels of `tff.softmax`, over contiguous tensors seen as [outer, width, inner].

The resident kernels hold whole rows and need inner == 1. The looped ones read their input twice.
"""

import triton
import triton.language as tl


@triton.jit
def _load(pointer: tl.tensor, inside: tl.tensor, other: tl.constexpr) -> tl.tensor:
    """Loads in the precision that sums are kept in."""
    value = tl.load(pointer, mask=inside, other=other)
    if value.dtype != tl.float64:
        value = value.to(tl.float32)
    return value


@triton.jit
def _rows(
    count: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of this program's rows, and which of them exist."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    return row * width + column, (row < count) & (column < width)


@triton.jit
def _tile(
    start: tl.tensor, width: tl.tensor, inner: tl.tensor, BLOCK: tl.constexpr, INNER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The same for a [BLOCK, INNER] tile that begins at `start` along the softmax dimension."""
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
    offsets, inside = _rows(count, width, ROWS, BLOCK)
    logits = _load(x + offsets, inside, -float("inf"))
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
    total = tl.zeros((1, INNER), tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32)
    peak = total - float("inf")
    start = tl.zeros((), tl.int64)
    while start < width:
        offsets, inside = _tile(start, width, inner, BLOCK, INNER)
        logits = _load(x + offsets, inside, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 0, keep_dims=True))
        # While every logit so far is -inf, shifting by the peak would give NaN.
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        total = total * tl.exp(peak - shift) + tl.sum(tl.exp(logits - shift), 0, keep_dims=True)
        peak = new_peak
        start += BLOCK
    while start > 0:  # backward, because the tiles read last are the likeliest to be cached
        start -= BLOCK
        offsets, inside = _tile(start, width, inner, BLOCK, INNER)
        logits = _load(x + offsets, inside, -float("inf"))
        tl.store(out + offsets, tl.exp(logits - peak) / total, mask=inside)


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
    offsets, inside = _rows(count, width, ROWS, BLOCK)
    g, p = _load(grad + offsets, inside, 0.0), _load(probs + offsets, inside, 0.0)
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
    dot = tl.zeros((1, INNER), tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32)
    start = tl.zeros((), tl.int64)
    while start < width:
        offsets, inside = _tile(start, width, inner, BLOCK, INNER)
        g, p = _load(grad + offsets, inside, 0.0), _load(probs + offsets, inside, 0.0)
        dot += tl.sum(g * p, 0, keep_dims=True).to(dot.dtype)
        start += BLOCK
    while start > 0:
        start -= BLOCK
        offsets, inside = _tile(start, width, inner, BLOCK, INNER)
        g, p = _load(grad + offsets, inside, 0.0), _load(probs + offsets, inside, 0.0)
        tl.store(out + offsets, p * (g - dot), mask=inside)
