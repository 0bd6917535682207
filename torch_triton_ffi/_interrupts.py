"""Defers Ctrl-C while torch's state is half changed, or a module is half imported.

A KeyboardInterrupt at such a moment would leave the process broken for later calls.
"""

import contextlib
import ctypes
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

# Larger than `struct sigaction` on any platform.
_SIGACTION_BYTES = 512


class _DeferringHandler:
    """A SIGINT handler that counts presses of Ctrl-C, and passes them on to `handler` later."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler
        # How many presses are deferred. One more than this interrupts at once.
        self.limit = 0
        self._presses = 0

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._presses += 1
        self._interrupt_if_due(frame)

    def set_limit(self, limit: int) -> None:
        self.limit = limit
        self._interrupt_if_due(None)

    def _interrupt_if_due(self, frame: FrameType | None) -> None:
        if self._presses > self.limit:
            self._presses = 0
            self.handler(signal.SIGINT, frame)


def _current_handler() -> Any:
    """The SIGINT handler, or None off the main thread, which alone may run or set handlers."""
    is_main = threading.current_thread() is threading.main_thread()
    return signal.getsignal(signal.SIGINT) if is_main else None


def _set_handler(handler: Any) -> None:
    """Replaces Python's SIGINT handler, and leaves the operating system's handler as it is.

    `signal.signal` alone would also remove a handler that C code has installed in front of
    Python's.
    """
    sigaction, action = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(signal.SIGINT, None, action)
    try:
        signal.signal(signal.SIGINT, handler)
    finally:
        sigaction(signal.SIGINT, action, None)


@contextlib.contextmanager
def held(presses: int = 1) -> Iterator[None]:
    """Defers up to `presses` presses of Ctrl-C until the block ends. Blocks may nest.

    An inner block with `presses=0` lets Ctrl-C through again.
    """
    handler = _current_handler()
    if not callable(handler):
        yield
        return
    deferring = handler if isinstance(handler, _DeferringHandler) else _DeferringHandler(handler)
    outer_limit = deferring.limit
    try:
        deferring.set_limit(presses)
        if handler is not deferring:
            _set_handler(deferring)
        yield
    finally:
        if handler is not deferring and _current_handler() is deferring:
            _set_handler(handler)
        deferring.set_limit(outer_limit)


def held_firmly() -> contextlib.AbstractContextManager[None]:
    """`held` for a short block that changes a thread's modes. Only a fifth press interrupts it."""
    return held(presses=4)
