"""A digest of the code behind an op, for the keys of torch.compile's caches.

Those caches cannot see inside an op, so without the digest a cached graph would outlive an edit of
the op. The digest contains no memory address, because every process that runs the same code must
compute the same value. Unlike the digests in bundle/sources.py, it may change between releases.
"""

import enum
import functools
import hashlib
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from .. import _compat
from .bytecode import imported_sources, is_user_function
from .reach import attributes_of, contents_of, functions_in_closure, members_of, named_by
from .walk import Walk

_LITERALS = (
    int,
    float,
    complex,
    str,
    bytes,
    type(None),
    range,
    torch.dtype,
    torch.memory_format,
    enum.Enum,
)


@functools.cache
def _package_digest() -> bytes:
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).digest()


def fingerprint(roots: Iterable[object]) -> str:
    """Digests this package, `roots`, and the functions, kernels and constants that they name."""
    digest = hashlib.sha256(_package_digest())
    walk = Walk(roots)
    for item in walk:
        if isinstance(item, _LITERALS):
            digest.update(repr(item).encode(errors="replace") + b"\0")
        elif walk.is_first_visit(item):
            walk.add((type(item).__name__, *_parts(item)))
    return digest.hexdigest()


def _parts(item: Any) -> Iterable[Any]:
    """The objects that stand for `item` in the digest."""
    match item:
        case set() | frozenset():
            return sorted(repr(member) for member in item if isinstance(member, _LITERALS))
        case types.CodeType():
            return item.co_code, item.co_names, item.co_varnames, item.co_consts
        case types.FunctionType() if is_user_function(item):
            return item.__code__, *named_by(item), *(text for _, text in imported_sources(item))
        case types.FunctionType():
            wrapped = getattr(item, "__wrapped__", None)
            return item.__qualname__, *functions_in_closure(item), wrapped
        case types.BuiltinFunctionType() | types.MethodDescriptorType():
            return (item.__qualname__,)
        case _compat.OpOverload():
            return (str(item),)
        case slice():
            return item.start, item.stop, item.step
        case types.ModuleType() | torch.Tensor():
            return ()
    if (contents := contents_of(item)) is not None:
        return *contents, *members_of(item)
    if isinstance(item, type):
        return (item.__qualname__,)
    # These members hold the inside of a kernel, an autotuner, a constexpr or a decorated function.
    return [value for _, value in attributes_of(item, ("fn", "value", "__wrapped__"))]
