"""Checks that a plan, as the runtime evaluates it, does what the real call did."""

from typing import Any, NamedTuple

from .. import _compat
from .._errors import Mismatch
from ..kernel.arguments import Address, float_to_bits, leaves
from ..plan.entry import CacheEntry
from ..plan.expr import Expr
from ..plan.loaded import Evaluator
from ..plan.steps import Allocate, Call, Constant, Foreign, Launch, Load, Plan, Pointer, Slot, View
from .inputs import Inputs
from .recording import Recording, SeenCall, SeenForeignCall, SeenLaunch, SeenTensor

_ADVICE = "; make it do the same when it is called twice"


class CheckedLaunch(NamedTuple):
    """A launch step, with its arguments' values in the real call. A tensor is an `Address`."""

    step: Launch
    values: list[Any]


def _expect(holds: bool, what: str) -> None:
    if not holds:
        raise Mismatch(f"its trace and its real run differ in {what}{_ADVICE}")


def _same_number(planned: Any, real: Any) -> bool:
    if isinstance(planned, float):
        return isinstance(real, int | float) and float_to_bits(planned) == float_to_bits(real)
    is_same_type = isinstance(real, int) and (type(planned) is bool) == (type(real) is bool)
    return is_same_type and planned == real


class _Verifier:
    """Compares the values in a plan's steps with the values that the real run recorded."""

    def __init__(self, plan: Plan, value_of: Evaluator, inputs: Inputs) -> None:
        self._value_of = value_of
        # The real storage and byte offset of each root slot. A temporary is added on its first use.
        self._places = {t.slot: (t.storage, t.offset * t.dtype.itemsize) for t in inputs.tensors}
        for step in plan.steps:
            for slot, _, tensor in step.tensors if isinstance(step, Load) else ():
                offset = int(tensor.storage_offset()) * tensor.itemsize
                self._places[slot.index] = _compat.storage_id(tensor), offset
        self._storages = {storage for storage, _ in self._places.values()}
        self._arguments = inputs.tensors
        self._addresses = {tensor.slot: tensor.address for tensor in inputs.tensors}
        self._views = {step.slot: step for step in plan.steps if isinstance(step, View)}
        self._layouts = {s.slot: s.layout for s in plan.steps if isinstance(s, Allocate | View)}
        for step in plan.steps:
            if isinstance(step, Call):
                self._layouts.update(result for result in step.results if result)
            elif isinstance(step, Load):
                self._layouts.update((slot, layout) for slot, layout, _ in step.tensors)

    def _same_place(self, base: Slot, byte_offset: int, real: SeenTensor) -> bool:
        """Whether `real` starts `byte_offset` bytes after the tensor in the slot `base`."""
        while view := self._views.get(base):
            base, byte_offset = view.base, byte_offset + int(self._value_of(view.byte_offset))
        place = (real.storage.cdata, real.byte_offset - byte_offset)
        if base.index not in self._places and place[0] in self._storages:
            return False
        self._storages.add(place[0])
        return self._places.setdefault(base.index, place) == place

    def _evaluated(self, number: Expr | int) -> Any:
        return self._value_of(number) if isinstance(number, Expr) else number

    def _same_layout(self, slot: Slot, real: SeenTensor) -> bool:
        layout = self._layouts.get(slot) or self._arguments[slot.index]
        sizes, strides = (tuple(map(self._evaluated, n)) for n in (layout.sizes, layout.strides))
        if (layout.dtype, layout.device, sizes) != (real.pointer.dtype, real.device, real.sizes):
            return False
        dims = zip(sizes, strides, real.strides, strict=True)
        return 0 in sizes or all(size == 1 or ours == theirs for size, ours, theirs in dims)

    def same(self, planned: Any, real: Any) -> bool:
        if isinstance(planned, Expr):
            return _same_number(self._value_of(planned), real)
        if isinstance(planned, Constant):
            return type(planned.value) is type(real) and bool(planned.value == real)
        if isinstance(planned, Pointer) and planned.as_int:
            return type(real) is int
        if isinstance(planned, Pointer) and isinstance(real, Address):
            start = self._addresses.get(planned.base.index)  # A temporary's is not known.
            is_same_place = (
                start is None or start + self._value_of(planned.byte_offset) == real.address
            )
            return planned.dtype == real.dtype and is_same_place
        if planned is None or not isinstance(real, SeenTensor):
            return planned is real
        if isinstance(planned, Pointer):
            offset = int(self._value_of(planned.byte_offset))
            is_same_dtype = planned.dtype == real.pointer.dtype
            return is_same_dtype and self._same_place(planned.base, offset, real)
        return self._same_layout(planned, real) and self._same_place(planned, 0, real)

    def check_launch(self, step: Launch, real: SeenLaunch) -> None:
        name = f"kernel {step.kernel.__name__}"
        _expect(step.kernel is real.kernel, f"whether they launch {name}")
        _expect(tuple(map(self._value_of, step.grid)) == real.grid, f"the grid of {name}")
        _expect(list(step.arguments) == list(real.arguments), f"the options of {name}")
        _expect(step.form.structure == real.form.structure, f"a tuple or descriptor of {name}")
        for parameter, value in step.arguments.items():
            _expect(self.same(value, real.arguments[parameter]), f"'{parameter}' of {name}")

    def check_foreign_call(self, step: Foreign, real: SeenForeignCall) -> None:
        _expect(step.function == real.function, f"which {step.name} they call")
        planned = list(leaves(step.arguments))
        _expect(len(planned) == len(real.arguments), f"the arguments of {step.name}")
        for position, pair in enumerate(zip(planned, real.arguments, strict=True)):
            _expect(self.same(*pair), f"argument {position} of {step.name}")


def verify(
    entry: CacheEntry, value_of: Evaluator, inputs: Inputs, calls: list[SeenCall], real: Recording
) -> list[CheckedLaunch]:
    """Raises Mismatch at the first difference between the plan and `real`, or returns its launches.

    `calls` are the torch calls that the trace made.
    """
    plan = entry.plan
    assert plan is not None
    with _compat.no_torch_function():
        verifier = _Verifier(plan, value_of, inputs)
    launches = [step for step in plan.steps if isinstance(step, Launch) and not step.inlined]
    _expect(len(launches) == len(real.launches), "the number of launches")
    checked = []
    for step, seen in zip(launches, real.launches, strict=True):
        verifier.check_launch(step, seen)
        values = [
            value_of(planned) if isinstance(planned, Expr) else getattr(value, "pointer", value)
            for planned, value in zip(step.arguments.values(), seen.arguments.values(), strict=True)
        ]
        checked.append(CheckedLaunch(step, values))
    foreign = [step for step in plan.steps if isinstance(step, Foreign) and not step.inlined]
    _expect(len(foreign) == len(real.foreign_calls), "the number of TVM-FFI calls")
    for foreign_step, made in zip(foreign, real.foreign_calls, strict=True):
        verifier.check_foreign_call(foreign_step, made)
    for traced, seen_call in zip(calls, real.calls, strict=False):
        _expect(traced == seen_call, f"their call of {seen_call.name}")
    _expect(len(calls) == len(real.calls), "the number of torch calls")
    # What a tape adds to the results has no counterpart in the real run, which built a graph.
    results = plan.results[:1] if real.record_gradients else plan.results
    planned_results = list(leaves(results)) if results else [None]
    _expect(len(planned_results) == len(real.results), "the number of results")
    unknown = plan.unknown_slots
    for position, pair in enumerate(zip(planned_results, real.results, strict=True)):
        _expect(pair[0] in unknown or verifier.same(*pair), f"result {position}")
    return checked
