"""The recipe for attention modules, which keep their own forward apart from two calls.

The rotation becomes `tff.rope`. Where the model would call SDPA for a short query, as in decoding,
it calls the kernel of `tff.attention`.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._patches.in_transformers import ATTENTIONS_NAME, ROPE_NAME, attentions_global, rope_global
from ..nn.eligibility import are_ordinary
from ..ops.short_attention import short_attention, suits_kernel
from . import rotations
from .bundles import are_missing_from_bundle, if_served
from .functions import globals_of, is_from, names_in_body, with_name_replaced
from .recipe import Recipe, Verdict

_ATTENTIONS = "ALL_ATTENTION_FUNCTIONS"
# The parameters of the `sdpa_attention_forward` that we reproduce, and the further ones that it has
# in various releases of transformers.
_SDPA_PARAMETERS = "module query key value attention_mask dropout scaling is_causal"
_FURTHER_PARAMETERS = ("", "position_bias", "position_bias cache")


def is_sdpa_replaced() -> bool:
    """Some libraries install their attention by replacing torch's function."""
    return not inspect.isbuiltin(torch.nn.functional.scaled_dot_product_attention)


def _short_attention_or_none(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> Tensor | None:
    """What transformers' `sdpa_attention_forward` computes, if our kernel suits the call."""
    is_covered = (
        dropout == 0
        # Our kernel rounds differently from SDPA, which a forward with gradients calls. A reentrant
        # checkpoint needs both forwards to agree, so in training only single tokens use ours.
        and (query.size(2) == 1 or not module.training)
        and position_bias is None
        and kwargs.get("cache") is None  # Transformers' function would update this paged cache.
        and not is_sdpa_replaced()
        # Transformers warns or raises for these two, which SDPA cannot honour.
        and not kwargs.get("output_attentions")
        and kwargs.get("softcap") is None
        and are_ordinary(query, key, value)
        and not are_missing_from_bundle(short_attention)
        and suits_kernel(query, key, value, attention_mask)
        and query.size(1) == key.size(1) * getattr(module, "num_key_value_groups", 1)
    )
    if not is_covered:
        return None
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    is_causal = bool(is_causal and attention_mask is None and query.size(2) > 1)
    out = if_served(None, short_attention, query, key, value, attention_mask, is_causal, scaling)
    return None if out is None else out.transpose(1, 2).contiguous()


class _AttentionFunctions:
    """Stands in for transformers' table of attention implementations, and wraps its SDPA.

    Every other entry, and an "sdpa" that the user has registered, is returned as it is.
    """

    def __init__(self, namespace: dict[str, Any]) -> None:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        self.namespace = namespace
        self.sdpa = sdpa_attention_forward

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return self._ours_for(self.namespace[_ATTENTIONS][name])

    def get_interface(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return self._ours_for(self.namespace[_ATTENTIONS].get_interface(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.namespace[_ATTENTIONS], name)

    def _ours_for(self, chosen: Callable[..., Any]) -> Callable[..., Any]:
        # A compiled graph is better served by SDPA, which the compiler knows.
        return self._attend if chosen is self.sdpa and not torch.compiler.is_compiling() else chosen

    def _attend(self, *args: Any, **kwargs: Any) -> Any:
        out = _short_attention_or_none(*args, **kwargs)
        return self.sdpa(*args, **kwargs) if out is None else (out, None)


def _is_sdpa_known() -> bool:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward as sdpa

    parameters = list(sdpa.__code__.co_varnames[: sdpa.__code__.co_argcount])
    known = [f"{_SDPA_PARAMETERS} {further}".split() for further in _FURTHER_PARAMETERS]
    return is_from(sdpa, "transformers") and parameters in known


@dataclasses.dataclass(frozen=True)
class _Attention(Recipe):
    rotation: rotations.Rotation | rotations.SingleRotation | None
    chooses_attention: bool

    def ops(self, module: Any) -> str:
        names = ["rope"] * bool(self.rotation) + ["attention"] * self.chooses_attention
        return ", ".join(names)

    def members(self, original: Any) -> dict[str, Any]:
        forward, namespace = original.forward, globals_of(original.forward)
        if self.rotation:
            rope_global.install(namespace, self.rotation.replacement(namespace))
            forward = with_name_replaced(forward, rotations.NAME, ROPE_NAME)
        if self.chooses_attention:
            attentions_global.install(namespace, _AttentionFunctions(namespace))
            forward = with_name_replaced(forward, _ATTENTIONS, ATTENTIONS_NAME)
        return {"forward": forward}


def recognize(cls: Any) -> Verdict:
    names, namespace = names_in_body(cls.forward), globals_of(cls.forward)
    used = {name for name in (rotations.NAME, _ATTENTIONS) if name in names and name in namespace}
    rotation = rotations.recognize(namespace[rotations.NAME]) if rotations.NAME in used else None
    chooses_attention = _ATTENTIONS in used and _is_sdpa_known()
    return _Attention(rotation, chooses_attention) if rotation or chooses_attention else None
