"""A tape and its entries, as data that holds for every size.

A tape refers to a tensor by a number, its `Value`. A size or a scalar is a constant, one of the
numbers that the forward's plan gives the node, or arithmetic on those.
"""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from .._fork import ForkSafeLock
from ..autograd.layout import ContextLayout
from ..autograd.native import tape_backwards


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor on the tape. An op that writes a tensor in place keeps its value."""

    number: int


@dataclass(frozen=True, slots=True)
class Given:
    """One of the node's numbers. A float travels as its bits."""

    index: int
    is_float: bool = False


@dataclass(frozen=True, slots=True)
class Arithmetic:
    """A sum, difference or product. Keeping these lets a trace see which sizes are equal."""

    operator: str  # Its name in Python's `operator` module.
    left: Any
    right: Any


@dataclass(frozen=True, slots=True)
class NewTensor:
    """A tensor that appears on the tape for the first time."""

    value: Value
    dtype: torch.dtype
    device: torch.device
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any


@dataclass(frozen=True, slots=True)
class OpEntry:
    """A call of one of torch's own ops, as the dispatcher makes it from beneath autograd."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


@dataclass(frozen=True, slots=True, repr=False)
class FormulaEntry:
    """A call of an autograd.Function or a custom op. Its context is packed as a launcher's is."""

    # Looks up the backward. It is None for one of our ops, which has its hidden backward.
    find_backward: Callable[[], Callable[..., Any]] | None
    layout: ContextLayout
    inputs: tuple[Value, ...]
    outputs: tuple[Value | NewTensor, ...]  # What the forward has returned.
    results: tuple[Value, ...]  # What the caller has got, which may be views of the outputs.
    intermediates: tuple[Value | NewTensor, ...]
    numbers: tuple[Any, ...]

    def __repr__(self) -> str:
        fields = self.inputs, self.outputs, self.results, self.intermediates, self.numbers
        return f"FormulaEntry({self.layout.number}, {fields})"


@dataclass(frozen=True)
class Tape:
    """What one node of ours stands for. Replaying its entries saves the node's tensors in order."""

    # The tensors that the node has edges to.
    inputs: tuple[NewTensor, ...]
    # The tensors that require grad, but on which no output depends.
    idle_inputs: tuple[NewTensor, ...]
    constants: tuple[NewTensor, ...]
    entries: tuple[OpEntry | FormulaEntry, ...]
    outputs: tuple[Value, ...]
    number_count: int
    # The names of the sizes that were constants in the forward, among the backward's arguments.
    fixed_sizes: frozenset[str] = field(repr=False)


_lock = ForkSafeLock()


class Tapes:
    """The tapes of one launcher. Equal tapes get one number, and so share their backward plans.

    `serve(tape, number, grads, saved, numbers)` runs a backward that has no plan. Nodes name a tape
    by its number, so no tape is ever dropped.
    """

    def __init__(self, serve: Callable[..., Any]) -> None:
        self._serve = serve
        self._numbers: dict[bytes, int] = {}
        self.by_number: dict[int, Tape] = {}

    def number_of(self, tape: Tape) -> int:
        # Unlike `==`, the text tells 1 from 1.0 and from True.
        digest = hashlib.sha256(repr(tape).encode()).digest()
        with _lock:
            if digest not in self._numbers:
                number = self._numbers[digest] = ~len(tape_backwards)
                self.by_number[number] = tape
                tape_backwards.append(functools.partial(self._serve, tape, number))
            return self._numbers[digest]
