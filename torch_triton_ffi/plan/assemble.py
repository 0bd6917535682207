"""Turns a plan into the record that csrc/runtime/plan/plan.cc reads."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import tvm_ffi

from .. import _compat, _native
from .._fork import ForkSafeLock
from ..backends.variants import native_kernel
from ..kernel import dlpack
from ..kernel.arguments import ArgumentKind, bits_to_float, constant_number, float_to_bits
from ..kernel.parameters import Record
from .expr import Expr, Number, const, operands_first
from .printing import format_expr
from .steps import (
    Allocate,
    Call,
    Constant,
    Foreign,
    Launch,
    Layout,
    Plan,
    Pointer,
    Release,
    Slot,
    Step,
    View,
)

Evaluator = Callable[[Expr], Number]

_COMMUTATIVE = {"add", "mul", "eq", "ne", "min", "max", "and", "or", "xor"}
_KINDS = {int: ArgumentKind.INT, float: ArgumentKind.FLOAT, bool: ArgumentKind.BOOL}
_NONE = {"type": "none", "index": 0}
_ids_lock = ForkSafeLock()
_next_id = 0


def take_plan_ids(count: int) -> int:
    """Reserves `count` consecutive plan ids, and returns the first."""
    global _next_id
    with _ids_lock:
        _next_id += count
        return _next_id - count


def kind_of(value: Pointer | Expr | Constant) -> tuple[ArgumentKind, int]:
    """Of a launch's argument, with its element type."""
    if isinstance(value, Pointer):
        return ArgumentKind.POINTER, dlpack.DTYPES.index(value.dtype)
    return ArgumentKind.CONSTANT if isinstance(value, Constant) else _KINDS[value.type], 0


class _Program:
    """Gives each distinct computation one register."""

    def __init__(self, input_count: int) -> None:
        self._input_count = input_count
        self._by_instruction: dict[tuple[str, tuple[int, ...]], int] = {}
        self.registers: dict[Expr, int] = {}

    def emit(self, op: str, *operands: int) -> int:
        instruction = (op, tuple(sorted(operands)) if op in _COMMUTATIVE else operands)
        fresh = self._input_count + len(self._by_instruction)
        return self._by_instruction.setdefault(instruction, fresh)

    def register(self, root: Expr) -> int:
        for expr in operands_first(root, done=self.registers):
            operands = [self.registers[operand] for operand in expr.operands]
            if expr.op == "input":
                register = int(expr.value)
            elif expr.op == "bits":
                register = operands[0]
            elif expr.op == "const":
                bits = float_to_bits(expr.value) if expr.type is float else int(expr.value)
                register = self.emit("const", bits)
            else:
                register = self.emit(expr.op, *operands)
            self.registers[expr] = register
        return self.registers[root]

    def instructions(self) -> list[Record]:
        return [{"op": op, "operands": operands} for op, operands in self._by_instruction]


