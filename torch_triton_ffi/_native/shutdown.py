"""Ends the calls of daemon threads before the interpreter ends.

After that, torch frees every op, and Python ends a thread that asks for the GIL by unwinding its
stack, which aborts the process if C++ is on it.
"""

import threading
import time
from types import ModuleType

_LONGEST_WAIT_SECONDS = 5


def end_other_threads_calls(bridge: ModuleType) -> None:
    if threading.active_count() == 1:
        return
    exiting, ended = threading.current_thread(), set()

    def end_thread() -> None:
        if (thread := threading.current_thread()) is not exiting:
            ended.add(thread)
            raise SystemExit  # which a thread ends on without a word

    bridge.before_each_call(end_thread)
    deadline, quiet_turns = time.monotonic() + _LONGEST_WAIT_SECONDS, 0
    # A thread that has just left a call needs a turn, in which to make its next.
    while quiet_turns < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
        is_busy = bridge.calls_in_flight() > 0 or not ended.isdisjoint(threading.enumerate())
        quiet_turns = 0 if is_busy else quiet_turns + 1
