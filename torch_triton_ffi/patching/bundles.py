"""Keeps a patched model working where only a bundle's plans can run.

A later release patches more modules than the one that saved the bundle did. Those modules' ops are
not in the bundle, so they go on running their own code.
"""

from collections.abc import Iterable, Iterator

import torch

from .. import _compat, _frozen
from ..kernel import hooks
from ..library.op import Op, defined_ops
from ..runtime.plan_cache import PlanCache


def can_trace() -> bool:
    return _compat.has_triton() and not _frozen.is_on()


def are_missing_from_bundle(*ops: Op) -> bool:
    """Whether a bundle is all that can serve calls here, and none of `ops` has a plan."""
    if torch.compiler.is_compiling() or can_trace():
        return False
    if any(cache.has_plans() for cache in _caches_of(ops)):
        return False
    return any(cache.has_bundled_plans() for cache in _caches_of(hooks.list_of(defined_ops)))


def _caches_of(ops: Iterable[Op]) -> Iterator[PlanCache]:
    """An op's calls with a gradient, and their backward passes, have caches of their own."""
    return (handler.cache for op in ops for handler in op._handlers)
