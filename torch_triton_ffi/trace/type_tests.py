"""Gives Python's answers to a host function that calls `type`, or asks whether it has a SymInt.

No object can change what `type` says of it. So a trace runs copies of such functions, whose globals
have stand-ins for `type` and `isinstance`. The user's own module is not touched.
"""

import builtins
import dis
import functools
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .._errors import Refusal, Untraceable
from .handlers import instructions_of
from .reach import nested_code, user_functions
from .symbols import Traced
from .tensors import TracedTensor

_TENSOR_CLASS = "it asks for a tensor's class, which may be Parameter"
_SYMBOLIC_NAMES = {"SymInt": "int", "SymFloat": "float", "SymBool": "bool"}
_NOT_OPERATIONS = ("PUSH_NULL", "PRECALL", "EXTENDED_ARG")


@dataclass(frozen=True)
class _TypeCall:
    """One `type(...)` in a function's code."""

    # The variable, if the argument is a parameter that the function never assigns to.
    parameter: str | None
    # The names in a test such as `type(x) in (list, tuple)`, if they are all builtins.
    compared_with: frozenset[str] | None
    line: int | None


def _is_call(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("CALL", "CALL_FUNCTION")


def _leads_to_raise(instructions: list[dis.Instruction]) -> bool:
    ends = ("JUMP", "RETURN", "STORE", "POP_TOP", "RAISE")
    last = next((each for each in instructions if any(end in each.opname for end in ends)), None)
    return last is not None and last.opname == "RAISE_VARARGS"


def _builtins_compared_with(instructions: list[dis.Instruction]) -> frozenset[str] | None:
    names: set[str] = set()
    for instruction in instructions:
        if instruction.opname in ("IS_OP", "COMPARE_OP", "CONTAINS_OP"):
            return frozenset(names) or None
        if instruction.opname == "LOAD_GLOBAL" and hasattr(builtins, instruction.argval):
            names.add(instruction.argval)
        elif instruction.opname not in ("BUILD_TUPLE", "BUILD_SET"):
            break
    return None


@functools.lru_cache(maxsize=1024)
def _type_calls(code: types.CodeType) -> list[_TypeCall]:
    """Those that can decide a result. One that only words an error message cannot."""
    if "type" not in code.co_names:
        return []
    instructions = [i for i in instructions_of(code).values() if i.opname not in _NOT_OPERATIONS]
    assigned = {each.argval for each in instructions if each.opname.startswith("STORE")}
    parameters = set(code.co_varnames[: code.co_argcount]) - assigned
    calls = []
    for position, instruction in enumerate(instructions):
        if (instruction.opname, instruction.argval) != ("LOAD_GLOBAL", "type"):
            continue
        after = instructions[position + 1 :]
        is_class_to_test_for = _is_call(after[0]) and after[0].arg == 2  # isinstance(x, type)
        if is_class_to_test_for or _leads_to_raise(after):
            continue
        has_variable = after[0].opname.startswith("LOAD_FAST") and _is_call(after[1])
        parameter = after[0].argval if has_variable and after[0].argval in parameters else None
        compared_with = _builtins_compared_with(after[2:]) if has_variable else None
        line = next(n for start, end, n in code.co_lines() if start <= instruction.offset < end)
        calls.append(_TypeCall(parameter, compared_with, line))
    return calls


def _asks_for_symbols(code: types.CodeType) -> bool:
    """Whether it may have an `isinstance(n, torch.SymInt)` that a plain int would fail."""
    names = code.co_names
    return any(name in names and plain not in names for name, plain in _SYMBOLIC_NAMES.items())


def _needs_stand_ins(function: types.FunctionType) -> bool:
    codes = list(nested_code(function.__code__))
    return any(_type_calls(code) or _SYMBOLIC_NAMES.keys() & set(code.co_names) for code in codes)


class TypeTests:
    """`note` takes the reason why the trace must fail once the function has returned."""

    def __init__(self, arguments: list[torch.Tensor], note: Callable[[Refusal], None]) -> None:
        self._argument_ids = set(map(id, arguments))
        self._note = note
        self._copies: dict[types.FunctionType, types.FunctionType] = {}
        answer = self._type_of

        class TypeStandInClass(type):
            def __call__(cls, *args: Any, **kwargs: Any) -> Any:
                is_question = len(args) == 1
                return answer(args[0], sys._getframe(1)) if is_question else type(*args, **kwargs)

            def __instancecheck__(cls, value: Any) -> bool:
                return isinstance(value, type)

        self._type = types.new_class("type", (type,), {"metaclass": TypeStandInClass})

    def _type_of(self, value: Any, caller: types.FrameType) -> type:
        if isinstance(value, Traced):
            return type(value.hint)
        if type(value) is not TracedTensor:
            return type(value)
        if id(value) not in self._argument_ids:
            return torch.Tensor
        on_this_line = [each for each in _type_calls(caller.f_code) if each.line == caller.f_lineno]
        if not (on_this_line and all(each.compared_with for each in on_this_line)):
            self._note(Untraceable(_TENSOR_CLASS))
        return TracedTensor

    def with_stand_ins(self, fn: Any) -> Any:
        """`fn`, or a copy of it if it reaches a function that needs the stand-ins."""
        if isinstance(fn, types.MethodType):
            return types.MethodType(self.with_stand_ins(fn.__func__), fn.__self__)
        if not isinstance(fn, types.FunctionType):
            return fn
        if fn not in self._copies:
            self._copies[fn] = fn
            if any(map(_needs_stand_ins, user_functions(fn))):
                self._copy(fn)
        return self._copies[fn]

    def _copy(self, fn: types.FunctionType) -> None:
        scope = {"type": self._type, "isinstance": _isinstance} | fn.__globals__
        closure = [_own_cell(cell) for cell in fn.__closure__ or ()]
        copy = types.FunctionType(fn.__code__, scope, fn.__name__, fn.__defaults__, tuple(closure))
        copy.__kwdefaults__, copy.__dict__ = fn.__kwdefaults__, fn.__dict__
        self._copies[fn] = copy  # Before its callees are copied, because they may call it.
        names = itertools.chain.from_iterable(code.co_names for code in nested_code(fn.__code__))
        for name in scope.keys() & set(names):
            scope[name] = self.with_stand_ins(scope[name])
        for cell, original in zip(closure, fn.__closure__ or (), strict=True):
            if cell is not original:
                cell.cell_contents = self.with_stand_ins(cell.cell_contents)

    @staticmethod
    def is_stand_in(code: types.CodeType) -> bool:
        return code is _isinstance.__code__

    def check_frame(self, frame: types.FrameType, is_symbolic: bool) -> None:
        """Notes what the code that is starting could get wrong, if it is no copy, as a method."""
        if frame.f_globals.get("type") is self._type:
            return
        for refusal in self._doubts(frame, is_symbolic):
            self._note(refusal)

    def _doubts(self, frame: types.FrameType, is_symbolic: bool) -> Iterator[Refusal]:
        if is_symbolic and _asks_for_symbols(frame.f_code):
            yield Refusal("it asks whether a number is symbolic")
        for call in _type_calls(frame.f_code):
            value = frame.f_locals.get(call.parameter) if call.parameter else None
            may_be_number = is_symbolic and (call.parameter is None or isinstance(value, Traced))
            may_be_tensor = call.parameter is None or type(value) is TracedTensor
            if call.compared_with is None and may_be_tensor:
                yield Untraceable("it calls type() on what may be a tensor; use isinstance")
            elif may_be_number and (call.compared_with or {"int"}) & {"int", "float", "bool"}:
                yield Refusal("it calls type() on what may be a size; use isinstance")


def _isinstance(value: Any, classes: Any) -> bool:
    return isinstance(value.hint if isinstance(value, Traced) else value, classes)


def _own_cell(cell: types.CellType) -> types.CellType:
    """A new cell if this one holds a function, which may have to be replaced by its copy."""
    try:
        contents = cell.cell_contents
    except ValueError:  # The variable has not been assigned yet.
        return cell
    holds_function = isinstance(contents, types.FunctionType | types.MethodType)
    return types.CellType(contents) if holds_function else cell
