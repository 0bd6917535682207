"""Triton's knobs, hooks and allocator, and how to hear that they have changed.

Triton reads these at every launch. A native launch cannot, so we are told of each change instead.
The watches wrap methods of Triton's classes in place: a knob group finds its knobs in the
dictionary of its own class, so giving it a subclass would break its `scope()` and `reset()`.
"""

import contextlib
import contextvars
import functools
import gc
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

_LAUNCH_HOOKS = ("launch_enter_hook", "launch_exit_hook")
_STAGES_HOOK = "add_stages_inspection_hook"
_WATCHED_KNOBS = frozenset({*_LAUNCH_HOOKS, _STAGES_HOOK, "debug", "instrumentation_mode"})


def triton_debugs() -> bool:
    from triton import knobs

    return bool(knobs.runtime.debug)


def has_launch_hooks() -> bool:
    """An instrumented kernel counts too, because only Triton's launcher feeds its profiler."""
    from triton import knobs

    hooks = (getattr(knobs.runtime, name) for name in _LAUNCH_HOOKS)
    return bool(knobs.compilation.instrumentation_mode) or any(
        getattr(hook, "calls", hook) for hook in hooks
    )


@functools.cache
def _launches_ask_stages_hook() -> bool:
    """Triton 3.6 calls that hook only while it compiles."""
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

    return triton_debugs(), knobs.compilation.instrumentation_mode, stages_hook()


def _notify_after(cls: Any, name: str, notify: Callable[..., object]) -> None:
    """`notify` gets the method's arguments."""
    method = getattr(cls, name)

    @functools.wraps(method)
    def notifying(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        notify(*args)
        return result

    setattr(cls, name, notifying)


def watch_knobs(notify: Callable[[], object], on_assignment: Callable[[str], None]) -> None:
    """Calls `notify` whenever `has_launch_hooks` or `variant_settings` may have changed.

    `on_assignment` gets the name of each knob that is set, in any group that the compiler reads.
    """
    from triton import knobs

    def after_assignment(group: Any, name: str, *value: Any) -> None:
        if name in _WATCHED_KNOBS:
            notify()
        on_assignment(name)

    triton_scope = knobs.base_knobs.scope

    # A scope ends by replacing the group's dictionary, with no assignment.
    @contextlib.contextmanager
    def scope(group: Any) -> Iterator[Any]:
        try:
            with triton_scope(group) as value:
                yield value
        finally:
            notify()

    for cls in (knobs.runtime_knobs, knobs.compilation_knobs):
        cls.scope = scope
    for cls in (
        knobs.runtime_knobs,
        knobs.compilation_knobs,
        knobs.language_knobs,
        knobs.nvidia_knobs,
    ):
        for method in ("__setattr__", "__delattr__"):
            _notify_after(cls, method, after_assignment)
    for method in ("add", "remove"):
        _notify_after(knobs.HookChain, method, lambda *args: notify())


def watch_kernel_settings(notify: Callable[[], object]) -> None:
    """Calls `notify` when any kernel gets a pre-run hook, or its `debug` is switched."""
    import triton

    assign = triton.JITFunction.__setattr__

    def assign_and_notify(kernel: Any, name: str, value: Any) -> None:
        earlier = vars(kernel).get(name, value)
        assign(kernel, name, value)
        if name in ("debug", "pre_run_hooks") and bool(earlier) != bool(value):
            notify()

    triton.JITFunction.__setattr__ = assign_and_notify
    _notify_after(triton.JITFunction, "add_pre_run_hook", lambda *args: notify())


@functools.cache
def _allocator_variable() -> Any:
    """Triton's ContextVar, which is cached here before `watch_allocator` hides it."""
    from triton.runtime import _allocation

    return _allocation._allocator


def users_allocator() -> Any:
    """What `triton.set_allocator` has set in the current `contextvars` context, or None."""
    from triton.runtime import _allocation

    allocator = _allocator_variable().get()
    return None if isinstance(allocator, _allocation.NullAllocator) else allocator


def allocators_in_any_context() -> list[Any]:
    """Python keeps no list of contexts, so this looks at every object. Call it seldom."""
    variable = _allocator_variable()
    contexts = [found for found in gc.get_objects() if type(found) is contextvars.Context]
    return [context[variable] for context in contexts if variable in context]


def watch_allocator(notify: Callable[[], object]) -> None:
    """Calls `notify` when an allocator is set, also by a `set_allocator` imported earlier."""
    from triton.runtime import _allocation

    variable = _allocator_variable()

    def set_and_notify(allocator: Any) -> Any:
        token = variable.set(allocator)
        notify()
        return token

    _allocation._allocator = types.SimpleNamespace(
        get=variable.get, set=set_and_notify, reset=variable.reset
    )


@contextlib.contextmanager
def using_allocator(allocator: Callable[..., Any]) -> Iterator[None]:
    """`watch_allocator` does not hear of this one."""
    token = _allocator_variable().set(allocator)
    try:
        yield
    finally:
        _allocator_variable().reset(token)
