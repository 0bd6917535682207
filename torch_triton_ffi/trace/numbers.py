"""The ints, floats and bools that a host function computes with during a trace.

Note [Arithmetic stays out of sympy]

Torch represents a symbolic number as a sympy expression, and decides comparisons from what sympy
and its own value ranges know. Those facts do not all hold for Python's numbers: sympy reorders
float arithmetic, cancels divisions that Python would raise on, and takes `a & ~3` to be
non-negative. Its time also doubles with each nested division.

So a traced number records each operation as a plan expression, in the written order, and a
comparison that is used as a condition becomes a guard. The one exception is a small polynomial of
sizes and integer arguments, such as `2 * rows + 1`. Sympy's algebra is exact for those, and torch
needs to see them to know which shapes are equal. Any other number reaches torch as a fresh symbol,
about which torch knows nothing that it has not guarded.

The classes derive from torch's, so torch accepts them, and no class of torch's is patched.
"""

import contextlib
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat
from .._errors import is_called_by_user
from ..plan.expr import Expr, as_float
from . import current, polynomials
from .symbols import SYMBOLIC, Operation, Symbols, Traced, hint_of

_UNHASHABLE = "unhashable type: SymInt"
_NUMBERS = (int, float, Traced, *SYMBOLIC)
# How deeply sums and products may nest and still be shown to torch. See `Traced.operation`.
_DEEPEST_PARTS = 3
_POLYNOMIAL = ("add", "sub", "mul")
_DIVISIONS = ("floordiv", "mod")
_SHIFTS = ("lshift", "rshift")
_BITWISE = ("and", "or", "xor")
_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv", "pow": "fpow"}
_MIRRORED = {"gt": "lt", "ge": "le"}
_COMPARISONS = ("eq", "ne", "lt", "le", *_MIRRORED)
# The shifts with which triton.next_power_of_2 fills the bits below the highest, last first.
_FILLING_SHIFTS = (32, 16, 8, 4, 2, 1)


class _TracedNumber(Traced):
    """The base of the traced int, float and bool. The end of this file adds binary operators."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` and `match` consult this, so that the user's code sees an int as an int."""
        return type(self.traced_value) if is_called_by_user(sys._getframe(1)) else type(self)

    def __getattr__(self, name: str) -> Any:
        # If a plain number has the attribute, the trace must fail even if `hasattr` hides this.
        misleads = hasattr(self.traced_value, name) and is_called_by_user(sys._getframe(1))
        with current.guarded() if misleads else contextlib.nullcontext():
            kind = type(self.traced_value).__name__
            raise AttributeError(f"a symbolic {kind} has no attribute '{name}'")

    def __format__(self, spec: str) -> str:
        return self._as_text(spec, sys._getframe(1))

    def __repr__(self) -> str:
        return self._as_text("", sys._getframe(1))

    def _as_text(self, spec: str, caller: Any) -> str:
        """Formatting pins the number, except when torch prints it for its own logs."""
        if is_called_by_user(caller):
            return format(_pin(self), spec)
        return f"<traced {self.traced_value}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.traced_value), (_pin(self),)

    def __copy__(self) -> "_TracedNumber":
        return self

    def __deepcopy__(self, memo: Any) -> "_TracedNumber":
        return self

    def __bool__(self) -> bool:
        return bool(_binary("ne", self, 0))

    def __int__(self) -> int:
        return int(_pin(self.__trunc__()))

    def __float__(self) -> float:
        return float(_pin(self))

    def __round__(self, digits: Any = None) -> Any:
        return round(_pin(self), digits)

    def __trunc__(self) -> Any:
        return _whole(self, "trunc", math.trunc)

    def __floor__(self) -> Any:
        return _whole(self, "floor", math.floor)

    def __ceil__(self) -> Any:
        return _whole(self, "ceil", math.ceil)

    def __pos__(self) -> Any:
        return self if _is_float(self) else _binary("add", self, 0)

    def __neg__(self) -> Any:
        return _unary(self, "fneg", operator.neg) if _is_float(self) else _binary("sub", 0, self)

    def __abs__(self) -> Any:
        return _unary(self, "fabs", abs) if _is_float(self) else _binary("max", +self, -self)

    def __invert__(self) -> Any:
        return ~self.traced_value if _is_float(self) else _binary("sub", -1, self)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __pow__(self, exponent: Any, modulus: Any = None) -> Any:
        if modulus is None:
            return _binary("pow", self, exponent)
        return pow(_pin(self), _pin(exponent), _pin(modulus))

    def __hash__(self) -> int:
        return hash(_pin(self))

    def __sym_float__(self) -> Any:
        return self if _is_float(self) else _unary(self, "float", float)

    def __sym_max__(self, other: Any) -> Any:
        return _binary("max", self, other)

    def __sym_min__(self, other: Any) -> Any:
        return _binary("min", self, other)


