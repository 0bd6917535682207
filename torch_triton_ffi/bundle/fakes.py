"""The fake implementation of an op that was loaded from a bundle without its source.

With no host function to run on fake tensors, the results' layouts are read from the op's plans. A
plan's size arithmetic is repeated on the call's SymInts, so that dynamic shapes stay dynamic.
"""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch

from .. import _compat, _native
from .._errors import TffRuntimeError
from ..kernel import dlpack
from ..kernel.arguments import bits_to_float, float_to_bits
from ..kernel.parameters import Record
from ..trace.inputs import Contract
from ..trace.pattern import current_modes, leaves_of, spelling
from .examples import devices_in

_ARITHMETIC = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod")},
    **{"min": torch.sym_min, "max": torch.sym_max},
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le")}
# The global settings that can change a result's dtype.
_DTYPE_MODES = ("CUDA autocast", "CPU autocast", "the default dtype")


def _hint(number: Any) -> int:
    """Returns a number's value in this call. A size that depends on data has none, and gives 2."""
    hint = _compat.hint_of(number) if isinstance(number, torch.SymInt) else number
    return 2 if hint is None else int(hint)


class _Registers:
    """A plan's registers for one call on fake tensors, each computed when it is first read.

    Arithmetic on SymInts stays symbolic. Any other operation gives a plain value, and makes torch
    guard the compiled code on whatever that value depends on.
    """

    def __init__(self, plan: "BundledPlan", inputs: list[Any]) -> None:
        self.plan = plan
        self._known = dict(enumerate(inputs))
        evaluate = _native.plan.evaluate_until_failure
        # The plain value of each register, up to the first instruction that fails.
        self.hints = list(evaluate(plan.program, list(map(_hint, inputs)), [], []))
        self.guards_hold = len(self.hints) == len(inputs) + len(plan.instructions)

    def __getitem__(self, index: int) -> Any:
        if index not in self._known:
            self._known[index] = self._compute(index)
        return self._known[index]

    def _compute(self, index: int) -> Any:
        instruction = self.plan.instructions[index - self.plan.record["input_count"]]
        op, operands = instruction["op"], instruction["operands"]
        values = [] if op == "const" else [self[operand] for operand in operands]
        hint = self.hints[index] if index < len(self.hints) else 0
        if not any(isinstance(value, torch.SymInt) for value in values):
            return hint
        if op in _ARITHMETIC and index < len(self.hints):
            return _ARITHMETIC[op](*values)
        if op in _COMPARISONS:
            return int(bool(_COMPARISONS[op](*values)))
        if op == "select":
            return values[1] if values[0] != 0 else values[2]
        if not (op == "next_power_of_2" and hint // 2 < values[0] <= hint):
            list(map(int, values))  # Converting a SymInt guards on its value.
        return hint

    def guard_outcome(self) -> None:
        """Guards compiled code so that the plan keeps passing, or failing, as in this call."""
        if not self.guards_hold:
            self[len(self.hints)]
        for guard in self.plan.record["guards"] if self.guards_hold else ():
            self[guard["register"]]


class BundledPlan:
    """A plan's record in a bundle's manifest, read for the layouts of its results.

    `bindings` gives this process's values for the names in the record. See bindings.py.
    """

    def __init__(self, record: Record, bindings: dict[str, Any]) -> None:
        self.record, self._bindings = record, bindings

    @functools.cached_property
    def instructions(self) -> list[Record]:
        instructions = list(self.record["instructions"])
        for bound in self.record["bound"]:
            value = self._bindings[bound["name"]]
            instructions[bound["instruction"]] = {"op": "const", "operands": [value]}
        return instructions

    @functools.cached_property
    def program(self) -> Any:
        import tvm_ffi

        program = {"input_count": self.record["input_count"], "instructions": self.instructions}
        return tvm_ffi.convert(program)

    def mismatch(self, spelled: list[str]) -> str | None:
        """Says how a call's arguments differ from the plan's, or returns None if they match.

        This mirrors Pattern in csrc/runtime/plan/pattern.cc, except that a meta tensor matches a
        tensor on any device.
        """
        for argument, given in zip(self.record["arguments"], spelled, strict=False):
            wanted = self._bindings.get(argument["is"][0], argument["is"])
            if given.endswith((" on meta", "device meta")):
                given = given.removesuffix("meta")
                wanted = [w.rpartition(" ")[0] + " " for w in wanted]
            prefixes = tuple(w[:-1] for w in wanted if w.endswith("*"))
            if given not in wanted and not given.startswith(prefixes):
                return f"expected '{argument['name']}' to be {wanted[0]}, but got {given}"
        is_same_length = len(spelled) == len(self.record["arguments"])
        return None if is_same_length else "expected other lists as arguments"

    def _layouts(self) -> dict[int, Record]:
        return {step["slot"]: step for step in self.record["steps"] if "sizes" in step}

    def _returns(self) -> Iterator[Record]:
        return (step for step in self.record["steps"] if step["step"] in ("return", "group"))

    @functools.cached_property
    def result_digest(self) -> int:
        """A hash that two plans share if their results have the same layouts at every size."""
        digests = list(range(self.record["input_count"]))
        for one in self.instructions:
            op, operands = one["op"], one["operands"]
            inputs = operands if op == "const" else [digests[i] for i in operands]
            digests.append(hash((op, repr(inputs))))
        layouts, parts = self._layouts(), list[Any]()
        for step in self._returns():
            if step.get("type") == "tensor" and (layout := layouts.get(step["index"])):
                offset = filter(None, [layout.get("byte_offset")])
                numbers = [*layout["sizes"], *layout["strides"], *offset]
                parts.append((layout["dtype"], *(digests[i] for i in numbers)))
            elif step.get("type") in ("int", "float", "bool"):
                parts.append((step["type"], digests[step["index"]]))
            else:
                parts.append(tuple(step.values()))
        return hash(tuple(parts))

    def results(
        self, registers: _Registers, tensors: list[torch.Tensor], device: torch.device
    ) -> list[Any]:
        """Makes the fake results of a call whose tensor arguments are `tensors`."""
        layouts = self._layouts()

        def tensor(slot: int) -> torch.Tensor:
            if slot not in layouts:
                return torch.empty_like(tensors[slot])
            layout = layouts[slot]
            dtype = dlpack.dtype_with_bits(layout["dtype"])
            assert dtype is not None
            stays_on_cpu = layout["device"] == "cpu" and device.type == "cuda"
            place = torch.device("cpu") if stays_on_cpu else device
            sizes, strides = ([registers[i] for i in layout[name]] for name in ("sizes", "strides"))
            new = torch.empty_strided(sizes, strides, dtype=dtype, device=place)
            if "base" not in layout:
                return new
            if layout["base"] < len(tensors):  # A view of an argument is returned as a copy.
                return new.clone()
            start = registers[layout["byte_offset"]] // dtype.itemsize
            if isinstance(start, int) and start == 0:
                return new
            end = start + 1 + sum((n - 1) * step for n, step in zip(sizes, strides, strict=True))
            return new.new_empty(torch.sym_max(end, start)).as_strided(sizes, strides, start)

        read = {
            "none": lambda index: None,
            "tensor": tensor,
            "int": registers.__getitem__,
            "float": lambda index: bits_to_float(registers[index]),
            "bool": lambda index: bool(registers[index]),
        }
        results: list[Any] = []
        for step in self._returns():
            if step["step"] == "return":
                results.append(read[step["type"]](step["index"]))  # type: ignore[operator]
            else:
                start = len(results) - step["value"]
                results[start:] = [results[start:]]
        return results


class BundledFake:
    """The function that is registered as a loaded op's fake implementation."""

    def __init__(self, name: str, schema: torch.FunctionSchema) -> None:
        self.__name__ = name
        self._contract = Contract(name, schema)
        self.plans: list[BundledPlan] = []
        # The digests of the bundles that the plans came from. They reach the keys of torch's
        # compile caches because user_code/fingerprint.py follows any attribute named `value`.
        self.value: list[int] = []

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values = [value for _, value in leaves_of(self._contract, args, kwargs)]
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        device = next((d for d in devices_in(values) if d.type != "cpu"), torch.device("cpu"))
        chosen = self._choose(list(map(spelling, values)), list(_inputs_of(values)))
        results = chosen.plan.results(chosen, tensors, device)
        return results[0] if len(results) == 1 else tuple(results) or None

    def _choose(self, spelled: list[str], inputs: list[Any]) -> _Registers:
        """Returns the registers of the plan that serves the call, or raises if none does."""
        mismatches = [plan.mismatch(spelled) for plan in self.plans]
        fitting = [plan for plan, why in zip(self.plans, mismatches, strict=True) if not why]
        if not fitting:
            raise self._unserved(next(iter(mismatches), None) or "expected a plan, but it has none")
        modes = current_modes()
        alike = [p for p in fitting if all(p.record["modes"][m] == modes[m] for m in _DTYPE_MODES)]
        rivals = [_Registers(plan, inputs) for plan in alike or fitting]
        chosen = next((registers for registers in rivals if registers.guards_hold), None)
        if chosen is None:
            closest = max(rivals, key=lambda registers: len(registers.hints))
            guards = {guard["register"]: guard["text"] for guard in closest.plan.record["guards"]}
            text = guards.get(len(closest.hints), "its arithmetic is in range")
            raise self._unserved(f"expected the guard `{text}` to hold")
        # Compiled code may later run at other sizes. It may then find no plan, and raise, but it
        # must not reach a plan whose results have other layouts.
        for rival in rivals:
            if rival.plan.result_digest != chosen.plan.result_digest:
                (chosen if rival.guards_hold else rival).guard_outcome()
        return chosen

    def _unserved(self, miss_reason: str) -> RuntimeError:
        return TffRuntimeError(
            f"{self.__name__}: {miss_reason}. Precompile such a call, and save the bundle again."
        )


def _inputs_of(values: list[Any]) -> Iterator[Any]:
    """Yields the call's input registers, in the order of csrc/runtime/plan/call_key.cc."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield from (*value.shape, *value.stride(), value.storage_offset() * value.itemsize)
        elif isinstance(value, float | torch.SymFloat):
            yield float_to_bits(float(value))
        elif isinstance(value, int | torch.SymInt) and not isinstance(value, bool):
            yield value
