"""What a trace notes of autograd's work, while tensors are still fakes and sizes are symbols."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..autograd.layout import PackedContext


class OpCall(NamedTuple):
    """A call of one of torch's own ops."""

    op: Any
    args: Any
    kwargs: dict[str, Any]
    result: Any


class FormulaCall(NamedTuple):
    """A call of an autograd.Function or a custom op. FormulaEntry describes the fields."""

    find_backward: Callable[[], Callable[..., Any]] | None
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    results: list[torch.Tensor]
    packed: PackedContext


@dataclass(eq=False)
class Note:
    """One call, with the tensors that it involves."""

    call: OpCall | FormulaCall
    # Each tensor that it takes, and whether that required grad then. A write may change this.
    used: list[tuple[torch.Tensor, bool]]
    made: list[torch.Tensor]
    written: list[torch.Tensor]

    @property
    def is_differentiated(self) -> bool:
        return any(requires_grad for _, requires_grad in self.used)


@dataclass(eq=False)
class Saved:
    """A tensor that a node has saved."""

    tensor: torch.Tensor
    writes_before: int  # How often torch's ops had written its storage by then.
    is_kept_on_context: bool = False


class Boundary(NamedTuple):
    """A point between two of the function's calls, given by how much had been noted before it."""

    notes: int
    saved: int


@dataclass
class Notes:
    """All that one trace has noted. It keeps each fake alive, so that its id stays its own."""

    calls: list[Note] = field(default_factory=list)
    saved: list[Saved] = field(default_factory=list)
    boundaries: list[Boundary] = field(default_factory=list)
