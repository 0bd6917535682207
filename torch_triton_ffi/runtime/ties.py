"""Finds the line that ties a function's plans to one value, so that each new value is traced."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from .._errors import Reason, is_own_file
from ..plan.expr import Expr, operands_first
from ..plan.printing import format_expr

if TYPE_CHECKING:
    from ..plan.loaded import LoadedEntry

# From this trace of one key on, a tie is reported.
TRACES_BEFORE_WARNING = 3

_READS_STATE = (
    "it reads {}, which has changed again; pass it as an argument, or change it less often"
)
_NEEDS_VALUE = (
    "this line needs the exact value of `{}`, as range() and a dict's key do; use "
    "only operators on that number, or pass it to the kernel"
)


def tie_of(loaded: "LoadedEntry", registers: Sequence[int]) -> Reason | None:
    """Why `loaded` does not serve a call, if that is because it serves only one value."""
    if changed := loaded.state.changed_reads():
        reason = changed[0].reason(_READS_STATE)
    else:
        _, guard = loaded.failing_guard(registers)
        number = guard and _fixed_number(guard)
        if not (guard and number):
            return None
        line = loaded.entry.guard_lines.get(guard)
        reason = Reason.on_line(_NEEDS_VALUE.format(format_expr(number)), line)
    # A user can do nothing about a line of a built-in op.
    return reason if reason.file and not is_own_file(reason.file) else None


def _fixed_number(guard: Expr) -> Expr | None:
    """The number that `guard` holds to one of many possible values, if it is such a guard."""
    if guard.op != "eq":
        return None
    constant, number = sorted(guard.operands, key=lambda side: side.op != "const")
    # A remainder or a block size takes only a few values.
    has_few_values = any(expr.op in ("mod", "next_power_of_2") for expr in operands_first(number))
    return number if constant.op == "const" and not has_few_values else None
