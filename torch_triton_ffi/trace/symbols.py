"""The symbols and guards of one trace, and their translation from sympy into plan expressions.

A number's "hint" is its value in the traced call, as in torch. To "lower" a number is to get the
plan expression that computes it. To "pin" a number is to use its hint, and to add a guard that the
number has that value.
"""

import itertools
import weakref
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import sympy
import torch

from .. import _compat
from .._errors import Line, TraceError, Untraceable
from ..kernel.arguments import is_number
from ..plan.expr import Expr, Number, apply, const, fold, negation, operands_first, uses_address
from . import current

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# In a trace's `constants`, this name stands for the result of every comparison.
COMPARISONS = "<comparisons>"
# A formula with more sympy nodes than this is abbreviated.
_LONGEST_FORMULA = 24
# A number that is computed from an address may be pinned only if it is small, as a remainder is.
_LARGEST_ALIGNMENT = 4096
NEEDS_EXACT_ADDRESS = (
    "it needs the exact value of a tensor's data_ptr; only test its alignment, compare it with "
    "another, or pass it to a kernel"
)

# The plan's operation for each sympy class. More than two operands are folded from the left.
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
# Equality is left out, because torch takes it to fix the value, and 0.0 equals -0.0.
_FLOAT_COMPARISONS = {
    "Unequality": "feq",
    "StrictLessThan": "flt",
    "StrictGreaterThan": "flt",
    "LessThan": "fle",
    "GreaterThan": "fle",
}


class Operation(NamedTuple):
    """The sum, difference or product that gave a traced number."""

    combine: Callable[[Any, Any], Any]
    left: Any
    right: Any


class Traced:
    """A number as a host function sees it. Its arithmetic is in numbers.py.

    `source` is a plan expression, or else torch's own symbolic number. `traced_value` is the value
    that the number has in the traced call, which torch calls its hint.
    """

    def __init__(self, symbols: "Symbols", traced_value: Any, source: Any) -> None:
        self.symbols = symbols
        self.traced_value = traced_value
        self.source = source
        # If this is set, torch sees the operation and not one opaque symbol for its result.
        self.operation: Operation | None = None
        self.depth = 0  # How deeply such operations nest.
        symbols.numbers.append(weakref.ref(self))

    @property
    def node(self) -> Any:
        """The SymNode that torch computes with. Most numbers only reach a kernel, and need none."""
        return _for_torch(self).node


def _for_torch(number: Any) -> Any:
    if not isinstance(number, Traced):
        return number
    if not isinstance(number.source, Expr):
        return number.source
    if number.operation is None:
        return number.symbols.symbol_for(number.source, number.traced_value)
    # Torch needs far fewer guards if it knows that `2 * chunk` and `3 * chunk` share a factor.
    combine, left, right = number.operation
    return combine(_for_torch(left), _for_torch(right))


def hint_of(value: Any) -> Any:
    """The value that a number has in the traced call."""
    if isinstance(value, Traced):
        return value.traced_value
    return _compat.hint_of(value) if isinstance(value, SYMBOLIC) else value


def is_plan_number(value: Any) -> bool:
    """Whether `value` is a symbolic number, or a plain one that fits a plan's registers."""
    return isinstance(value, SYMBOLIC) or is_number(value)


def is_long(number: Any) -> bool:
    if not isinstance(number, torch.SymInt):
        return False
    nodes = sympy.preorder_traversal(_compat.sympy_of(number))
    return next(itertools.islice(nodes, _LONGEST_FORMULA, None), None) is not None


def _refuse_address(expr: Expr, hint: Number) -> None:
    if abs(hint) > _LARGEST_ALIGNMENT and uses_address(expr):
        with current.guarded():
            raise Untraceable(NEEDS_EXACT_ADDRESS)


