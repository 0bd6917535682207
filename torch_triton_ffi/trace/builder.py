"""Makes a trace's fake arguments, collects its steps, and tracks which slot holds each tensor.

A plan keeps its tensors in numbered slots. Only a tensor with a storage of its own, a `Root`, gets
a slot at once. A view is an offset from its root, and gets a slot only if a step needs the tensor.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from .. import _compat
from .._errors import Untraceable
from ..kernel import dlpack
from ..plan import expr
from ..plan.state import Read
from ..plan.steps import Layout, Provenance, Slot, Step, View
from .inputs import Inputs, ScalarInput, SchemaViolation, TensorInput, undeclared_write_text
from .numbers import traced
from .pattern import OptionalMode
from .state_record import StateRecord
from .symbols import Symbols, is_long
from .tensors import watch_tensors


@dataclass(frozen=True)
class Root:
    """A tensor that has its own storage: an argument, an allocation or an op's result."""

    slot: Slot
    fake: torch.Tensor
    # The argument's name, if it is one that the op must not write.
    read_only_name: str | None = None


def _geometry(fake: torch.Tensor) -> list[Any]:
    """A key that is equal only for views with the same layout at every size. It adds no guard."""
    numbers = (*fake.shape, *fake.stride(), fake.storage_offset())
    return [fake.dtype, *(n if isinstance(n, int) else _compat.sympy_of(n) for n in numbers)]


