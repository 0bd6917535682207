"""Asks Python to report each instruction of chosen frames, on the tracing thread only.

Before Python 3.12 the thread's trace function does so: see csrc/torch/python/call_watch.cc. From
3.12 on that would slow down all code on all threads, so `sys.monitoring` is switched on for just
the code objects of those frames.
"""

import contextlib
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType

from .._patches import in_python

Listener = Callable[[FrameType, int], None]


class _Thread(threading.local):
    listener: Listener | None = None


_thread = _Thread()


def _on_instruction(code: CodeType, offset: int) -> None:
    if _thread.listener:
        _thread.listener(sys._getframe(1), offset)


class InstructionEvents(contextlib.ExitStack):
    """While this context is open, `listener(frame, offset)` hears of the frames given to `add`."""

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener = listener
        self._codes: dict[int, CodeType] = {}

    def __enter__(self) -> "InstructionEvents":
        self.callback(setattr, _thread, "listener", _thread.listener)
        _thread.listener = self._listener
        if sys.version_info >= (3, 12):
            self.enter_context(in_python.monitoring_tool.applied(_on_instruction))
        return self

    def from_trace_function(self, frame: FrameType) -> None:
        self._listener(frame, frame.f_lasti)

    def add(self, frame: FrameType) -> None:
        if sys.version_info < (3, 12):
            frame.f_trace_opcodes = True
        elif id(frame.f_code) not in self._codes:
            self._codes[id(frame.f_code)] = frame.f_code
            self.enter_context(in_python.instruction_events.applied(frame.f_code))
