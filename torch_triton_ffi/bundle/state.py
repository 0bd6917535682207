"""Tells the caches and counters that functions change as they run from the constants they read."""

import ast
import inspect
import re
import textwrap
import types

_GROWING_METHODS = ("add", "append", "extend", "insert", "setdefault", "update")


def source_text(function: types.FunctionType) -> str | None:
    try:
        lines = textwrap.dedent(inspect.getsource(function.__code__)).splitlines()
    except (OSError, SyntaxError):
        return None
    return "\n".join(line.rstrip() for line in lines)


class State:
    """Knows each by the last part of its name."""

    def __init__(self) -> None:
        self._assigned: set[str] = set()
        self._filled: set[str] = set()

    def note_writes_of(self, function: types.FunctionType) -> None:
        code = function.__code__
        if code.co_name in ("__init__", "__post_init__"):
            return
        try:
            tree = ast.parse(source_text(function) or "")
        except SyntaxError:  # the line of a lambda
            return
        outer = set(function.__globals__) - {*code.co_varnames, *code.co_cellvars}
        outer |= {*code.co_freevars, "self", "cls"}

        def lasting(node: ast.expr) -> set[str]:
            parts = ast.unparse(node).split(".")
            return {parts[-1]} if parts[0] in outer else set()

        for node in ast.walk(tree):
            match node:
                case ast.Name(ctx=ast.Store()) if node.id in (*code.co_names, *code.co_freevars):
                    self._assigned |= lasting(node)
                case ast.Attribute(ctx=ast.Store()):
                    self._assigned |= lasting(node)
                case ast.Subscript(ctx=ast.Store()):
                    self._filled |= lasting(node.value)
                case ast.Attribute() if node.attr in _GROWING_METHODS:
                    self._filled |= lasting(node.value)

    def includes(self, label: str) -> bool:
        """The items of a filled container still count, where two processes both have them."""
        names = re.split(r" > |\.", label)
        return names[-1] in self._filled or not self._assigned.isdisjoint(names)
