"""Puts what torch.compile cannot see of our ops into the keys of its caches."""

import functools
from typing import Any

from .. import _compat
from .._imports import when_imported
from ..user_code.fingerprint import fingerprint
from .op import defined_ops


def _digest_for_graph(graph: Any) -> str:
    """Of all ops, since a graph does not show which ones a backward or a subclass will call."""
    ops = sorted(defined_ops, key=repr)
    # A graph names a formula by its position among those that the op has had.
    positions = [len(op._gradient.backward.formulas) for op in ops if op._gradient]
    overlooked = [op._contract.name for op in ops if op._has_overlooked_draws]
    called = [name for name in overlooked if _compat.graph_mentions_op(graph, name)]
    return fingerprint([*positions, *called, *(op._code() for op in ops)])


def extend_compile_cache_keys() -> None:
    add_digest = functools.partial(_compat.add_to_compile_cache_keys, _digest_for_graph)
    when_imported(_compat.COMPILE_CACHE_MODULE, add_digest)