class Assembler(abc.ABC):
    """A plan's fields. A subclass says how they name a device, an op and a kernel."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._program = _Program(plan.input_count)
        self._guards: dict[int, Expr] = {}
        for guard in plan.guards:
            self._guards[self._program.emit("require", self._program.register(guard))] = guard
        for expr in plan.evaluated:
            self._program.register(expr)
        self._tuning_key = [self._program.register(expr) for expr in plan.tuning_key]
        steps = [{"step": "mark written", "value": slot} for slot in plan.written]
        steps += [record for step in plan.steps for record in self._step(step)]
        steps += [record for result in plan.results for record in self._result(result)]
        self.fields: Record = {
            "input_count": plan.input_count,
            "slot_count": plan.slot_count + 1,  # the last is for kernels' scratch memory
            "instructions": self._program.instructions(),
            "steps": steps,
        }

    def guard_texts(self) -> list[Record]:
        return [{"register": r, "text": format_expr(guard)} for r, guard in self._guards.items()]

    @abc.abstractmethod
    def _device(self, device: torch.device) -> Any: ...

    @abc.abstractmethod
    def _op_fields(self, name: str, overload: str, recipes: list[Any]) -> Record: ...

    @abc.abstractmethod
    def _kernel_fields(self, step: Launch) -> Record: ...

    @abc.abstractmethod
    def _foreign(self, step: Foreign) -> Record: ...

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

    def _step(self, step: Step) -> Iterator[Record]:
        match step:
            case Allocate():
                yield self._layout("allocate", step.slot, step.layout)
            case View():
                kind = "tracked view" if step.tracked else "view"
                place = {
                    "base": step.base.index,
                    "byte_offset": self._program.register(step.byte_offset),
                }
                yield self._layout(kind, step.slot, step.layout) | place
            case Call():
                yield self._call(step)
                yield from (self._layout("conform", *result) for result in step.results if result)
            case Launch():
                yield self._launch(step)
            case Foreign():
                yield self._foreign(step)
            case Release():
                yield {"step": "release", "value": step.slot.index}

    def _result(self, result: Any) -> Iterator[Record]:
        if isinstance(result, list):
            yield from ({"step": "return"} | self._operand(item) for item in result)
            yield {"step": "group", "value": len(result)}
        else:
            yield {"step": "return"} | self._operand(result)

    def _call(self, step: Call) -> Record:
        operands: list[Record] = []
        recipes = [self._recipe(argument, operands) for argument in step.arguments]
        operands += [self._operand(result and result[0]) for result in step.results]
        schema = _compat.schema_of(step.op)
        op = self._op_fields(schema.name, schema.overload_name, recipes)
        return {"step": "call", "operands": operands} | op

    def _recipe(self, argument: Any, operands: list[Record]) -> list[Any]:
        """An ArgumentRecipe of csrc/torch/framework/op_call.cc.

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

    def _launch(self, step: Launch) -> Record:
        return {
            "step": "launch",
            **self._kernel_fields(step),
            "device": self._device(step.device),
            "grid": [self._program.register(extent) for extent in step.grid],
            "scratch_slot": self.plan.slot_count,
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
            value = value.byte_offset
        elif isinstance(value, Constant):
            value = const(self._constant_number(value.value))
        return record | {"register": self._program.register(value)}


class LoadedPlan(Assembler):
    """A plan with the record that this process runs."""

    def __init__(self, plan: Plan, on_compile: Callable[[], None]) -> None:
        self._on_compile = on_compile
        super().__init__(plan)
        self.id = take_plan_ids(1)
        self._tuned_for = _native.function("plan.key_set")() if plan.tuning_key else None
        self.admitted: set[tuple[int, ...]] = set()
        self.record = tvm_ffi.convert(
            self.fields
            | {
                "id": self.id,
                "is_native": plan.tier != "python",
                "tuning_key": self._tuning_key,
                "tuned_for": self._tuned_for,
            }
        )
        self.fields = {}

    def evaluate(self, inputs: Sequence[int]) -> Evaluator | None:
        """The runtime's own values of the plan's expressions, or None if a guard fails."""
        registers = _native.function("plan.evaluate")(self.record, inputs)
        if registers is None:
            return None

        def value_of(expr: Expr) -> Number:
            bits = registers[self._program.registers[expr]]
            return bits_to_float(bits) if expr.type is float else expr.type(bits)  # type: ignore[no-any-return]

        return value_of

    def _key_of(self, inputs: Sequence[int]) -> tuple[int, ...] | None:
        registers = _native.function("plan.evaluate")(self.record, inputs)
        return None if registers is None else tuple(registers[i] for i in self._tuning_key)

    def is_tuned_for(self, inputs: Sequence[int]) -> bool:
        return self._key_of(inputs) in self.admitted

    def admit(self, inputs: Sequence[int]) -> None:
        """Note [Tuned plans]

        A plan holds one config for each autotuner, and serves only the tuning keys for which Triton
        has been seen to choose those. A new key runs once as Python, and needs no new trace.
        """
        key = self._key_of(inputs)
        if key and key not in self.admitted:
            self.admitted.add(key)
            _native.function("plan.admit")(self._tuned_for, key)

    def failing_guard(self, inputs: Sequence[int]) -> tuple[int, Expr | None]:
        """How far its program gets, and the guard that stops it, if that is a guard."""
        reached = len(_native.function("plan.evaluate_until_failure")(self.record, inputs))
        return reached, self._guards.get(reached)

    def _device(self, device: torch.device) -> Any:
        return dlpack.to_device(device)

    def _op_fields(self, name: str, overload: str, recipes: list[Any]) -> Record:
        return {"function": _native.function("torch.bind_op")(name, overload, recipes)}

    def _kernel_fields(self, step: Launch) -> Record:
        kernel = native_kernel(step.kernel, step.form, step.device)
        return {"kernel": kernel.handle, "compile": kernel.compiler(self._on_compile)}

    def _foreign(self, step: Foreign) -> Record:
        operands: list[Record] = []

        def recipe(argument: Any) -> list[Any]:
            """An FfiRecipe of csrc/torch/ffi/function_step.cc."""
            if isinstance(argument, list):
                return ["list", *map(recipe, argument)]
            if isinstance(argument, Constant):
                return ["constant", argument.value]
            return self._recipe(argument, operands)

        recipes = list(map(recipe, step.arguments))
        operands.append(self._operand(step.result))
        is_loaded = isinstance(step.function, tvm_ffi.Function)
        function = _native.function("torch.bind_function")(
            step.function if is_loaded else step.function.loaded(),
            step.name,
            step.gives_none,
            recipes,
        )
        return {"step": "call", "function": function, "operands": operands}
