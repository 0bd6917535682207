"""Reads Triton's knobs, hooks and allocator. _patches/in_triton.py reports changes to them."""

import contextlib
import contextvars
import functools
import gc
import inspect
from collections.abc import Callable, Iterator
from typing import Any

_LAUNCH_HOOKS = ("launch_enter_hook", "launch_exit_hook")
_STAGES_HOOK = "add_stages_inspection_hook"
# The knobs on which `has_launch_hooks` and `variant_settings` depend.
KNOBS_READ_BY_LAUNCHES = frozenset({*_LAUNCH_HOOKS, _STAGES_HOOK, "debug", "instrumentation_mode"})


def has_launch_hooks() -> bool:
    """Whether a launch must go through Triton's Python launcher, so that a hook can run.

    An instrumented kernel counts too, because only that launcher feeds its profiler.
    """
    from triton import knobs

    hooks = (getattr(knobs.runtime, name) for name in _LAUNCH_HOOKS)
    return bool(knobs.compilation.instrumentation_mode) or any(
        getattr(hook, "calls", hook) for hook in hooks
    )


@functools.cache
def _launches_ask_stages_hook() -> bool:
    """Whether every launch calls the stages hook. Triton 3.6 calls it only while it compiles."""
    import triton

    return "knobs.runtime." + _STAGES_HOOK in inspect.getsource(triton.JITFunction)


def stages_hook() -> Callable[[], tuple[str, str]] | None:
    """The hook whose second result Triton adds to each launch's cache key, if there is one."""
    from triton import knobs

    hook = getattr(knobs.runtime, _STAGES_HOOK)
    return hook if hook is not None and _launches_ask_stages_hook() else None


def variant_settings() -> tuple[Any, ...]:
    """The global settings that are part of the key under which Triton finds a compiled kernel."""
    from triton import knobs

    return bool(knobs.runtime.debug), knobs.compilation.instrumentation_mode, stages_hook()


def _allocator_variable() -> Any:
    """Triton's own ContextVar, even after `in_triton.allocator` has put a stand-in in its place."""
    from triton.runtime import _allocation

    return getattr(_allocation._allocator, "original", _allocation._allocator)


def users_allocator() -> Any:
    """What `triton.set_allocator` has set in the current `contextvars` context, or None."""
    from triton.runtime import _allocation

    allocator = _allocation._allocator.get()
    return None if isinstance(allocator, _allocation.NullAllocator) else allocator


def allocators_in_any_context() -> list[Any]:
    """The allocators of all `contextvars` contexts. This is slow, so call it seldom.

    Python keeps no list of contexts, so it has to look at every object.
    """
    variable = _allocator_variable()
    contexts = [found for found in gc.get_objects() if type(found) is contextvars.Context]
    return [context[variable] for context in contexts if variable in context]


@contextlib.contextmanager
def using_allocator(allocator: Callable[..., Any]) -> Iterator[None]:
    """Sets Triton's allocator for the block, without it being reported as a user's."""
    token = _allocator_variable().set(allocator)
    try:
        yield
    finally:
        _allocator_variable().reset(token)
