"""Makes a checkpoint's recomputation take the routes that its forward took.

A module's fused route saves other tensors for the backward than its unfused one, and a checkpoint
requires both runs to save the same. But what chooses the route can change between them: a hook may
be registered only around the forward, as `FlopCounterMode` registers its own.
"""

from collections.abc import Hashable
from typing import Any, TypeVar

import torch

from .. import _compat

Choice = TypeVar("Choice")


def as_in_forward(question: Hashable, choice: Choice) -> Choice:
    """`choice`, or in a recomputation what the forward chose when it was asked this question."""
    # A compiler chooses once for both runs, and without grad mode nothing is saved.
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return choice
    current = _compat.current_checkpoint()
    if current is None:
        return choice
    checkpoint, recomputation = current
    choices: list[Any] = vars(checkpoint).setdefault("_tff_choices", {}).setdefault(question, [])
    if recomputation is None:
        choices.append(choice)
        return choice
    # A function may call one module several times, so the choices are replayed in order.
    replay = vars(recomputation).setdefault("_tff_replays", {}).setdefault(question, iter(choices))
    return next(replay, choice)
