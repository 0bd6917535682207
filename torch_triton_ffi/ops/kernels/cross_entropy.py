"""Kernels of the cross-entropy losses. The logits are a matrix whose last stride is 1.

A row has two `normalisers`: its largest logit (`peak`), and log(sum(exp(logit - peak))). Their sum
is the row's logsumexp. They are stored separately, because adding them would lose the low digits of
the second whenever the logits are large.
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
    """The gradient for a tile of logits. `label` is relative to the tile's first column."""
    BLOCK: tl.constexpr = log_probability.shape[1]
    # Every element is compared with the label, which is cheaper in 32 bits.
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
    """Computes the loss of each row, with an online softmax.

    The rows' losses go to `losses`. If that is None, each program writes the sum of its losses and
    the number of labels that it counted to `parts`. `normalisers`, unless None, receives what
    `loss_backward` needs. MESSAGE is the error for a label that is out of range.

    If FACTOR is not None, a second pass overwrites the logits with their gradient, multiplied by
    FACTOR and by `row_grads` if that is given.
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
        if SMOOTHS:  # `spread` is the sum of (logit - shift) so far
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
            # Go backward, because the blocks that were read last are the likeliest to be cached.
            start = (blocks - 1 - block) * BLOCK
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
    """Adds up `parts` into the scalar `loss`. It is launched as a single program.

    `divisor`, unless None, receives the number that the sum was divided by. If every label is
    ignored it receives 0, whatever the reduction.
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
    """Writes the gradient of the logits to `out`.

    `strides` holds the row strides of `logits` and `grad`. `divisor` may be None.
    """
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
    """Computes `unscaled * FACTOR * grad / divisor`, where `grad` and `divisor` are scalars.

    `target` matters only when the scale is not finite. For the gradient of the hidden states, it
    has the label of each row. For the weight's gradient, which sums over all labels, it is None.
    """
    RESULT: tl.constexpr = out.dtype.element_ty
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = load(unscaled + index, index < count, RESULT)
    labels = widen(tl.load(divisor), RESULT)
    scale = divide(widen(tl.load(grad), RESULT), labels, RESULT) * FACTOR
    if tl.abs(scale) < float("inf"):
        value *= scale
    elif target is None:
        # The scale is infinite or NaN. Torch never multiplies the zeros of an ignored label by the
        # scale, so they stay zero. Whatever a counted label contributes to is NaN in torch, as the
        # difference of two infinities.
        value *= tl.where(labels == 0, 0.0, float("nan"))
    else:
        label = tl.load(target + index // width, mask=index < count, other=0).to(tl.int64)
        value *= tl.where(label == ignore_index, 0.0, float("nan"))
    tl.store(out + index, value, mask=index < count)
