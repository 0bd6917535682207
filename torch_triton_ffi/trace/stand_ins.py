"""The functions that a trace calls in place of some that the user's code names.

`math.sqrt(n)` and `len(x)` are written in C, and would ask a traced number for its exact value. No
mode can see `SomeFunction.apply` either. So state_watch.py replaces such a callee on the frame's
stack, just before the call. The user's function, its module and other threads are not affected.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat
from ..plan.expr import MATH_FUNCTIONS, as_float
from . import current
from .numbers import computed
from .symbols import Traced, hint_of
from .tensors import TracedTensor


def _computed_by(op: str, function: Callable[..., Any], *operands: Any, floats: bool) -> Any:
    """`function(*operands)`, as the plan's operation `op` on ints or on `floats`."""
    symbols = next(each.symbols for each in operands if isinstance(each, Traced))
    try:
        hint = function(*map(hint_of, operands))
    except (ArithmeticError, ValueError):
        hint = math.nan
    # The function may handle the error or the infinity, so the plan must serve only this value.
    if not math.isfinite(hint):
        return function(*map(symbols.pin, operands))
    with current.guarded():
        exprs = [symbols.lower(operand) for operand in operands]
        expr = symbols.apply(op, *(map(as_float, exprs) if floats else exprs))
        symbols.evaluated.append(expr)
        return computed(symbols, expr, hint)


def _math(name: str, number: Any) -> Any:
    return _computed_by(name, getattr(math, name), number, floats=True)


def _log(number: Any, *base: Any) -> Any:
    """Python divides the two natural logarithms too."""
    logs = [_math("log", n) if isinstance(n, Traced) else math.log(n) for n in (number, *base)]
    return logs[0] / logs[1] if base else logs[0]


def _round(number: Any) -> Any:
    is_float = isinstance(hint_of(number), float)
    return _computed_by("round", round, number, floats=True) if is_float else +number


def _float(number: Any) -> Any:
    return number.__sym_float__()


# Each function with its stand-in, and the numbers of arguments for which that is right.
_ON_NUMBERS: dict[Any, tuple[Callable[..., Any], tuple[int, ...]]] = {
    **{getattr(math, name): (functools.partial(_math, name), (1,)) for name in MATH_FUNCTIONS},
    math.log: (_log, (1, 2)),
    math.pow: (functools.partial(_computed_by, "fpow", math.pow, floats=True), (2,)),
    math.fabs: (functools.partial(_computed_by, "fabs", math.fabs, floats=True), (1,)),
    math.gcd: (functools.partial(_computed_by, "gcd", math.gcd, floats=False), (2,)),
    round: (_round, (1,)),
    int: (math.trunc, (1,)),
    float: (_float, (1,)),
}
_BY_ID = {id(function): found for function, found in _ON_NUMBERS.items()}


def _is_open_number(value: Any) -> bool:
    return issubclass(type(value), Traced) and not value.symbols.is_closed


def stand_in_for(callee: Any, args: list[Any]) -> Callable[..., Any] | None:
    """What to call in place of `callee(*args)`, or None. Keywords' values are among `args` too."""
    if found := _BY_ID.get(id(callee)):
        stand_in, counts = found
        are_numbers = all(_is_open_number(n) or type(n) in (int, float) for n in args)
        is_traced = are_numbers and len(args) in counts and any(map(_is_open_number, args))
        return stand_in if is_traced else None
    if callee is len and len(args) == 1 and type(args[0]) is TracedTensor:
        return _length
    if callee is torch.Size.numel and len(args) == 1:
        return math.prod
    if _compat.is_function_apply(callee):
        return functools.partial(current.apply_function, callee.__self__, callee)
    return None


def _length(tensor: torch.Tensor) -> Any:
    return tensor.shape[0] if tensor.dim() else len(tensor)
