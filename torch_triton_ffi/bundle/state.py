"""Separates the caches and counters that functions change as they run from their constants.

Such state differs between the process that saved a bundle and the one that loads it. It is left out
of the source digests, or else it would look like an edit.
"""

import ast
import inspect
import re
import textwrap
import types

_GROWING_METHODS = ("add", "append", "extend", "insert", "setdefault", "update")


def source_text(function: types.FunctionType) -> str | None:
    """The dedented source of `function` without trailing spaces, or None if it is unavailable."""
    try:
        lines = textwrap.dedent(inspect.getsource(function.__code__)).splitlines()
    except (OSError, SyntaxError):
        return None
    return "\n".join(line.rstrip() for line in lines)


class MutableState:
    """The globals, closure variables and attributes that some functions assign to or add to.

    Each is known by the last part of its name, so `self.cache` is known as "cache".
    """

    def __init__(self) -> None:
        self._assigned: set[str] = set()
        self._filled: set[str] = set()

    def note_writes_of(self, function: types.FunctionType) -> None:
        """Records what `function` changes outside its own call. Constructors do not count."""
        code = function.__code__
        if code.co_name in ("__init__", "__post_init__"):
            return
        try:
            tree = ast.parse(source_text(function) or "")
        except SyntaxError:  # The source of a lambda is its line, which may not parse alone.
            return
        outer = set(function.__globals__) - {*code.co_varnames, *code.co_cellvars}
        outer |= {*code.co_freevars, "self", "cls"}

        def shared_name(node: ast.expr) -> set[str]:
            parts = ast.unparse(node).split(".")
            return {parts[-1]} if parts[0] in outer else set()

        for node in ast.walk(tree):
            match node:
                case ast.Name(ctx=ast.Store()) if node.id in (*code.co_names, *code.co_freevars):
                    self._assigned |= shared_name(node)
                case ast.Attribute(ctx=ast.Store()):
                    self._assigned |= shared_name(node)
                case ast.Subscript(ctx=ast.Store()):
                    self._filled |= shared_name(node.value)
                case ast.Attribute() if node.attr in _GROWING_METHODS:
                    self._filled |= shared_name(node.value)

    def includes(self, label: str) -> bool:
        """Whether the object with this label, as sources.py makes them, is mutable state.

        A container that is filled at run time is state, but its items are not. An item is therefore
        still compared if both processes have it.
        """
        names = re.split(r" > |\.", label)
        return names[-1] in self._filled or not self._assigned.isdisjoint(names)
