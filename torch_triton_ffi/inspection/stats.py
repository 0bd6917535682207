"""`tff.stats` and `tff.reset`."""

import collections
import dataclasses
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, overload

from .. import _compat
from .._errors import Reason
from ..direct.function import NativeFunction
from ..direct.jit import direct_kernel_of
from ..direct.launch import DirectKernel, is_shared
from ..kernel import hooks
from ..launchers.define import Launcher, launchers
from ..library.op import Op, defined_ops
from ..runtime import arenas
from ..runtime.miss_handler import MissHandler
from .functions import resolve


@dataclasses.dataclass(frozen=True, eq=False)
class Stats(Mapping[str, int]):
    """A function's counters since it was defined or reset, as attributes or by name.

    Iteration gives the first four, because released programs unpack and compare those.
    """

    native_calls: int
    python_calls: int
    traces: int
    compiles: int
    # How many of the native calls have launched a CUDA graph.
    graph_calls: int = 0

    def __getitem__(self, name: str) -> int:
        return int(vars(self)[name])

    def __iter__(self) -> Iterator[str]:
        return iter(_ITERATED)

    def __len__(self) -> int:
        return len(_ITERATED)


class StatsTable(Mapping[str, Stats]):
    """Every function's counters by name. It prints as a table of those that have been used."""

    def __init__(self, rows: dict[str, Stats], reasons: dict[str, list[Reason]]) -> None:
        self._rows = rows
        self._reasons = reasons

    def __getitem__(self, name: str) -> Stats:
        return self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        used = {name: row for name, row in self._rows.items() if any(row.values())}
        width = max(map(len, ["function", *used]))
        lines = ["  ".join(["function".ljust(width), *_COUNTERS])]
        for name, row in used.items():
            cells = (f"{row[counter]:{len(counter)}}" for counter in _COUNTERS)
            lines.append("  ".join([name.ljust(width), *cells]))
        for name, reasons in self._reasons.items():
            lines += (f"\n{name} runs as Python: {reason}" for reason in reasons)
        return "\n".join(lines)


_COUNTERS = [field.name for field in dataclasses.fields(Stats)]
_ITERATED = _COUNTERS[:4]
# A patched model calls these private ops in place of the public ones that its report names. The
# fused MLP serves two of those, so nn/gated_mlp.py adds each that it has used.
COUNTED_UNDER: dict[str, set[str]] = {
    "tff::_model_rms_norm": {"tff::rms_norm"},
    "tff::_short_attention": {"tff::attention"},
    "tff::_gated_linear": set(),
}


def _handlers_of(function: Op | Launcher) -> list[MissHandler]:
    name = function._handler.name
    private = (resolve("stats", _compat.find_custom_op(other)) for other in _private_ops_of(name))
    return [handler for each in (function, *private) for handler in each._handlers]


def _private_ops_of(name: str) -> list[str]:
    return [private for private, public in COUNTED_UNDER.items() if name in public]


def _total(counted: Iterable[MissHandler | DirectKernel | NativeFunction]) -> Stats:
    counts = [each.counts() for each in counted]
    return Stats(*(sum(count[name] for count in counts) for name in _COUNTERS))


def _table() -> StatsTable:
    planned: list[Op | Launcher] = [*hooks.list_of(defined_ops), *hooks.list_of(launchers)]
    # Each function is given by its serial number, its name and what counts its calls.
    functions: list[tuple[int, str, list[Any]]] = [
        (function._handler.counters.serial, function._handler.name, _handlers_of(function))
        for function in planned
        if not function._handler.name.startswith("tff::_")
    ]
    for direct in hooks.list_of(hooks.caches):
        if isinstance(direct, NativeFunction):
            functions.append((direct.counters.serial, direct.__name__, [direct]))
        elif isinstance(direct, DirectKernel) and not is_shared(direct):
            functions.append(
                (direct.counters.serial, direct.name.removeprefix("kernel "), [direct])
            )
    rows, reasons, times_seen = {}, {}, collections.Counter[str]()
    for _, name, counted in sorted(functions, key=operator.itemgetter(0)):
        times_seen[name] += 1
        unique = name if times_seen[name] == 1 else f"{name} ({times_seen[name]})"
        rows[unique] = _total(counted)
        handlers = (each for each in counted if isinstance(each, MissHandler))
        reasons[unique] = list({reason: None for h in handlers for reason in h.fallback_reasons})
    return StatsTable(rows, reasons)


@overload
def stats(fn: None = None) -> StatsTable: ...  # type: ignore[overload-overlap]
@overload
def stats(fn: object) -> Stats: ...
def stats(fn: object = None) -> Stats | StatsTable:
    """How often `fn` ran natively, ran as Python, was traced, compiled, and used a CUDA graph.

    Each run of its backward counts too. With no argument, this gives every function's counters by
    name, which print as a table with the reasons for fall-backs.
    """
    if fn is None:
        return _table()
    direct = fn if isinstance(fn, NativeFunction) else direct_kernel_of(fn)
    return _total([direct] if direct else _handlers_of(resolve("stats", fn)))


def reset() -> None:
    """Forgets every plan that can be traced again, frees every graph, and zeroes the counters.

    Compiled kernels are kept.
    """
    hooks.reset_all()
    arenas.free_graphs_and_arenas()
    COUNTED_UNDER["tff::_gated_linear"].clear()
