"""Tells the native side when Triton's hooks change. Only a launch from Python reaches them."""

import functools
import threading
import weakref
from typing import Protocol

from .. import _compat, _native


class LearnsLaunches(Protocol):
    def forget_plans(self) -> None: ...

    def reset(self) -> None: ...


# Everything that launches natively what it has once seen Python launch.
learners: "weakref.WeakSet[LearnsLaunches]" = weakref.WeakSet()
_lock = threading.RLock()
_debugs: bool | None = None


def forget_all_plans() -> None:
    for learner in list(learners):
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
