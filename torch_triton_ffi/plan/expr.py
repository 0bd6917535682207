"""Expressions over a call's sizes and scalars, which give the values that Python would.

A plan's guards, layouts, grids and kernel arguments are all expressions. The operations are those
of csrc/runtime/plan/program.cc.
"""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from functools import reduce

Number = bool | int | float

_GIVE_BOOL = {"eq", "ne", "lt", "le", "not", "feq", "flt", "fle"}
# The functions of `math` that plans compute, under the same names.
MATH_FUNCTIONS = (
    *("sqrt", "exp", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "tanh"),
)
_GIVE_FLOAT = {"float", "fadd", "fsub", "fmul", "fdiv", "fpow", "fneg", "fabs", *MATH_FUNCTIONS}


# Compared by identity: expressions share operands, so a deep comparison can take exponential time.
@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """A constant, an input of the call, a variable (see state.py), or an operation on others."""

    op: str
    type: type
    operands: tuple["Expr", ...] = ()
    # A constant's value, an input's register, an argument's slot, or the id of a variable's Read.
    value: Number = 0
    name: str = ""  # an input's or a variable's name

    def is_constant(self, value: Number) -> bool:
        return self.op == "const" and self.value == value


def const(value: Number) -> Expr:
    return Expr("const", type(value), value=value)


def input_(register: int, name: str, type_: type = int) -> Expr:
    return Expr("input", type_, value=register, name=name)


def data_ptr(slot: int, name: str) -> Expr:
    """The address of the tensor argument in `slot`."""
    return Expr("data_ptr", int, value=slot, name=f"{name}.data_ptr()")


def shares_storage(slot: int, name: str) -> Expr:
    """Whether another argument has the storage of the tensor argument in `slot`."""
    return Expr("shares_storage", bool, value=slot, name=f"shares_storage({name})")


def apply(op: str, *operands: Expr | Number) -> Expr:
    """Builds the expression `op(*operands)`, and infers its type."""
    exprs = tuple(item if isinstance(item, Expr) else const(item) for item in operands)
    if op in _GIVE_BOOL:
        return Expr(op, bool, exprs)
    if op in ("and", "or", "xor", "select"):
        same = exprs[-1].type is exprs[-2].type
        return Expr(op, exprs[-1].type if same else int, exprs)
    return Expr(op, float if op in _GIVE_FLOAT else int, exprs)


def negation(condition: Expr) -> Expr:
    """The opposite of a condition, as a plain comparison where there is one."""
    if condition.op in ("eq", "ne"):
        return apply("ne" if condition.op == "eq" else "eq", *condition.operands)
    if condition.op in ("lt", "le"):
        return apply("le" if condition.op == "lt" else "lt", *reversed(condition.operands))
    return apply("not", condition)


def operands_first(
    root: Expr, done: Container[Expr] = (), descends: Callable[[Expr], bool] = lambda expr: True
) -> Iterator[Expr]:
    """Yields each expression under `root` once, after its operands, except those in `done`.

    The operands of an expression are skipped if `descends` is false for it. The walk does not
    recurse, because a loop in a host function can chain thousands of operations.
    """
    seen = set()
    pending = [(root, False)]
    while pending:
        expr, has_operands_done = pending.pop()
        if has_operands_done:
            yield expr
        elif expr not in seen and expr not in done:
            seen.add(expr)
            pending.append((expr, True))
            if descends(expr):
                pending += [(operand, False) for operand in reversed(expr.operands)]


def leaves_of(root: Expr) -> list[Expr]:
    """The inputs and variables that an expression depends on."""
    return [expr for expr in operands_first(root) if expr.op in ("input", "variable")]


def uses_address(root: Expr) -> bool:
    return any(expr.op == "data_ptr" for expr in operands_first(root))


def fold(op: str, operands: list[Expr]) -> Expr:
    return reduce(lambda left, right: apply(op, left, right), operands)


def reinterpreted(expr: Expr) -> Expr:
    """Reads a float's bits as an int, or the reverse. Registers hold bits, so this is free."""
    return Expr("bits", int if expr.type is float else float, (expr,))


def as_float(expr: Expr) -> Expr:
    if expr.type is float:
        return expr
    if expr.op == "const" and abs(expr.value) <= 2**53:
        return const(float(expr.value))
    return apply("float", expr)
