"""Checks where a library's function comes from, and copies it with one name replaced.

Unlike the walk in user_code/, nothing here follows a call or enters a nested function. A recipe
must know exactly the one body that it replaces or copies.
"""

import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any


def _cells_of_wrapped(function: Any) -> list[types.CellType]:
    """The closure cells through which a decorator's wrapper calls the function that it wraps."""
    closure = function.__closure__ or ()
    return [cell for cell in closure if cell == types.CellType(function.__wrapped__)]


def is_from(function: Any, *packages: str) -> bool:
    """Whether `function`, and every decorator around it, was defined in one of `packages`.

    `functools.wraps` copies `__module__`, so this looks at the globals and the closure instead.
    """
    if not isinstance(function, types.FunctionType):
        return function is None
    if function.__globals__.get("__name__", "").partition(".")[0] not in packages:
        return False
    if not hasattr(function, "__wrapped__"):
        return True
    return bool(_cells_of_wrapped(function)) and is_from(function.__wrapped__, *packages)


def is_importable(cls: type) -> bool:
    """Whether `cls` is what its module has under its name, which a generated class is not."""
    return getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls


def instructions_of(function: Any) -> list[dis.Instruction]:
    """The bytecode of `function` itself, beneath its decorators."""
    return list(dis.get_instructions(inspect.unwrap(function)))


def count_branches(function: Any) -> int:
    """How many conditions and loops `function` itself has."""
    names = [instruction.opname for instruction in instructions_of(function)]
    return sum("_IF_" in name or name == "FOR_ITER" for name in names)


def names_in_body(function: Any) -> set[str]:
    """The globals and attributes that `function` itself mentions, beneath its decorators."""
    return set(inspect.unwrap(function).__code__.co_names)


def globals_of(function: Any) -> dict[str, Any]:
    return inspect.unwrap(function).__globals__  # type: ignore[no-any-return]


def copy_of(function: Any, code: types.CodeType, closure: Any) -> Any:
    copy = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    del vars(copy)["__wrapped__"]
    return copy


def with_body_changed(function: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of `function`'s decorators, around what `change` makes of the undecorated function."""
    if not hasattr(function, "__wrapped__"):
        return change(function)
    inner = types.CellType(with_body_changed(function.__wrapped__, change))
    cells = {id(cell) for cell in _cells_of_wrapped(function)}
    closure = tuple(inner if id(cell) in cells else cell for cell in function.__closure__)
    copy = copy_of(function, function.__code__, closure)
    # Dynamo finds a function's code by way of this attribute.
    vars(copy)["__wrapped__"] = inner.cell_contents
    return copy


def with_name_replaced(function: Any, old: str, new: str) -> Any:
    """A copy of `function` and its decorators that reads the global or attribute `new` for `old`.

    This lets a patch change one call in a forward and keep the rest of the forward, which differs
    between releases of transformers.
    """

    def renamed(body: Any) -> Any:
        names = tuple(new if name == old else name for name in body.__code__.co_names)
        return copy_of(body, body.__code__.replace(co_names=names), body.__closure__)

    return with_body_changed(function, renamed)
