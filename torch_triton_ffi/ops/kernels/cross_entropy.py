"""Kernels of the cross-entropy losses, over rows of logits whose elements are adjacent.

A row's `normalisers` are its largest logit and the log of its sum of exp(logit - largest). Added
up, they would lose the second's last digits whenever the logits are large.
"""

import triton
import triton.language as tl

from .arithmetic import (
    DEFAULT,
    DROP,
    KEEP,
    divide,
    exp,
    load,
    load_logits,
    log,
    tile_of_program,
    tile_rows,
    widen,
    widen_float,
)
from .interpreter import device_assert, loop


@triton.jit
def _gradient(
    log_probability: tl.tensor,
    label: tl.tensor,
    counted: tl.tensor,
    scale: tl.tensor,
    smoothing: tl.tensor,
    width: tl.tensor,
    RESULT: tl.constexpr,
) -> tl.tensor:
    """Of a tile of logits. `label` counts from the tile's first column."""
    BLOCK: tl.constexpr = log_probability.shape[1]
    # In 32 bits, which the comparison of every element needs to be cheap.
    lane = tl.where((label >= 0) & (label < BLOCK), label, -1).to(tl.int32)
    share = divide(widen_float(smoothing, RESULT), tl.maximum(width, 1), RESULT)
    is_label = tl.arange(0, BLOCK)[None, :] == lane
    # Both terms are scaled before they are subtracted, as in torch. An infinite scale then gives
    # NaN for each class that has a share of the target, and infinity for the others.
    of_label = (widen_float(1 - smoothing, RESULT) + share) * scale
    wanted = tl.where(is_label, of_label, tl.where(share == 0, 0.0, share * scale))
    return tl.where(counted, exp(log_probability, RESULT) * scale - wanted, 0.0)


