"""The symbols of one trace, and their translation from sympy into plan expressions."""

from collections.abc import Collection
from typing import Any

import sympy
import torch

from .. import _compat
from .._errors import Refusal
from ..kernel.arguments import is_number
from ..plan.expr import Expr, Number, apply, const, fold

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# By the name of the sympy class. Those of several operands are folded from the left.
_OPERATIONS = {
    "Mul": "mul",
    "FloorDiv": "floordiv",
    "CleanDiv": "floordiv",
    "Mod": "mod",
    "PythonMod": "mod",
    "Pow": "pow",
    "PowByNatural": "pow",
    "Min": "min",
    "Max": "max",
    "And": "and",
    "Or": "or",
    "BitwiseFn_bitwise_and": "and",
    "BitwiseFn_bitwise_or": "or",
    "BitwiseFn_bitwise_xor": "xor",
    "Unequality": "ne",
    "StrictLessThan": "lt",
    "LessThan": "le",
}
_MIRRORED = {"StrictGreaterThan": "lt", "GreaterThan": "le"}


def hint_of(value: Any) -> Any:
    """The value that a number has in the traced call."""
    return _compat.hint_of(value) if isinstance(value, SYMBOLIC) else value


class Symbols:
    """Note [Floats stay out of sympy]

    Sympy reorders float arithmetic and knows neither NaN nor -0.0. So each float value is a bare
    symbol, and patches.py defines it here by an expression in the written order. A float that
    sympy reasons about all the same is pinned to its traced value.
    """

    def __init__(self, constants: Collection[str]) -> None:
        # Symbols go by the name of their input, or else of the operation that defines them.
        self._constants = constants
        self.hashed: set[str] = set()
        self.shape_env = _compat.new_shape_env()
        self.evaluated: list[Expr] = []
        self._guards: list[Expr] = []
        self._lowered: dict[Any, Expr] = {}
        self._float_hints: dict[Any, float] = {}

    def define(self, expr: Expr, hint: int | float, *, is_size: bool = False) -> Any:
        """A symbolic number that stands for `expr`, or `hint` where torch needs a constant."""
        if isinstance(hint, float):
            is_constant = repr(hint) in ("-0.0", "inf", "-inf", "nan")
        else:
            is_constant = is_size and hint < 2
        if is_constant or (expr.name or expr.op) in self._constants:
            self.require_same(expr, const(hint))
            return hint
        value = _compat.new_symbol(self.shape_env, f"v{len(self._lowered)}", hint, is_size=is_size)
        self._lowered[_compat.sympy_of(value)] = expr
        if isinstance(hint, float):
            self._float_hints[_compat.sympy_of(value)] = hint
        return value

    def note_hashed(self, value: Any) -> None:
        """Names the symbols that another trace must keep constant for `value` to be an int."""
        sources = (self._lowered[symbol] for symbol in _compat.symbols_in(value))
        self.hashed.update(source.name or source.op for source in sources)

    def owns(self, value: Any) -> bool:
        return isinstance(value, SYMBOLIC) and _compat.shape_env_of(value) is self.shape_env

    def require(self, condition: Expr) -> None:
        self._guards.append(condition)

    def require_same(self, left: Expr, right: Expr) -> None:
        """Floats are compared by their bits."""
        self.require(apply("eq", left, right))

    def pin(self, value: Any) -> Any:
        """The traced value of a number, from here on the only one that the plan serves."""
        if isinstance(value, torch.SymFloat):
            self.require_same(self.lower(value), const(_compat.hint_of(value)))
            return _compat.hint_of(value)
        if isinstance(value, SYMBOLIC):
            return bool(value) if isinstance(value, torch.SymBool) else int(value)
        return value

    def lower(self, value: Any) -> Expr:
        if self.owns(value):
            expr = self._lower(_compat.sympy_of(value))
            if isinstance(value, torch.SymFloat) != (expr.type is float):
                raise Refusal("it converts between integers and floats in a way that plans cannot")
            return expr
        # Subclasses, such as an IntEnum or NumPy's float64, count as what they derive from.
        for plain in (bool, int, float):
            if isinstance(value, plain) and is_number(plain(value)):
                return const(plain(value))
        raise Refusal(f"a plan cannot compute with {value!r}")

    def guards(self) -> tuple[Expr, ...]:
        guards = list(self._guards)
        for condition in _compat.assumptions_of(self.shape_env):
            floats = condition.free_symbols & self._float_hints.keys()
            if floats and floats == condition.free_symbols:
                guards += [apply("eq", self._lowered[f], self._float_hints[f]) for f in floats]
            else:
                guards.append(self._lower(condition))
        return tuple(guard for guard in guards if not guard.is_constant(True))

    def _lower(self, node: Any) -> Expr:
        if node not in self._lowered:
            self._lowered[node] = self._translate(node)
        return self._lowered[node]

    def _operands(self, nodes: Any) -> list[Expr]:
        operands = [self._lower(node) for node in nodes]
        if any(operand.type is float for operand in operands):
            raise Refusal("it does float arithmetic that plans cannot")
        return operands

    def _translate(self, node: Any) -> Expr:
        kind = type(node).__name__
        if isinstance(node, sympy.Integer | sympy.logic.boolalg.BooleanAtom):
            value: Number = int(node) if isinstance(node, sympy.Integer) else bool(node)
            return self.lower(value)
        if kind == "Add":
            return self._sum(node)
        if kind == "Equality":  # in one order, so that a guard met twice is seen to be the same
            return apply("eq", *self._operands(sorted(node.args, key=sympy.default_sort_key)[::-1]))
        if kind in _OPERATIONS:
            return fold(_OPERATIONS[kind], self._operands(node.args))
        if kind in _MIRRORED:
            return apply(_MIRRORED[kind], *self._operands(reversed(node.args)))
        if kind == "Not":
            return apply("not", *self._operands(node.args))
        if kind == "Abs":
            (operand,) = self._operands(node.args)
            return apply("max", operand, apply("sub", 0, operand))
        if kind == "Piecewise" and len(node.args) == 2 and node.args[1].cond == sympy.true:
            (then, condition), (otherwise, _) = node.args
            return apply("select", *self._operands((condition, then, otherwise)))
        if kind == "IsNonOverlappingAndDenseIndicator":
            return _is_dense(self._operands(node.args))
        raise Refusal(f"it computes {kind}, which plans cannot")

    def _sum(self, node: Any) -> Expr:
        terms = sorted(
            node.args, key=lambda term: (term.could_extract_minus_sign(), term.is_number)
        )
        (total,) = self._operands(terms[:1])
        for term in terms[1:]:
            negative = term.could_extract_minus_sign()
            operands = self._operands([-term if negative else term])
            total = apply("sub" if negative else "add", total, *operands)
        return total


def _is_dense(sizes_and_strides: list[Expr]) -> Expr:
    """1 if each stride is the product of the sizes with smaller strides, else 0."""
    rank = len(sizes_and_strides) // 2
    dims = list(zip(sizes_and_strides[:rank], sizes_and_strides[rank:], strict=True))
    conditions = [const(True)]
    for i, (size, stride) in enumerate(dims):
        inner = [
            apply(
                "select", apply("le" if j < i else "lt", other, stride), apply("max", extent, 1), 1
            )
            for j, (extent, other) in enumerate(dims)
            if j != i
        ]
        packed = apply("eq", stride, fold("mul", inner or [const(1)]))
        conditions.append(apply("or", apply("lt", size, 2), packed))
    return apply("select", fold("and", conditions), 1, 0)
