"""`tff.linear_cross_entropy`: a linear layer and its loss, computed a chunk of rows at a time.

Only one chunk's logits exist at any time, and none are saved. While the forward has them, it also
computes that chunk's share of the gradients. It saves these gradients unscaled, and the backward
only has to multiply them by the incoming gradient.

With `reduction="none"` each row has an incoming gradient of its own, which the weight's gradient
depends on. In that case the backward goes through the chunks a second time.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _compat
from .._errors import TffRuntimeError
from ..library.define import op
from ..library.lowering import lower_to_body
from . import cross_entropy, flops, losses, rules
from .checks import check_floats, check_rank, check_shape
from .losses import LossOptions
from .products import multiply_into
from .rows import as_rows, cdiv, clamp
from .rules import InDims, ShardingStrategies, VmapInfo

_NAME = "tff::linear_cross_entropy"
_CHUNKS = "tff::_linear_cross_entropy_in_chunks"
_RESCALE = "tff::_linear_cross_entropy_gradient"
# The number of logits to aim for in one chunk.
_CHUNK_LOGITS = 2**25
# The number of chunks is rounded up to one of these, because each count needs a plan of its own.
_CHUNK_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
# This many rows or fewer are not split. Such calls come from decoding, where launches dominate.
_UNSPLIT_ROWS = 16
# The weight's gradient is a sum over the chunks. In bfloat16 each term adds a rounding error, so a
# sum of more terms than this is made in float32.
_MOST_NARROW_TERMS = 2
# The unscaled gradient of the logits is at most 1 in size. In float16 it is multiplied by this
# factor so that small values do not underflow, and the backward divides the factor out again.
_FLOAT16_GRADIENT_SCALE = 2.0**14


def reference(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    logits = F.linear(hidden, weight)
    return cross_entropy.reference(logits, target, ignore_index, reduction, label_smoothing)


def logits_dtype_of(hidden: Tensor, weight: Tensor) -> torch.dtype:
    """The dtype that `F.linear(hidden, weight)` would return, taking autocast into account."""
    check_floats(_NAME, hidden=hidden, weight=weight)
    if rules.is_autocast_on(hidden.device) and torch.float64 not in (hidden.dtype, weight.dtype):
        return torch.get_autocast_dtype(hidden.device.type)
    if hidden.dtype != weight.dtype:
        raise TffRuntimeError(
            f"{_NAME}: expected 'weight' to have the dtype of 'hidden', {hidden.dtype}, but got "
            f"{weight.dtype}. Convert one of them, or call the op under autocast."
        )
    return hidden.dtype


def _gradient_scale(dtype: torch.dtype) -> float:
    return _FLOAT16_GRADIENT_SCALE if dtype == torch.float16 else 1.0


def _chunk_count(count: int, depth: int, classes: int, has_narrow_sum: bool) -> int:
    """How many chunks to split `count` rows into. `depth` is the width of `hidden`.

    Each chunk reads and writes the weight's whole gradient, so a chunk needs many rows to be worth
    that traffic. `has_narrow_sum` says that this gradient is needed, and is in bfloat16.
    """
    # Few chunks need no float32 copy of that gradient. The copy would take as much memory as the
    # logits of `2 * depth` rows, so chunks of that size cost nothing extra.
    if has_narrow_sum and count <= _MOST_NARROW_TERMS * 2 * depth:
        return 1 if count <= 2 * depth else _MOST_NARROW_TERMS
    if count <= _UNSPLIT_ROWS:
        return 1
    rows = torch.sym_max(clamp(2 * depth, 1024, 2048), _CHUNK_LOGITS // torch.sym_max(classes, 1))
    return next((chunks for chunks in _CHUNK_COUNTS if count <= chunks * rows), _CHUNK_COUNTS[-1])


def _empty_results(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    row_grads: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    logits_dtype: torch.dtype,
    loss_dtype: torch.dtype,
    needs: list[bool],
) -> list[Tensor]:
    options = LossOptions(_NAME, ignore_index, reduction, smoothing)
    check_rank(_NAME, "hidden", hidden, "width")
    shape = (weight.shape[0] if weight.dim() else 1, hidden.shape[-1])
    check_shape(_NAME, "weight", weight, shape, "a row as wide as 'hidden' for each class")
    options.check("hidden", hidden, target)
    check_shape(_NAME, "row_grads", row_grads, target.shape, "that of 'target'")
    # The range of float16 is too small for the unscaled gradients.
    dtype = torch.float32 if logits_dtype == torch.float16 else logits_dtype
    gradients = zip((hidden, weight), needs, strict=True)
    return [
        options.empty_loss(target, loss_dtype),
        hidden.new_empty((), dtype=torch.float64),
        *(tensor.new_empty(tensor.shape, dtype=dtype) for tensor, need in gradients if need),
    ]


@op(_CHUNKS, mutates_args=())
def _through_chunks(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    row_grads: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    logits_dtype: torch.dtype,
    loss_dtype: torch.dtype,
    needs: list[bool],
) -> list[Tensor]:
    """Computes the loss and its gradients, chunk by chunk.

    Returns the loss, its divisor, and the gradients of `hidden` and `weight` for which `needs` is
    true. With no reduction the divisor is 1. It is there because torch 2.11's `cpp_wrapper` cannot
    take a list of one tensor.

    The gradients are those of a weighted sum of the rows' losses. The weights are `row_grads`, or
    `_gradient_scale` for every row if `row_grads` is None.
    """
    options = LossOptions(_NAME, ignore_index, reduction, smoothing)
    results = _empty_results(
        hidden, weight, target, row_grads, ignore_index, reduction, smoothing,
        logits_dtype, loss_dtype, needs,
    )  # fmt: skip
    loss, divisor, by_hidden, by_weight = rules.with_gaps(results, (True, True, *needs))
    by_hidden = None if by_hidden is None else as_rows(by_hidden)
    hidden, weight = as_rows(hidden.to(logits_dtype)), weight.to(logits_dtype)
    target = target.contiguous().view(-1)
    all_losses = loss.view(-1) if reduction == "none" else None
    row_grads = None if row_grads is None else row_grads.contiguous().view(-1)
    (count, depth), classes = hidden.shape, weight.shape[0]
    has_narrow_sum = needs[1] and logits_dtype == torch.bfloat16
    chunks = _chunk_count(count, depth, classes, has_narrow_sum)
    widens_sum = has_narrow_sum and chunks > _MOST_NARROW_TERMS
    if widens_sum:
        by_weight = results[-1] = torch.empty_like(results[-1], dtype=torch.float32)
    step = cdiv(count, chunks)
    # Pad the rows of the logits, because cuBLAS's fastest kernels need them aligned.
    scratch = hidden.new_empty((step, cdiv(classes, 16) * 16)).narrow(1, 0, classes)
    factor = (_gradient_scale(logits_dtype) if row_grads is None else 1.0) if any(needs) else None
    parts: list[Any] = []
    for chunk in range(chunks):
        start = chunk * step
        size = step if chunk < chunks - 1 else count - start
        rows, labels = hidden.narrow(0, start, size), target.narrow(0, start, size)
        row_losses, grad, by_rows = (
            None if tensor is None else tensor.narrow(0, start, size)
            for tensor in (all_losses, row_grads, by_hidden)
        )
        logits = torch.mm(rows, weight.t(), out=scratch.narrow(0, 0, size))
        # Given a `factor`, this launch overwrites the logits with their gradient.
        parts.append(options.launch_rows(logits, labels, row_losses, factor=factor, row_grads=grad))
        if by_rows is not None:
            multiply_into(by_rows, logits, weight, adds=False)
        if by_weight is not None:
            multiply_into(by_weight, logits.t(), rows, adds=chunk > 0)
    if all_losses is None:
        options.reduce(torch.cat(parts) if chunks > 1 else parts[0], loss, divisor)
    else:
        divisor.fill_(1)
    if widens_sum:
        del scratch, logits  # The conversion can then take their memory.
        results[-1] = results[-1].to(logits_dtype)
    return results


def _empty_gradient(
    grad: Tensor,
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    divisor: Tensor,
    ignore_index: int,
    logits_dtype: torch.dtype,
    unscaled: Tensor,
    is_of_weight: bool,
) -> Tensor:
    for name, scalar in (("grad", grad), ("divisor", divisor)):
        check_shape(_RESCALE, name, scalar, (), "one number")
    check_shape(_RESCALE, "target", target, hidden.shape[:-1], "one label for each row")
    name, operand = ("weight", weight) if is_of_weight else ("hidden", hidden)
    check_shape(_RESCALE, "unscaled", unscaled, operand.shape, f"that of '{name}'")
    return operand.new_empty(operand.shape)


@op(_RESCALE, mutates_args=())
def _rescaled(
    grad: Tensor,
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    divisor: Tensor,
    ignore_index: int,
    logits_dtype: torch.dtype,
    unscaled: Tensor,
    is_of_weight: bool,
) -> Tensor:
    """One gradient of a reduced loss, from the unscaled gradient that the forward saved."""
    from .kernels import cross_entropy as kernels

    out = _empty_gradient(
        grad, hidden, weight, target, divisor, ignore_index, logits_dtype, unscaled, is_of_weight
    )
    labels = None if is_of_weight else target.contiguous()
    kernels.loss_rescale[(cdiv(unscaled.numel(), 2048),)](
        unscaled.contiguous(), grad, divisor, labels, out, unscaled.numel(), hidden.shape[-1],
        ignore_index, 1 / _gradient_scale(logits_dtype), 2048,
    )  # fmt: skip
    return out


class _LinearCrossEntropy(torch.autograd.Function):
    """`cross_entropy(hidden @ weight.T, target, ...)`, without ever holding all of the logits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        target: Tensor,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        logits_dtype = logits_dtype_of(hidden, weight)
        ctx.options = (ignore_index, reduction, label_smoothing)
        loss_dtype = losses.loss_dtype(_NAME, logits_dtype, hidden.device, out_dtype)
        ctx.dtypes = (logits_dtype, loss_dtype)
        # Under autocast, torch saves converted copies and therefore accepts inference tensors,
        # which autograd refuses to save. Converting the inputs that need no gradient does the same.
        hidden, weight = (
            tensor if need else tensor.to(logits_dtype)
            for tensor, need in zip((hidden, weight), ctx.needs_input_grad, strict=False)
        )
        needs = [need and reduction != "none" for need in ctx.needs_input_grad[:2]]
        settings: tuple[Any, ...] = (*ctx.options, *ctx.dtypes, needs)
        loss, *saved = _through_chunks(hidden, weight, target, None, *settings)
        ctx.save_for_backward(hidden, weight, target, *([] if reduction == "none" else saved))
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> list[Tensor | None]:
        hidden, weight, target, *saved = ctx.saved_tensors
        inputs, needs, logits_dtype = (hidden, weight), ctx.needs_input_grad[:2], ctx.dtypes[0]
        if torch.is_grad_enabled():

            def formula(hidden: Tensor, weight: Tensor) -> Tensor:
                logits = F.linear(hidden.to(logits_dtype), weight.to(logits_dtype))
                return cross_entropy.reference(rules.widened(logits), target, *ctx.options)

            # A second derivative must treat the forward's converted copies as constants.
            operands = [t if need else t.detach() for t, need in zip(inputs, needs, strict=True)]
            return [*rules.differentiable_gradients(formula, operands, needs, grad), None]
        if saved:
            divisor, *unscaled = saved
            pairs = zip(rules.with_gaps(unscaled, needs), (False, True), strict=True)
            shared = (grad, hidden, weight, target, divisor, ctx.options[0], logits_dtype)
            gradients = [_rescaled(*shared, *pair) for pair in pairs if pair[0] is not None]
        else:
            settings = (*ctx.options, *ctx.dtypes, needs)
            _, _, *gradients = _through_chunks(*inputs, target, grad, *settings)
        return rules.with_gaps(gradients, (*needs, False))


