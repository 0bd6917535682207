"""Turns a cache entry into the record that csrc/runtime/plan/plan.cc reads."""

import abc
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import torch
from typing_extensions import assert_never

from .. import _compat
from ..kernel import dlpack
from ..kernel.arguments import ArgumentKind, constant_number, float_to_bits
from ..kernel.parameters import Record
from . import steps
from .capturable import may_use_cublas, slots_written_by, why_not_capturable
from .entry import CacheEntry
from .expr import Expr, const, operands_first
from .printing import format_expr
from .steps import Constant, Layout, Plan, Pointer, Slot

_COMMUTATIVE = {"add", "mul", "eq", "ne", "min", "max", "and", "or", "xor"}
_KINDS = {int: ArgumentKind.INT, float: ArgumentKind.FLOAT, bool: ArgumentKind.BOOL}
_NONE = {"type": "none", "index": 0}
# The operand of these instructions is the slot of a tensor argument, and not a register.
_READS_ADDRESS = ("data_ptr", "shares_storage")


def kind_of(value: Pointer | Expr | Constant) -> tuple[ArgumentKind, int]:
    """Returns the kind of a launch's argument, and for a pointer the index of its element type."""
    if isinstance(value, Pointer):
        if value.as_int:
            return ArgumentKind.INT, 0
        return ArgumentKind.POINTER, dlpack.DTYPES.index(value.dtype)
    return ArgumentKind.CONSTANT if isinstance(value, Constant) else _KINDS[value.type], 0


class _Program:
    """Lays expressions out as instructions. Each distinct computation gets one register."""

    def __init__(self, input_count: int, resolve_variable: Callable[[Expr], Expr]) -> None:
        self._input_count = input_count
        self._resolve_variable = resolve_variable
        self._by_instruction: dict[tuple[str, tuple[int, ...]], int] = {}
        self.registers: dict[Expr, int] = {}

    def emit(self, op: str, *operands: int) -> int:
        """Returns the register of an instruction, which is appended unless it is already there."""
        instruction = (op, tuple(sorted(operands)) if op in _COMMUTATIVE else operands)
        fresh = self._input_count + len(self._by_instruction)
        return self._by_instruction.setdefault(instruction, fresh)

    def register(self, root: Expr) -> int:
        """Returns the register that holds an expression, after emitting what it needs."""
        for expr in operands_first(root, done=self.registers):
            operands = [self.registers[operand] for operand in expr.operands]
            if expr.op == "input":
                register = int(expr.value)
            elif expr.op == "bits":
                register = operands[0]
            elif expr.op == "variable":
                register = self.register(self._resolve_variable(expr))
            elif expr.op in _READS_ADDRESS:
                register = self.emit(expr.op, int(expr.value))
            elif expr.op == "address":
                register = self.emit("variable", int(expr.value))
            elif expr.op == "const":
                bits = float_to_bits(expr.value) if expr.type is float else int(expr.value)
                register = self.emit("const", bits)
            else:
                register = self.emit(expr.op, *operands)
            self.registers[expr] = register
        return self.registers[root]

    def instructions(self) -> list[Record]:
        return [
            {"op": op, "operands": operands}
            | ({"address": ctypes.c_void_p(operands[0])} if op == "variable" else {})
            for op, operands in self._by_instruction
        ]


