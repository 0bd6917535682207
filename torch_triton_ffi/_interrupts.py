"""Puts off Ctrl-C while process-wide state is half changed. A second Ctrl-C is not put off."""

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
        self.is_holding = False
        self._has_signal = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._has_signal = self.is_holding and not self._has_signal
        if not self._has_signal:
            self.handler(number, frame)

    def hold(self, holding: bool) -> None:
        self.is_holding = holding
        if self._has_signal and not holding:
            self(signal.SIGINT, None)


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
def held() -> Iterator[None]:
    handler = _handler()
    if not callable(handler):
        yield
        return
    holder = handler if isinstance(handler, _Holder) else _Holder(handler)
    was_holding = holder.is_holding
    try:
        holder.hold(True)
        _set_handler(holder)
        yield
    finally:
        if _handler() is holder:
            _set_handler(handler)
        holder.hold(was_holding)


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """For the part of a held block that may take long."""
    holder = _handler()
    if not isinstance(holder, _Holder):
        yield
        return
    was_holding = holder.is_holding
    try:
        holder.hold(False)
        yield
    finally:
        holder.hold(was_holding)
