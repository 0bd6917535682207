"""The arithmetic that a trace leaves to sympy.

See Note [Arithmetic stays out of sympy] in numbers.py.
"""

from typing import Any

import sympy
import torch

from .. import _compat
from .symbols import Traced, hint_of

# Sympy's time for each operation grows with its operands, which would make a long sum quadratic.
_MOST_NODES = 16


def operands_of(left: Any, right: Any) -> tuple[Any, Any] | None:
    """Both numbers as ints or torch's own SymInts, or None unless both are small polynomials."""
    pair = _as_polynomial(left), _as_polynomial(right)
    return None if pair[0] is None or pair[1] is None else pair


def _as_polynomial(number: Any) -> Any:
    if isinstance(number, Traced):
        number = number.source
    if type(number) is int:
        return number
    if type(number) is not torch.SymInt:
        return None
    for count, node in enumerate(sympy.preorder_traversal(_compat.sympy_of(number))):
        is_power = node.is_Pow and node.exp.is_Integer and node.exp > 0
        is_allowed = node.is_Symbol or node.is_Integer or node.is_Add or node.is_Mul or is_power
        if not is_allowed or count == _MOST_NODES:
            return None
    return number


def exact_quotient(dividend: Any, divisor: Any) -> Any:
    """The quotient if the divisor is a factor of every term, as in `rows * width // width`."""
    top, bottom = (
        sympy.Integer(n) if type(n) is int else _compat.sympy_of(n) for n in (dividend, divisor)
    )
    quotient = sympy.Add(*(term / bottom for term in sympy.Add.make_args(top)))
    for node in sympy.preorder_traversal(quotient):
        if (node.is_Rational and not node.is_Integer) or (node.is_Pow and node.exp < 0):
            return None
    shape_env = _compat.shape_env_of(divisor if type(dividend) is int else dividend)
    return shape_env.create_symintnode(quotient, hint=hint_of(dividend) // hint_of(divisor))
