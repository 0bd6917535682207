"""Inlines one op into another.

When a host function calls another op, the plan that served the inner call is copied into the plan
being traced. The outer call then runs one plan, with no trip through the dispatcher.
"""

import collections
import dataclasses
import functools
import operator
from typing import Any

import torch

from .. import _compat
from .._errors import Untraceable
from ..kernel.arguments import float_to_bits, leaves
from ..plan import steps
from ..plan.entry import CacheEntry
from ..plan.expr import Expr, apply, as_float, operands_first
from ..plan.loaded import Evaluator
from ..plan.steps import Layout, Plan, Pointer, Provenance, Slot
from .builder import PlanBuilder
from .inputs import by_name
from .recording import InnerCall
from .symbols import SYMBOLIC, hint_of

# Operands are shared, so rebuilding a deeper expression in sympy could take exponential time.
_DEEPEST_POLYNOMIAL = 6


def inline(builder: PlanBuilder, inner: InnerCall, args: Any, kwargs: dict[str, Any]) -> Any:
    """Adds the inner plan's guards and steps to `builder`, and returns the call's fake results.

    Returns NotImplemented, having added no step, if the plan does not fit these arguments.
    """
    plan = inner.loaded.entry.plan
    if plan is None or plan.unknown_slots or inner.loaded.reads_addresses:
        return NotImplemented
    inputs = inner.inputs
    values: dict[str, Any] = {}
    for name, value in by_name(inputs.contract.schema, args, kwargs).items():
        if isinstance(value, list | tuple):
            values |= {f"{name}[{i}]": item for i, item in enumerate(value)}
        else:
            values[name] = value
    tensors = [values.pop(tensor.name, None) for tensor in inputs.tensors]
    scalars = [values.pop(scalar.name, None) for scalar in inputs.scalars]
    if inputs.device != builder.inputs.device or not _fits(inner, tensors, scalars):
        return NotImplemented
    # The real call's other arguments chose the plan, so they must stay as they are.
    for value in values.values():
        if isinstance(value, torch.Tensor):
            return NotImplemented
        builder.symbols.pin(value)

    numbers: dict[int, Any] = {}
    for tensor, fake in zip(inputs.tensors, tensors, strict=True):
        builder.layout_of(fake)  # This raises for a tensor that no plan can hold.
        fields = (*fake.shape, *fake.stride(), fake.storage_offset() * fake.dtype.itemsize)
        numbers |= dict(enumerate(fields, tensor.register))
    hints = {register: hint_of(number) for register, number in numbers.items()}
    for scalar, value in zip(inputs.scalars, scalars, strict=True):
        numbers[scalar.register] = value
        is_float = isinstance(scalar.value, float)
        hints[scalar.register] = float_to_bits(hint_of(value)) if is_float else hint_of(value)
    value_of = inner.loaded.evaluate([hints[register] for register in sorted(hints)])
    if value_of is None:
        return NotImplemented
    written = [tensors[tensor.slot] for tensor in inputs.tensors if tensor.writable]
    builder.check_writes(inputs.contract.name, written)
    builder.state.inherit(inner.loaded.entry.reads)
    builder.provenance |= plan.provenance
    builder.provenance |= Provenance(inlined_ops=frozenset([inputs.contract.name]))
    return _Splice(builder, inner.loaded.entry, plan, tensors, numbers, value_of).run()


def _fits(inner: InnerCall, tensors: list[Any], scalars: list[Any]) -> bool:
    """Whether the inner op got these arguments unconverted by the dispatcher or autocast."""
    first_with_identity: dict[int, Any] = {}
    for real, fake in zip(inner.inputs.tensors, tensors, strict=True):
        if not isinstance(fake, torch.Tensor):
            return False
        if (fake.dtype, fake.device, fake.dim()) != (real.dtype, real.device, len(real.sizes)):
            return False
        if first_with_identity.setdefault(real.identity, fake) is not fake:
            return False
    return all(
        isinstance(value, (int, float, *SYMBOLIC))
        and type(hint_of(value)) in (int, type(real.value))
        for real, value in zip(inner.inputs.scalars, scalars, strict=True)
    )


