"""The loss of transformers' causal language models."""

import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _compat
from ..nn.eligibility import are_ordinary, is_bare_linear
from ..nn.recomputation import as_in_forward
from ..ops.cross_entropy import cross_entropy
from ..ops.linear_cross_entropy import linear_cross_entropy, logits_dtype_of
from ..ops.products import has_wide_matmul
from .deferred_logits import defer, take_operands
from .functions import globals_of, is_from, names_in, with_name_replaced

DEFERS = "_tff_defers_logits"  # an attribute of the patched class, which an instance may override

_PARAMETERS = "logits labels vocab_size num_items_in_batch ignore_index shift_labels kwargs"
_NAMES = (
    "float nn functional pad contiguous view reshape to device fixed_cross_entropy cross_entropy "
    "torch is_tensor"
)


def is_stock_loss(loss: Any) -> bool:
    if getattr(loss, "__name__", "") != "ForCausalLMLoss" or not is_from(loss, "transformers"):
        return False
    inner = globals_of(loss).get("fixed_cross_entropy")
    return (
        inner is not None
        and is_from(inner, "transformers")
        and list(inspect.signature(loss).parameters) == _PARAMETERS.split()
        and names_in(loss) | names_in(inner) <= set(_NAMES.split())
    )


def loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    operands = None if type(logits) is Tensor else take_operands(logits)
    if (
        not (operands or are_ordinary(logits))
        or logits.shape[-1] != vocab_size
        # Torch refuses int32 labels, which our ops take.
        or (labels if shift_labels is None else shift_labels).dtype != torch.int64
    ):
        from transformers.loss.loss_utils import ForCausalLMLoss

        options = (num_items_in_batch, ignore_index, shift_labels)
        return ForCausalLMLoss(logits, labels, vocab_size, *options, **kwargs)
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    target = shift_labels.to(logits.device).reshape(logits.shape[:-1])
    reduction = "mean" if num_items_in_batch is None else "sum"
    rest = (target, ignore_index, reduction, 0.0, torch.float32)
    total = linear_cross_entropy(*operands, *rest) if operands else cross_entropy(logits, *rest)
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(total.device)
    return total if num_items_in_batch is None else total / num_items_in_batch


def _is_worth_deferring(rows: int, width: int, classes: int) -> bool:
    """The fused loss holds a float32 gradient of the weight, and the logits a copy of it."""
    return rows >= 2 * width and rows * classes >= 2**27


def _would_be_slow(hidden: Tensor, weight: Tensor) -> bool:
    """Whether the fused loss would need float32 matmuls on a GPU, where stock uses 16-bit ones."""
    if not hidden.is_cuda:
        return False
    dtype = logits_dtype_of(hidden, weight)
    return dtype.itemsize == 2 and not has_wide_matmul(dtype, hidden.device)


def _deferring_head(model: Any, hidden: Tensor) -> Any:
    head = model.lm_head
    defers = (
        is_bare_linear(head)
        and are_ordinary(hidden, head.weight)
        and _is_worth_deferring(hidden.shape[:-1].numel(), hidden.shape[-1], len(head.weight))
        and model.loss_function is loss
        and getattr(model.config, "final_logit_softcapping", None) is None
        and not _compat.is_transforming()
        and not _would_be_slow(hidden, head.weight)
    )
    return defer(hidden, head.weight) if as_in_forward((model, "defers"), defers) else head(hidden)


def members(stock: Any) -> dict[str, Any]:
    from transformers.loss.loss_utils import ForCausalLMLoss

    choose_loss = stock.loss_function.fget  # torch 2.13 cannot compile a call through the property

    def loss_function(self: Any) -> Any:
        chosen = choose_loss(self)
        return loss if chosen is ForCausalLMLoss else chosen

    deferring_forward = with_name_replaced(stock.forward, "lm_head", "_tff_deferring_head")

    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        may_defer = (
            self.training
            and kwargs.get("labels") is not None
            and torch.is_grad_enabled()
            and not torch.compiler.is_compiling()
            and getattr(self, DEFERS)
        )
        if as_in_forward((self, "may defer"), may_defer):
            return deferring_forward(self, *args, **kwargs)
        return stock.forward(self, *args, **kwargs)

    return {
        "forward": forward,
        "loss_function": property(loss_function, stock.loss_function.fset),
        "_tff_deferring_head": _deferring_head,
        DEFERS: True,
    }
