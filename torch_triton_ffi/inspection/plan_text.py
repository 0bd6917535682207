"""Prints a function's plan in the user's terms, with its own result and the attributes of `ctx`.

A plan carries those in a packed form: see autograd/layout.py and launchers/results.py.
"""

import functools
from collections.abc import Iterator
from typing import Any

from ..autograd.backward_arguments import SCHEMA, LayoutArgument
from ..autograd.layout import ContextLayout, layout_numbered
from ..autograd.values import Kind, Recipe
from ..kernel.arguments import bits_to_float
from ..launchers.forward import LauncherMissHandler
from ..launchers.results import dict_with, record_of
from ..plan.entry import CacheEntry
from ..plan.expr import Expr, const
from ..plan.printing import Printer, Sections, format_entry
from ..runtime.miss_handler import MissHandler
from ..trace.inputs import Inputs


def plan_text(
    title: str,
    handler: MissHandler,
    entry: CacheEntry,
    inputs: Inputs,
    extra_sections: Sections | None = None,
) -> str:
    """`inputs` are those of a call that `entry` serves."""
    return format_entry(title, entry, _UnpackingPrinter(handler, inputs), extra_sections)


def _numbers_in(recipe: Recipe, path: str) -> Iterator[tuple[str, bool]]:
    """Yields a name for each number in the value called `path`, and whether it is a float."""
    match recipe:
        case [Kind.INT | Kind.FLOAT as kind]:
            yield path, kind == Kind.FLOAT
        case [Kind.DATACLASS, _, _, [_, *fields]]:
            for _, key, value in fields:
                yield from _numbers_in(value, f"{path}.{key[-1]}")
        case [Kind.DICT, *items]:
            for _, key, value in items:
                yield from _numbers_in(key, f"a key of {path}")
                label = repr(key[1]) if key[0] == Kind.CONSTANT else "..."
                yield from _numbers_in(value, f"{path}[{label}]")
        case [Kind.TUPLE | Kind.LIST | Kind.SIZE, *items]:
            for position, item in enumerate(items):
                yield from _numbers_in(item, f"{path}[{position}]")
        case [Kind.SLICE, *bounds]:
            for name, bound in zip(("start", "stop", "step"), bounds, strict=True):
                yield from _numbers_in(bound, f"{path}.{name}")
        case [kind, *_, list() as inner]:
            suffix = {Kind.RESHAPE: ".shape", Kind.STRIDED: ".layout"}.get(Kind(kind), "")
            yield from _numbers_in(inner, path + suffix)


def _number_names(layout: ContextLayout) -> list[tuple[str, bool]]:
    """For each number of a packed context, its name and whether it holds a float's bits."""
    _, for_backward, for_jvp, attributes = layout.recipe
    return [
        *_numbers_in(for_backward, "ctx.saved_tensors"),
        *_numbers_in(for_jvp, "ctx.saved_for_forward"),
        *_numbers_in([Kind.DATACLASS, "", "", attributes], "ctx"),
    ]


def _as_float(bits: Expr) -> Expr:
    if bits.op == "const":
        return const(bits_to_float(int(bits.value)))
    return bits.operands[0] if bits.op == "bits" else bits


class _UnpackingPrinter(Printer):
    """Names a backward's numbers after the attributes of `ctx`, and unpacks a forward's results."""

    def __init__(self, handler: MissHandler, inputs: Inputs) -> None:
        super().__init__()
        self._handler = handler
        self._on_context: dict[str, tuple[str, bool]] = {}
        if str(handler.contract.schema).endswith(SCHEMA) and not handler.contract.is_tape:
            op_name = handler.contract.schema.name.removesuffix("__backward")
            layout = LayoutArgument.decode(op_name, inputs.args[-1]).layout
            names = enumerate(_number_names(layout))
            self._on_context = {f"numbers[{position}]": name for position, name in names}

    def _is_float_bits(self, expr: Expr) -> bool:
        return expr.op == "input" and self._on_context.get(expr.name, ("", False))[1]

    def _compose(self, expr: Expr) -> tuple[str, int]:
        if expr.op == "input" and expr.name in self._on_context:
            return super()._compose(Expr("input", expr.type, name=self._on_context[expr.name][0]))
        if expr.op == "bits":
            return self._expr(expr.operands[0])
        if expr.op == "eq" and any(map(self._is_float_bits, expr.operands)):
            return super()._compose(Expr("eq", bool, tuple(map(_as_float, expr.operands))))
        return super()._compose(expr)

    def results(self, results: tuple[Any, ...]) -> list[str]:
        lines = []
        if self._handler.contract.returns_context:
            *returned, intermediates, header, numbers = results
            results = tuple(returned)
            names = _number_names(layout_numbered(header[0].value))
            for (name, is_float), number in zip(names, numbers, strict=True):
                lines.append(f"{name} = {self.value(_as_float(number) if is_float else number)}")
            if intermediates:
                lines.append(f"keep {self.items(intermediates)} for the backward")
        if not isinstance(self._handler, LauncherMissHandler):
            return lines + super().results(results)
        if len(results) > 1 and (tensors := list(filter(None, results[1]))):
            lines.append(f"give {self.items(dict.fromkeys(tensors))} to autograd")
        number, *values = results[0]
        shape = self._handler.shapes.by_number[number.value]
        return [*lines, f"return {self._filled(shape, iter(values))}"]

    def _filled(self, shape: Any, values: Iterator[Any]) -> str:
        """The text of a launcher's result, which has this shape and the next of `values`."""
        if shape is None:
            return self.value(next(values))
        if len(shape) == 1:
            return str(getattr(shape[0], "__name__", None) or repr(shape[0]))
        constructor, shapes = shape
        items = [self._filled(inner, values) for inner in shapes]
        if isinstance(constructor, functools.partial) and constructor.func is dict_with:
            pairs = zip(constructor.args[0], items, strict=True)
            return "{" + ", ".join(f"{key!r}: {item}" for key, item in pairs) + "}"
        if isinstance(constructor, functools.partial) and constructor.func is record_of:
            cls, names = constructor.args
            return f"{cls.__name__}({', '.join(map('{}={}'.format, names, items))})"
        text = ", ".join(items)
        return f"[{text}]" if constructor is list else f"({text}{',' * (len(items) == 1)})"
