"""Finds the guards that say nothing new, so that `tff.explain` can leave them out.

This only affects what is printed. A plan still checks every guard.
"""

import itertools
import math
from collections.abc import Sequence

from .expr import Expr, operands_first

# The lowest and the highest value that an integer can have.
Range = tuple[float, float]
_ANY: Range = (-math.inf, math.inf)


def informative_guards(guards: Sequence[Expr]) -> list[Expr]:
    """`guards`, without those that follow from the bounds which others put on single inputs."""
    bounds: dict[str, Range] = {}
    tightest: dict[tuple[str, int], Expr] = {}
    for guard in guards:
        if stated := _bound_in(guard):
            name, (low, high) = stated
            old_low, old_high = bounds.get(name, _ANY)
            bounds[name] = max(low, old_low), min(high, old_high)
            for side, is_tighter in enumerate((low > old_low, high < old_high)):
                if is_tighter:
                    tightest[name, side] = guard
    ranges: dict[Expr, Range] = {}
    kept = set(tightest.values())
    return [guard for guard in guards if guard in kept or not _is_implied(guard, bounds, ranges)]


def _bound_in(guard: Expr) -> tuple[str, Range] | None:
    """The input that `guard` compares with a constant, and the range that this allows."""
    if guard.op not in ("le", "lt", "eq") or any(side.type is not int for side in guard.operands):
        return None
    (left, right), gap = guard.operands, guard.op == "lt"
    if (left.op, right.op) == ("input", "const"):
        return left.name, (right.value if guard.op == "eq" else -math.inf, right.value - gap)
    if (left.op, right.op) == ("const", "input"):
        return right.name, (left.value + gap, left.value if guard.op == "eq" else math.inf)
    return None


def _is_implied(guard: Expr, bounds: dict[str, Range], ranges: dict[Expr, Range]) -> bool:
    if guard.op not in ("le", "lt", "eq", "ne"):
        return False
    left, right = guard.operands
    if guard.op == "eq" and left.op == right.op == "const":
        return True
    for expr in operands_first(guard, done=ranges):
        ranges[expr] = _range_of(expr, [ranges[operand] for operand in expr.operands], bounds)
    (left_low, left_high), (right_low, right_high) = ranges[left], ranges[right]
    return {
        "le": left_high <= right_low,
        "lt": left_high < right_low,
        "eq": left_low == left_high == right_low == right_high,
        "ne": left_high < right_low or right_high < left_low,
    }[guard.op]


def _range_of(expr: Expr, operands: list[Range], bounds: dict[str, Range]) -> Range:
    if expr.type is not int:
        return _ANY
    match expr.op, operands:
        case "const", []:
            return expr.value, expr.value
        case "input", []:
            return bounds.get(expr.name, _ANY)
        case "add", [(a, b), (c, d)]:
            return a + c, b + d
        case "sub", [(a, b), (c, d)]:
            return a - d, b - c
        case "mul", [left, right]:
            products = [x * y if x and y else 0 for x, y in itertools.product(left, right)]
            return min(products), max(products)
        case "floordiv", [(a, b), (c, d)] if a >= 0 and c > 0:
            return (0 if d == math.inf else a // d), (b if b == math.inf else b // c)
        case "min", [(a, b), (c, d)]:
            return min(a, c), min(b, d)
        case "max", [(a, b), (c, d)]:
            return max(a, c), max(b, d)
        case "next_power_of_2", [(a, b)]:
            return max(a, 0), b if b == math.inf else 1 << max(int(b) - 1, 0).bit_length()
    return _ANY
