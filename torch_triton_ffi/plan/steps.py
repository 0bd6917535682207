"""A plan and its steps. A plan is what a host function does, written as data.

A plan keeps its tensors in numbered slots. Every size, stride and number in it is an Expr over the
sizes, strides and numbers of the call. CONTRIBUTING.md says what a new kind of step needs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from typing_extensions import assert_never

from .._compat import OpOverload
from ..kernel.arguments import CallForm, leaves
from .expr import Expr


@dataclass(frozen=True)
class Slot:
    """The place where the framework keeps one tensor during a call."""

    index: int
    name: str


@dataclass(frozen=True)
class Layout:
    """A tensor's dtype and device, with its sizes and strides as expressions."""

    dtype: torch.dtype
    device: torch.device
    sizes: tuple[Expr, ...]
    strides: tuple[Expr, ...]


@dataclass(frozen=True)
class Pointer:
    """A kernel's tensor argument: an address within the tensor in `base`, so it needs no view."""

    base: Slot
    dtype: torch.dtype
    byte_offset: Expr
    # The error to raise if the kernel turns out to write here. It is empty if writing is allowed.
    error_if_written: str = ""
    # Whether the kernel gets the address as an integer, as it does from `data_ptr()`.
    as_int: bool = False


@dataclass(frozen=True)
class Constant:
    """A value that is the same on every call."""

    value: Any


@dataclass(frozen=True)
class Allocate:
    """Puts a new, uninitialised tensor in a slot."""

    slot: Slot
    layout: Layout


@dataclass(frozen=True)
class View:
    """Puts a view of the tensor in `base` into another slot."""

    slot: Slot
    base: Slot
    layout: Layout
    byte_offset: Expr
    # Whether the view is returned, so that autograd must know it for a view of its base.
    tracked: bool = False


@dataclass(frozen=True)
class Call:
    """Calls an op through torch's dispatcher."""

    op: OpOverload
    # One item for each argument of the schema: a Slot, Expr or Constant, or a list of them.
    arguments: tuple[Any, ...]
    # One item for each leaf of the results. It is None for an argument or a non-tensor.
    results: tuple[tuple[Slot, Layout] | None, ...]
    draws: bool = False  # Whether it advances torch's random generator.

    @property
    def seed_slots(self) -> list[Slot]:
        """The results whose device no fake can know, so that a plan takes them as they come.

        Memory-efficient attention puts its seed and offset on the GPU only during a stream capture.
        """
        if "efficient_attention" not in self.op.__name__:
            return []
        return [slot for slot, layout in filter(None, self.results) if layout.dtype == torch.int64]


@dataclass(frozen=True)
class Launch:
    """Launches a Triton kernel. The variant is chosen on each call, by Triton's rules."""

    kernel: Any
    device: torch.device
    grid: tuple[Expr, ...]
    # The kernel's flat arguments, and then the launch options.
    arguments: dict[str, Pointer | Expr | Constant]
    form: CallForm
    # Whether the step comes from another op's plan, which a real call has already confirmed.
    inlined: bool = False


@dataclass(frozen=True)
class Foreign:
    """Calls a TVM-FFI function."""

    function: Any
    name: str
    # Each argument is a Slot, Expr or Constant, or a list of them.
    arguments: tuple[Any, ...]
    # The slot for a returned tensor. Its layout is unknown, so it can be returned but not used.
    result: Slot | None
    gives_none: bool
    inlined: bool = False


@dataclass(frozen=True, eq=False)
class Load:
    """Puts tensors that are no arguments, such as a module's weights, in slots."""

    tensors: tuple[tuple[Slot, Layout, torch.Tensor], ...]
    # The slots of the tensors whose version counters the function's torch calls advance.
    written: tuple[Slot, ...] = ()


@dataclass(frozen=True)
class Range:
    """Starts a range for torch's profiler, or ends the innermost one if `name` is None."""

    name: str | None


@dataclass(frozen=True)
class Release:
    """Empties a slot, so that later allocations can reuse its memory."""

    slot: Slot


Step = Allocate | View | Call | Launch | Foreign | Load | Range | Release


@dataclass(frozen=True)
class Provenance:
    """What a plan depends on besides its call. A precompiled plan records this."""

    # Global settings that were read during the trace. A call must match the plan on them.
    modes_read: frozenset[str] = frozenset()
    inlined_ops: frozenset[str] = frozenset()
    # Each autotuned kernel with its config, as text.
    configs: tuple[str, ...] = ()
    # Whether a config may be invalid for a key that it was not tuned for, though the guards hold.
    is_tuned_narrowly: bool = False
    # Why the plan is right in this process only, or "" if a bundle can hold it.
    why_not_storable: str = ""
    # Whether it calls an autograd.Function or a custom op, whose backward the steps do not show.
    calls_formulas: bool = False

    def __or__(self, other: "Provenance") -> "Provenance":
        return Provenance(
            self.modes_read | other.modes_read,
            self.inlined_ops | other.inlined_ops,
            tuple(dict.fromkeys(self.configs + other.configs)),
            self.is_tuned_narrowly or other.is_tuned_narrowly,
            self.why_not_storable or other.why_not_storable,
            self.calls_formulas or other.calls_formulas,
        )


@dataclass(frozen=True)
class Plan:
    """The steps to execute for a call, and what to return. A CacheEntry says for which calls."""

    slot_count: int = 0
    steps: tuple[Step, ...] = ()
    # One item for each return of the schema: a Slot, an Expr or None, or a list of them.
    results: tuple[Any, ...] = ()
    # The slots of the arguments whose version counters a launcher's torch calls advance.
    written: tuple[int, ...] = ()
    provenance: Provenance = Provenance()

    @property
    def unknown_slots(self) -> list[Slot]:
        """The slots of tensors that TVM-FFI functions return."""
        return [step.result for step in self.steps if isinstance(step, Foreign) and step.result]

    @property
    def outside_tensors(self) -> list[torch.Tensor]:
        loads = (step for step in self.steps if isinstance(step, Load))
        return [tensor for step in loads for _, _, tensor in step.tensors]


def slots_touched(step: Step) -> Iterator[Slot]:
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
        case Load():
            yield from (slot for slot, _, _ in step.tensors)
        case Range():
            pass
        case Release():
            yield step.slot
        case _:
            assert_never(step)


def with_releases(steps: list[Step], kept: set[Slot]) -> tuple[Step, ...]:
    """`steps`, with each slot that is not `kept` released right after its last use."""
    last_use = {slot: index for index, step in enumerate(steps) for slot in slots_touched(step)}
    result: list[Step] = []
    for index, step in enumerate(steps):
        result.append(step)
        done = dict.fromkeys(slot for slot in slots_touched(step) if last_use[slot] == index)
        result += [Release(slot) for slot in done if slot not in kept]
    return tuple(result)
