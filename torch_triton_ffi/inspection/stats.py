"""`tff.stats` and `tff.reset`."""

import dataclasses
from collections.abc import Iterator, Mapping

from ..direct.function import NativeFunction
from ..direct.jit import direct_kernel_of
from ..kernel import hooks
from .functions import resolve


@dataclasses.dataclass(frozen=True, eq=False)
class Stats(Mapping[str, int]):
    """A function's counters since it was defined or reset, as attributes or by name."""

    native_calls: int
    python_calls: int
    traces: int
    compiles: int

    def __getitem__(self, name: str) -> int:
        return int(vars(self)[name])

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


def stats(fn: object) -> Stats:
    """How often `fn` ran natively, ran as Python, was traced, and made Triton compile.

    Each run of its backward counts too.
    """
    direct = fn if isinstance(fn, NativeFunction) else direct_kernel_of(fn)
    counts = [direct.counts()] if direct else [h.counts() for h in resolve("stats", fn)._handlers]
    return Stats(*(sum(c[field.name] for c in counts) for field in dataclasses.fields(Stats)))


def reset() -> None:
    """Forgets every plan that can be traced again, and zeroes the counters. Kernels are kept."""
    hooks.reset_all()
