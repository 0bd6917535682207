"""`tff.disabled`, TFF_DISABLE=1 and TFF_CHECK=1, which send every call through Python.

While either switch is on, C++ reports each call as DIVERTED, and the miss handler serves it.
"""

import contextlib
import os
from collections.abc import Callable, Iterator

from ._fork import ForkSafeLock


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


is_checking = _is_set("TFF_CHECK")
# The environment variable counts as a block that never ends.
_open_blocks = int(_is_set("TFF_DISABLE"))
# This is a plain global, so that Dynamo guards on it in the modules that read it.
is_disabled = _open_blocks > 0
_lock = ForkSafeLock()
_tell_bridge: Callable[[bool, bool], None] = lambda is_disabled, is_checking: None  # noqa: E731


def connect(set_switches: Callable[[bool, bool], None]) -> None:
    """Keeps C++ informed through `set_switches`, once the native libraries are loaded."""
    global _tell_bridge
    _tell_bridge = set_switches
    _count_blocks(0)


def _count_blocks(change: int) -> None:
    global _open_blocks, is_disabled
    with _lock:
        _open_blocks += change
        is_disabled = _open_blocks > 0
        _tell_bridge(is_disabled, is_checking)


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """Runs every op, launcher and kernel as its own Python, and patched models as stock.

    It holds on every thread for as long as the block is open, so it covers backward passes too.
    Plans are kept, and serve again afterwards.
    """
    _count_blocks(1)
    try:
        yield
    finally:
        _count_blocks(-1)
