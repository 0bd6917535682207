"""Makes an activation checkpoint's recomputation choose the same ops as its forward did.

A module's fused and unfused ops save different tensors for the backward, and a checkpoint requires
both of its runs to save the same ones. But the conditions for fusing can change between the runs.
For example, `FlopCounterMode` registers its hooks only around the forward.
"""

import contextlib
import threading
from collections.abc import Hashable, Iterator
from typing import Any, TypeVar

import torch

from .. import _compat

Choice = TypeVar("Choice")


class _ThreadState(threading.local):
    is_in_planned_layer = False


_thread = _ThreadState()


@contextlib.contextmanager
def planned_layer() -> Iterator[None]:
    """Makes the modules in the block skip their checks for hooks and modes.

    A layer that runs as one plan has checked for hooks and modes once, for all of its modules. Its
    recomputation may run as Python, and must then choose as that plan did.
    """
    outer, _thread.is_in_planned_layer = _thread.is_in_planned_layer, True
    try:
        yield
    finally:
        _thread.is_in_planned_layer = outer


def is_in_planned_layer() -> bool:
    return not torch.compiler.is_compiling() and _thread.is_in_planned_layer


def as_in_forward(question: Hashable, choice: Choice) -> Choice:
    """Returns `choice`, or in a recomputation the choice that the forward made for `question`.

    `question` is any key that identifies the decision, such as `(module, "fuses")`.
    """
    # A compiler chooses once for both runs, and without grad mode nothing is saved.
    if not torch.is_grad_enabled() or torch.compiler.is_compiling() or is_in_planned_layer():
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