@triton.jit(debug=True, do_not_specialize=["ignore_index"])
def loss_forward(
    logits: tl.tensor,
    target: tl.tensor,
    losses: tl.tensor,
    parts: tl.tensor,
    normalisers: tl.tensor,
    row_grads: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ignore_index: tl.tensor,
    smoothing: tl.float64,
    SMOOTHS: tl.constexpr,
    FACTOR: tl.constexpr,
    MESSAGE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes each row's loss to `losses`, or each program's sum and number of them to `parts`.

    With a FACTOR it overwrites the logits with their gradient, times that and any `row_grads`.
    """
    RESULT: tl.constexpr = logits.dtype.element_ty
    row, lane = tile_rows(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    logits += row * stride
    label = tl.load(target + row, mask=row < count, other=0).to(tl.int64)
    counted = (row < count) & (label != ignore_index)
    in_range = (label >= 0) & (label < width)
    chosen = load(logits + label, counted & in_range, RESULT)
    total, spread, shift = tl.zeros_like(chosen), tl.zeros_like(chosen), tl.zeros_like(chosen)
    peak = total - float("inf")
    blocks = (width - 1) // BLOCK + 1
    for block in loop(0, blocks):
        column = block * BLOCK + lane
        inside = (row < count) & (column < width)
        value = load_logits(logits + column, inside, RESULT, DEFAULT if FACTOR is None else KEEP)
        new_peak = tl.maximum(peak, tl.max(value, 1, keep_dims=True))
        # While every logit so far is -inf, shifting by the peak would give NaN.
        new_shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)
        if SMOOTHS:  # the sum of the logits less the shift
            spread += tl.sum(tl.where(inside, value - new_shift, 0.0), 1, keep_dims=True)
            spread -= (new_shift - shift) * (block * BLOCK)
        shift = new_shift
        total *= exp(peak - shift, RESULT)
        total += tl.sum(exp(value - shift, RESULT), 1, keep_dims=True)
        peak = new_peak
    device_assert(in_range | ~counted, MESSAGE)
    log_total = log(total)
    chosen -= peak
    if SMOOTHS:
        chosen *= widen_float(1 - smoothing, RESULT)
        chosen += widen_float(smoothing, RESULT) * divide(spread, width, RESULT)
    loss = tl.where(counted, log_total - chosen, 0.0)
    if normalisers is not None:
        tl.store(normalisers + 2 * row, peak, mask=row < count)
        tl.store(normalisers + 2 * row + 1, log_total, mask=row < count)
    if losses is not None:
        tl.store(losses + row, loss, mask=row < count)
    else:
        parts += 2 * tl.program_id(0).to(tl.int64)
        tl.store(parts, tl.sum(loss))
        tl.store(parts + 1, tl.sum(counted.to(tl.int32)))
    if FACTOR is not None:
        scale = FACTOR if row_grads is None else load(row_grads + row, row < count, RESULT) * FACTOR
        tl.debug_barrier()  # another thread may not have loaded its chosen logit yet
        for block in loop(0, blocks):
            start = (blocks - 1 - block) * BLOCK  # the last are the likeliest to be in the cache
            inside = (row < count) & (start + lane < width)
            value = load(logits + start + lane, inside, RESULT, DROP) - peak - log_total
            value = _gradient(value, label - start, counted, scale, smoothing, width, RESULT)
            tl.store(logits + start + lane, value, mask=inside, eviction_policy=DROP)


@triton.jit
def loss_reduce(
    parts: tl.tensor,
    loss: tl.tensor,
    divisor: tl.tensor,
    count: tl.tensor,
    MEAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program. `divisor`, unless None, gets what the sum was divided by.

    It gets zero if every label is ignored, whatever the reduction.
    """
    sums = tl.zeros((BLOCK, 2), tl.float64)
    for start in loop(0, count, BLOCK):
        part = start + tl.arange(0, BLOCK)[:, None].to(tl.int64)
        sums += load(parts + 2 * part + tl.arange(0, 2)[None, :], part < count, tl.float64)
    total, labels = tl.split(tl.sum(sums, 0))
    if MEAN:
        total /= labels
    else:
        labels = tl.minimum(labels, 1.0)
    tl.store(loss, widen(total, loss.dtype.element_ty))
    if divisor is not None:
        tl.store(divisor, labels)


@triton.jit(do_not_specialize=["ignore_index"])
def loss_backward(
    logits: tl.tensor,
    target: tl.tensor,
    normalisers: tl.tensor,
    grad: tl.tensor,
    divisor: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    count: tl.tensor,
    width: tl.tensor,
    ignore_index: tl.tensor,
    smoothing: tl.float64,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`strides` are the row strides of `logits` and `grad`. `divisor` may be None."""
    RESULT: tl.constexpr = out.dtype.element_ty
    row, start = tile_of_program(width, ROWS, BLOCK)
    column = start + tl.arange(0, BLOCK)[None, :]
    inside = (row < count) & (column < width)
    value = load(logits + row * strides[0] + column, inside, RESULT)
    label = tl.load(target + row, mask=row < count, other=0).to(tl.int64)
    peak = load(normalisers + 2 * row, row < count, RESULT)
    log_total = load(normalisers + 2 * row + 1, row < count, RESULT)
    scale = load(grad + row * strides[1], row < count, RESULT)
    if divisor is not None:
        scale = divide(scale, widen(tl.load(divisor), RESULT), RESULT)
    counted = label != ignore_index
    result = _gradient(
        value - peak - log_total, label - start, counted, scale, smoothing, width, RESULT
    )
    tl.store(out + row * width + column, result, mask=inside)


@triton.jit(do_not_specialize=["width", "ignore_index"])
def loss_rescale(
    unscaled: tl.tensor,
    grad: tl.tensor,
    divisor: tl.tensor,
    target: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ignore_index: tl.tensor,
    FACTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`unscaled * FACTOR * grad / divisor`, where `grad` and `divisor` are scalar tensors.

    `target` has a label for each row of `unscaled`. It is None if each row sums over all labels.
    """
    RESULT: tl.constexpr = out.dtype.element_ty
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = load(unscaled + index, index < count, RESULT)
    labels = widen(tl.load(divisor), RESULT)
    scale = divide(widen(tl.load(grad), RESULT), labels, RESULT) * FACTOR
    if tl.abs(scale) < float("inf"):
        value *= scale
    elif target is None:
        # Torch never multiplies an ignored label's zeros by the scale, which would make them NaN.
        # What a counted label adds to is NaN in torch too, as the difference of two infinities.
        value *= tl.where(labels == 0, 0.0, float("nan"))
    else:
        label = tl.load(target + index // width, mask=index < count, other=0).to(tl.int64)
        value *= tl.where(label == ignore_index, 0.0, float("nan"))
    tl.store(out + index, value, mask=index < count)
