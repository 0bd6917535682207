"""Silences a trace's warnings and logs, and no other thread's.

The real run has already shown the function's warnings. An error that torch logs during a trace
only means that a less general plan is tried, and the call still succeeds.
"""

import contextlib
import logging
import re
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from .. import _compat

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
_IGNORE: Any = ("ignore", _messages, Warning, None, 0)

for _name in _compat.LOGGERS_OF_SYMBOLIC_ERRORS:
    logging.getLogger(_name).addFilter(_messages)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    # `warnings.catch_warnings` would replace every thread's filters, and restore stale ones.
    filters: Any = warnings.filters
    previous = _messages.match
    try:
        filters.insert(0, _IGNORE)
        _messages.match = _ANYTHING
        yield
    finally:
        _messages.match = previous
        with contextlib.suppress(ValueError):  # The function may have reset the filters.
            filters.remove(_IGNORE)
