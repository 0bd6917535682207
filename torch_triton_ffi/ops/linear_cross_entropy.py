"""`tff.linear_cross_entropy`: a linear layer and its loss, a chunk of rows at a time.

While a chunk's logits are at hand, the forward also finds their share of the gradients. It keeps
these unscaled, so the backward only scales them. With no reduction the weight's gradient depends on
each row's own incoming gradient, so there the backward goes through the chunks again.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..library.define import op
from . import cross_entropy, losses
from .checks import check_floats, check_rank, check_shape
from .losses import Loss
from .rows import accumulator_dtype, as_rows, cdiv, clamp
from .rules import (
    Choices,
    batch_first,
    differentiable_gradients,
    each_sample,
    is_autocast_on,
    vmap_by_loop,
    widened,
)

_NAME = "tff::linear_cross_entropy"
_CHUNK_LOGITS = 2**25
_CHUNK_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32)  # few, because each needs a plan of its own
_UNSPLIT_ROWS = 16  # as in decoding, where launches are the whole cost
# Lifts the logits' unscaled gradient, which is at most 1, clear of float16's underflow.
_FLOAT16_LIFT = 2.0**14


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
    check_floats(_NAME, hidden=hidden, weight=weight)
    if is_autocast_on(hidden.device) and torch.float64 not in (hidden.dtype, weight.dtype):
        return torch.get_autocast_dtype(hidden.device.type)
    if hidden.dtype != weight.dtype:
        raise RuntimeError(
            f"{_NAME}: expected 'weight' to have the dtype of 'hidden', {hidden.dtype}, but got "
            f"{weight.dtype}. Convert one of them, or call the op under autocast."
        )
    return hidden.dtype


def _lift(dtype: torch.dtype) -> float:
    return _FLOAT16_LIFT if dtype == torch.float16 else 1.0


def _chunk_count(count: int, depth: int, classes: int) -> int:
    """Each chunk reads and writes all of the weight's gradient, so it needs many rows to pay."""
    rows = torch.sym_max(clamp(2 * depth, 1024, 2048), _CHUNK_LOGITS // torch.sym_max(classes, 1))
    if count <= _UNSPLIT_ROWS:
        return 1
    return next((chunks for chunks in _CHUNK_COUNTS if count <= chunks * rows), _CHUNK_COUNTS[-1])


def _product(first: Tensor, second: Tensor, out: Tensor, adds: bool) -> None:
    """Into `out`, which may be float32 for 16-bit factors."""
    if first.dtype != out.dtype and out.device.type == "cuda":
        torch.addmm(out, first, second, out.dtype, beta=int(adds), out=out)
    else:
        out.addmm_(first.to(out.dtype), second.to(out.dtype), beta=int(adds))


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
    options = Loss(_NAME, ignore_index, reduction, smoothing)
    check_rank(_NAME, "hidden", hidden, "width")
    shape = (weight.shape[0] if weight.dim() else 1, hidden.shape[-1])
    check_shape(_NAME, "weight", weight, shape, "a row as wide as 'hidden' for each class")
    options.check("hidden", hidden, target)
    check_shape(_NAME, "row_grads", row_grads, target.shape, "that of 'target'")
    wide = accumulator_dtype(logits_dtype)
    # That of `hidden` is no sum over chunks, and only float16 lacks the range to hold it unscaled.
    dtypes = (wide if logits_dtype == torch.float16 else logits_dtype, wide)
    gradients = zip((hidden, weight), dtypes, needs, strict=True)
    return [
        options.empty_loss(target, loss_dtype),
        *([] if reduction == "none" else [hidden.new_empty((), dtype=torch.float64)]),
        *(tensor.new_empty(tensor.shape, dtype=dtype) for tensor, dtype, need in gradients if need),
    ]


@op("tff::_linear_cross_entropy_chunks", mutates_args=())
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
    """The loss, a reduced loss's divisor, and the gradients of `hidden` and `weight` as needed.

    Those are of the sum of the rows' losses, each times its `row_grads`, or else times the lift.
    """
    options = Loss(_NAME, ignore_index, reduction, smoothing)
    results = _empty_results(
        hidden, weight, target, row_grads, ignore_index, reduction, smoothing,
        logits_dtype, loss_dtype, needs,
    )  # fmt: skip
    loss, by_weight = results[0], results[-1] if needs[1] else None
    by_hidden = as_rows(results[-1 - needs[1]]) if needs[0] else None
    hidden, weight = as_rows(hidden.to(logits_dtype)), weight.to(logits_dtype)
    target = target.contiguous().view(-1)
    each = loss.view(-1) if reduction == "none" else None
    row_grads = None if row_grads is None else row_grads.contiguous().view(-1)
    (count, depth), classes = hidden.shape, weight.shape[0]
    chunks = _chunk_count(count, depth, classes)
    step = cdiv(count, chunks)
    # cuBLAS's fastest kernels need aligned rows.
    scratch = hidden.new_empty((step, cdiv(classes, 16) * 16)).narrow(1, 0, classes)
    factor = (_lift(logits_dtype) if row_grads is None else 1.0) if any(needs) else None
    parts: list[Any] = []
    for chunk in range(chunks):
        start = chunk * step
        size = step if chunk < chunks - 1 else count - start
        rows, labels = hidden.narrow(0, start, size), target.narrow(0, start, size)
        row_losses, grad, by_rows = (
            None if tensor is None else tensor.narrow(0, start, size)
            for tensor in (each, row_grads, by_hidden)
        )
        logits = torch.mm(rows, weight.t(), out=scratch.narrow(0, 0, size))
        parts.append(options.score(logits, labels, row_losses, factor=factor, row_grads=grad))
        if by_rows is not None:
            _product(logits, weight, by_rows, adds=False)
        if by_weight is not None:
            _product(logits.t(), rows, by_weight, adds=chunk > 0)
    if each is None:
        options.reduce(torch.cat(parts) if chunks > 1 else parts[0], loss, results[1])
    return results


def _empty_scaled(
    unscaled: Tensor, grad: Tensor, divisor: Tensor, logits_dtype: torch.dtype, dtype: torch.dtype
) -> Tensor:
    for name, scalar in (("grad", grad), ("divisor", divisor)):
        check_shape("tff::_linear_cross_entropy_scale", name, scalar, (), "one number")
    return unscaled.new_empty(unscaled.shape, dtype=dtype)


@op("tff::_linear_cross_entropy_scale", mutates_args=())
def _scaled(
    unscaled: Tensor, grad: Tensor, divisor: Tensor, logits_dtype: torch.dtype, dtype: torch.dtype
) -> Tensor:
    from .kernels import cross_entropy as kernels

    out = _empty_scaled(unscaled, grad, divisor, logits_dtype, dtype)
    kernels.loss_rescale[(cdiv(out.numel(), 2048),)](
        unscaled.contiguous(), grad, divisor, out, out.numel(), 1 / _lift(logits_dtype), 2048
    )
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
        ctx.dtypes = (
            logits_dtype,
            losses.loss_dtype(_NAME, logits_dtype, hidden.device, out_dtype),
        )
        needs = [need and reduction != "none" for need in ctx.needs_input_grad[:2]]
        loss, *kept = _through_chunks(
            hidden, weight, target, None, *ctx.options, *ctx.dtypes, needs
        )
        ctx.save_for_backward(hidden, weight, target, *kept)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> list[Tensor | None]:
        hidden, weight, target, *kept = ctx.saved_tensors
        inputs, needs, logits_dtype = (hidden, weight), ctx.needs_input_grad[:2], ctx.dtypes[0]
        if torch.is_grad_enabled():

            def formula(hidden: Tensor, weight: Tensor) -> Tensor:
                logits = F.linear(hidden.to(logits_dtype), weight.to(logits_dtype))
                return cross_entropy.reference(widened(logits), target, *ctx.options)

            return [*differentiable_gradients(formula, inputs, needs, grad), None]
        if kept:
            divisor, *found = kept
            dtypes = (tensor.dtype for tensor, need in zip(inputs, needs, strict=True) if need)
            found = [
                _scaled(unscaled, grad, divisor, logits_dtype, dtype)
                for unscaled, dtype in zip(found, dtypes, strict=True)
            ]
        else:
            _, *found = _through_chunks(*inputs, target, grad, *ctx.options, *ctx.dtypes, needs)
        return [found.pop(0) if need else None for need in (*needs, False)]


def _vmap(
    info: Any,
    in_dims: Any,
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Any:
    if in_dims[1] is not None:

        def of_sample(*tensors: Tensor) -> Any:
            return linear_cross_entropy(
                *tensors, ignore_index, reduction, label_smoothing, out_dtype
            )

        return each_sample(of_sample, info, in_dims[:3], (hidden, weight, target))
    hidden, target = batch_first(info, (in_dims[0], in_dims[2]), hidden, target)
    options = Loss(_NAME, ignore_index, reduction, label_smoothing)
    options.check("hidden", hidden, target)
    loss = functools.partial(linear_cross_entropy, hidden, weight)
    return options.of_each_sample(loss, target, logits_dtype_of(hidden, weight), out_dtype), 0


def _sharding(
    hidden: Any, weight: Any, target: Any, _: int = -100, reduction: str = "mean", *rest: Any
) -> Choices:
    return losses.sharding(hidden, reduction, between=1)


_through_chunks.register_fake(_empty_results)
_scaled.register_fake(_empty_scaled)
_scaled.register_vmap(vmap_by_loop(_scaled))
linear_cross_entropy = op(_NAME, _LinearCrossEntropy, mutates_args=())
linear_cross_entropy.register_vmap(_vmap)
linear_cross_entropy.register_sharding(_sharding)
