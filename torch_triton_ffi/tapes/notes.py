"""What a trace notes of autograd's work, while tensors are still fakes and sizes are symbols."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .. import _compat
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
    """One op or formula, with the tensors that it involves."""

    call: OpCall | FormulaCall
    # Each tensor that it takes, and whether that required grad then. A write may change this.
    used: list[tuple[torch.Tensor, bool]]
    made: list[torch.Tensor]
    written: list[torch.Tensor]

    @property
    def has_node(self) -> bool:
        is_differentiated = any(requires_grad for _, requires_grad in self.used)
        has_history = any(tensor.requires_grad for tensor in (*self.made, *self.written))
        return isinstance(self.call, FormulaCall) or (is_differentiated and has_history)


@dataclass(eq=False)
class Saved:
    """A tensor that a node has saved."""

    tensor: torch.Tensor
    # How often torch's ops had written its storage by then, and any argument's.
    writes_before: int
    argument_writes_before: int
    is_kept_on_context: bool = False


class PythonCall(NamedTuple):
    """What autograd did for one call from Python into torch, which may lead to many ops."""

    notes: list[Note]
    saved: range  # Positions in `Notes.saved`.
    next_node: int  # The number of the first node that was made after it.


@dataclass
class Notes:
    """All that one trace has noted. It keeps each fake alive, so that its id stays its own."""

    calls: list[PythonCall] = field(default_factory=list)
    saved: list[Saved] = field(default_factory=list)
    # The notes of the call that is running.
    pending: list[Note] = field(default_factory=list)

    def end_call(self) -> None:
        first_saved = self.calls[-1].saved.stop if self.calls else 0
        saved = range(first_saved, len(self.saved))
        self.calls.append(PythonCall(self.pending, saved, _compat.next_node_number()))
        self.pending = []
