"""A cache entry, which says for which calls a plan is right."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .._errors import Line, Reason
from .expr import Expr
from .state import Read
from .steps import Plan


@dataclass(frozen=True)
class CacheEntry:
    """A set of calls, and what to do for them: run `plan`, or if that is None, run Python.

    An entry is filed under the key of its calls, which covers dtypes, ranks, constants and global
    settings. Among the calls with that key, it selects those on which all of its guards hold.
    """

    # How many sizes, strides, offsets and numbers such a call has.
    input_count: int
    guards: tuple[Expr, ...] = ()
    plan: Plan | None = None
    # Whether the guards fix every size, because the function could not be traced symbolically.
    is_exact: bool = False
    # Why there is no plan, or why the plan is only exact.
    reason: Reason | None = None
    # Expressions that no step uses, but on which Python would raise, as for a division by zero.
    # A call on which one of them fails does not select this entry.
    evaluated: tuple[Expr, ...] = ()
    # The configs that the autotuners chose, and the numbers that they chose them by. See Note
    # [Tuned plans] in loaded.py.
    choices: tuple[Any, ...] = ()
    tuning_key: tuple[Expr, ...] = ()
    # The Python state that the function read. The entry selects no call while that differs.
    reads: tuple[Read, ...] = ()
    # The guards that two sizes are equal which the trace added only to be quicker.
    coincidences: frozenset[Expr] = frozenset()
    # The line of the user's code behind each guard, where that is known.
    guard_lines: Mapping[Expr, Line] = field(default_factory=dict)

    @property
    def why_not_storable(self) -> Reason | str | None:
        """Why a bundle cannot hold this entry, if it cannot."""
        return self.plan.provenance.why_not_storable if self.plan else self.reason
