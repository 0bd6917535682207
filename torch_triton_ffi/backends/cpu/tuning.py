"""Has `@triton.autotune` time its configs on the CPU, and keep those results apart."""

import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ... import _compat

_SECONDS_PER_CONFIG = 0.02

_results: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _best_milliseconds(launch: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
    launch()  # compiles
    times: list[float] = []
    while sum(times) < _SECONDS_PER_CONFIG:
        start = time.perf_counter()
        launch()
        times.append(time.perf_counter() - start)
    return [min(times) * 1000] * len(quantiles)


def cpu_autotuner(autotuner: Any) -> Any:
    return _compat.copy_autotuner(autotuner, _results.setdefault(autotuner, {}), _best_milliseconds)
