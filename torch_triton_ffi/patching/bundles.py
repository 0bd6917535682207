"""Keeps a patched model working where only a bundle's plans can run.

Every patched module still has its own code, which needs no plan. It runs that for a call that the
bundle lacks. It does so with no warning if the bundle lacks the op altogether, because a later
release patches more modules than the one that saved the bundle did.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .. import _compat, _frozen
from .._errors import FallbackWarning
from ..kernel import hooks
from ..library.op import Op, defined_ops
from ..nn.recomputation import as_in_forward
from ..runtime.plan_cache import PlanCache


def _can_trace() -> bool:
    return _compat.has_triton() and not _frozen.is_on()


def are_missing_from_bundle(*ops: Op) -> bool:
    """Whether a bundle is all that can serve calls here, and none of `ops` has a plan."""
    if torch.compiler.is_compiling() or _can_trace():
        return False
    if any(cache.has_plans() for cache in _caches_of(ops)):
        return False
    return _is_bundle_loaded()


def if_served(name: str | None, call: Callable[..., Any], *args: Any) -> Any:
    """The result of `call(*args)`, or None if its op has no plan for it and cannot get one.

    If `name` is None, a miss is expected and is not reported. Otherwise a miss gives a warning
    about the op of that name. With no bundle loaded, such a miss raises as `tff.frozen` promises.
    """
    if torch.compiler.is_compiling():
        return call(*args)
    # A checkpoint's recomputation must skip the op too, even if it could be traced by then.
    # The recomputation gets the forward's list, which has an item if the forward missed.
    misses: list[None] = as_in_forward("misses", [])
    if misses:
        return None
    try:
        return call(*args)
    except _frozen.Unserved as error:
        if name is not None:
            if not _is_bundle_loaded():
                raise
            _report_miss(name, error)
    misses.append(None)
    return None


def _report_miss(name: str, error: Exception) -> None:
    """The warning's text has no sizes in it, so that Python shows it once for each op."""
    _frozen.log.info("%s", error)
    warnings.warn(
        f"{name}: expected the bundle to have a plan for this call of a patched model, but it has "
        "none, so the module runs its own code, which is slower. Pass the model to tff.precompile, "
        "with dynamic_shapes that include this input and in the same grad mode and autocast, and "
        "save the bundle again.",
        FallbackWarning,
        stacklevel=1,
    )


def _is_bundle_loaded() -> bool:
    return any(cache.has_bundled_plans() for cache in _caches_of(hooks.list_of(defined_ops)))


def _caches_of(ops: Iterable[Op]) -> Iterator[PlanCache]:
    """An op's calls with a gradient, and their backward passes, have caches of their own."""
    return (handler.cache for op in ops for handler in op._handlers)
