"""Puts off Ctrl-C while torch's state is half changed, or a module is half imported."""

import contextlib
import ctypes
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

# More than any `struct sigaction` takes.
_SIGACTION_BYTES = 512


class _Holder:
    """A handler of SIGINT. Only the main thread runs one, or may set one."""

    def __init__(self, handler: Any) -> None:
        self.handler = handler
        # How many presses of Ctrl-C are put off. The next one interrupts at once.
        self.patience = 0
        self._presses = 0

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._presses += 1
        self._interrupt_if_due(frame)

    def set_patience(self, patience: int) -> None:
        self.patience = patience
        self._interrupt_if_due(None)

    def _interrupt_if_due(self, frame: FrameType | None) -> None:
        if self._presses > self.patience:
            self._presses = 0
            self.handler(signal.SIGINT, frame)


def _handler() -> Any:
    is_main = threading.current_thread() is threading.main_thread()
    return signal.getsignal(signal.SIGINT) if is_main else None


def _set_handler(handler: Any) -> None:
    """Only Python's: `signal.signal` would also displace one that C code has put in front."""
    sigaction, action = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(signal.SIGINT, None, action)
    try:
        signal.signal(signal.SIGINT, handler)
    finally:
        sigaction(signal.SIGINT, action, None)


@contextlib.contextmanager
def held(presses: int = 1) -> Iterator[None]:
    """Puts off so many presses of Ctrl-C until the block ends. Blocks may nest."""
    handler = _handler()
    if not callable(handler):
        yield
        return
    holder = handler if isinstance(handler, _Holder) else _Holder(handler)
    outer_patience = holder.patience
    try:
        holder.set_patience(presses)
        if handler is not holder:
            _set_handler(holder)
        yield
    finally:
        if handler is not holder and _handler() is holder:
            _set_handler(handler)
        holder.set_patience(outer_patience)


def held_firmly() -> contextlib.AbstractContextManager[None]:
    """For a short block that changes a thread's modes. Only a user who insists can cut it."""
    return held(presses=4)
