"""A digest of the code behind an op, so that no compile cache outlives an edit of it.

It must be the same in every process that runs the same code, so it holds no address.
"""

import dis
import enum
import functools
import hashlib
import importlib.util
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from .._errors import is_user_file
from .reach import closure_of, contents_of, members_of, named_by, nested_code

_LITERALS = (int, float, complex, str, bytes, type(None), torch.dtype, enum.Enum)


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
        case set() | frozenset():
            return sorted(repr(member) for member in item if isinstance(member, _LITERALS))
        case types.CodeType():
            return item.co_code, item.co_names, item.co_varnames, item.co_consts
        case types.FunctionType():
            return _parts_of_function(item)
        case types.ModuleType() | torch.Tensor():
            return ()
    if (contents := contents_of(item)) is not None:
        return *contents, *members_of(item)
    if isinstance(item, type):
        return (item.__qualname__,)
    # A kernel, an autotuner, a constexpr or a cached function.
    members = getattr(item, "__dict__", {})
    return [members[name] for name in ("fn", "value", "__wrapped__") if name in members]


def _parts_of_function(function: types.FunctionType) -> Iterator[Any]:
    if not is_user_file(function.__code__.co_filename):
        # A decorator's wrapper holds the user's function.
        yield function.__qualname__
        yield from (cell for cell in closure_of(function) if isinstance(cell, types.FunctionType))
        yield getattr(function, "__wrapped__", None)
        return
    yield from (function.__code__, *named_by(function))
    for code in nested_code(function.__code__):
        yield from (
            text for _, text in imported_sources(code, function.__globals__.get("__package__"))
        )


def imported_sources(code: types.CodeType, package: str | None) -> Iterator[tuple[str, bytes]]:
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
                yield candidate, Path(spec.origin).read_bytes()
