"""The private ops of `tff.cross_entropy` in plain PyTorch, for Inductor to compile instead.

Each has its op's arguments and results, so either may be paired with the other's kernel.
"""

import torch
from torch import Tensor

from .. import _compat
from .losses import LossOptions
from .rules import widened

# With fewer logits, calling an op costs a compiled graph more than our kernels save it.
_FEWEST_LOGITS_FOR_KERNELS = 2**22


def suit_inductor(logits: Tensor) -> bool:
    """Whether these formulas beat our kernels: for few logits, or ones that Inductor can fuse."""
    is_small = not _compat.is_large(logits, _FEWEST_LOGITS_FOR_KERNELS)
    return logits.shape[-1] > 0 and (is_small or _compat.is_made_by_pointwise_op(logits))


def forward(
    logits: Tensor,
    target: Tensor,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    dtype: torch.dtype,
    for_backward: bool,
) -> list[Tensor]:
    logits, target = widened(logits), target.long()
    counted = target != ignore_index
    label = target.where(counted, 0)
    in_range = (label >= 0) & (label < logits.shape[-1])
    _compat.assert_on_device(in_range.all(), LossOptions("tff::cross_entropy").bad_label_error)
    peak = logits.amax(-1, keepdim=True)
    shifted = logits - peak
    log_total = shifted.exp().sum(-1, keepdim=True).log()
    chosen = logits.gather(-1, label.where(in_range, 0)[..., None]) - peak
    if smoothing != 0:
        chosen = chosen * (1 - smoothing) + shifted.mean(-1, keepdim=True) * smoothing
    losses = (log_total - chosen).squeeze(-1).where(counted, 0)
    count = counted.sum()
    loss = losses if reduction == "none" else losses.sum()
    results = [loss / count if reduction == "mean" else loss]
    if for_backward:
        results.append(torch.cat((peak, log_total), -1).reshape(target.numel(), 2))
    return [*results, count] if for_backward and reduction == "mean" else results


def backward(
    grad: Tensor,
    logits: Tensor,
    target: Tensor,
    normalisers: Tensor,
    divisor: Tensor | None,
    ignore_index: int,
    smoothing: float,
) -> Tensor:
    logits, target, classes = widened(logits), target.long()[..., None], logits.shape[-1]
    peak, log_total = (normalisers[:, column].reshape(target.shape) for column in (0, 1))
    scale = grad.to(logits.dtype)[..., None]
    scale = scale if divisor is None else scale / divisor.to(logits.dtype)
    is_label = torch.arange(classes, device=logits.device) == target
    share = smoothing / classes * scale if smoothing != 0 else torch.zeros_like(scale)
    wanted = torch.where(is_label, (1 - smoothing) * scale + share, share)
    return ((logits - peak - log_total).exp() * scale - wanted).where(target != ignore_index, 0)