class TracedInt(_TracedNumber, torch.SymInt):  # type: ignore[misc, override]
    """The int that a host function sees during a trace. Using its value adds a guard."""

    def __index__(self) -> int:
        return int(_pin(self))

    def bit_length(self) -> Any:
        return _unary(self, "bit_length", int.bit_length)

    def __hash__(self) -> int:
        """A hashable symbol would end up in the user's caches, so the trace starts again."""
        if not is_called_by_user(sys._getframe(1)):
            raise TypeError(_UNHASHABLE)
        self.symbols.note_hashed(self)
        with current.guarded():
            raise TypeError(_UNHASHABLE)


class TracedFloat(_TracedNumber, torch.SymFloat):  # type: ignore[misc, override]
    """The float that a host function sees during a trace. Using its value adds a guard."""

    def is_integer(self) -> bool:
        return bool(_pin(self).is_integer())

    def hex(self) -> str:
        return str(_pin(self).hex())


class TracedBool(_TracedNumber, torch.SymBool):  # type: ignore[misc, override]
    """The bool that a host function sees during a trace. Using its value adds a guard."""

    def __bool__(self) -> bool:
        return bool(_pin(self))

    def __index__(self) -> int:
        return int(_pin(self))

    def __sym_not__(self) -> Any:
        return _binary("eq", self, False)

    def __sym_ite__(self, then: Any, otherwise: Any) -> Any:
        if self.symbols.is_closed or type(hint_of(then)) is not type(hint_of(otherwise)):
            return then if self else otherwise
        choice = self.symbols.apply("select", self, then, otherwise)
        return computed(self.symbols, choice, hint_of(then if self.traced_value else otherwise))


class _KeptNumber(_TracedNumber):
    """The class that a traced number takes on if the function keeps it after the trace has ended.

    The class does not derive from SymInt or SymFloat, because torch would compute garbage from one.
    """

    def __index__(self) -> int:
        return operator.index(self.traced_value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.traced_value, name)


def close(symbols: Symbols) -> None:
    """Ends a trace. The numbers that outlive it act as their traced values."""
    symbols.is_closed = True
    for reference in symbols.numbers:
        if (number := reference()) is not None:
            vars(object)["__class__"].__set__(number, _KeptNumber)


_CLASSES = {int: TracedInt, float: TracedFloat, bool: TracedBool}


def computed(symbols: Symbols, expr: Expr, hint: Any) -> Any:
    """The number that the host function gets for `expr`, whose value in this call is `hint`."""
    if symbols.keeps_constant(expr, hint):
        return hint
    return _handed_out(_CLASSES[type(hint)](symbols, hint, expr))


def traced(symbols: Symbols, value: Any) -> Any:
    """`value`, with a traced number for each of torch's symbolic numbers in it."""
    if type(value) in (tuple, list, torch.Size):
        items = [traced(symbols, item) for item in value]
        return value if all(map(operator.is_, items, value)) else type(value)(items)
    if type(value) not in SYMBOLIC or not symbols.owns(value):
        return value
    hint = hint_of(value)
    if _compat.sympy_of(value).free_symbols:
        return _handed_out(_CLASSES[type(hint)](symbols, hint, value))
    return hint


def _handed_out(number: Traced) -> Any:
    """What the host function gets for `number`: a bool may have to be a plain, guarded one."""
    if type(number) is TracedBool:
        if number.symbols.decides_bools:
            return bool(number)
        number.symbols.has_undecided_bools = True
    return number


def _pin(value: Any) -> Any:
    return value.symbols.pin(value) if isinstance(value, Traced) else value


def _is_float(value: Any) -> bool:
    return isinstance(hint_of(value), float)


def _unary(number: Traced, op: str, compute: Callable[[Any], Any]) -> Any:
    symbols = number.symbols
    if symbols.is_closed:
        return compute(number.traced_value)
    expr = symbols.apply(op, number)
    symbols.evaluated.append(expr)
    return computed(symbols, expr, compute(number.traced_value))


def _whole(number: Traced, op: str, compute: Callable[[Any], Any]) -> Any:
    """Rounds a float with `op`. An int stays as it is, and a bool becomes an int."""
    return _unary(number, op, compute) if _is_float(number) else _binary("add", number, 0)


def _python_operator(name: str) -> Callable[[Any, Any], Any]:
    extremes: dict[str, Any] = {"min": torch.sym_min, "max": torch.sym_max}
    return extremes.get(name) or getattr(operator, f"__{name}__")  # type: ignore[no-any-return]


