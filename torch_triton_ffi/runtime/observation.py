"""Finds out which plan serves a call that is made through the dispatcher.

On its way, the dispatcher fills in defaults, converts numbers and applies autocast rules, so only
the op's own kernel sees the arguments that select a plan. While a function is observed, its plan
runner passes this thread's next call to the miss handler, which notes the route and then serves the
call as usual. A trace uses this to inline the ops that a host function calls. `tff.explain` uses it
for a call that has no plan yet.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .. import _compat, _native
from ..kernel import hooks
from ..kernel.arguments import tensors_in
from ..trace.inputs import Inputs
from ..trace.recording import InnerCall
from .plan_cache import PlanCache, PrecompiledPlan
from .routes import Fallback, Route


@dataclass
class Observation:
    """A request to learn how the next call of one function is served, and then the answer."""

    cache: PlanCache
    # An explained call gives no warning and no strict error. Any other observed call is traced
    # even if a precompiled plan serves it, because such a plan has no Python form to inline.
    is_explained: bool
    # The miss handler sets these two. `inputs` stays None if the call never reaches it, and `route`
    # if the call got no cache entry.
    inputs: Inputs | None = None
    route: "Route | None" = None


class _ThreadState(threading.local):
    observation: Observation | None = None


_thread = _ThreadState()
# The caches of the ops whose plans can be inlined, which are those that have their source.
inlinable_ops: "weakref.WeakValueDictionary[str, PlanCache]" = weakref.WeakValueDictionary()
# The ops that host functions have called. Plans may have inlined them, or rely on their fakes.
_called_ops: set[str] = set()


def _set(observation: Observation | None) -> None:
    _thread.observation = observation
    if _native.is_loaded():
        _native.torch.observe(observation and observation.cache.runner_function)


@contextlib.contextmanager
def observing(cache: PlanCache, *, is_explained: bool = False) -> Iterator[Observation]:
    """Observes this thread's next call of the function that owns `cache`."""
    _set(observation := Observation(cache, is_explained))
    try:
        yield observation
    finally:
        _set(None)


def take_observation(cache: PlanCache) -> Observation | None:
    """The observation that waits for this function, if any. Later calls are not observed."""
    observation = _thread.observation
    if observation is None or observation.cache is not cache:
        return None
    _set(None)
    return observation


@contextlib.contextmanager
def observing_again_after(kind: type[Exception], observation: Observation | None) -> Iterator[None]:
    """Keeps an observation waiting if the block raises `kind`, on which the call is repeated."""
    try:
        yield
    except kind:
        if observation:
            _set(observation)
        raise


def observe_inner_call(
    function: Any, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, InnerCall | None]:
    """Makes a torch call for a host function. If it is one of our ops, its plan comes back too."""
    note_call_of(name := _compat.op_name_of(function) or "")
    cache = inlinable_ops.get(name)
    if cache and torch.is_grad_enabled():
        with _compat.no_torch_function():
            needs_gradient = any(tensor.requires_grad for tensor in tensors_in(args))
        cache = inlinable_ops.get(f"{name}__forward", cache) if needs_gradient else cache
    if cache is None:
        return function(*args, **kwargs), None
    with observing(cache) as seen:
        result = function(*args, **kwargs)
    if seen.inputs is None or isinstance(seen.route, Fallback | PrecompiledPlan | None):
        return result, None
    return result, InnerCall(seen.route, seen.inputs)


def note_call_of(op_name: str) -> None:
    _called_ops.add(op_name)


def forget_plans_that_use(op_name: str) -> None:
    """Forgets every plan if any host function has called this op, because it has changed."""
    if op_name in _called_ops:
        hooks.forget_all_plans()
