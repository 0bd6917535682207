"""Finds the tests of identity and of type in a function's bytecode.

A symbolic number or a fake tensor can overload `==`, but not `is`, `id` or `type`. Code that uses
those may take another branch in a trace than it does in a real call.
"""

import builtins
import dis
import functools
import itertools
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from .bytecode import instructions_of, last_operands
from .reach import code_reached_by

_COMPARISONS = ("IS_OP", "COMPARE_OP", "CONTAINS_OP")


@functools.lru_cache(maxsize=1024)
def tests_identity_of_bools(code: CodeType) -> bool:
    """Whether `code` may have a test such as `even is True`, which no symbolic bool passes."""
    if {"is_", "is_not", "statically_known_true", "statically_known_false"} & set(code.co_names):
        return True
    return any(map(_may_load_bool, last_operands(code, "IS_OP")))


def _may_load_bool(instruction: dis.Instruction) -> bool:
    if instruction.opname == "LOAD_CONST":
        return type(instruction.argval) is bool
    if instruction.argval == "__class__":
        return False
    # A name such as `int` or `torch.float32` is not a bool.
    namespace = {"LOAD_GLOBAL": builtins, "LOAD_ATTR": torch}.get(instruction.opname)
    return namespace is None or instruction.argval not in vars(namespace)


def may_test_identity_of_tensors(fn: Callable[..., Any]) -> bool:
    """Whether `fn`, or a function that it reaches, uses `id` or an `is` between two variables."""
    return any(
        "id" in code.co_names or not all(map(_loads_no_tensor, last_operands(code, "IS_OP")))
        for code in code_reached_by(fn)
    )


@functools.lru_cache(maxsize=1024)
def tests_identity_of_objects(code: CodeType) -> bool:
    """Whether `code` uses `id`, or has an `is` whose right side may be a tensor or a record."""
    is_open = (
        operand.argval not in vars(builtins)
        if operand.opname == "LOAD_GLOBAL"
        else not _loads_no_tensor(operand)
        for operand in last_operands(code, "IS_OP")
    )
    return "id" in code.co_names or any(is_open)


def _loads_no_tensor(instruction: dis.Instruction) -> bool:
    if instruction.opname == "LOAD_ATTR":  # Accept a constant of torch's, such as torch.float32.
        return not callable(getattr(torch, instruction.argval, callable))
    return instruction.opname in ("LOAD_CONST", "LOAD_GLOBAL")


def compares_number_types(fn: Callable[..., Any]) -> bool:
    """Whether `fn`, or a function that it reaches, has a test such as `type(n) is int`."""
    operands = (operand for code in code_reached_by(fn) for operand in _compared_operands(code))
    return any(operand is int or operand is float for operand in operands)


def _compared_operands(code: CodeType) -> Iterator[object]:
    """Yields each constant or builtin that is on the right of a comparison."""
    operands: list[object] = []
    for instruction in instructions_of(code).values():
        if instruction.opname == "LOAD_CONST":
            operands.append(instruction.argval)
        elif instruction.opname == "LOAD_GLOBAL":
            operands.append(getattr(builtins, instruction.argval, None))
        elif instruction.opname not in ("BUILD_TUPLE", "BUILD_SET", "EXTENDED_ARG"):
            if instruction.opname in _COMPARISONS:
                yield from operands
            operands = []


def classes_compared_with(caller: FrameType) -> list[type] | None:
    """The classes to which `caller` will compare the result of the call that it is making.

    During the call of `type` in `type(x) in (list, tuple)`, the result is `[list, tuple]`. It is
    None if the frame does anything else with the call's result.
    """
    operands: list[Any] = []
    for offset, instruction in instructions_of(caller.f_code).items():
        # Python 3.11 may make the call in a PRECALL, and skip the CALL that follows.
        if offset <= caller.f_lasti or (instruction.opname == "CALL" and not operands):
            continue
        name = instruction.argval
        if instruction.opname == "LOAD_GLOBAL":
            operands.append(caller.f_globals.get(name, getattr(builtins, name, None)))
        elif instruction.opname == "LOAD_ATTR" and operands:
            operands[-1] = getattr(operands[-1], name, None)
        elif instruction.opname not in ("BUILD_TUPLE", "BUILD_SET"):
            are_classes = operands and all(isinstance(operand, type) for operand in operands)
            return operands if are_classes and instruction.opname in _COMPARISONS else None
    return None


def class_name_compared_with(caller: FrameType) -> str | None:
    """The string in `x.__class__.__name__ == "Name"`, while `caller` is reading `__class__`."""
    later = (each for at, each in instructions_of(caller.f_code).items() if at > caller.f_lasti)
    match [(each.opname, each.argval) for each in itertools.islice(later, 3)]:
        case [("LOAD_ATTR", "__name__"), ("LOAD_CONST", str(name)), ("COMPARE_OP", "==" | "!=")]:
            return name
    return None
