"""Stops daemon threads from being inside our C++ when the interpreter shuts down.

At shutdown torch frees every op. Python also kills any thread that asks for the GIL by unwinding
its stack, which aborts the process if that stack has C++ frames.
"""

import threading
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .api import Bridge

_LONGEST_WAIT_SECONDS = 5


def end_other_threads_calls(bridge: "Bridge") -> None:
    """Makes other threads exit at their next native call, and waits for the calls in progress."""
    if threading.active_count() == 1:
        return
    exiting, ended = threading.current_thread(), set()

    def end_thread() -> None:
        if (thread := threading.current_thread()) is not exiting:
            ended.add(thread)
            raise SystemExit  # this ends a thread without printing a traceback

    bridge.before_each_call(end_thread)
    deadline, idle_polls = time.monotonic() + _LONGEST_WAIT_SECONDS, 0
    # Wait for two idle polls in a row. A thread that has just left one call needs time to reach its
    # next, where it exits.
    while idle_polls < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
        is_busy = bridge.calls_in_flight() > 0 or not ended.isdisjoint(threading.enumerate())
        idle_polls = 0 if is_busy else idle_polls + 1