class PlanBuilder:
    """The plan that one trace has built so far.

    With `symbolic`, every number but those named in `constants` is a symbol. Without it, the trace
    is exact: sizes, strides and scalars are constants, and a guard checks each of them.
    """

    def __init__(self, inputs: Inputs, symbolic: bool, constants: Collection[str]) -> None:
        self.inputs = inputs
        self.symbols = Symbols(constants)
        self.fake_mode = _compat.new_fake_mode(self.symbols.shape_env)
        self.steps: list[Step] = []
        self.tuning_key: list[expr.Expr] = []
        self.provenance = Provenance()
        self.state = StateRecord()
        self.variable_names: set[str] = set()
        self._variables: dict[Read, Any] = {}
        self.slot_count = len(inputs.tensors)
        self.symbolic = symbolic
        self.written: set[int] = set()  # The indices of the slots that torch ops write.
        self._returned: set[Slot] = set()
        self._roots: dict[int, Root] = {}  # The key is the id of the storage.
        self._stand_ins: dict[TensorInput | ScalarInput, Any] = {}
        for scalar in inputs.scalars:
            value = expr.input_(scalar.register, scalar.name, type(scalar.value))
            if scalar in inputs.omitted:
                self.symbols.require_same(value, expr.const(scalar.value))
            else:
                self._stand_ins[scalar] = traced(self.symbols, self.number(value, scalar.value))
        by_identity: dict[int, list[TensorInput]] = {}
        for tensor in inputs.tensors:
            by_identity.setdefault(tensor.identity, []).append(tensor)
        for same in by_identity.values():
            self._add_argument(same)

    def _add_argument(self, same: list[TensorInput]) -> None:
        """Makes one fake tensor for all the arguments in `same`, which are the same real tensor."""
        tensor = same[0]
        fake = self._fake_input(tensor)
        watch_tensors(fake, is_argument=True)
        read_only_name = None if any(other.writable for other in same) else tensor.name
        slot = Slot(tensor.slot, tensor.name)
        self._roots[_compat.storage_id(fake)] = Root(slot, fake, read_only_name)
        self._stand_ins.update(dict.fromkeys(same, fake))

    def note_read(self, mode: OptionalMode) -> None:
        """Records that the function has read `mode`, so a precompiled plan must match it."""
        self.provenance |= Provenance(modes_read=frozenset([mode]))

    def fake_arguments(self) -> tuple[list[Any], dict[str, Any]]:
        return self.inputs.rebuild(self._stand_ins.__getitem__)

    def number(self, source: expr.Expr, hint: Any, is_size: bool = False) -> Any:
        """A SymInt or SymFloat for `source`. An exact trace gets `hint` and a guard instead."""
        if self.symbolic:
            return self.symbols.define(source, hint, is_size=is_size)
        self.symbols.require_same(source, expr.const(hint))
        return hint

    def variable(self, read: Read) -> Any:
        """The traced number for a variable. Every use of one variable gets the same number."""
        if read not in self._variables:
            self.variable_names.add(read.name)
            self._variables[read] = traced(self.symbols, self.number(read.as_expr(), read.value))
        return self._variables[read]

    def _fake_input(self, tensor: TensorInput) -> torch.Tensor:
        rank = len(tensor.sizes)

        def field(index: int, name: str) -> expr.Expr:
            return expr.input_(tensor.register + index, f"{tensor.name}.{name}")

        sizes = [
            self.number(field(dim, f"size({dim})"), size, is_size=True)
            for dim, size in enumerate(tensor.sizes)
        ]
        # A stride that spans a whole inner dimension is written as that product, as torch does.
        strides: list[Any] = [None] * rank
        spans: dict[int, Any] = {}
        for dim in sorted(range(rank), key=lambda dim: (tensor.strides[dim], -dim)):
            source, hint = field(rank + dim, f"stride({dim})"), tensor.strides[dim]
            if hint > 1 and hint in spans:
                strides[dim] = spans[hint]
                self.symbols.require_same(source, self.symbols.lower(strides[dim]))
            else:
                strides[dim] = self.number(source, hint, is_size=True)
            extent = sizes[dim] if tensor.sizes[dim] else 1
            spans[hint * max(tensor.sizes[dim], 1)] = strides[dim] * extent
        # Even an exact plan serves every offset, unless the function reads it.
        in_elements = expr.apply("floordiv", field(2 * rank, "byte_offset"), tensor.dtype.itemsize)
        named = replace(in_elements, name=f"{tensor.name}.storage_offset()")
        offset = self.symbols.define(named, tensor.offset)
        layout = sizes, strides, offset, tensor.dtype, tensor.device
        return _compat.new_fake_tensor(self.fake_mode, *layout, tensor.requires_grad)

    def shorten_formulas(self, fake: torch.Tensor) -> None:
        """Replaces long formulas in the layout of an op's result. See `Symbols.abbreviate`."""
        if fake.layout != torch.strided or fake.is_nested:
            return
        if any(map(is_long, (*fake.shape, *fake.stride(), fake.storage_offset()))):
            sizes = [self.symbols.abbreviate(size, is_size=True) for size in fake.shape]
            strides = [self.symbols.abbreviate(stride, is_size=True) for stride in fake.stride()]
            offset = self.symbols.abbreviate(fake.storage_offset(), is_size=False)
            _compat.restate_layout(fake, sizes, strides, offset)

    def layout_of(self, fake: torch.Tensor) -> Layout:
        """The layout of `fake` as plan expressions. Raises Untraceable if no plan can hold it."""
        if fake.layout != torch.strided or fake.is_conj() or fake.is_neg():
            raise Untraceable(
                "it uses a sparse, conjugated or negated tensor; pass a plain dense copy"
            )
        if fake.dtype not in dlpack.DTYPES or fake.device.type not in ("cpu", "cuda"):
            raise Untraceable(
                f"it uses a {fake.dtype} tensor on {fake.device}; "
                "use a common dtype on a CUDA GPU or the CPU"
            )
        # The plan of a CPU call does not check the current GPU or stream.
        if fake.device.type == "cuda" and self.inputs.device == torch.device("cpu"):
            raise Untraceable(
                "it uses a CUDA tensor although its arguments are on the CPU; "
                "move them to the GPU first"
            )
        lower = self.symbols.lower
        sizes, strides = tuple(map(lower, fake.shape)), tuple(map(lower, fake.stride()))
        return Layout(fake.dtype, fake.device, sizes, strides)

    def new_slot(self) -> Slot:
        self.slot_count += 1
        return Slot(self.slot_count - 1, f"t{self.slot_count - 1 - len(self.inputs.tensors)}")

    def add_root(self, fake: torch.Tensor, slot: Slot | None = None) -> tuple[Slot, Layout]:
        layout, root = self.layout_of(fake), Root(slot or self.new_slot(), fake)
        self._roots[_compat.storage_id(fake)] = root
        return root.slot, layout

    def knows(self, tensor: torch.Tensor) -> bool:
        return tensor.layout == torch.strided and _compat.storage_id(tensor) in self._roots

    def root_of(self, tensor: torch.Tensor) -> Root:
        if not self.knows(tensor):
            raise Untraceable(
                "it uses a tensor that is not one of its arguments; pass it as an argument"
            )
        return self._roots[_compat.storage_id(tensor)]

    def check_writes(self, writer: str, written: list[torch.Tensor]) -> None:
        """Records the writes, and raises SchemaViolation for one to a read-only argument."""
        for tensor in written:
            self.written.add(self.root_of(tensor).slot.index)
            if name := self.root_of(tensor).read_only_name:
                op_name = self.inputs.contract.name
                raise SchemaViolation(undeclared_write_text(op_name, writer, name))

    def byte_offset(self, fake: torch.Tensor) -> expr.Expr:
        """The distance in bytes from the first element of `fake`'s root to that of `fake`."""
        root = self.root_of(fake).fake
        start, root_start = (t.storage_offset() * t.dtype.itemsize for t in (fake, root))
        return self.symbols.lower(start - root_start)

    def result_slot(self, fake: torch.Tensor, real_base: int | None) -> Slot:
        """The slot for a launcher's result, which must be a view exactly if the real result was.

        Unlike an op's caller, a launcher's caller can tell a view from its base. `real_base` is the
        base_id of the real result, if that result is a view of a tensor that the caller can see.
        """
        root = self.root_of(fake)
        is_new = root.slot.index >= len(self.inputs.tensors)
        # The dispatcher may hand a function an alias of what a mode has allocated.
        if fake is root.fake or (is_new and real_base is None and root.slot not in self._returned):
            self._returned.add(slot := self.slot_of(fake))
            return slot
        tracked = real_base is not None and fake.dtype == root.fake.dtype
        tracked &= is_new or real_base == self.inputs.tensors[root.slot.index].base
        place = root.slot, self.layout_of(fake), self.byte_offset(fake)
        self.steps.append(view := View(self.new_slot(), *place, tracked))
        return view.slot

    def slot_of(self, fake: torch.Tensor) -> Slot:
        """A slot that holds `fake`. If `fake` is a view, this adds the step that makes it."""
        root = self.root_of(fake)
        if _geometry(fake) == _geometry(root.fake):
            return root.slot
        view = View(self.new_slot(), root.slot, self.layout_of(fake), self.byte_offset(fake))
        self.steps.append(view)
        return view.slot
