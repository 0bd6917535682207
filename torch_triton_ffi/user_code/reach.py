"""Finds the code that a function can reach, by the names in its bytecode."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from .._errors import is_user_file

Function = TypeVar("Function", bound=Callable[..., Any])

# A longer container is data, and not worth reading.
_LONGEST_CONTAINER = 1000
_CACHED_FUNCTION = type(functools.cache(len))


def standing_for(wrapper: Function, *called: Callable[..., Any] | None) -> Function:
    """Marks a function of ours as running the user's. Messages point at the first of them."""
    vars(wrapper).update(__wrapped__=called[0], calls_into=called)
    return wrapper


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def closure_of(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            yield cell.cell_contents


def is_users(cls: type) -> bool:
    path = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return is_user_file(path) if path else cls.__module__ == "__main__"


def is_machinery(holder: Any) -> bool:
    """Torch and the like, which add members as they are used."""
    if isinstance(holder, types.ModuleType):
        path = vars(holder).get("__file__")
        return bool(path) and not is_user_file(str(path))
    cls = holder if isinstance(holder, type) else type(holder)
    return cls.__module__.partition(".")[0] in ("torch", "triton") and not is_users(cls)


def named_by(function: types.FunctionType) -> list[Any]:
    """Its globals, closure and defaults, and their attributes that it names, to any depth."""
    names = sorted({name for code in nested_code(function.__code__) for name in code.co_names})
    # Pytest rewrites an assert to call into itself, by names that no program can spell.
    scope = function.__globals__
    named = [scope[name] for name in names if name in scope and name.isidentifier()]
    named += [*closure_of(function), *(function.__defaults__ or ())]
    named += (function.__kwdefaults__ or {}).values()
    seen: set[int] = set()
    for holder in named:  # it grows
        if id(holder) not in seen and not is_machinery(holder):
            seen.add(id(holder))
            members = getattr(holder, "__dict__", {})
            named += [members[name] for name in names if name in members]
    return named


def contents_of(item: Any) -> Iterable[Any] | None:
    """What a container or a method holds, or the user's classes that `item` takes members from."""
    match item:
        case tuple() | list() | dict() if len(item) > _LONGEST_CONTAINER:
            return ()
        case tuple() | list():
            return item
        case dict():
            return list(item.items())
        case types.MethodType():
            return item.__func__, item.__self__
        case staticmethod() | classmethod():
            return (item.__func__,)
        case property():
            return (item.fget,)
        case functools.partial():
            return item.func, item.args, item.keywords
        case _ if type(item) is _CACHED_FUNCTION:
            return (item.__wrapped__,)
        case type() if is_users(item):
            return item.__bases__
    return (type(item),) if is_users(type(item)) else None


def members_of(item: Any) -> list[tuple[str, Any]]:
    """Of one of the user's classes or objects. Python's own hold lines and caches, if no code."""
    if not is_users(item if isinstance(item, type) else type(item)):
        return []
    return [
        (name, value)
        for name, value in list(getattr(item, "__dict__", {}).items())
        if not name.startswith("__") or isinstance(value, types.FunctionType)
    ]


def user_functions(fn: Callable[..., Any]) -> list[types.FunctionType]:
    """`fn`, and the user's functions that it names, directly or not."""
    found = []
    seen: dict[int, Any] = {}
    pending: list[Any] = [fn]
    names = {"__call__", "__init__", "__getitem__", "forward"}
    unnamed: list[tuple[str, Any]] = []
    while pending:
        item = pending.pop()
        if id(item) in seen:
            pass
        elif not isinstance(item, types.FunctionType):
            pending += contents_of(item) or ()
            unnamed += members_of(item)
        elif is_user_file(item.__code__.co_filename):
            found.append(item)
            names.update(*(code.co_names for code in nested_code(item.__code__)))
            pending += named_by(item)
        else:
            pending += [cell for cell in closure_of(item) if isinstance(cell, types.FunctionType)]
            pending += getattr(item, "calls_into", ())
        seen[id(item)] = item
        if not pending:
            pending = [member for name, member in unnamed if name in names]
            unnamed = [pair for pair in unnamed if pair[0] not in names]
    return found


def names_in(fn: Callable[..., Any]) -> set[str]:
    """The attributes, globals and strings that `fn` mentions, directly or not."""
    codes = [code for function in user_functions(fn) for code in nested_code(function.__code__)]
    return {n for code in codes for n in (*code.co_names, *code.co_consts) if isinstance(n, str)}