def _binary(name: str, *operands: Any) -> Any:
    """Applies the operator `name`, such as "add", and records it as a plan expression.

    If plans lack the operation, both operands are pinned and the result is a plain number.
    """
    left, right = (n.traced_value if type(n) is _KeptNumber else n for n in operands)
    compute = _python_operator(name)
    symbols = next((n.symbols for n in (left, right) if isinstance(n, Traced)), None)
    if symbols is None:
        return compute(left, right)
    if not all(isinstance(operand, _NUMBERS) for operand in operands):
        return NotImplemented
    try:
        with _compat.no_torch_function():
            hint = compute(hint_of(left), hint_of(right))
    except (ArithmeticError, ValueError):
        # The function may catch the error, so the plan must serve only calls that raise it too.
        if not (name in (*_DIVISIONS, "truediv") and right == 0):
            symbols.pin(left)
            symbols.pin(right)
        raise
    with current.guarded():
        if name in _COMPARISONS:
            return _compare(symbols, name, left, right, hint)
        if name == "pow" and not (_is_float(left) or _is_float(right)):
            bool(right < 0)  # A guard, because the exponent's sign decides the result's type.
        if isinstance(hint, int):
            return _integer_result(symbols, name, left, right, hint)
        if name in _FLOAT_OPS and isinstance(hint, float):
            floats = (as_float(symbols.lower(operand)) for operand in (left, right))
            symbols.evaluated.append(expr := symbols.apply(_FLOAT_OPS[name], *floats))
            return computed(symbols, expr, hint)
        symbols.pin(left)
        symbols.pin(right)
        return hint


def _compare(symbols: Symbols, name: str, left: Any, right: Any, hint: bool) -> Any:
    """Comparing ints gives a traced bool. Comparing floats gives a plain bool and adds a guard."""
    if pair := polynomials.operands_of(left, right):
        return traced(symbols, _python_operator(name)(*pair))
    if name in _MIRRORED:
        name, left, right = _MIRRORED[name], right, left
    if not (_is_float(left) or _is_float(right)):
        return computed(symbols, symbols.apply(name, left, right), hint)
    floats = (as_float(symbols.lower(operand)) for operand in (left, right))
    test = symbols.apply("feq" if name == "ne" else f"f{name}", *floats)
    symbols.require(test if hint != (name == "ne") else symbols.apply("not", test))
    return hint


def _integer_result(symbols: Symbols, name: str, left: Any, right: Any, hint: int) -> Any:
    if name in _DIVISIONS:
        bool(right == 0)  # A guard, because Python raises even if the result is never used.
    if pair := polynomials.operands_of(left, right):
        if name in _POLYNOMIAL:
            return traced(symbols, _python_operator(name)(*pair))
        if name in _DIVISIONS and (quotient := polynomials.exact_quotient(*pair)) is not None:
            return traced(symbols, quotient) if name == "floordiv" else 0
    for constant, other in ((right, left), (left, right)):
        is_identity = type(constant) is int and (name, constant) in (("add", 0), ("mul", 1))
        if is_identity and type(other) is TracedInt:
            return other
        if name == "mul" and type(constant) is int and constant == 0:
            return 0
    if name in _SHIFTS:
        return computed(symbols, _shift(symbols, name, left, right), hint)
    expr = symbols.apply(name, left, right)
    if rounded := _rounded_up_by(symbols, expr):
        return computed(symbols, symbols.apply("next_power_of_2", rounded), hint)
    result = computed(symbols, expr, hint)
    depth = 1 + max(n.depth if isinstance(n, Traced) else 0 for n in (left, right))
    are_ints = type(hint_of(left)) is type(hint_of(right)) is int
    if name in _POLYNOMIAL and are_ints and isinstance(result, Traced) and depth <= _DEEPEST_PARTS:
        result.operation, result.depth = Operation(_python_operator(name), left, right), depth
    return result


def _shift(symbols: Symbols, name: str, value: Any, bits: Any) -> Expr:
    bool(bits < 0)  # A guard, because Python raises even if the result is never used.
    if name == "rshift" and bits > 62:  # Only the sign is left, and 2 ** 63 fits no register.
        return symbols.apply("select", symbols.apply("lt", value, 0), -1, 0)
    factor = symbols.apply("pow", 2, bits) if isinstance(bits, SYMBOLIC) else 2**bits
    return symbols.apply("mul" if name == "lshift" else "floordiv", value, factor)


def _rounded_up_by(symbols: Symbols, expr: Expr) -> Expr | None:
    """Returns `n` if `expr` is the arithmetic of `triton.next_power_of_2(n)`, and otherwise None.

    Triton subtracts 1, sets every bit below the highest, and adds 1. A plan has one instruction for
    all that, which is quicker and easier to read than the fourteen operations.
    """
    if expr.op != "add" or not expr.operands[1].is_constant(1):
        return None
    filled = expr.operands[0]
    for bits in _FILLING_SHIFTS:
        if filled.op != "or":
            return None
        filled, shifted = filled.operands
        if shifted is not symbols.apply("floordiv", filled, 2**bits):
            return None
    if filled.op == "sub" and filled.operands[1].is_constant(1):
        return filled.operands[0]
    return symbols.apply("add", filled, 1)


def _operator_method(name: str, is_reflected: bool) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        return _binary(name, other, self) if is_reflected else _binary(name, self, other)

    return method


for _name in (*_FLOAT_OPS, *_DIVISIONS, *_SHIFTS, *_BITWISE, *_COMPARISONS):
    if _name != "pow":
        setattr(_TracedNumber, f"__{_name}__", _operator_method(_name, is_reflected=False))
    if _name not in _COMPARISONS:
        setattr(_TracedNumber, f"__r{_name}__", _operator_method(_name, is_reflected=True))
