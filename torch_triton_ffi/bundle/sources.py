"""Digests of the source behind a function, to tell whether a bundle was made from it.

Each has a label: the names that lead to it from the function. Two sets disagree only where they
share a label, so a cache that has filled, or a later release that looks further, refuses nothing.
Bundles store them, so neither a label nor a digest may change with Python's version or ours.
"""

import collections
import enum
import functools
import hashlib
import inspect
import textwrap
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .._errors import is_user_file
from ..library.fingerprint import imported_sources
from ..library.launcher.define import Launcher
from ..library.op import Op
from ..trace.reach import is_machinery, nested_code

BUILT_IN = "the built-in ops"
_PACKAGE = Path(__file__).parent.parent
_LITERALS = (int, float, str, bytes, torch.dtype, enum.Enum)
# Of kernels, their wrappers and configs, constexprs and decorated functions.
_WRAPPED = ("fn", "value", "values", "configs", "keys", "kwargs", "num_warps", "__wrapped__")
_LONGEST_CONTAINER = 1000


def _digest(text: str | bytes) -> str:
    data = text if isinstance(text, bytes) else text.encode(errors="backslashreplace")
    return hashlib.sha256(data).hexdigest()[:16]


@functools.cache
def _built_in_digest() -> str:
    return _digest(b"".join(map(Path.read_bytes, sorted((_PACKAGE / "ops").rglob("*.py")))))


def _is_built_in(op: Op) -> bool:
    return op._defined_in.startswith(f"{_PACKAGE.name}.ops.")


def _text_of(function: types.FunctionType) -> str:
    try:
        lines = textwrap.dedent(inspect.getsource(function.__code__)).splitlines()
    except (OSError, SyntaxError):  # it was typed in
        codes = nested_code(function.__code__)
        return repr(
            [
                (c.co_code, c.co_names, [k for k in c.co_consts if isinstance(k, _LITERALS)])
                for c in codes
            ]
        )
    return "\n".join(line.rstrip() for line in lines)


def _named_by(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    codes = list(nested_code(function.__code__))
    names = sorted({name for code in codes for name in code.co_names if name.isidentifier()})
    named = [(name, function.__globals__[name]) for name in names if name in function.__globals__]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        named += [(name, cell.cell_contents)] if cell != types.CellType() else []
    named += [("defaults", function.__defaults__), ("defaults", function.__kwdefaults__)]
    seen = set()
    for label, holder in named:  # it grows
        if (
            id(holder) not in seen
            and not is_machinery(holder)
            and not isinstance(holder, Op | Launcher)
        ):
            seen.add(id(holder))
            members = collections.ChainMap(getattr(holder, "__dict__", {}), vars(type(holder)))  # type: ignore[arg-type]
            named += [(f"{label}.{name}", members[name]) for name in names if name in members]
    yield from named
    for code in codes:
        yield from imported_sources(code, function.__globals__.get("__package__"))


def _parts(item: Any) -> Iterator[tuple[str, Any]]:
    match item:
        case Op() if not _is_built_in(item):
            formula = item._gradient.formula if item._gradient else None
            yield "host function", item._host_function
            for name in ("backward", "setup_context", "forward"):
                yield name, getattr(formula, name, None)
        case Op() | torch.Tensor() | types.ModuleType():
            pass
        case Launcher():
            yield "host function", item._definition
        case types.FunctionType() if is_user_file(item.__code__.co_filename):
            yield from _named_by(item)
            yield "wrapped", getattr(item, "__wrapped__", None)
        case dict() | list() | tuple() if len(item) <= _LONGEST_CONTAINER:
            pairs = item.items() if isinstance(item, dict) else enumerate(item)
            yield from ((f"[{key!r}]", value) for key, value in pairs if isinstance(key, _LITERALS))
        case type() if issubclass(item, torch.autograd.Function):
            yield from (
                (name, getattr(item, name)) for name in ("forward", "backward", "setup_context")
            )
        case functools.partial():
            yield from {"function": item.func, "args": item.args, "keywords": item.keywords}.items()
        case types.MethodType() | staticmethod() | classmethod():
            yield "function", item.__func__
        case _:
            members = getattr(item, "__dict__", {})
            yield from ((name, members[name]) for name in _WRAPPED if name in members)


def sources_of(function: Op | Launcher) -> dict[str, str]:
    if isinstance(function, Op) and _is_built_in(function):
        return {BUILT_IN: _built_in_digest()}
    found, seen = {}, {}
    pending = collections.deque(_parts(function))
    while pending:
        label, item = pending.popleft()
        if isinstance(item, _LITERALS):
            found[label] = _digest(item if isinstance(item, bytes) else repr(item))
        elif item is not None and id(item) not in seen:
            seen[id(item)] = item
            if isinstance(item, types.FunctionType) and is_user_file(item.__code__.co_filename):
                found[label] = _digest(_text_of(item))
            pending += ((f"{label} > {name}", part) for name, part in _parts(item))
    return found


def first_change(bundled: dict[str, str], ours: dict[str, str]) -> str | None:
    if not bundled.keys() & ours.keys():
        return "host function"
    return next(
        (label for label in bundled if ours.get(label, bundled[label]) != bundled[label]), None
    )
