"""Provides a kernel's global scratch memory, from the user's Triton allocator or from torch."""

import contextlib
import threading
from typing import Any

import torch

from .. import _compat, _native
from .._fork import ForkSafeLock
from .._patches import in_triton

# Holds each thread's latest buffer, which must stay alive until its kernel has been queued.
_thread = threading.local()


def ask_users_allocator(alignment: int, size: int, stream: int) -> int:
    """Returns scratch memory's address for a native launch, or zero to have torch allocate it."""
    _thread.buffer = None
    allocate = _compat.users_allocator()
    if allocate is None:
        return 0
    _thread.buffer = allocate(size, alignment, stream)
    return int(_thread.buffer.data_ptr())


def _from_torch(size: int, alignment: int, stream: int | None) -> Any:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.empty(size, dtype=torch.int8, device=device)


def an_allocator() -> contextlib.AbstractContextManager[None]:
    """Ensures that Triton has an allocator, without which a launch that needs scratch raises."""
    if _compat.users_allocator() is None:
        return _compat.using_allocator(_from_torch)
    return contextlib.nullcontext()


class _AllocatorWatch:
    """Has native launches call `ask_users_allocator` only while a user has set an allocator.

    That call runs Python, which a warm launch should otherwise avoid.
    """

    def __init__(self) -> None:
        self._lock = ForkSafeLock()
        self._is_asking = False

    def start(self) -> None:
        """Starts watching. Call it before the first native launch that needs scratch memory."""
        in_triton.allocator.install(lambda: self._ask(True), self._look_for_allocators)

    def reset(self) -> None:
        """Stops the calls into Python, if no context has an allocator any more."""
        if self._is_asking:
            self._look_for_allocators()

    def _look_for_allocators(self) -> None:
        with self._lock:
            found = [_compat.users_allocator(), *_compat.allocators_in_any_context()]
            self._ask(any(one is not None and one is not _from_torch for one in found))

    def _ask(self, is_asking: bool) -> None:
        with self._lock:
            self._is_asking = is_asking
            _native.kernel.ask_allocators(is_asking)


allocator_watch = _AllocatorWatch()
