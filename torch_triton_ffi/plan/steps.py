"""What a plan is made of."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from .._compat import OpOverload
from .._errors import Reason
from ..kernel.arguments import CallForm, leaves
from .expr import Expr


@dataclass(frozen=True)
class Slot:
    """Where the host keeps one tensor during a call."""

    index: int
    name: str


@dataclass(frozen=True)
class Layout:
    dtype: torch.dtype
    device: torch.device
    sizes: tuple[Expr, ...]
    strides: tuple[Expr, ...]


@dataclass(frozen=True)
class Pointer:
    """A tensor as a kernel sees it. It needs no view to be made."""

    base: Slot
    dtype: torch.dtype
    byte_offset: Expr
    error_if_written: str = ""


@dataclass(frozen=True)
class Constant:
    """A value that is the same on every call."""

    value: Any


@dataclass(frozen=True)
class Allocate:
    slot: Slot
    layout: Layout


@dataclass(frozen=True)
class View:
    slot: Slot
    base: Slot
    layout: Layout
    byte_offset: Expr
    # Whether the caller gets it, and must know it for a view.
    tracked: bool = False


@dataclass(frozen=True)
class Call:
    """A dispatcher op."""

    op: OpOverload
    # One for each argument of the schema: a Slot, Expr or Constant, or a list of them.
    arguments: tuple[Any, ...]
    # One for each leaf of the results. None where it is an argument again, or no tensor.
    results: tuple[tuple[Slot, Layout] | None, ...]


@dataclass(frozen=True)
class Launch:
    kernel: Any
    device: torch.device
    grid: tuple[Expr, ...]
    # The kernel's flat arguments, and then the launch options.
    arguments: dict[str, Pointer | Expr | Constant]
    form: CallForm
    # From another op's plan, which has been checked against a real call already.
    inlined: bool = False


@dataclass(frozen=True)
class Foreign:
    """A TVM-FFI function."""

    function: Any
    name: str
    # Each is a Slot, Expr or Constant, or a list of them.
    arguments: tuple[Any, ...]
    # For the tensor that it returns, if it does. Nothing is known of that, so no step reads it.
    result: Slot | None
    gives_none: bool
    inlined: bool = False


@dataclass(frozen=True)
class Release:
    slot: Slot


Step = Allocate | View | Call | Launch | Foreign | Release
Tier = Literal["symbolic", "exact", "python"]


@dataclass(frozen=True)
class Provenance:
    """What went into a plan, for when it is to serve calls that no real run has confirmed."""

    # Those of the modes that a pattern can leave open which the function was seen to read.
    modes_read: frozenset[str] = frozenset()
    inlined_ops: frozenset[str] = frozenset()
    # Each autotuned kernel, with its config.
    configs: tuple[str, ...] = ()
    # Whether a config may be wrong for a key that it was not tuned for, though the guards hold.
    is_tuned_narrowly: bool = False

    def __or__(self, other: "Provenance") -> "Provenance":
        return Provenance(
            self.modes_read | other.modes_read,
            self.inlined_ops | other.inlined_ops,
            tuple(dict.fromkeys(self.configs + other.configs)),
            self.is_tuned_narrowly or other.is_tuned_narrowly,
        )


@dataclass(frozen=True)
class Plan:
    tier: Tier
    input_count: int
    guards: tuple[Expr, ...]
    # Why the plan is of no higher tier.
    reason: Reason | None = None
    # Evaluated even if nothing uses them, because Python would raise where they fail.
    evaluated: tuple[Expr, ...] = ()
    slot_count: int = 0
    steps: tuple[Step, ...] = ()
    # One for each return of the schema: a Slot, Expr or None, or a list of them.
    results: tuple[Any, ...] = ()
    # The slots of the arguments whose version counters a launcher's torch calls advance.
    written: tuple[int, ...] = ()
    # What its autotuners chose, and the numbers that they went by. See Note [Tuned plans].
    choices: tuple[Any, ...] = ()
    tuning_key: tuple[Expr, ...] = ()
    provenance: Provenance = Provenance()

    @property
    def unknown_slots(self) -> list[Slot]:
        return [step.result for step in self.steps if isinstance(step, Foreign) and step.result]


def _slots_touched(step: Step) -> Iterator[Slot]:
    match step:
        case Allocate():
            yield step.slot
        case View():
            yield from (step.base, step.slot)
        case Call():
            yield from (leaf for leaf in leaves(step.arguments) if isinstance(leaf, Slot))
            yield from (result[0] for result in step.results if result)
        case Foreign():
            used = leaves((step.arguments, step.result))
            yield from (leaf for leaf in used if isinstance(leaf, Slot))
        case Launch():
            yield from (arg.base for arg in step.arguments.values() if isinstance(arg, Pointer))


def with_releases(steps: list[Step], kept: set[Slot]) -> tuple[Step, ...]:
    """`steps`, with each slot that is not `kept` released right after its last use."""
    last_use = {slot: index for index, step in enumerate(steps) for slot in _slots_touched(step)}
    result: list[Step] = []
    for index, step in enumerate(steps):
        result.append(step)
        done = dict.fromkeys(slot for slot in _slots_touched(step) if last_use[slot] == index)
        result += [Release(slot) for slot in done if slot not in kept]
    return tuple(result)
