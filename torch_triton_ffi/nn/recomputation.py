"""Makes an activation checkpoint's recomputation choose the same ops as its forward did.

A module's fused and unfused ops save different tensors for the backward, and a checkpoint requires
both of its runs to save the same ones. But the conditions for fusing can change between the runs.
For example, `FlopCounterMode` registers its hooks only around the forward.
"""

from collections.abc import Hashable
from typing import Any, TypeVar

import torch

from .. import _compat

Choice = TypeVar("Choice")


def as_in_forward(question: Hashable, choice: Choice) -> Choice:
    """Returns `choice`, or in a recomputation the choice that the forward made for `question`.

    `question` is any key that identifies the decision, such as `(module, "fuses")`.
    """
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
