"""Keeps a forked child, such as a DataLoader worker, from waiting for its parent's threads.

Only the thread that forks lives on in the child, so a lock that another thread held at that moment
would never be released there. Every Python lock in this package is a `ForkSafeLock`.
"""

import _thread
import os
import sys
import threading
import time
import traceback
import weakref
from types import FrameType

IMPORT_SYSTEM = "<frozen importlib._bootstrap>"
_PACKAGE = os.path.dirname(__file__) + os.sep
_LONGEST_IMPORT_SECONDS = 60


class ForkSafeLock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock that a forked child finds free, unless the forking thread holds it.

    `__enter__` and `__exit__` are inherited from C. If they were written in Python, Ctrl-C could
    interrupt either of them and leave the lock held.
    """

    def __init__(self) -> None:
        _locks.add(self)


_locks: "weakref.WeakSet[ForkSafeLock]" = weakref.WeakSet()


def _free_locks() -> None:
    """Runs in the child, and resets each lock that another thread held during the fork."""
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # type: ignore[attr-defined]


def _is_importing_for_us(innermost: FrameType) -> bool:
    """Whether a thread is inside an import that a call into this package has caused."""
    is_importing = False
    for frame, _ in traceback.walk_stack(innermost):
        path = frame.f_code.co_filename
        if is_importing and path.startswith(_PACKAGE):
            return True
        is_importing |= path == IMPORT_SYSTEM
    return False


def _wait_for_imports() -> None:
    """Delays a fork until no other thread is importing a module on this package's behalf.

    An op's first call imports Triton, sympy and more of torch, each under one of Python's import
    locks. Python does not free those locks in a child, which would also inherit a half-imported
    module.
    """
    deadline = time.monotonic() + _LONGEST_IMPORT_SECONDS
    while time.monotonic() < deadline:
        frames = sys._current_frames()
        # A thread that forks from inside an import may hold the lock that the others wait for.
        own_stack = traceback.walk_stack(frames.pop(threading.get_ident()))
        if any(frame.f_code.co_filename == IMPORT_SYSTEM for frame, _ in own_stack):
            return
        if not any(map(_is_importing_for_us, frames.values())):
            return
        time.sleep(0.01)


os.register_at_fork(before=_wait_for_imports, after_in_child=_free_locks)
