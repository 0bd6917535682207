"""The counts behind `tff.stats`."""

import collections
import itertools
from typing import Literal

from .._fork import ForkSafeLock

CounterName = Literal["native_calls", "python_calls", "traces", "compiles"]
_serials = itertools.count()


class Counters:
    """What Python has counted for one host function, kernel or native function.

    This object is also its owner's `on_compile` callback: calling it counts a compile. A host
    function gives `op_name`, which tells `tff.frozen` whose compile that is. Plans hold this object
    in C++, where the garbage collector cannot see, so it must not refer to anything that refers to
    those plans.
    """

    def __init__(self, op_name: str | None = None) -> None:
        self.op_name = op_name
        # It orders functions by when they were defined.
        self.serial = next(_serials)
        self._lock = ForkSafeLock()
        self._counts: collections.Counter[str] = collections.Counter()

    def count(self, name: CounterName) -> None:
        with self._lock:
            self._counts[name] += 1

    def __call__(self) -> None:
        self.count("compiles")

    def read(self, counted_natively: dict[str, int]) -> collections.Counter[str]:
        """These counts added to those that C++ keeps."""
        with self._lock:
            counts = self._counts.copy()
        counts.update(counted_natively)
        return counts

    def restart(self, counted_natively: dict[str, int]) -> None:
        """Makes `read` start from zero again, although the counts in C++ never go back."""
        with self._lock:
            self._counts.clear()
            self._counts.subtract(counted_natively)
