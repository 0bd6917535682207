"""Keeps native launches in step with Triton's hooks and settings.

Triton's launch hooks run only for a launch from Python, so C++ is told to launch through Python
while one is set. When a setting changes which variants Triton would choose, every plan and every
cached variant is forgotten.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Protocol, TypeVar

from .. import _compat, _native
from .._patches import in_triton
from .intercept import current_handler
from .scratch import allocator_watch

Member = TypeVar("Member")


class HasPlans(Protocol):
    def forget_plans(self) -> None: ...

    def reset(self) -> None: ...


# Everything that launches natively what it has once seen Python launch.
caches: "weakref.WeakSet[HasPlans]" = weakref.WeakSet()
# The NativeKernels of backends/variants.py. They are kept here so that a sweep can drop them.
native_kernels: dict[tuple[Any, ...], Any] = {}
# The last result of `_compat.variant_settings`, or None before the first `watch_triton`.
_settings: tuple[Any, ...] | None = None


class _Sweeps:
    """Tracks sweeps: the passes that make every cache forget its plans.

    The caches are emptied one at a time, so a trace that overlaps a sweep may inline a stale plan
    of another op. Such a trace sees the `epoch` change.
    """

    def __init__(self) -> None:
        self._epoch = object()
        # The thread of each sweep that is running.
        self._threads: list[int] = []
        os.register_at_fork(after_in_child=self._drop_other_threads)

    def _drop_other_threads(self) -> None:
        self._threads = [thread for thread in self._threads if thread == threading.get_ident()]

    def epoch(self) -> object:
        """A token. Two tokens are equal only if no sweep ran at any time between them."""
        return object() if self._threads else self._epoch

    @contextlib.contextmanager
    def running(self) -> Iterator[list[HasPlans]]:
        self._threads.append(threading.get_ident())
        try:
            yield list_of(caches)
        finally:
            self._epoch = object()
            self._threads.remove(threading.get_ident())


sweeps = _Sweeps()


def list_of(members: "weakref.WeakSet[Member]") -> list[Member]:
    while True:
        with contextlib.suppress(RuntimeError):  # another thread has added one meanwhile
            return list(members)


def forget_all_plans() -> None:
    with sweeps.running() as every_cache:
        for cache in every_cache:
            cache.forget_plans()


def _forget_variants_and_plans() -> None:
    with sweeps.running():
        native_kernels.clear()
        forget_all_plans()


def reset_all() -> None:
    """Clears every plan, variant and counter, for `tff.reset()`."""
    with sweeps.running() as every_cache:
        native_kernels.clear()
        for cache in every_cache:
            cache.reset()
    allocator_watch.reset()
    if _settings is not None:  # a setting may have changed in a way that our hooks do not see
        _read_settings()


def _read_settings() -> bool:
    """Acts on Triton's current settings, and returns whether a launch hook is set."""
    global _settings
    while True:
        any_hook, settings = current = _compat.has_launch_hooks(), _compat.variant_settings()
        _native.torch.set_launch_hooks(any_hook)
        if settings != _settings:
            _settings = settings
            _forget_variants_and_plans()
        # Another thread may have changed a setting meanwhile, and we may have overwritten its newer
        # answer with ours. If so, go round again.
        if current == (_compat.has_launch_hooks(), _compat.variant_settings()):
            return any_hook


def _on_knob_assignment(name: str) -> None:
    if name in _compat.KNOBS_READ_BY_LAUNCHES:
        _read_settings()
    if handler := current_handler():
        handler.sets_knob(name)


def watch_triton() -> None:
    """Starts watching for new launch hooks and changed settings. Later calls do nothing."""
    global _settings
    if in_triton.knobs.is_installed():
        return
    _native.bridge()  # so that a failed build raises here, and not in a user's assignment
    _settings = _settings or _compat.variant_settings()
    in_triton.kernel_settings.install(_forget_variants_and_plans)
    in_triton.knobs.install(_on_knob_assignment, _read_settings)
    _read_settings()


def are_launch_hooks_set() -> bool:
    watch_triton()
    return _read_settings()
