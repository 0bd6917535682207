"""Tells the native side when Triton's hooks change. Only a launch from Python reaches them."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Protocol

from .. import _compat, _native


class LearnsLaunches(Protocol):
    def forget_plans(self) -> None: ...

    def reset(self) -> None: ...


# Everything that launches natively what it has once seen Python launch.
learners: "weakref.WeakSet[LearnsLaunches]" = weakref.WeakSet()
_lock = threading.RLock()
_debugs: bool | None = None


class _Sweeps:
    """Learners forget one at a time, so a plan traced meanwhile may inline one that is stale."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._begun = self._ended = 0

    def epoch(self) -> object:
        """Two are equal only if no sweep ran at any time between them."""
        with self._lock:
            return self._begun if self._begun == self._ended else object()

    @contextlib.contextmanager
    def running(self) -> Iterator[list[LearnsLaunches]]:
        with self._lock:
            self._begun += 1
        try:
            yield list(learners)
        finally:
            with self._lock:
                self._ended += 1


sweeps = _Sweeps()


def forget_all_plans() -> None:
    with sweeps.running() as everyone:
        for learner in everyone:
            learner.forget_plans()


@functools.cache
def _watch_pre_run_hooks() -> None:
    _compat.on_new_pre_run_hook(forget_all_plans)


def are_launch_hooks_set() -> bool:
    """Once this has been called, the native side hears of every new hook."""
    global _debugs
    with _lock:
        _watch_pre_run_hooks()
        _compat.on_new_launch_hook(are_launch_hooks_set)
        any_set = _compat.has_launch_hooks()
        _native.function("torch.set_launch_hooks")(any_set)
        debugged, _debugs = _debugs, _compat.triton_debugs()
    if debugged not in (None, _debugs):  # it selects other variants
        forget_all_plans()
    return any_set
