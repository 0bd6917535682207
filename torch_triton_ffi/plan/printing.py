"""Prints a cache entry and its plan as text that reads like Python."""

from collections.abc import Iterable
from typing import Any

from .. import _compat
from ..kernel.dlpack import dtype_name
from . import steps
from .entry import CacheEntry
from .expr import Expr, operands_first
from .steps import Constant, Layout, Pointer, Slot

# Operators by rising precedence.
_LEVELS = (
    {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "feq": "==", "flt": "<", "fle": "<="},
    {"or": "|", "xor": "^", "and": "&"},
    {"add": "+", "sub": "-", "fadd": "+", "fsub": "-"},
    {"mul": "*", "floordiv": "//", "mod": "%", "fmul": "*", "fdiv": "/"},
    {"pow": "**", "fpow": "**"},
)
_INFIX = {op: (sign, level) for level, signs in enumerate(_LEVELS) for op, sign in signs.items()}
# The levels of + and *, at which `(a - b) - c` needs no parentheses.
_CHAINS_TO_THE_LEFT = (2, 3)
_FUNCTIONS = {"fneg": "-", "fabs": "abs", "not": "not "}
_ATOM = len(_LEVELS)
_LONGEST_INLINE = 70


class _Printer:
    """Formats the expressions and steps of one plan."""

    def __init__(self) -> None:
        self._printed: dict[Expr, tuple[str, int]] = {}
        # Long expressions get a name, or shared operands would be repeated without bound.
        self.names: dict[str, str] = {}

    def _expr(self, root: Expr) -> tuple[str, int]:
        """Returns an expression's text, and the precedence level of its outermost operator."""
        for expr in operands_first(root, done=self._printed):
            text, level = self._compose(expr)
            if len(text) > _LONGEST_INLINE and expr.type is not bool:
                text, level = self.names.setdefault(text, f"e{len(self.names)}"), _ATOM
            self._printed[expr] = text, level
        return self._printed[root]

    def _compose(self, expr: Expr) -> tuple[str, int]:
        if not expr.operands:
            return expr.name or repr(expr.value), _ATOM
        if expr.op not in _INFIX:
            return f"{_FUNCTIONS.get(expr.op, expr.op)}({self.items(expr.operands)})", _ATOM
        sign, level = _INFIX[expr.op]
        (left, left_level), (right, right_level) = map(self._expr, expr.operands)
        if left_level < level or (left_level == level and level not in _CHAINS_TO_THE_LEFT):
            left = f"({left})"
        return f"{left} {sign} {right if right_level > level else f'({right})'}", level

    def items(self, values: Iterable[Any]) -> str:
        return ", ".join(map(self.value, values))

    def value(self, value: Any) -> str:
        match value:
            case Expr():
                return self._expr(value)[0]
            case Slot():
                return value.name
            case Pointer():
                return self._place(value.base, value.byte_offset)
            case Constant():
                return str(value.value) if not isinstance(value.value, str) else repr(value.value)
            case list():
                return f"[{self.items(value)}]"
        return repr(value)

    def _place(self, base: Slot, byte_offset: Expr) -> str:
        if byte_offset.is_constant(0):
            return base.name
        return f"{base.name} + ({self.value(byte_offset)}) bytes"

    def _layout(self, layout: Layout) -> str:
        sizes, strides = self.items(layout.sizes), self.items(layout.strides)
        return f"[{sizes}], strides=[{strides}], {dtype_name(layout.dtype)}"

    def step(self, step: steps.Step) -> str:
        match step:
            case steps.Allocate():
                return f"{step.slot.name} = empty({self._layout(step.layout)})"
            case steps.View():
                place = self._place(step.base, step.byte_offset)
                return f"{step.slot.name} = view({place}, {self._layout(step.layout)})"
            case steps.Call():
                targets = self.items(result[0] for result in step.results if result)
                return f"{targets}{' = ' if targets else ''}{step.op}({self._call_arguments(step)})"
            case steps.Launch():
                named = (f"{name}={self.value(value)}" for name, value in step.arguments.items())
                return f"{step.kernel.__name__}[{self.items(step.grid)}]({', '.join(named)})"
            case steps.Foreign():
                target = f"{step.result.name} = " if step.result else ""
                return f"{target}{step.name}({self.items(step.arguments)})"
            case steps.Release():
                return f"del {step.slot.name}"

    def _call_arguments(self, step: steps.Call) -> str:
        texts = []
        for formal, value in zip(_compat.schema_of(step.op).arguments, step.arguments, strict=True):
            if not formal.kwarg_only:
                texts.append(self.value(value))
            elif self.value(value) != "None":
                texts.append(f"{formal.name}={self.value(value)}")
        return ", ".join(texts)


def format_expr(expr: Expr) -> str:
    printer = _Printer()
    text = printer.value(expr)
    return "; ".join([text, *(f"{short} = {long}" for long, short in printer.names.items())])


def format_entry(name: str, entry: CacheEntry) -> str:
    """Returns the text that `tff.explain` shows for an entry of the function `name`."""
    plan = entry.plan
    if plan is None:
        return f"{name} runs as Python: {entry.reason}"
    sizes = "these sizes only" if entry.is_exact else "every size that its guards admit"
    heading = f"{name} runs natively, for {sizes}" + (f": {entry.reason}" if entry.reason else "")
    printer = _Printer()
    guards = list(dict.fromkeys(map(printer.value, entry.guards)))
    if entry.tuning_key:
        guards.append(f"the configs below were tuned for ({printer.items(entry.tuning_key)})")
    actions = [*map(printer.step, plan.steps), f"return {printer.items(plan.results)}".rstrip()]
    where = [f"{short} = {text}" for text, short in printer.names.items()]
    lines = [heading]
    for title, body in (("guards", guards), ("steps", actions), ("where", where)):
        if body:
            lines += [f"{title}:", *(f"  {line}" for line in body)]
    return "\n".join(lines)
