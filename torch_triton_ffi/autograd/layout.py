"""The form in which a `ctx` travels from the forward to the backward.

Note [Packed context]
A packed context is some tensors, some integers and a ContextLayout, which holds whatever is the
same for calls of every size. So a plan can make one, a C++ node can keep it, and a compiled graph
can pass it on. A float travels as its bits. Python objects that no layout can describe are attached
to an empty tensor, which comes last, and they make their call run as Python.

An intermediate is a tensor on `ctx` that is neither an input nor an output of the call.
"""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from .. import _compat
from .._fork import ForkSafeLock
from ..trace.current import refuse_tracing
from .context import Context, Flags, tensor_flags
from .formula import Formula
from .values import Dropped, Kind, Recipe, kinds_in, unpack

# The bits of an output's word in the header.
_DIFFERENTIABLE, _DIRTY = 1, 2


@dataclasses.dataclass(frozen=True, eq=False)
class LayoutFields:
    """The part of a layout that means the same in every process.

    Bundles and compiled graphs store its `text`, so the fields and their order must not change.
    """

    inputs: Flags  # Whether each input needs a gradient.
    outputs: Flags  # Whether each output is differentiable.
    materializes_grads: bool
    # The tensors on `ctx`, as positions among the inputs, then the outputs, then the intermediates.
    sources: list[int]
    # Rebuilds a tuple of the tensors for the backward, the tensors for the jvp, and the attributes.
    recipe: Recipe
    has_tangents: bool
    # For each output tensor, whether it is an input that was passed to `ctx.mark_dirty`.
    dirty: list[bool]
    # How many of the sources count as saved for backward. See `Policy.forward_is_op`.
    saved_count: int
    # The formula's method that reads the context.
    method: Literal["backward", "jvp"] = "backward"

    @functools.cached_property
    def text(self) -> str:
        values = [getattr(self, field.name) for field in dataclasses.fields(LayoutFields)]
        return json.dumps(values, separators=(",", ":"))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ContextLayout(LayoutFields):
    """Says how to rebuild a formula's `ctx` from tensors and integers. `layout_with` makes one."""

    op_name: str
    formula: Formula
    number: int  # It identifies the layout in this process only.
    # The arguments of the hidden backward that the formula writes, and so gets copies of.
    written: set[str] = dataclasses.field(default_factory=set)
    # The written arguments whose memory the formula has been seen to return as a result.
    reused: set[str] = dataclasses.field(default_factory=set)

    @functools.cached_property
    def kinds(self) -> set[Kind]:
        return kinds_in(self.recipe)

    @property
    def has_objects(self) -> bool:
        """Whether the last tensor of the packed context carries Python objects."""
        return Kind.OBJECT in self.kinds

    @property
    def header(self) -> list[int]:
        """What C++ needs in order to build a node. Header in autograd.cc reads it."""
        outputs = zip(tensor_flags(self.outputs), self.dirty, strict=True)
        return [
            self.number,
            int(self.materializes_grads),
            int(self.has_objects),
            *(_DIFFERENTIABLE * flag + _DIRTY * dirty for flag, dirty in outputs),
            *self.sources[: self.saved_count],
            *(~source for source in self.sources[self.saved_count :]),
        ]

    @property
    def first_intermediate(self) -> int:
        return len(tensor_flags([self.inputs, self.outputs]))

    @functools.cached_property
    def input_needs(self) -> list[bool | None]:
        """For each source that is an input, whether it needs a gradient. None for the others."""
        needs = tensor_flags(self.inputs)
        return [needs[source] if source < len(needs) else None for source in self.sources]

    def for_jvp(self) -> "ContextLayout":
        return layout_with(self.op_name, self.formula, dataclasses.replace(self, method="jvp").text)

    def context(self, saved: Sequence[torch.Tensor], numbers: Sequence[Any]) -> Context:
        """Rebuilds `ctx`.

        `saved` has one tensor for each source, followed by the tensor that carries Python objects,
        if there is one.
        """
        objects = ()
        if self.has_objects:
            refuse_tracing(
                "its forward keeps a Python object on ctx; keep what that object is made from"
            )
            objects = vars(saved[-1].untyped_storage())["objects"]
        with _compat.no_torch_function():
            for_backward, for_jvp, attributes = unpack(
                self.recipe, saved, iter(numbers), iter(objects)
            )
        context = Context(self.op_name, self.formula.policy, self.inputs)
        context.saved_tensors = for_jvp if self.method == "jvp" else for_backward
        vars(context).update(item for item in attributes.items() if item[1] is not Dropped)
        context._tff_state.dropped = [name for name in attributes if attributes[name] is Dropped]
        return context


class PackedContext(NamedTuple):
    """What one call's forward left on `ctx`, apart from the call's own inputs and outputs."""

    layout: ContextLayout
    intermediates: list[torch.Tensor]
    numbers: list[Any]

    def after(self, results: Sequence[Any]) -> tuple[Any, ...]:
        """What a forward's plan returns: its own results, and then three lists for the context."""
        return *results, self.intermediates, self.layout.header, self.numbers


def split_results(returned: Sequence[Any]) -> tuple[tuple[Any, ...], PackedContext]:
    """The inverse of `PackedContext.after`."""
    *results, intermediates, (number, *_), numbers = returned
    return tuple(results), PackedContext(layout_numbered(number), intermediates, numbers)


# Nodes and plans name a layout by its number, so no layout is ever dropped.
_by_number: list[ContextLayout] = []
_by_text: dict[tuple[int, str], ContextLayout] = {}
_lock = ForkSafeLock()


def layout_numbered(number: int) -> ContextLayout:
    return _by_number[number]


def layout_with(op_name: str, formula: Formula, text: str) -> ContextLayout:
    """The one layout of `formula` that has this `LayoutFields.text`."""
    with _lock:
        if (key := (id(formula), text)) not in _by_text:
            _by_text[key] = ContextLayout(
                *json.loads(text), op_name=op_name, formula=formula, number=len(_by_number)
            )
            _by_number.append(_by_text[key])
        return _by_text[key]
