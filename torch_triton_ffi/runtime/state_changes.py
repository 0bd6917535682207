"""Decides what to do when the Python state that a function's entries have read has changed.

An entry whose state has changed is stale. It is kept in case the state changes back, as a module's
`training` does. A number that has changed becomes a variable of the next plan.
"""

import time
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from .. import _native
from .._errors import Reason
from ..kernel.arguments import holds_tensors
from ..plan.state import Read, snapshot

if TYPE_CHECKING:
    from ..plan.loaded import LoadedEntry

# When one key has this many stale entries, they are dropped.
MAX_STALE = 8
# After this many changes in a row, each within QUICK_SECONDS of the last, a new state is traced
# only once it has lasted for CALLS_TO_SETTLE calls.
QUICK_CHANGES_ON_TRUST = 16
QUICK_SECONDS = 2.0
CALLS_TO_SETTLE = 32

_KEEPS_CHANGING = (
    "it reads {}, which keeps changing; pass it as an argument, or keep one object there and "
    "change only plain ints and floats in it"
)

Stale = dict["LoadedEntry", list[Read]]


class StateChanges:
    """What has changed for one host function since its cache was last cleared."""

    def __init__(self) -> None:
        # The identities of the places for which `_can_vary` has held.
        self.varying: set[Hashable] = set()
        self._latest: tuple[Any, ...] = ()
        self._latest_at = float("-inf")
        self._quick_changes = 0
        self._calls_since_change = 0

    def entries_to_drop(self, stale: Stale) -> list["LoadedEntry"]:
        """Notes which places vary, and returns the stale entries that are not worth keeping."""
        useless = []
        for loaded, reads in stale.items():
            varying = list(filter(_can_vary, reads))
            self.varying.update(read.place.identity for read in varying)
            is_superseded = len(varying) == len(reads) and not any(r.is_variable for r in reads)
            # An entry keeps the old value alive, and that may be a whole model.
            is_costly = any(holds_tensors(read.value) for read in reads)
            if is_superseded or is_costly or len(stale) >= MAX_STALE:
                useless.append(loaded)
        return useless

    def why_not_to_trace(self, changed: list[Read]) -> Reason | None:
        """Counts a miss that `changed` has caused, and says if a trace would not pay."""
        values, now = tuple(read.place.fetch() for read in changed), time.monotonic()
        if _native.bridge().is_same_value(values, self._latest):
            self._calls_since_change += 1
        else:
            is_quick = now - self._latest_at < QUICK_SECONDS
            self._quick_changes = self._quick_changes + 1 if is_quick else 0
            self._latest, self._latest_at, self._calls_since_change = values, now, 1
        if (
            self._quick_changes < QUICK_CHANGES_ON_TRUST
            or self._calls_since_change >= CALLS_TO_SETTLE
        ):
            return None
        return changed[0].reason(_KEEPS_CHANGING)

    def note_trace(self) -> None:
        """The time that a trace has taken does not count as time between changes."""
        self._latest_at = time.monotonic()


def _can_vary(read: Read) -> bool:
    """Whether a number has become another, or an object has been replaced by an equal one."""
    old, new = read.value, read.place.fetch()
    if read.is_written or type(new) is not type(old):
        return False
    return type(old) in (int, float) or _native.bridge().is_same_value(snapshot(old), snapshot(new))
