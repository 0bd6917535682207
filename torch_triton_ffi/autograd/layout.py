"""A `ctx` between the forward and the backward.

Note [Packed context]
A context travels as tensors, integers and a ContextLayout, which holds whatever is the same for
calls of every size. So a plan can make one, a C++ node can keep it, and a compiled graph can pass
it on. Floats travel as their bits. Python objects that no layout describes ride on an empty
tensor, the last, and keep their call in Python.
"""

import contextlib
import dataclasses
import functools
import itertools
import json
import operator
from collections.abc import Sequence
from typing import Any

import torch

from .. import _compat
from .._fork import ForkSafeLock
from ..kernel.arguments import leaves, tensors_in
from ..trace.current import refuse_tracing
from ..user_code.reach import names_in
from .formula import Context, Flags, Formula, flags_of
from .values import Dropped, Packer, Recipe, kinds_in, unpack

_REFLECTION = {"vars", "dir", "__dict__"}


@dataclasses.dataclass(frozen=True, eq=False)
class ContextLayout:
    # Its fields up to `method` are its text, which means the same in every process.
    inputs: Flags  # whether each needs a gradient
    outputs: Flags  # whether each is differentiable
    materializes_grads: bool
    # The saved tensors, as positions among the inputs, then outputs, then intermediates.
    sources: list[int]
    # Of the tensors for the backward, those for the jvp if there are tangents, and the attributes.
    recipe: Recipe
    has_tangents: bool
    # For a launcher: which output tensors are written inputs, and how many of the sources were
    # saved rather than only made attributes.
    dirty: list[bool]
    saved_count: int
    method: str  # "backward" or "jvp"

    op_name: str
    formula: Formula
    number: int  # in this process
    # The arguments of the hidden backward that the formula writes, and so gets copies of.
    written: set[str] = dataclasses.field(default_factory=set)
    # Those of them in which it has been seen to return a result.
    reused: set[str] = dataclasses.field(default_factory=set)

    @functools.cached_property
    def text(self) -> str:
        return _text([getattr(self, field.name) for field in dataclasses.fields(self)[:9]])

    @functools.cached_property
    def kinds(self) -> set[str]:
        return kinds_in(self.recipe)

    @property
    def header(self) -> list[int]:
        """What csrc/torch/autograd/autograd.cc needs in order to build a node."""
        outputs = zip(tensor_flags(self.outputs), self.dirty, strict=True)
        return [
            self.number,
            int(self.materializes_grads),
            int("object" in self.kinds),
            *(differentiable + 2 * dirty for differentiable, dirty in outputs),
            *self.sources[: self.saved_count],
            *(~source for source in self.sources[self.saved_count :]),
        ]

    @property
    def first_intermediate(self) -> int:
        return len(tensor_flags([self.inputs, self.outputs]))

    def for_jvp(self) -> "ContextLayout":
        return from_text(self.op_name, self.formula, _text([*json.loads(self.text)[:-1], "jvp"]))

    def context(self, saved: Sequence[torch.Tensor], numbers: Sequence[Any]) -> Context:
        objects = ()
        if "object" in self.kinds:
            refuse_tracing("its forward keeps a Python object on ctx")
            objects = vars(saved[-1].untyped_storage())["objects"]
        with _compat.no_torch_function():
            for_backward, for_jvp, attributes = unpack(
                self.recipe, saved, iter(numbers), iter(objects)
            )
        context = Context(self.op_name, self.inputs)
        context.saved_tensors = for_jvp if self.method == "jvp" else for_backward
        vars(context).update(item for item in attributes.items() if item[1] is not Dropped)
        context._dropped = [name for name, value in attributes.items() if value is Dropped]
        return context


@dataclasses.dataclass(frozen=True)
class PackedContext:
    layout: ContextLayout
    intermediates: list[torch.Tensor]
    numbers: list[Any]


def tensor_flags(flags: Flags) -> list[bool]:
    return [flag for flag in leaves(flags) if flag is not None]


def _text(fields: list[Any]) -> str:
    return json.dumps(fields, separators=(",", ":"))


# Nodes and plans name a layout by its number, so none is ever dropped.
_by_number: list[ContextLayout] = []
_by_text: dict[tuple[int, str], ContextLayout] = {}
_lock = ForkSafeLock()


def from_number(number: int) -> ContextLayout:
    return _by_number[number]


def from_text(op_name: str, formula: Formula, text: str) -> ContextLayout:
    with _lock:
        if (key := (id(formula), text)) not in _by_text:
            _by_text[key] = ContextLayout(*json.loads(text), op_name, formula, len(_by_number))  # type: ignore[call-arg]
            _by_number.append(_by_text[key])
        return _by_text[key]


def pack(
    formula: Formula,
    context: Context,
    inputs: Sequence[Any],
    needs: Sequence[bool],
    outputs: Sequence[Any],
    *,
    has_tangents: bool,
    hidden: bool,
) -> PackedContext:
    """`hidden` is for the inside of the hidden forward, where tensors are plain or fake."""
    known = tensors_in((inputs, outputs))
    is_op = formula.run_backward is None
    sees_memory = is_op and (hidden or all(map(_compat.is_plain, known)))
    aliased = _aliased_positions(tensors_in(inputs), hidden) if sees_memory else ()
    packer = Packer(known, sees_memory, context, aliased)
    attributes = {
        name: value if packer.is_describable(value) or _may_read(formula, name) else Dropped
        for name, value in vars(context).items()
    }
    for_jvp = context._saved_for_forward if has_tangents else ()
    packer.add_bases(tensors_in((context.saved_tensors, for_jvp, attributes)))
    saved = [packer.pack(context.saved_tensors), packer.pack(for_jvp)]
    saved_count = len(packer.sources)
    recipe = ["tuple", *saved, packer.pack(attributes)]
    if packer.objects:
        refuse_tracing(f"it keeps a {type(packer.objects[0]).__name__} on ctx")
    if "holding tensors" in kinds_in(recipe):
        packer.add_stand_in()
    intermediates = packer.tensors[len(known) :]
    if packer.objects:
        with contextlib.nullcontext() if hidden else _compat.unobserved():
            intermediates.append(torch.empty(0, device=known[0].device))
        vars(intermediates[-1].untyped_storage())["objects"] = packer.objects
    differentiable = (
        (output.is_floating_point() or output.is_complex())
        and not any(output is marked for marked in context._non_differentiable)
        for output in tensors_in(outputs)
    )
    fields = [
        flags_of(inputs, needs),
        flags_of(outputs, differentiable),
        context._materializes_grads,
        packer.sources,
        recipe,
        has_tangents,
        [any(output is written for written in context._dirty) for output in tensors_in(outputs)],
        len(packer.sources) if is_op else saved_count,
        "backward",
    ]
    layout = from_text(context._op_name, formula, _text(fields))
    return PackedContext(layout, intermediates, packer.numbers)


def _aliased_positions(inputs: list[torch.Tensor], hidden: bool) -> set[int]:
    """The hidden forward has told apart the arguments that are not the very same tensor."""
    is_alias = operator.is_ if hidden else _compat.shares_memory
    pairs = itertools.combinations(range(len(inputs)), 2)
    return {i for pair in pairs if is_alias(inputs[pair[0]], inputs[pair[1]]) for i in pair}


def _may_read(formula: Formula, attribute: str) -> bool:
    """A forward often leaves a grid function on `ctx` that nothing reads."""
    readers = [reader for reader in (formula.backward, formula.jvp) if reader]
    mentioned = [names_in(reader) for reader in readers]
    return not all(mentioned) or any(names & {attribute, *_REFLECTION} for names in mentioned)
