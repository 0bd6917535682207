"""`tff.cross_entropy`, an autograd Function over a private forward op and a private backward op.

The forward saves two numbers for each row, and the backward recomputes the probabilities from them
and the logits.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..library.define import op
from ..library.lowering import lower_to, lower_to_body
from . import cross_entropy_formulas as formulas
from . import losses, rules
from .checks import check_floats, check_rank, check_shape
from .losses import LossOptions
from .rows import accumulator_dtype, as_rows, tile_count, tiling
from .rules import InDims, ShardingStrategies, VmapInfo

_NAME = "tff::cross_entropy"


def reference(
    logits: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    loss = F.cross_entropy(
        logits.reshape(target.numel(), logits.shape[-1]),
        target.reshape(-1).long(),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    return loss.view(target.shape) if reduction == "none" else loss


def _empty_results(
    logits: Tensor,
    target: Tensor,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    dtype: torch.dtype,
    for_backward: bool,
) -> list[Tensor]:
    options = LossOptions(_NAME, ignore_index, reduction, smoothing)
    check_floats(_NAME, logits=logits)
    check_rank(_NAME, "logits", logits, "classes")
    options.check("logits", logits, target)
    results = [options.empty_loss(target, dtype)]
    if for_backward:
        results.append(logits.new_empty((target.numel(), 2), dtype=accumulator_dtype(logits.dtype)))
    if for_backward and reduction == "mean":
        results.append(logits.new_empty((), dtype=torch.float64))
    return results


@op("tff::_cross_entropy_forward", mutates_args=())
def _forward(
    logits: Tensor,
    target: Tensor,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    dtype: torch.dtype,
    for_backward: bool,
) -> list[Tensor]:
    """Returns the loss, followed by what the backward needs if `for_backward` is set.

    The backward needs the rows' normalisers (see kernels/cross_entropy.py) and, for a mean, the
    number of labels that the sum was divided by.
    """
    results = _empty_results(
        logits, target, ignore_index, reduction, smoothing, dtype, for_backward
    )
    present = (True, for_backward, for_backward and reduction == "mean")
    loss, normalisers, divisor = rules.with_gaps(results, present)
    options = LossOptions(_NAME, ignore_index, reduction, smoothing)
    row_losses = loss if reduction == "none" else None
    parts = options.launch_rows(
        as_rows(logits), target.contiguous(), row_losses, normalisers=normalisers
    )
    if parts is not None:
        options.reduce(parts, loss, divisor)
    return results


def _empty_gradient(
    grad: Tensor, logits: Tensor, target: Tensor, normalisers: Tensor, *rest: Any
) -> Tensor:
    name = "tff::_cross_entropy_backward"
    check_shape(name, "target", target, logits.shape[:-1], "one for each row")
    check_shape(name, "normalisers", normalisers, (target.numel(), 2), "as the forward gave them")
    check_shape(name, "grad", grad, target.shape if grad.dim() else (), "that of the loss")
    return logits.new_empty(logits.shape)


@op("tff::_cross_entropy_backward", mutates_args=())
def _backward(
    grad: Tensor,
    logits: Tensor,
    target: Tensor,
    normalisers: Tensor,
    divisor: Tensor | None,
    ignore_index: int,
    smoothing: float,
) -> Tensor:
    out = _empty_gradient(grad, logits, target, normalisers)
    if out.numel() == 0:
        return out
    from .kernels import cross_entropy as kernels

    logits, grad = as_rows(logits), grad.flatten() if grad.dim() else grad
    count, width = logits.shape
    strides = (logits.stride(0), grad.stride(0) if grad.dim() else 0)
    tiles = tiling(width, 1024, 2048, 1024)
    kernels.loss_backward[(tile_count(count, width, tiles),)](
        logits, target.contiguous(), normalisers.contiguous(), grad, divisor, out,
        strides, count, width, ignore_index, smoothing, **tiles,
    )  # fmt: skip
    return out


class _CrossEntropy(torch.autograd.Function):
    """The cross-entropy of `logits`, whose last dimension is the classes, with class indices.

    The options are those of `torch.nn.functional.cross_entropy`. `out_dtype=torch.float32` gives
    the loss of 16-bit logits as if they had been converted first.
    """

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        ctx.options = (ignore_index, reduction, label_smoothing)
        dtype = losses.loss_dtype(_NAME, logits.dtype, logits.device, out_dtype)
        loss, *saved = _forward(
            logits, target, ignore_index, reduction, label_smoothing, dtype, ctx.needs_input_grad[0]
        )
        ctx.save_for_backward(logits, target, *saved)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        logits, target, normalisers, *saved = ctx.saved_tensors
        divisor = saved[0] if saved else None
        ignore_index, _, smoothing = ctx.options
        if torch.is_grad_enabled():

            def formula(logits: Tensor) -> Tensor:
                return reference(rules.widened(logits), target, *ctx.options)

            return rules.differentiable_gradients(formula, [logits], [True], grad)[0], None
        return _backward(grad, logits, target, normalisers, divisor, ignore_index, smoothing), None


def _vmap(info: VmapInfo, in_dims: InDims, logits: Tensor, target: Tensor, *rest: Any) -> Any:
    logits, target = rules.batch_first(info, in_dims, logits, target)
    options = LossOptions(_NAME, *rest)
    options.check("logits", logits, target)
    return options.per_sample(functools.partial(cross_entropy, logits), target, logits.dtype), 0


def _sharding(logits: Any, target: Any, *rest: Any) -> ShardingStrategies:
    return LossOptions(_NAME, *rest).sharding(logits, between=0)


_forward.register_fake(_empty_results)
_backward.register_fake(_empty_gradient)
_backward.register_vmap(rules.vmap_by_loop(_backward))
cross_entropy = op(_NAME, _CrossEntropy, mutates_args=())
cross_entropy.register_vmap(_vmap)
cross_entropy.register_sharding(_sharding)
lower_to_body(cross_entropy, lambda logits, *rest: formulas.suit_inductor(logits))
lower_to(_forward, formulas.forward, lambda logits, *rest: formulas.suit_inductor(logits))
lower_to(_backward, formulas.backward, lambda grad, logits, *rest: formulas.suit_inductor(logits))