@dataclasses.dataclass
class _Splice:
    """Copies the inner plan into the builder, in terms of the outer expressions and slots."""

    builder: PlanBuilder
    entry: CacheEntry
    plan: Plan
    # The inner call's fake arguments, and the outer values of its input registers.
    tensors: list[torch.Tensor]
    numbers: dict[int, Any]
    # Gives an inner expression's value in this call.
    value_of: Evaluator

    def __post_init__(self) -> None:
        self._exprs: dict[Expr, Expr] = {}
        self._slots: dict[Slot, Slot] = {}
        self._layouts: dict[Slot, Layout] = {}
        self._views: dict[Slot, steps.View] = {}
        # The fakes for the inner plan's outside tensors, and for those of its results made so far.
        self._given: dict[Slot, torch.Tensor] = {}

    def _fake_in(self, slot: Slot) -> torch.Tensor:
        return self._given[slot] if slot in self._given else self.tensors[slot.index]

    def run(self) -> Any:
        symbols = self.builder.symbols
        for guard in map(self._expr, self.entry.guards):
            if not _is_trivial(guard):
                symbols.require(guard)
        symbols.evaluated += map(self._expr, self.entry.evaluated)
        self.builder.tuning_key += map(self._expr, self.entry.tuning_key)
        for step in self.plan.steps:
            if outer := self._step(step):
                self.builder.steps.append(outer)
        results = tuple(map(self._result, self.plan.results))
        return results[0] if len(results) == 1 else results or None

    def _expr(self, root: Expr) -> Expr:
        for expr in operands_first(root, done=self._exprs):
            if expr.op == "input":
                outer = self.builder.symbols.lower(self.numbers[int(expr.value)])
                self._exprs[expr] = as_float(outer) if expr.type is float else outer
            else:
                operands = tuple(self._exprs[operand] for operand in expr.operands)
                self._exprs[expr] = dataclasses.replace(expr, operands=operands)
        return self._exprs[root]

    def _define(self, slot: Slot, layout: Layout) -> tuple[Slot, Layout]:
        """Makes an outer slot for a tensor that the inner plan creates."""
        self._slots[slot], self._layouts[slot] = self.builder.new_slot(), layout
        sizes, strides = (tuple(map(self._expr, n)) for n in (layout.sizes, layout.strides))
        return self._slots[slot], dataclasses.replace(layout, sizes=sizes, strides=strides)

    def _place(self, base: Slot, byte_offset: Expr) -> tuple[Slot, Expr]:
        """Translates a slot and an offset. An inner argument may be a view of an outer tensor."""
        offset = self._expr(byte_offset)
        if base in self._slots:
            return self._slots[base], offset
        fake = self._fake_in(base)
        start = self.builder.byte_offset(fake)
        if not start.is_constant(0):
            offset = start if offset.is_constant(0) else apply("add", start, offset)
        return self.builder.root_of(fake).slot, offset

    def _operand(self, value: Any) -> Any:
        match value:
            case Expr():
                return self._expr(value)
            case Slot():
                return self._slots.get(value) or self.builder.slot_of(self._fake_in(value))
            case Pointer():
                base, offset = self._place(value.base, value.byte_offset)
                return dataclasses.replace(value, base=base, byte_offset=offset)
            case list():
                return list(map(self._operand, value))
        return value

    def _step(self, step: steps.Step) -> steps.Step | None:
        match step:
            case steps.Allocate():
                return steps.Allocate(*self._define(step.slot, step.layout))
            case steps.View():
                slot, layout = self._define(step.slot, step.layout)
                base, offset = self._place(step.base, step.byte_offset)
                self._views[step.slot] = step
                return steps.View(slot, base, layout, offset)
            case steps.Call():
                arguments = tuple(map(self._operand, step.arguments))
                results = tuple(result and self._define(*result) for result in step.results)
                return dataclasses.replace(step, arguments=arguments, results=results)
            case steps.Foreign():
                arguments = tuple(map(self._operand, step.arguments))
                return dataclasses.replace(step, arguments=arguments, inlined=True)
            case steps.Launch():
                grid = tuple(map(self._expr, step.grid))
                by_parameter = {name: self._operand(v) for name, v in step.arguments.items()}
                return dataclasses.replace(step, grid=grid, arguments=by_parameter, inlined=True)
            case steps.Load():
                for slot, _, tensor in step.tensors:
                    self._given[slot] = self.builder.stand_in(tensor)
                self.builder.check_writes("an op", [self._given[slot] for slot in step.written])
                self.builder.versions_moved |= {
                    id(t) for s, _, t in step.tensors if s in step.written
                }
                self.builder.state.fixed_tensors += [tensor for _, _, tensor in step.tensors]
                return None
            case steps.Range():
                return step
            case steps.Release():
                return None  # The outer plan works out its own releases.

    def _number(self, expr: Expr, is_size: bool = False, depth: int = 0) -> Any:
        """Returns an inner expression as a number for the outer host function to use.

        Sums and products keep their symbols, so that torch can see which sizes are equal.
        """
        if expr.op == "const":
            return expr.value
        if expr.op == "input" and expr.type is int:
            number = self.numbers[int(expr.value)]
            return _compat.plain_symint(number) if isinstance(number, torch.SymInt) else number
        is_polynomial = expr.op in ("add", "sub", "mul") and depth < _DEEPEST_POLYNOMIAL
        if is_polynomial and all(operand.type is int for operand in expr.operands):
            operands = (self._number(operand, depth=depth + 1) for operand in expr.operands)
            return getattr(operator, expr.op)(*operands)
        value = self.value_of(expr)
        if expr.type is bool:
            self.builder.symbols.require(apply("eq", self._expr(expr), value))
            return value
        return self.builder.numbers.number(self._expr(expr), value, is_size)

    def _result(self, value: Any) -> Any:
        """Returns one of the inner plan's results as a fake tensor or a number."""
        if not isinstance(value, Slot):
            if isinstance(value, list):
                return list(map(self._result, value))
            return value and self._number(value)
        if value in self._layouts and value not in self._given:
            self._given[value] = self._new_result(value)
        return self._fake_in(value)

    def _new_result(self, slot: Slot) -> torch.Tensor:
        layout, view = self._layouts[slot], self._views.get(slot)
        sizes, strides = (
            [self._number(n, is_size=True) for n in numbers]
            for numbers in (layout.sizes, layout.strides)
        )
        start = self._number(view.byte_offset) if view else 0
        offset = start // layout.dtype.itemsize
        # A backward's result may be a view of an argument, or share memory with another result.
        if view and (view.base not in self._layouts or self._results_in[view.base] > 1):
            base = self._result(view.base)
            if base.dtype != layout.dtype:
                raise Untraceable("an op returns a view with another dtype; return a clone of it")
            with _compat.without_dispatch_modes():
                return _compat.new_fake_view(base, sizes, strides, base.storage_offset() + offset)
        with _compat.without_dispatch_modes():
            fake = _compat.new_fake_tensor(
                self.builder.fake_mode, sizes, strides, offset, layout.dtype, layout.device, False
            )
        calls = (step for step in self.plan.steps if isinstance(step, steps.Call))
        is_aligned = all(call.op.namespace == "aten" for call in calls)
        self.builder.add_root(fake, self._slots[slot], is_aligned=is_aligned)
        return fake

    @functools.cached_property
    def _results_in(self) -> collections.Counter[Slot]:
        """How many of the inner plan's results use the memory of each slot."""
        slots = {slot for slot in leaves(self.plan.results) if isinstance(slot, Slot)}
        return collections.Counter(self._views[s].base if s in self._views else s for s in slots)


def _is_trivial(guard: Expr) -> bool:
    """Whether a guard only compares a value with itself."""
    if guard.op != "eq":
        return False
    left, right = guard.operands
    are_int_constants = all(side.op == "const" and side.type is int for side in (left, right))
    return left is right or (are_int_constants and left.value == right.value)
