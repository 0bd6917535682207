"""Notices a compile that depends on more than its key in AOTAutograd's cache covers.

compile_cache.py finds a graph's ops by reading code, which misses an op that is looked up by a
computed name. Nor can a digest cover all that an inlined body may read. Such a graph is kept out of
that cache. Inductor's own cache still serves it, because its key is made from the traced graph.
"""

import weakref
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from .. import _compat


@dataclass
class _Compile:
    covered: Collection[object]
    is_key_incomplete: bool = False


# The key is the context that torch keeps for one compile.
_compiles: weakref.WeakKeyDictionary[Any, _Compile] = weakref.WeakKeyDictionary()


def note_covered(ops: Collection[object]) -> None:
    """Call this when AOTAutograd makes its key, which is before it traces the graph."""
    if context := _compat.tracing_context():
        _compiles[context] = _Compile(ops)


def note_use_in_graph(op: object) -> None:
    if (current := _current()) and op not in current.covered:
        current.is_key_incomplete = True


def note_inlined_body() -> None:
    if current := _current():
        current.is_key_incomplete = True


def is_key_incomplete() -> bool:
    current = _current()
    return current is not None and current.is_key_incomplete


def _current() -> _Compile | None:
    context = _compat.tracing_context()
    return None if context is None else _compiles.get(context)
