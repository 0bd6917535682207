"""Which of our ops a compile has used, and which the key of its cache entry covers.

compile_cache.py finds a graph's ops by reading code, which misses an op that is looked up by a
computed name. The ops report their uses here, so that such a graph is kept out of the cache.
"""

import weakref
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from .. import _compat


@dataclass
class _Compile:
    covered: Collection[object]
    has_used_others: bool = False


# The key is the context that torch keeps for one compile.
_compiles: weakref.WeakKeyDictionary[Any, _Compile] = weakref.WeakKeyDictionary()


def note_covered(ops: Collection[object]) -> None:
    """Call this when AOTAutograd makes its key, which is before it traces the graph."""
    if context := _compat.tracing_context():
        _compiles[context] = _Compile(ops)


def note_use_in_graph(op: object) -> None:
    if (current := _current()) and op not in current.covered:
        current.has_used_others = True


def has_used_uncovered_op() -> bool:
    current = _current()
    return current is not None and current.has_used_others


def _current() -> _Compile | None:
    context = _compat.tracing_context()
    return None if context is None else _compiles.get(context)
