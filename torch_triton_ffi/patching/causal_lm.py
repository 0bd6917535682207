"""Replaces the loss of transformers' causal language models with the built-in cross entropy.

For a large training batch, the model's head returns `DeferredLogits`. The loss then calls
`linear_cross_entropy` on the hidden states and the head's weight, and never holds all the logits.
"""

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
from .functions import globals_of, is_from, names_in_body, with_name_replaced

# The name of an attribute of the patched class, which an instance may override.
DEFERS = "_tff_defers_logits"

# The parameters of transformers' `ForCausalLMLoss`, and every name that its code may mention.
_PARAMETERS = "logits labels vocab_size num_items_in_batch ignore_index shift_labels kwargs"
_NAMES = (
    "float nn functional pad contiguous view reshape to device fixed_cross_entropy cross_entropy "
    "torch is_tensor"
)


def is_known_loss(loss: Any) -> bool:
    """Whether `loss` is transformers' own `ForCausalLMLoss`, in a version that we reproduce."""
    if getattr(loss, "__name__", "") != "ForCausalLMLoss" or not is_from(loss, "transformers"):
        return False
    inner = globals_of(loss).get("fixed_cross_entropy")
    return (
        inner is not None
        and is_from(inner, "transformers")
        and list(inspect.signature(loss).parameters) == _PARAMETERS.split()
        and names_in_body(loss) | names_in_body(inner) <= set(_NAMES.split())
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
    """Replaces `ForCausalLMLoss`, and falls back to it for inputs that our ops do not cover."""
    operands = None if type(logits) is Tensor else take_operands(logits)
    if (
        not (operands or are_ordinary(logits))
        or logits.shape[-1] != vocab_size
        # Our ops take int32 labels, but the model must still raise torch's error for them.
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
    """Whether the logits are large enough that deferring them saves memory.

    Deferring has costs of its own: the fused loss holds a float32 gradient of the weight, and the
    deferred logits hold a copy of the weight.
    """
    return rows >= 2 * width and rows * classes >= 2**27


def _would_be_slow(hidden: Tensor, weight: Tensor) -> bool:
    """Whether the fused loss would need float32 matmuls on a GPU, in place of 16-bit ones."""
    if not hidden.is_cuda:
        return False
    dtype = logits_dtype_of(hidden, weight)
    return dtype.itemsize == 2 and not has_wide_matmul(dtype, hidden.device)


def _deferring_head(model: Any, hidden: Tensor) -> Any:
    """Replaces `model.lm_head(hidden)`, and defers the logits if that is safe and worthwhile."""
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


def members(original: Any) -> dict[str, Any]:
    """The attributes that the patched subclass of `original` defines."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    # Torch 2.13 cannot compile a call through the property, so its getter is called directly.
    choose_loss = original.loss_function.fget

    def loss_function(self: Any) -> Any:
        chosen = choose_loss(self)
        return loss if chosen is ForCausalLMLoss else chosen

    deferring_forward = with_name_replaced(original.forward, "lm_head", "_tff_deferring_head")

    @functools.wraps(original.forward)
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
        return original.forward(self, *args, **kwargs)

    return {
        "forward": forward,
        "loss_function": property(loss_function, original.loss_function.fset),
        "_tff_deferring_head": _deferring_head,
        DEFERS: True,
    }