class Symbols:
    """The numbers of one trace, and the guards that the trace has put on them.

    `constants` names the numbers that must not be symbolic. A number goes by the name of its input,
    or else of the operation that computes it. See Note [Arithmetic stays out of sympy] in
    numbers.py.
    """

    def __init__(self, constants: Collection[str]) -> None:
        self._constants = constants
        # The names that the next attempt must add to `constants`.
        self.needed_constants: set[str] = set()
        self.shape_env = _compat.new_shape_env()
        # The plan computes these even if nothing uses them, because Python may raise for them.
        self.evaluated: list[Expr] = []
        # Whether a comparison gives a plain bool and a guard at once, as `even is True` needs.
        self.decides_bools = COMPARISONS in constants
        self.has_undecided_bools = False
        # Once the trace has ended, a number that the function has kept acts as its value.
        self.is_closed = False
        self.numbers: list[weakref.ref[Traced]] = []
        self._guards: list[Expr] = []
        # The line behind our guards and torch's sympy ones, and how many of each have been seen.
        self._lines: dict[Any, Line] = {}
        self._attributed_counts = 0, 0
        self._lowered: dict[Any, Expr] = {}
        self._applied: dict[tuple[Any, ...], Expr] = {}
        self._symbols: dict[Expr, Any] = {}
        self._defined: set[Expr] = set()
        self._float_hints: dict[Any, float] = {}

    def keeps_constant(self, expr: Expr, hint: Any) -> bool:
        """Whether the function must get the plain value `hint` for `expr`. If so, adds a guard."""
        has_no_symbol = isinstance(hint, float) and repr(hint) in ("-0.0", "inf", "-inf", "nan")
        if has_no_symbol or (expr.name or expr.op) in self._constants:
            self.require_same(expr, const(hint))
            return True
        return False

    def define(self, expr: Expr, hint: int | float, *, is_size: bool = False) -> Any:
        """A new SymInt or SymFloat for `expr`, or `hint` where the number must be a constant."""
        if is_size and hint < 2:
            self.require_same(expr, const(hint))
            return hint
        if self.keeps_constant(expr, hint):
            return hint
        self._defined.add(expr)
        return self._new_symbol(expr, hint, is_size)

    def abbreviate(self, number: Any, *, is_size: bool) -> Any:
        """A fresh symbol in place of a size, stride or offset whose formula has grown long.

        Each slice or split nests the formulas of the one before, and sympy's time for them would
        double with every step.
        """
        if not is_long(number):
            return number
        expr = self.lower(number)
        if expr not in self._symbols:
            self._symbols[expr] = self.define(expr, hint_of(number), is_size=is_size)
        return self._symbols[expr]

    def symbol_for(self, expr: Expr, hint: Any) -> Any:
        """The one symbol for `expr`, so that torch knows two uses of a number to be equal."""
        if not isinstance(self._symbols.get(expr), SYMBOLIC):
            # Torch could store an address in a tensor, where the plan would lose sight of it.
            _refuse_address(expr, hint)
            if expr.type is bool:
                self._symbols[expr] = self._new_symbol(apply("select", expr, 1, 0), int(hint)) != 0
            else:
                self._symbols[expr] = self._new_symbol(expr, hint)
        return self._symbols[expr]

    def _new_symbol(self, expr: Expr, hint: int | float, is_size: bool = False) -> Any:
        value = _compat.new_symbol(self.shape_env, f"v{len(self._lowered)}", hint, is_size=is_size)
        self._lowered[_compat.sympy_of(value)] = expr
        if isinstance(hint, float):
            self._float_hints[_compat.sympy_of(value)] = hint
        return value

    def apply(self, op: str, *operands: Any) -> Expr:
        """The expression for `op` on numbers or expressions. Equal requests get the same object."""
        exprs = [each if isinstance(each, Expr) else self.lower(each) for each in operands]
        key = (op, *(repr(each.value) if each.op == "const" else each for each in exprs))
        if key not in self._applied:
            self._applied[key] = apply(op, *exprs)
        return self._applied[key]

    def note_hashed(self, value: Traced) -> None:
        """Names the numbers that another trace must keep constant for `value` to be an int."""
        if isinstance(value.source, Expr):
            roots = [value.source]
        else:
            roots = [self._lowered[symbol] for symbol in _compat.symbols_in(value)]

        def is_named(expr: Expr) -> bool:
            # A block size takes few values, so it is kept constant and the sizes behind it are not.
            return expr in self._defined or expr.op == "next_power_of_2"

        for root in roots:
            named = filter(is_named, operands_first(root, descends=lambda e: not is_named(e)))
            self.needed_constants.update(expr.name or expr.op for expr in named)

    def owns(self, value: Any) -> bool:
        if isinstance(value, Traced):
            return value.symbols is self
        return isinstance(value, SYMBOLIC) and _compat.shape_env_of(value) is self.shape_env

    def attribute_new_guards(self, line: Line | None) -> None:
        """Notes that the guards since the last call come from this line of the user's code."""
        own, torchs = self._attributed_counts
        new = (*self._guards[own:], *_compat.guards_of(self.shape_env, torchs))
        if new:
            self._attributed_counts = len(self._guards), own + torchs + len(new) - len(self._guards)
            self._lines.update((guard, line) for guard in new if line and guard not in self._lines)

    def guard_lines(self) -> dict[Expr, Line]:
        """The line of each of `guards()` that has one."""
        return {self._lowered.get(guard, guard): line for guard, line in self._lines.items()}

    def require(self, condition: Expr) -> None:
        self._guards.append(condition)

    def require_same(self, left: Expr, right: Expr) -> None:
        """Adds a guard that both sides are equal. Floats are compared by their bits."""
        self.require(apply("eq", left, right))

    def pin(self, value: Any) -> Any:
        """Returns the hint of a number, and adds a guard that the number has that value."""
        if isinstance(value, Traced):
            if value.symbols.is_closed:
                return value.traced_value
            if isinstance(value.source, Expr):
                self._require_value(value.source, value.traced_value)
                return value.traced_value
            value = value.source
        if isinstance(value, torch.SymFloat):
            self.require_same(self.lower(value), const(_compat.hint_of(value)))
            return _compat.hint_of(value)
        if isinstance(value, SYMBOLIC):
            return bool(value) if isinstance(value, torch.SymBool) else int(value)
        return value

    def _require_value(self, expr: Expr, hint: Number) -> None:
        _refuse_address(expr, hint)
        if expr.type is bool:
            self.require(expr if hint else negation(expr))
        else:
            self.require_same(expr, self.lower(hint))

    def lower(self, value: Any) -> Expr:
        """The plan expression for a number. Raises TraceError if plans cannot compute it."""
        if isinstance(value, Traced):
            value = value.source if value.symbols is self else value.traced_value
            if isinstance(value, Expr):
                return value
        if self.owns(value):
            expr = self._lower(_compat.sympy_of(value))
            if isinstance(value, torch.SymFloat) != (expr.type is float):
                raise TraceError(
                    "it converts between integers and floats in a way that plans cannot; "
                    "compute that number outside the function"
                )
            return expr
        # Subclasses, such as an IntEnum or NumPy's float64, count as what they derive from.
        for plain in (bool, int, float):
            if isinstance(value, plain) and is_number(plain(value)):
                return const(plain(value))
        raise TraceError(f"a plan cannot compute with {value!r}; use an int of 64 bits or a float")

    def guards(self) -> tuple[Expr, ...]:
        """Our own guards, and everything that torch has assumed about the symbols."""
        guards = list(self._guards)
        for condition in _compat.assumptions_of(self.shape_env):
            floats = condition.free_symbols & self._float_hints.keys()
            if floats and floats == condition.free_symbols:
                guards += self._float_guards(condition)
            else:
                guards.append(self._lower(condition))
        return tuple(guard for guard in guards if not guard.is_constant(True))

    def _float_guards(self, condition: Any) -> list[Expr]:
        """The guards for a fake implementation's test of a float argument, such as `alpha != 1`.

        Sympy may have reordered any arithmetic, so only a bare comparison is kept as it is. Any
        other condition pins its floats to their traced values.
        """
        comparison = _FLOAT_COMPARISONS.get(type(condition).__name__)
        if comparison is None or not all(side.is_Atom for side in condition.args):
            floats = condition.free_symbols
            return [apply("eq", self._lowered[each], self._float_hints[each]) for each in floats]
        sides = [self._lowered[s] if s.is_Symbol else const(float(s)) for s in condition.args]
        test = apply(comparison, *(sides[::-1] if type(condition).__name__ in _MIRRORED else sides))
        return [apply("not", test) if isinstance(condition, sympy.Ne) else test]

    def _lower(self, node: Any) -> Expr:
        if node not in self._lowered:
            self._lowered[node] = self._translate(node)
        return self._lowered[node]

    def _operands(self, nodes: Any) -> list[Expr]:
        operands = [self._lower(node) for node in nodes]
        if any(operand.type is float for operand in operands):
            raise TraceError(
                "it does float arithmetic that plans cannot; "
                "compute that number outside the function"
            )
        return operands

    def _translate(self, node: Any) -> Expr:
        kind = type(node).__name__
        if isinstance(node, sympy.Integer | sympy.logic.boolalg.BooleanAtom):
            value: Number = int(node) if isinstance(node, sympy.Integer) else bool(node)
            return self.lower(value)
        if kind == "Add":
            return self._sum(node)
        if kind == "Equality":  # The sides are sorted, so that a repeated guard is recognized.
            return apply("eq", *self._operands(sorted(node.args, key=sympy.default_sort_key)[::-1]))
        if kind in _OPERATIONS:
            return fold(_OPERATIONS[kind], self._operands(node.args))
        if kind in _MIRRORED:
            return apply(_MIRRORED[kind], *self._operands(reversed(node.args)))
        if kind == "Not":
            return apply("not", *self._operands(node.args))
        if kind in ("CeilToInt", "FloorToInt") and type(node.args[0]).__name__ == "IntTrueDiv":
            dividend, divisor = self._operands(node.args[0].args)
            if kind == "FloorToInt":
                return apply("floordiv", dividend, divisor)
            return apply("sub", 0, apply("floordiv", apply("sub", 0, dividend), divisor))
        if kind == "Abs":
            (operand,) = self._operands(node.args)
            return apply("max", operand, apply("sub", 0, operand))
        if kind == "Piecewise" and len(node.args) == 2 and node.args[1].cond == sympy.true:
            (then, condition), (otherwise, _) = node.args
            return apply("select", *self._operands((condition, then, otherwise)))
        if kind == "IsNonOverlappingAndDenseIndicator":
            return _is_dense(self._operands(node.args))
        raise TraceError(
            f"it computes {kind}, which plans cannot; compute that number outside the function"
        )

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
        factors = []
        for j, (extent, other) in enumerate(dims):
            if j != i:
                is_inner = apply("le" if j < i else "lt", other, stride)
                factors.append(apply("select", is_inner, apply("max", extent, 1), 1))
        packed = apply("eq", stride, fold("mul", factors or [const(1)]))
        conditions.append(apply("or", apply("lt", size, 2), packed))
    return apply("select", fold("and", conditions), 1, 0)
