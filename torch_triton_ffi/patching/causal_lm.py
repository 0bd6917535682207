"""Replaces the loss of transformers' causal language models with the built-in cross entropy.

For a large training batch, the model's head returns `DeferredLogits`. The loss then calls
`linear_cross_entropy` on the hidden states and the head's weight, and never holds all the logits.
"""

import dataclasses
import functools
import inspect
import itertools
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
from .bundles import are_missing_from_bundle, if_served
from .deferred_logits import defer, take_operands
from .functions import globals_of, instructions_of, is_from, names_in_body, with_name_replaced
from .recipe import Recipe

# The name of an attribute of the patched class, which an instance may override.
DEFERS = "_tff_defers_logits"
# With this value the model defers logits of any size. `tff.precompile` sets it for a moment, to see
# in a small batch what a large one would call.
AT_ANY_SIZE = "at any size"

_SOFTCAP = "final_logit_softcapping"

# The parameters of transformers' `ForCausalLMLoss`, and every name that its code may mention.
_PARAMETERS = "logits labels vocab_size num_items_in_batch ignore_index shift_labels kwargs"
_NAMES = (
    "float nn functional pad contiguous view reshape to device fixed_cross_entropy cross_entropy "
    "torch is_tensor"
)


def _is_known_loss(loss: Any) -> bool:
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
    op, total = linear_cross_entropy if operands else cross_entropy, None
    if (
        (operands or are_ordinary(logits))
        and logits.shape[-1] == vocab_size
        and not are_missing_from_bundle(op)
        # Our ops take int32 labels, but the model must still raise torch's error for them.
        and (labels if shift_labels is None else shift_labels).dtype == torch.int64
    ):
        target = (
            F.pad(labels, (-1, 1), value=ignore_index) if shift_labels is None else shift_labels
        )
        target = target.to(logits.device).reshape(logits.shape[:-1])
        reduction = "mean" if num_items_in_batch is None else "sum"
        rest = (target, ignore_index, reduction, 0.0, torch.float32)
        name = "tff::linear_cross_entropy" if operands else "tff::cross_entropy"
        total = if_served(name, op, *(operands or (logits,)), *rest)
    if total is None:
        from transformers.loss.loss_utils import ForCausalLMLoss

        options = (num_items_in_batch, ignore_index, shift_labels)
        return ForCausalLMLoss(logits, labels, vocab_size, *options, **kwargs)
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(total.device)
    return total if num_items_in_batch is None else total / num_items_in_batch


def _is_worth_deferring(rows: int, width: int, classes: int) -> bool:
    """Whether the logits are large enough that deferring them saves memory.

    Deferring has costs of its own: the fused loss holds a second gradient of the weight, and the
    deferred logits hold a copy of the weight. `&` is used so that `rows` may be an array.
    """
    return (rows >= 2 * width) & (rows * classes >= 2**27)


def defers_at(model: Any, rows: Any) -> Any:
    """Whether a batch of `rows` tokens is large enough. `rows` may be an array of such counts."""
    classes, width = model.lm_head.weight.shape
    return _is_worth_deferring(rows, width, classes)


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
        and (getattr(model, DEFERS) == AT_ANY_SIZE or defers_at(model, hidden.shape[:-1].numel()))
        and model.loss_function is loss
        and getattr(model.config.get_text_config(), _SOFTCAP, None) is None
        and not _compat.is_transforming()
        and not _would_be_slow(hidden, head.weight)
    )
    return defer(hidden, head.weight) if as_in_forward((model, "defers"), defers) else head(hidden)


def _deferring_forward_of(original: Any) -> Any:
    with_deferring_head = with_name_replaced(original.forward, "lm_head", "_tff_deferring_head")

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
            return with_deferring_head(self, *args, **kwargs)
        return original.forward(self, *args, **kwargs)

    return forward


@dataclasses.dataclass(frozen=True)
class _CausalLM(Recipe):
    can_defer: bool

    def ops(self, module: Any) -> str:
        return "cross_entropy, linear_cross_entropy" if self.can_defer else "cross_entropy"

    def objection(self, module: Any) -> str | None:
        is_known = _is_known_loss(module.loss_function)
        return None if is_known else "its loss_function is not the one that we know"

    def members(self, original: Any) -> dict[str, Any]:
        from transformers.loss.loss_utils import ForCausalLMLoss

        # Torch 2.13 cannot compile a call through the property, so its getter is called directly.
        choose_loss = original.loss_function.fget

        def loss_function(self: Any) -> Any:
            chosen = choose_loss(self)
            return loss if chosen is ForCausalLMLoss else chosen

        members = {"loss_function": property(loss_function, original.loss_function.fset)}
        if not self.can_defer:
            return members
        forward = _deferring_forward_of(original)
        return members | {"forward": forward, "_tff_deferring_head": _deferring_head, DEFERS: True}


def _passes_logits_straight_on(forward: Any) -> bool:
    """Whether `forward` uses `lm_head` only by calling it, and leaves its result as it is.

    Logits that are scaled or cast must be computed anyway. A cap depends on the config, which
    `_deferring_head` checks on each call.
    """
    instructions = instructions_of(forward)
    pairs = itertools.pairwise(instructions)
    after_head = [second.opname for first, second in pairs if first.argval == "lm_head"]
    is_only_called = len(after_head) == 1 and after_head[0] not in ("LOAD_ATTR", "LOAD_METHOD")
    stores = [i for i in instructions if i.opname.startswith("STORE") and "logits" in _stored(i)]
    is_capped = _SOFTCAP in names_in_body(forward)
    return is_only_called and (len(stores) == 1 or is_capped)


def _stored(instruction: Any) -> tuple[str, ...]:
    """The variables of an instruction. Python 3.13 has instructions that combine two."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def recognize(cls: Any) -> Recipe | None:
    has_property = isinstance(getattr(cls, "loss_function", None), property)
    if not has_property or "loss_function" not in names_in_body(cls.forward):
        return None
    return _CausalLM(_passes_logits_straight_on(cls.forward))
