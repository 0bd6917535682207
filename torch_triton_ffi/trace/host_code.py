"""Reads a host function's code for tests of identity and type, which symbolic values could fail."""

import builtins
import collections
import contextlib
import dis
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._fork import ForkSafeLock
from ..user_code.bytecode import last_operands
from ..user_code.reach import code_reached_by, user_functions

_PLAIN_OF = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
_lock = ForkSafeLock()
# How many threads need each name shadowed, by its namespace's id.
_users: collections.Counter[tuple[int, str]] = collections.Counter()


class _State(threading.local):
    is_shadowing = False


_state = _State()


def _isinstance(value: Any, classes: Any) -> bool:
    if _state.is_shadowing:
        value = _PLAIN_OF.get(type(value), value)
    return builtins.isinstance(value, classes)


class _TypeShadow(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        found = type(*args, **kwargs)
        return type(_PLAIN_OF[found]) if _state.is_shadowing and found in _PLAIN_OF else found

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)


class _Type(type, metaclass=_TypeShadow):
    pass


@contextlib.contextmanager
def plain_isinstance(fn: Callable[..., Any]) -> Iterator[None]:
    """Shadows the builtin in the modules that `fn` reaches, and `type` too if that could matter.

    It is for a fake implementation, whose SymInts are torch.compile's. A trace has numbers of its
    own, which need no shadow. Other threads get the builtins' answers.
    """
    shadows: dict[str, Any] = {"isinstance": _isinstance}
    if _compares_number_types(fn):
        shadows["type"] = _Type
    with _lock:
        places = {
            (id(function.__globals__), name): function.__globals__
            for function in user_functions(fn)
            for name, shadow in shadows.items()
            if function.__globals__.setdefault(name, shadow) is shadow
        }
        _users.update(places.keys())
    previous, _state.is_shadowing = _state.is_shadowing, True
    try:
        yield
    finally:
        _state.is_shadowing = previous
        with _lock:
            for place, namespace in places.items():
                _users[place] -= 1
                if _users[place] == 0:
                    del _users[place], namespace[place[1]]


@functools.lru_cache(maxsize=1024)
def tests_identity_of_bools(code: types.CodeType) -> bool:
    """Whether `code` may have a test such as `even is True`, which no symbolic bool passes."""
    if {"is_", "is_not", "statically_known_true", "statically_known_false"} & set(code.co_names):
        return True
    return any(map(_may_load_bool, last_operands(code, "IS_OP")))


def _may_load_bool(instruction: dis.Instruction) -> bool:
    if instruction.opname == "LOAD_CONST":
        return type(instruction.argval) is bool
    if instruction.argval == "__class__":
        return False
    # A name such as `int` or `torch.float32` is no bool.
    namespace = {"LOAD_GLOBAL": builtins, "LOAD_ATTR": torch}.get(instruction.opname)
    return namespace is None or instruction.argval not in vars(namespace)


def may_test_identity_of_tensors(fn: Callable[..., Any]) -> bool:
    """Whether `fn` reaches `id`, or an `is` between two variables."""
    return any(
        "id" in code.co_names or not all(map(_loads_no_tensor, last_operands(code, "IS_OP")))
        for code in code_reached_by(fn)
    )


def _loads_no_tensor(instruction: dis.Instruction) -> bool:
    if instruction.opname == "LOAD_ATTR":  # such as torch.float32
        return not callable(getattr(torch, instruction.argval, callable))
    return instruction.opname in ("LOAD_CONST", "LOAD_GLOBAL")


def _compares_number_types(fn: Callable[..., Any]) -> bool:
    """Whether `fn` reaches a test such as `type(n) is int`."""
    operands = (operand for code in code_reached_by(fn) for operand in _compared_operands(code))
    return any(operand is int or operand is float for operand in operands)


def _compared_operands(code: types.CodeType) -> Iterator[object]:
    """Yields each constant or builtin that is on the right of a comparison."""
    operands: list[object] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_CONST":
            operands.append(instruction.argval)
        elif instruction.opname == "LOAD_GLOBAL":
            operands.append(getattr(builtins, instruction.argval, None))
        elif instruction.opname not in ("BUILD_TUPLE", "BUILD_SET", "EXTENDED_ARG"):
            if instruction.opname in ("IS_OP", "COMPARE_OP", "CONTAINS_OP"):
                yield from operands
            operands = []
