"""Makes `@triton.autotune` time its configs on the CPU.

The results are cached separately from the autotuner's own, which are for the GPU.
"""

import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ... import _compat

_SECONDS_PER_CONFIG = 0.02

_results: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _best_milliseconds(launch: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
    launch()  # the first launch compiles, so it is not timed
    times: list[float] = []
    while sum(times) < _SECONDS_PER_CONFIG:
        start = time.perf_counter()
        launch()
        times.append(time.perf_counter() - start)
    return [min(times) * 1000] * len(quantiles)


def cpu_autotuner(autotuner: Any) -> Any:
    """A copy of `autotuner` that uses the CPU's timer and the CPU's results."""
    return _compat.copy_autotuner(autotuner, _results.setdefault(autotuner, {}), _best_milliseconds)
