"""Finds the user's functions that a function may call, by following the names in its bytecode.

The answer is an estimate. It includes functions that are mentioned but never called, and misses
those that are looked up by a computed name. The search does not enter the code of torch, Triton or
the standard library.
"""

import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from .._errors import is_user_file
from . import bytecode
from .bytecode import Named, is_user_function, names_of
from .walk import Walk

Function = TypeVar("Function", bound=Callable[..., Any])

# A longer container is taken to hold data and no code, and is not searched.
_LONGEST_CONTAINER = 1000
_CACHED_FUNCTION = type(functools.cache(len))
# Methods that run although no code mentions their names.
_IMPLICIT_METHODS = ("__call__", "__init__", "__getitem__", "forward")


def standing_for(wrapper: Function, *called: Callable[..., Any] | None) -> Function:
    """Marks `wrapper`, a function of this package, as calling the user's functions `called`.

    `user_functions` then looks through the wrapper. Error messages point at the first of `called`.
    """
    vars(wrapper).update(__wrapped__=called[0], calls_into=called)
    return wrapper


def is_user_class(cls: type) -> bool:
    path = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return is_user_file(path) if path else cls.__module__ == "__main__"


def is_library_object(holder: Any) -> bool:
    """Whether `holder` is a library's module, or a class or an object of torch's or Triton's.

    These gain members as they are used, so their members say nothing about the user's code.
    """
    if isinstance(holder, types.ModuleType):
        path = vars(holder).get("__file__")
        return bool(path) and not is_user_file(str(path))
    cls = holder if isinstance(holder, type) else type(holder)
    return cls.__module__.partition(".")[0] in ("torch", "triton") and not is_user_class(cls)


def attributes_of(item: object, names: Iterable[str]) -> list[Named]:
    """The attributes in `item.__dict__` that are among `names`. No property or hook is run."""
    members = getattr(item, "__dict__", {})
    return [Named(name, members[name]) for name in names if name in members]


def with_attributes(
    variables: Iterable[Named], names: list[str], within: type = object
) -> Iterator[Named]:
    """Yields `variables`, and then their attributes that are among `names`, to any depth.

    For example, the variable `pkg` may give `pkg`, `pkg.inner` and `pkg.inner.scale`. Only
    instances of `within` are searched for attributes, and never a library's objects.
    """
    walk = Walk(variables, breadth_first=True)
    for path, item in walk:
        yield Named(path, item)
        if isinstance(item, within) and walk.is_first_visit(item) and not is_library_object(item):
            walk.add(Named(f"{path}.{name}", value) for name, value in attributes_of(item, names))


def named_by(function: types.FunctionType) -> list[Any]:
    """The globals, closure variables and defaults of `function`, and the attributes it names."""
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    variables = bytecode.variables_of(function) + [Named("default", value) for value in defaults]
    return [value for _, value in with_attributes(variables, sorted(names_of(function)))]


def functions_in_closure(function: types.FunctionType) -> list[types.FunctionType]:
    """The functions in the closure, which is where a library's decorator keeps the user's one."""
    closure = bytecode.closure_of(function)
    return [value for _, value in closure if isinstance(value, types.FunctionType)]


def parts_of_callable(item: object) -> dict[str, Any]:
    """What a method, a property or a `functools.partial` is made of. It is empty for anything else.

    Bundles store the keys, as part of the labels in bundle/sources.py, so they must not change.
    """
    match item:
        case types.MethodType():
            return {"function": item.__func__, "self": item.__self__}
        case staticmethod() | classmethod():
            return {"function": item.__func__}
        case property():
            return {"function": item.fget}
        case functools.partial():
            return {"function": item.func, "args": item.args, "keywords": item.keywords}
    return {}


def contents_of(item: Any) -> Iterable[Any] | None:
    """What a container or a callable holds, or the user's classes that `item` inherits from.

    The result is None for any other kind of object.
    """
    match item:
        case tuple() | list() | dict() if len(item) > _LONGEST_CONTAINER:
            return ()
        case tuple() | list():
            return item
        case dict():
            return list(item.items())
        case _ if parts := parts_of_callable(item):
            return parts.values()
        case _ if type(item) is _CACHED_FUNCTION:
            return (item.__wrapped__,)
        case type() if is_user_class(item):
            return item.__bases__
    return (type(item),) if is_user_class(type(item)) else None


def members_of(item: Any) -> list[Named]:
    """The attributes of one of the user's classes or objects, with their names.

    Python's own attributes, such as `__firstlineno__`, are left out unless they are functions.
    """
    if not is_user_class(item if isinstance(item, type) else type(item)):
        return []
    return [
        Named(name, value)
        for name, value in list(getattr(item, "__dict__", {}).items())
        if not name.startswith("__") or isinstance(value, types.FunctionType)
    ]


def user_functions(fn: Callable[..., Any]) -> list[types.FunctionType]:
    """The user's functions that `fn` may call, directly or not. `fn` is first, if it is one."""
    found = []
    walk = Walk[Any]([fn], _IMPLICIT_METHODS)
    for item in filter(walk.is_first_visit, walk):
        if is_user_function(item):
            found.append(item)
            walk.names |= names_of(item)
            walk.add(named_by(item))
        elif isinstance(item, types.FunctionType):
            walk.add((*functions_in_closure(item), *getattr(item, "calls_into", ())))
        else:
            walk.add(contents_of(item) or ())
            walk.add_when_named(members_of(item))
    return found


def code_reached_by(fn: Callable[..., Any]) -> Iterator[types.CodeType]:
    """Yields the code objects of `user_functions(fn)`, and those nested in them."""
    for function in user_functions(fn):
        yield from bytecode.nested_code(function.__code__)


def names_in(fn: Callable[..., Any]) -> set[str]:
    """The attributes, globals and strings that `fn`, or a user's function it reaches, mentions."""
    return set().union(*map(bytecode.names_and_strings_of, user_functions(fn)))
