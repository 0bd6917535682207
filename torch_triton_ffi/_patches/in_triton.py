"""Patches to Triton. Each one calls the original, so Triton behaves as it always does.

Triton reads its settings at every launch. A native launch cannot, so the patches from `knobs` on
report each change instead.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from .._fork import ForkSafeLock
from .registry import Lifetime, Wrap, patch, wrap_attribute


@patch("`run` of kernels and of autotuners", Lifetime.PROCESS, per_object=True)
def kernel_run(undo: ExitStack, cls: type, wrap: Wrap) -> None:
    """Lets us record, skip or redirect the launches of a thread that is running a host function,
    and tells a trace which autotuner chose which config. The classes are `JITFunction`,
    `InterpretedFunction`, `Autotuner` and its subclasses.
    """
    wrap_attribute(undo, cls, "run", wrap)


@patch("`KernelInterface.__getitem__`", Lifetime.PROCESS)
def kernel_grid(undo: ExitStack, wrap: Wrap) -> None:
    """Lets an op's fake skip the whole launch of a wrapper, such as one that a library defines."""
    from triton.runtime import KernelInterface

    wrap_attribute(undo, KernelInterface, "__getitem__", wrap)


@patch("`CompiledKernel.__getitem__`", Lifetime.PROCESS)
def compiled_kernel_grid(undo: ExitStack, wrap: Wrap) -> None:
    """Lets a trace see the launches of a library that keeps its own cache of compiled kernels."""
    from triton.compiler import CompiledKernel

    wrap_attribute(undo, CompiledKernel, "__getitem__", wrap)


@patch("`Autotuner._bench`", Lifetime.PROCESS, per_object=True)
def autotuner_benchmark(undo: ExitStack, wrap: Wrap) -> None:
    """Keeps our checks out of the times that an autotuner measures, and reports tuning to
    `tff.frozen`.
    """
    from triton.runtime import Autotuner

    wrap_attribute(undo, Autotuner, "_bench", wrap)


@patch("`JITFunction._do_compile`", Lifetime.PROCESS)
def kernel_compile(undo: ExitStack, wrap: Wrap) -> None:
    """Reports each compile to `tff.frozen`."""
    from triton.runtime import JITFunction

    wrap_attribute(undo, JITFunction, "_do_compile", wrap)


@patch("`JITCallable.parse`", Lifetime.PROCESS)
def kernel_parse(undo: ExitStack) -> None:
    """Lets one thread at a time parse a kernel's source. In Python 3.11.5 to 3.11.7, `ast.parse`
    may raise SystemError if another thread calls it meanwhile.
    """
    from triton.runtime.jit import JITCallable

    lock = ForkSafeLock()

    def wrap(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @functools.wraps(parse)
        def parse_alone(kernel: Any) -> Any:
            with lock:
                return parse(kernel)

        return parse_alone

    wrap_attribute(undo, JITCallable, "parse", wrap)


@patch("`triton.runtime.driver.active`", Lifetime.BLOCK)
def active_driver(undo: ExitStack, wrap: Wrap) -> None:
    """Describes the target GPU to that thread.

    `wrap` is given the getter of that property.
    """
    from triton.runtime import driver

    wrap_attribute(undo, type(driver), "active", lambda active: property(wrap(active.fget)))


def _then_calling(notify: Callable[..., object]) -> Wrap:
    """A wrap that calls `notify` after the method, with the method's positional arguments."""

    def wrap(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def notifying(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            notify(*args)
            return result

        return notifying

    return wrap


@patch(
    "`__setattr__`, `__delattr__` and `scope` of the groups in `triton.knobs`, and `HookChain.add` "
    "and `remove`",
    Lifetime.PROCESS,
)
def knobs(
    undo: ExitStack, on_assignment: Callable[[str], object], on_change: Callable[[], object]
) -> None:
    """Keeps native launches in step with Triton's launch hooks and settings, such as `debug`.

    `on_assignment` gets the name of each knob that is set or deleted. `on_change` hears of the
    changes that involve no assignment. The classes are patched in place, because a group finds its
    knobs in the dictionary of its own class: a subclass would break its `scope()` and `reset()`.
    """
    from triton import knobs

    # A scope ends by replacing the group's dictionary.
    def wrap_scope(tritons_scope: Any) -> Any:
        @contextlib.contextmanager
        def scope(group: Any) -> Iterator[Any]:
            try:
                with tritons_scope(group) as value:
                    yield value
            finally:
                on_change()

        return scope

    read_by_launches = (knobs.runtime_knobs, knobs.compilation_knobs)
    for cls in read_by_launches:
        wrap_attribute(undo, cls, "scope", wrap_scope)
    wrap_assignment = _then_calling(lambda group, name, *value: on_assignment(name))
    for cls in (*read_by_launches, knobs.language_knobs, knobs.nvidia_knobs):
        for method in ("__setattr__", "__delattr__"):
            wrap_attribute(undo, cls, method, wrap_assignment)
    for method in ("add", "remove"):
        wrap_attribute(undo, knobs.HookChain, method, _then_calling(lambda *args: on_change()))


@patch("`JITFunction.__setattr__` and `add_pre_run_hook`", Lifetime.PROCESS)
def kernel_settings(undo: ExitStack, on_change: Callable[[], object]) -> None:
    """Drops cached variants when a kernel gets a pre-run hook, or its `debug` is switched."""
    from triton.runtime import JITFunction

    def wrap(assign: Any) -> Any:
        def assign_and_notify(kernel: Any, name: str, value: Any) -> None:
            earlier = vars(kernel).get(name, value)
            assign(kernel, name, value)
            if name in ("debug", "pre_run_hooks") and bool(earlier) != bool(value):
                on_change()

        return assign_and_notify

    wrap_attribute(undo, JITFunction, "__setattr__", wrap)
    wrap_attribute(undo, JITFunction, "add_pre_run_hook", _then_calling(lambda *args: on_change()))


@patch("The `ContextVar` behind `triton.set_allocator`", Lifetime.PROCESS)
def allocator(
    undo: ExitStack, on_set: Callable[[], object], find_earlier: Callable[[], object]
) -> None:
    """Tells us that an allocator has been set. Until then, native launches take scratch memory
    from torch, with no Python.

    Wrapping `set_allocator` would miss the callers that have already imported it by name.
    `find_earlier` is called once, to look for the allocators that were set before this patch.
    """
    from triton.runtime import _allocation

    def wrap(variable: Any) -> Any:
        notifying_set = _then_calling(lambda allocator: on_set())(variable.set)
        return types.SimpleNamespace(
            get=variable.get, set=notifying_set, reset=variable.reset, original=variable
        )

    wrap_attribute(undo, _allocation, "_allocator", wrap)
    find_earlier()
