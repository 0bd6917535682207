"""The arguments that every backward's plan takes, for ops and launchers alike.

They are the incoming gradients, the tensors and the integers of the packed context, and a string
that names its layout. Bundles and compiled graphs store that string, so its forms must not change:

    3             Layout number 3. The results may alias the arguments.
    3+            The same, but the results are new tensors, as in any op that torch can see.
    0 [[true],…   The layout of the op's formula 0 that has this text. The results are new tensors.
                  Graphs use this form, because they may run in another process.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .formula import Formula
from .layout import ContextLayout, layout_numbered, layout_with

SCHEMA = "(Tensor?[] grads, Tensor[] saved, SymInt[] numbers, str layout) -> Tensor?[]"
Grads = Sequence[torch.Tensor | None]
_NEW_RESULTS = "+"


def grad_name(index: int) -> str:
    """The name that `Inputs` and `PendingWrite` give to this gradient."""
    return f"grads[{index}]"


def saved_name(index: int) -> str:
    """The name that `Inputs` and `PendingWrite` give to this tensor of the context."""
    return f"saved[{index}]"


@functools.cache
def formulas_of(op_name: str) -> list[Formula]:
    """Every formula that an op with this name has had. The list only grows."""
    return []


class LayoutArgument(NamedTuple):
    """The meaning of the `layout` string."""

    layout: ContextLayout
    results_are_new: bool = False

    @classmethod
    def decode(cls, op_name: str, text: str) -> "LayoutArgument":
        head, _, layout_text = text.partition(" ")
        if layout_text:
            return cls(layout_with(op_name, formulas_of(op_name)[int(head)], layout_text), True)
        number = head.removesuffix(_NEW_RESULTS)
        return cls(layout_numbered(int(number)), number != head)

    def encode(self) -> str:
        return f"{self.layout.number}{_NEW_RESULTS * self.results_are_new}"

    def encode_for_graph(self) -> str:
        """The form that names the layout by its text. It always asks for new results."""
        return f"{formulas_of(self.layout.op_name).index(self.layout.formula)} {self.layout.text}"


def encodings_served(layout: ContextLayout, results_are_new: bool) -> list[str]:
    """Each `layout` string that one plan can serve, given whether that plan's results are new."""
    encodings = [LayoutArgument(layout).encode()]
    if results_are_new and layout.formula in formulas_of(layout.op_name):
        new = LayoutArgument(layout, results_are_new=True)
        encodings += [new.encode(), new.encode_for_graph()]
    return encodings