def _vmap(
    info: VmapInfo, in_dims: InDims, hidden: Tensor, weight: Tensor, target: Tensor, *rest: Any
) -> Any:
    if in_dims[1] is not None:
        args = (hidden, weight, target, *rest)
        return rules.call_per_sample(linear_cross_entropy, info, in_dims, args)
    hidden, target = rules.batch_first(info, (in_dims[0], in_dims[2]), hidden, target)
    options = LossOptions(_NAME, *rest)
    options.check("hidden", hidden, target)
    loss = functools.partial(linear_cross_entropy, hidden, weight)
    return options.per_sample(loss, target, logits_dtype_of(hidden, weight)), 0


def _sharding(hidden: Any, weight: Any, target: Any, *rest: Any) -> ShardingStrategies:
    return LossOptions(_NAME, *rest).sharding(hidden, between=1)


_through_chunks.register_fake(_empty_results)
_rescaled.register_fake(_empty_gradient)
_rescaled.register_vmap(rules.vmap_by_loop(_rescaled))
linear_cross_entropy = op(_NAME, _LinearCrossEntropy, mutates_args=())
linear_cross_entropy.register_vmap(_vmap)
linear_cross_entropy.register_sharding(_sharding)
lower_to_body(linear_cross_entropy)
_compat.count_flops_with(_NAME, flops.linear)
_compat.count_flops_with(_CHUNKS, flops.unreduced_gradients)
_compat.count_flops_with(_RESCALE, flops.reduced_gradient)
