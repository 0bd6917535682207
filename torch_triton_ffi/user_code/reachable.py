"""Judges what a host function may do by reading its code instead of running it.

Running a function on fake tensors is not always harmless: it may store a fake tensor in a cache,
where a later real call would find it.
"""

import dis
import functools
import types
from collections.abc import Callable
from typing import Any

from .. import _compat
from .bytecode import instructions_of, last_operands, names_and_strings_of, nested_code
from .reach import contents_of, named_by, user_functions
from .walk import Walk

_FILLS_CONTAINER = {"setdefault", "update", "append", "appendleft", "extend", "insert", "add"}
_SETS_ATTRIBUTE = {"setattr", "register_buffer", "__dict__", "vars", "globals"}


class Reachable:
    """The user's functions that `roots` may call, and the objects and names that those mention.

    It searches further than `user_functions` does: it also follows `__wrapped__`, and looks inside
    cached properties, launchers and custom ops.
    """

    def __init__(self, *roots: Callable[..., Any] | None) -> None:
        self.functions: list[types.FunctionType] = []
        self.objects: list[Any] = []
        self.names: set[str] = set()
        # The code of the functions under `functools.cache`, `lru_cache` or `cached_property`.
        self.cached_code: set[types.CodeType] = set()
        walk = Walk[Any](root for root in roots if root)
        for item in filter(walk.is_first_visit, walk):
            self.objects.append(item)
            if (inner := self._wrapped_by(item)) is not None:
                walk.add([inner])
            for function in user_functions(item):
                if function not in self.functions:
                    walk.add(self._add(function))

    def _add(self, function: types.FunctionType) -> list[Any]:
        """Records `function`. Returns the objects that it names, and their items and members."""
        self.functions.append(function)
        names = names_and_strings_of(function)
        self.names |= names
        named = named_by(function)
        held = [inner for item in named for inner in contents_of(item) or ()]
        members = [
            member
            for item in (*named, *held)
            if not isinstance(item, types.ModuleType)
            for name, member in list(getattr(item, "__dict__", {}).items())
            if name in names
        ]
        return [*named, *held, *members, *_compat.custom_ops_named_in(names)]

    def _wrapped_by(self, item: Any) -> Any:
        """The function behind a custom op or a decorator, or None. It also fills `cached_code`."""
        if _compat.op_name_of(item):
            return _compat.function_of_custom_op(item)
        if isinstance(item, functools.cached_property):
            inner: Any = item.func
        elif isinstance(item, types.ModuleType):
            return None
        else:
            inner = getattr(item, "__dict__", {}).get("__wrapped__")
        if isinstance(item, functools.cached_property) or hasattr(type(item), "cache_info"):
            self.cached_code.update(function.__code__ for function in user_functions(inner)[:1])
        return inner

    def may_store_values(self) -> bool:
        """Whether the code may put something in a global, an attribute or a shared container."""
        has_container = any(map(_is_mutable_container, self.objects))
        if self.names & _SETS_ATTRIBUTE or (has_container and self.names & _FILLS_CONTAINER):
            return True
        return any(_stores(function, has_container) for function in self.functions)


def _is_mutable_container(item: Any) -> bool:
    return any(hasattr(type(item), method) for method in ("setdefault", "append", "discard"))


def _stores(function: types.FunctionType, has_container: bool) -> bool:
    """Whether `function` assigns to something that outlives its call."""
    for code in nested_code(function.__code__):
        if not all(_is_new_object(load, code) for load in last_operands(code, "STORE_ATTR")):
            return True
        for step in instructions_of(code).values():
            if (
                step.opname == "STORE_GLOBAL"
                or (step.opname == "STORE_SUBSCR" and has_container)
                or (step.opname == "STORE_DEREF" and step.argval in function.__code__.co_freevars)
            ):
                return True
    return False


def _is_new_object(load: dis.Instruction, code: types.CodeType) -> bool:
    """Whether `load` loads an object that belongs to one call: a `ctx`, or one in `__init__`."""
    # Python 3.13 loads two locals with one instruction.
    name = load.argval[-1] if isinstance(load.argval, tuple) and load.argval else load.argval
    return bool(name == "ctx" or code.co_name in ("__init__", "__post_init__"))
