"""Silences a trace's warnings and logs, and no other thread's.

The real run has already shown the function's warnings. An error that torch logs during a trace
only means that a less general plan is tried, and the call still succeeds.
"""

import contextlib
import logging
import re
import threading
from collections.abc import Iterator
from typing import Any

from .._patches import in_python, in_torch

_ANYTHING = re.compile("").match
_NOTHING = re.compile("(?!)").match


class _ThisThreadsMessages(threading.local):
    """Acts as the regex of a warning filter, and as a log filter, on tracing threads only.

    `match` runs no Python, so threads cannot switch while one of them is reading the filters.
    """

    match: Any = _NOTHING

    def filter(self, record: logging.LogRecord) -> bool:
        return self.match is _NOTHING or record.levelno < logging.WARNING


_messages = _ThisThreadsMessages()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silences this thread for the block."""
    in_torch.log_filter.install(_messages)
    previous = _messages.match
    # Each block adds an entry of its own, so that it precedes any filter added since the last one.
    with in_python.warning_filter.applied(("ignore", _messages, Warning, None, 0)):
        try:
            _messages.match = _ANYTHING
            yield
        finally:
            _messages.match = previous