class Assembler(abc.ABC):
    """Builds the fields of an entry's record.

    A subclass says how the record refers to a device, an op and a kernel: LoadedEntry by live
    objects, and a bundle's StoredPlan by name.
    """

    def __init__(self, entry: CacheEntry) -> None:
        self.entry = entry
        plan = entry.plan or Plan()
        # One slot more than the plan's own holds the scratch memory of kernels.
        self._scratch_slot = plan.slot_count
        self._program = _Program(entry.input_count, self._variable)
        self._guards: dict[int, Expr] = {}
        for guard in entry.guards:
            self._guards[self._program.emit("require", self._program.register(guard))] = guard
        for expr in entry.evaluated:
            self._program.register(expr)
        self._tuning_key = [self._program.register(expr) for expr in entry.tuning_key]
        records = [{"step": "mark written", "value": slot} for slot in plan.written]
        records += [record for step in plan.steps for record in self._step(step)]
        records += [record for result in plan.results for record in self._result(result)]
        self.fields: Record = {
            "input_count": entry.input_count,
            "slot_count": self._scratch_slot + 1,
            "instructions": self._program.instructions(),
            "steps": records,
        }

    @property
    def reads_addresses(self) -> bool:
        return any(expr.op in _READS_ADDRESS for expr in self._program.registers)

    def guard_texts(self) -> list[Record]:
        """Returns each guard's register and text, for error messages about a guard that failed."""
        return [{"register": r, "text": format_expr(guard)} for r, guard in self._guards.items()]

    @abc.abstractmethod
    def _device(self, device: torch.device) -> Any: ...

    @abc.abstractmethod
    def _op_fields(self, name: str, overload: str, recipes: list[Any]) -> Record: ...

    @abc.abstractmethod
    def _kernel_fields(self, step: steps.Launch) -> Record: ...

    @abc.abstractmethod
    def _foreign(self, step: steps.Foreign) -> Record: ...

    @abc.abstractmethod
    def _load(self, step: steps.Load) -> Record: ...

    @abc.abstractmethod
    def _range(self, step: steps.Range) -> list[Record]: ...

    @abc.abstractmethod
    def _variable(self, variable: Expr) -> Expr:
        """Where the program gets a variable's value: a constant, or an "address" to load from."""

    def _device_text(self, device: torch.device) -> str:
        return str(device)

    def _constant_number(self, value: Any) -> int:
        return constant_number(value)

    def _layout(self, step: str, slot: Slot, layout: Layout) -> Record:
        return {
            "step": step,
            "slot": slot.index,
            "dtype": dlpack.to_dtype(layout.dtype),
            "device": self._device(layout.device),
            "sizes": [self._program.register(size) for size in layout.sizes],
            "strides": [self._program.register(stride) for stride in layout.strides],
        }

    def _operand(self, value: Slot | Expr | None) -> Record:
        if isinstance(value, Expr):
            return {"type": value.type.__name__, "index": self._program.register(value)}
        return _NONE if value is None else {"type": "tensor", "index": value.index}

    def _step(self, step: steps.Step) -> Iterator[Record]:
        """Yields the records for one step, which Plan's constructor in plan.cc reads."""
        match step:
            case steps.Allocate():
                yield self._layout("allocate", step.slot, step.layout)
            case steps.View():
                kind = "tracked view" if step.tracked else "view"
                place = {
                    "base": step.base.index,
                    "byte_offset": self._program.register(step.byte_offset),
                }
                yield self._layout(kind, step.slot, step.layout) | place
            case steps.Call():
                yield self._call(step)
                for slot, layout in filter(None, step.results):
                    if slot not in step.seed_slots:
                        yield self._layout("conform", slot, layout)
            case steps.Launch():
                yield self._launch(step)
            case steps.Foreign():
                yield self._foreign(step)
            case steps.Load():
                yield self._load(step)
                yield from (
                    self._layout("conform", slot, layout) for slot, layout, _ in step.tensors
                )
                yield from ({"step": "mark written", "value": slot.index} for slot in step.written)
            case steps.Range():
                yield from self._range(step)
            case steps.Release():
                yield {"step": "release", "value": step.slot.index}
            case _:
                assert_never(step)

    def _result(self, result: Any) -> Iterator[Record]:
        if isinstance(result, list):
            yield from ({"step": "return"} | self._operand(item) for item in result)
            yield {"step": "group", "value": len(result)}
        else:
            yield {"step": "return"} | self._operand(result)

    def _call(self, step: steps.Call) -> Record:
        operands: list[Record] = []
        recipes = [self._recipe(argument, operands) for argument in step.arguments]
        operands += [self._operand(result and result[0]) for result in step.results]
        schema = _compat.schema_of(step.op)
        op = self._op_fields(schema.name, schema.overload_name, recipes)
        record: Record = {"step": "call", "operands": operands} | op
        # The runtime captures a call only if it has `captured_writes`, even as an empty list.
        if why_not_capturable(step) is None:
            record["captured_writes"] = [slot.index for slot in slots_written_by(step)]
            record["uses_cublas"] = may_use_cublas(step)
        return record

    def _recipe(self, argument: Any, operands: list[Record]) -> list[Any]:
        """Says how to build one argument of an op, for ArgumentRecipe in op_call.cc.

        The operands that the recipe consumes are appended to `operands`.
        """
        if isinstance(argument, list):
            return ["list", *(self._recipe(item, operands) for item in argument)]
        if isinstance(argument, Constant):
            match argument.value:
                case torch.dtype():
                    return ["dtype", dlpack.to_dtype(argument.value)]
                case torch.device():
                    return ["device", self._device_text(argument.value)]
                case str():
                    return ["text", argument.value]
            argument = None if argument.value is None else const(dlpack.ENUMS[argument.value])
        operands.append(self._operand(argument))
        return ["tensor" if isinstance(argument, Slot) else "scalar"]

    def _launch(self, step: steps.Launch) -> Record:
        return {
            "step": "launch",
            **self._kernel_fields(step),
            "device": self._device(step.device),
            "grid": [self._program.register(extent) for extent in step.grid],
            "scratch_slot": self._scratch_slot,
            "arguments": [self._kernel_argument(value) for value in step.arguments.values()],
        }

    def _kernel_argument(self, value: Pointer | Expr | Constant) -> Record:
        kind, element_type = kind_of(value)
        record = {
            "kind": kind.value,
            "element_type": element_type,
            "slot": 0,
            "error_if_written": "",
        }
        if isinstance(value, Pointer):
            record |= {"slot": value.base.index, "error_if_written": value.error_if_written}
            record |= {"is_address": True} if value.as_int else {}
            value = value.byte_offset
        elif isinstance(value, Constant):
            value = const(self._constant_number(value.value))
        return record | {"register": self._program.register(value)}
