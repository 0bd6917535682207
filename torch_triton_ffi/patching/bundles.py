"""Keeps a patched model working where only a bundle's plans can run.

A later release patches more modules than the one that saved the bundle did. Those modules' ops are
not in the bundle, so they go on running their own code.
"""

from collections.abc import Iterable

import torch

from .. import _compat, _frozen
from ..library.op import Op, defined_ops


def can_trace() -> bool:
    return _compat.has_triton() and not _frozen.is_on()


def are_missing_from_bundle(*ops: Op) -> bool:
    """Whether a bundle is all that can serve calls here, and none of `ops` has a plan."""
    if torch.compiler.is_compiling() or can_trace():
        return False
    return not any(op._handler.cache.has_plans() for op in ops) and _has_bundle(list(defined_ops))


def _has_bundle(ops: Iterable[Op]) -> bool:
    return any(op._handler.cache.has_bundled_plans() for op in ops)
