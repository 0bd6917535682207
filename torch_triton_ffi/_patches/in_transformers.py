"""Patches to Hugging Face's transformers. `tff.patch` changes none of its classes."""

from contextlib import ExitStack
from typing import Any

from .registry import Lifetime, add_name, patch

ROPE_NAME = "_tff_rope"
ATTENTIONS_NAME = "_tff_attention_functions"


@patch(
    f"A new global `{ROPE_NAME}` in a model's `modeling_*` module",
    Lifetime.PROCESS,
    per_object=True,
)
def rope_global(undo: ExitStack, namespace: dict[str, Any], rotate: object) -> None:
    """Our copy of the attention's `forward` shares that module's globals, and calls this name in
    place of `apply_rotary_pos_emb`. Nothing else reads it.
    """
    add_name(undo, namespace, ROPE_NAME, rotate)


@patch(
    f"A new global `{ATTENTIONS_NAME}` in a model's `modeling_*` module",
    Lifetime.PROCESS,
    per_object=True,
)
def attentions_global(undo: ExitStack, namespace: dict[str, Any], functions: object) -> None:
    """The same copy reads this name in place of `ALL_ATTENTION_FUNCTIONS`, so that short queries
    can use our kernel. Nothing else reads it.
    """
    add_name(undo, namespace, ATTENTIONS_NAME, functions)
