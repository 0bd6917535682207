"""Prints a cache entry and its plan as text that reads like Python."""

from collections.abc import Iterable
from typing import Any

import torch

from .. import _compat
from .._errors import is_own_file
from ..kernel.arguments import GRID_LIMITS
from ..kernel.dlpack import ENUMS, dtype_name
from . import steps
from .entry import CacheEntry
from .expr import Expr, operands_first
from .ranges import informative_guards
from .state import Kind, Read
from .steps import Constant, Layout, Plan, Pointer, Slot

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
# The kinds of place whose names say what is read. The others may be a length or a test for a key.
_NAMED = (Kind.ITEM, Kind.CLASS_ATTRIBUTE, Kind.FIELD)


class Printer:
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
                place = self._place(value.base, value.byte_offset)
                return f"address_of({place})" if value.as_int else place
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
            case steps.Load():
                return f"load {self.items(slot for slot, _, _ in step.tensors)}"
            case steps.Range():
                return "end the range" if step.name is None else f"start the range {step.name!r}"
            case steps.Release():
                return f"del {step.slot.name}"

    def results(self, results: tuple[Any, ...]) -> list[str]:
        """The last lines of a plan's steps."""
        return [f"return {self.items(results)}".rstrip()]

    def _call_arguments(self, step: steps.Call) -> str:
        texts = []
        for formal, value in zip(_compat.schema_of(step.op).arguments, step.arguments, strict=True):
            if not formal.kwarg_only:
                texts.append(self.value(value))
            elif self.value(value) != "None":
                texts.append(f"{formal.name}={self._enum(formal, value) or self.value(value)}")
        return ", ".join(texts)

    def _enum(self, formal: Any, value: Any) -> str | None:
        """The dispatcher passes a memory format as its number."""
        if formal.name != "memory_format" or not isinstance(value, Expr):
            return None
        formats = (each for each in ENUMS if isinstance(each, torch.memory_format))
        return next((str(each) for each in formats if value.is_constant(ENUMS[each])), None)


# The lines of some parts of an explanation, by title.
Sections = dict[str, list[str]]


def format_expr(expr: Expr) -> str:
    printer = Printer()
    text = printer.value(expr)
    return "; ".join([text, *(f"{short} = {long}" for long, short in printer.names.items())])


def format_entry(
    name: str,
    entry: CacheEntry,
    printer: Printer | None = None,
    extra_sections: Sections | None = None,
) -> str:
    """Returns the text that `tff.explain` shows for an entry of the function `name`."""
    plan = entry.plan
    if plan is None:
        return f"{name} runs as Python: {entry.reason}"
    sizes = "these sizes only" if entry.is_exact else "every size that its guards admit"
    heading = f"{name} runs natively, for {sizes}" + (f": {entry.reason}" if entry.reason else "")
    printer = printer or Printer()
    sections = {
        "guards": _guard_lines(entry, plan, printer),
        "state": list(dict.fromkeys(map(_read_line, filter(_is_worth_showing, entry.reads)))),
        "steps": [*map(printer.step, plan.steps), *printer.results(plan.results)],
        "where": [f"{short} = {text}" for text, short in printer.names.items()],
        **(extra_sections or {}),
    }
    lines = [heading]
    for title, body in sections.items():
        if body:
            lines += [f"{title}:", *(f"  {line}" for line in body)]
    return "\n".join(lines)


def _guard_lines(entry: CacheEntry, plan: Plan, printer: Printer) -> list[str]:
    """Nearly every plan has two kinds of guard, which get one line each."""
    extents = {e for step in plan.steps if isinstance(step, steps.Launch) for e in step.grid}
    lines, at_least_two, limits_grid = [], [], False
    for guard in informative_guards(entry.guards):
        left, right = guard.operands if guard.op == "le" else (guard, guard)
        if left.is_constant(2) and right.op == "input":
            at_least_two.append(printer.value(right))
        elif left in extents and right.op == "const" and right.value in GRID_LIMITS:
            limits_grid = True
        else:
            lines.append(printer.value(guard))
    if at_least_two:
        lines.append(f"2 <= {', '.join(dict.fromkeys(at_least_two))}")
    if limits_grid:
        lines.append("each grid is within CUDA's limits")
    if entry.tuning_key:
        lines.append(f"the configs below were tuned for ({printer.items(entry.tuning_key)})")
    return list(dict.fromkeys(lines))


def _is_worth_showing(read: Read) -> bool:
    """Whether this is one of the user's settings. Functions and libraries are guarded too."""
    is_users = read.line is not None and not is_own_file(read.line[0])
    is_setting = type(read.value) in (bool, int, float, str, bytes) and read.place.kind in _NAMED
    return is_users and is_setting


def _read_line(read: Read) -> str:
    if read.is_variable:
        return f"{read.name} is read on every call"
    value = read.value.decode(errors="replace") if type(read.value) is bytes else read.value
    return f"{read.name} == {value!r}"
