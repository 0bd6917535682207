"""Decides what to do when the Python state that a function's entries have read has changed.

An entry whose state has changed is stale. It is kept in case the state changes back, as a module's
`training` does. A number that has changed becomes a variable of the next plan.
"""

import time
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch

from .. import _native
from .._errors import Reason
from ..plan.state import Read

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
    "it reads {}, which keeps changing; pass it as an argument, or keep a changing number in a "
    "variable, attribute or item of its own"
)

Stale = dict["LoadedEntry", list[Read]]


class StateChanges:
    """What has changed for one host function since its cache was last cleared."""

    def __init__(self) -> None:
        # The identities of the places whose numbers have changed.
        self.varying: set[Hashable] = set()
        self._latest: tuple[Any, ...] = ()
        self._latest_at = float("-inf")
        self._quick_changes = 0
        self._calls_since_change = 0

    def entries_to_drop(self, stale: Stale) -> list["LoadedEntry"]:
        """Notes which numbers vary, and returns the stale entries that are not worth keeping."""
        useless = []
        for loaded, reads in stale.items():
            numbers = list(filter(_is_changed_number, reads))
            self.varying.update(read.place.identity for read in numbers)
            is_superseded = len(numbers) == len(reads) and not any(r.is_variable for r in reads)
            # An entry keeps the old value alive, and that may be a whole model.
            is_costly = any(
                issubclass(type(r.value), torch.Tensor | torch.nn.Module) for r in reads
            )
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


def _is_changed_number(read: Read) -> bool:
    is_number = type(read.value) in (int, float) and not read.is_written
    return is_number and type(read.place.fetch()) is type(read.value)
