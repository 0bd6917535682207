"""A digest of the code behind an op, so that no compile cache outlives an edit of it.

It must be the same in every process that runs the same code, so it holds no address.
"""

import dis
import enum
import functools
import hashlib
import importlib.util
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from .._errors import is_user_file
from ..trace.host_code import closure_of, named_by, nested_code

_LITERALS = (int, float, complex, str, bytes, type(None), torch.dtype, enum.Enum)
# A longer container is data, and not worth reading on every compile.
_LONGEST_CONTAINER = 1000


@functools.cache
def _package_digest() -> bytes:
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).digest()


def fingerprint(roots: Iterable[Any]) -> str:
    """Covers `roots` and the functions, classes, kernels and constants that they name."""
    digest = hashlib.sha256(_package_digest())
    seen: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        item = pending.pop()
        if isinstance(item, _LITERALS):
            digest.update(repr(item).encode(errors="replace") + b"\0")
        elif id(item) not in seen:
            seen[id(item)] = item
            pending += [type(item).__name__, *_parts(item)]
    return digest.hexdigest()


def _parts(item: Any) -> Iterable[Any]:
    match item:
        case tuple() | list() | dict() | set() | frozenset() if len(item) > _LONGEST_CONTAINER:
            return ()
        case tuple() | list():
            return item
        case dict():
            return list(item.items())
        case set() | frozenset():
            return sorted(repr(member) for member in item if isinstance(member, _LITERALS))
        case types.CodeType():
            return item.co_code, item.co_names, item.co_varnames, item.co_consts
        case types.FunctionType():
            return _parts_of_function(item)
        case types.MethodType():
            return item.__func__, item.__self__
        case staticmethod() | classmethod():
            return (item.__func__,)
        case property():
            return (item.fget,)
        case functools.partial():
            return item.func, item.args, item.keywords
        case types.ModuleType() | torch.Tensor():
            return ()
        case type():
            return [*item.__bases__, *_members(item)] if _is_users(item) else (item.__qualname__,)
    members = getattr(item, "__dict__", {})
    if _is_users(type(item)):
        return type(item), _members(item)
    # A kernel, an autotuner, a constexpr or a cached function.
    return [members[name] for name in ("fn", "value", "__wrapped__") if name in members]


def _is_users(cls: type) -> bool:
    path = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return is_user_file(path) if path else cls.__module__ == "__main__"


def _members(item: Any) -> list[Any]:
    """Of the names that Python manages, only the functions. The others hold lines and caches."""
    return [
        (name, value)
        for name, value in list(getattr(item, "__dict__", {}).items())
        if not name.startswith("__") or isinstance(value, types.FunctionType)
    ]


def _parts_of_function(function: types.FunctionType) -> Iterator[Any]:
    if not is_user_file(function.__code__.co_filename):
        # A decorator's wrapper holds the user's function.
        yield function.__qualname__
        yield from (cell for cell in closure_of(function) if isinstance(cell, types.FunctionType))
        yield getattr(function, "__wrapped__", None)
        return
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    yield from closure_of(function)
    for code in nested_code(function.__code__):
        yield from named_by(code, function.__globals__)
        yield from _imported_sources(code, function.__globals__.get("__package__"))


def _imported_sources(code: types.CodeType, package: str | None) -> Iterator[bytes]:
    """The files of the imports inside a function, which may not have run yet."""
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    for level, members, module in zip(
        instructions, instructions[1:], instructions[2:], strict=False
    ):
        if module.opname != "IMPORT_NAME":
            continue
        name = "." * level.argval + module.argval
        for candidate in (
            name,
            *(f"{name}{'.' * bool(module.argval)}{m}" for m in members.argval or ()),
        ):
            try:
                spec = importlib.util.find_spec(candidate, package)
            except (ImportError, ValueError):
                continue
            if spec and spec.origin and spec.origin.endswith(".py") and is_user_file(spec.origin):
                yield Path(spec.origin).read_bytes()
