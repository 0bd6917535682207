"""Says which places a call reads or writes, as for `getattr(config, name)` or `table.get(key)`.

The common builtins and methods of containers are known exactly. Any other function that is not
watched is taken to read all of its arguments.
"""

import builtins
import contextvars
import copy
import logging
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

from .. import _compat
from ..plan.state import Kind, Place
from .state_places import C_METHODS, COLLECTIONS, MUTATING_METHODS, Found, StatePlaces, is_a, is_key
from .type_tests import STAND_INS

_C_METHOD_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType)
# These methods change a container, and also return something that was in it.
_TAKING_METHODS = frozenset(("pop", "popleft", "popitem"))
_BUILTIN_NAMES = {
    id(value): name
    for name, value in (*vars(builtins).items(), *STAND_INS.items())
    if getattr(value, "__name__", "").lstrip("_") == name
}
# These builtins look only at the identity or the class of their arguments.
_SHALLOW_BUILTINS = frozenset(("isinstance", "issubclass", "id", "type", "callable", "super"))
# These hand out the items of their arguments, and whatever then uses an item is watched.
_ITERATING_BUILTINS = frozenset(("enumerate", "zip", "reversed", "iter", "list", "tuple"))


def record_call(places: StatePlaces, callee: Any, args: list[Any]) -> Found:
    """`callee(*args)`. The values of keyword arguments are among `args` too."""
    if is_a(callee, C_METHODS) and not is_a(callee.__self__, (types.ModuleType, type(None))):
        return _method_call(places, callee.__name__, callee.__self__, args)
    if is_a(callee, _C_METHOD_DESCRIPTORS) and args:
        return _method_call(places, callee.__name__, args[0], args[1:])
    name = _BUILTIN_NAMES.get(id(callee))
    if name in ("getattr", "hasattr") and len(args) > 1 and type(args[1]) is str:
        found = places.attribute(args[0], args[1])
        return found if name == "getattr" else None
    if name in ("setattr", "delattr") and len(args) > 1 and type(args[1]) is str:
        places.assign_attribute(args[0], args[1], *args[2:3])
    elif name in ("len", "bool") and args:
        places.measure(args[0], callee)
    elif name == "vars" and args:
        places.read(Kind.FIELD, args[0], "__dict__", f"{places.label(args[0])}.__dict__")
    elif name in _ITERATING_BUILTINS:
        for value in args:
            places.contents(value)
    elif name in _SHALLOW_BUILTINS:
        for value in args[:1]:
            places.class_of(value)
    elif _compat.is_flag_getter(callee) and all(map(is_key, args)):
        _flag(places, callee, args)
    elif callee is copy.deepcopy:
        places.deeply(args, object_depth=sys.maxsize)
    elif not _only_prints(callee) and not places.callable(callee):
        places.deeply(args)
    return None


def _only_prints(callee: Any) -> bool:
    """Whether the call only logs or prints its arguments, which cannot change a plan."""
    function = callee.__func__ if is_a(callee, types.MethodType) else callee
    is_logging = is_a(function, types.FunctionType) and function.__globals__ is vars(logging)
    return is_logging or callee is print or callee is warnings.warn


def _flag(places: StatePlaces, getter: Any, args: list[Any]) -> None:
    if _compat.is_flag_in_key(getter, args):
        return
    key: tuple[Any, ...] = (type(getter).__call__, *args)
    value = Place(Kind.CALL, getter, key).fetch()
    if hasattr(type(value), "__members__"):  # A C++ enum gives a new object each time.
        key = (_number_of_enum, *args)
    elif value is None or not is_key(value):
        return  # This is no flag but torch's own state, such as its modes.
    places.read(Kind.CALL, getter, key, f"torch's setting {getter.__name__}")


def _number_of_enum(getter: Callable[..., Any], *args: Any) -> int:
    return int(getter(*args).value)


def _method_call(places: StatePlaces, name: str, owner: Any, args: list[Any]) -> Found:
    """A call of a method that is written in C."""
    key = args[0] if args else None
    is_dict = is_a(owner, (dict, types.MappingProxyType))
    if is_dict and name in ("get", "__getitem__") and args:
        return places.item(owner, key)
    if is_a(owner, dict) and name in ("setdefault", "pop") and is_key(key):
        found = places.item(owner, key)
        if name == "setdefault" and key in owner:
            return found
        places.assign_item(owner, key)
    elif name in ("__setitem__", "__delitem__") and args:
        places.assign_item(owner, key)
    elif name == "__contains__" and args:
        places.membership(key, owner)
    elif name == "__getattribute__" and type(key) is str:
        places.attribute(owner, key)
    elif name == "__setattr__" and type(key) is str:
        places.assign_attribute(owner, key, *args[1:2])
    elif is_a(owner, (dict, *COLLECTIONS)) and name in MUTATING_METHODS | _TAKING_METHODS:
        places.mutate(owner, reads_it=name in _TAKING_METHODS)
        if name == "update" and not is_a(key, dict):
            places.deeply([key])
        elif name in ("extend", "extendleft", "update"):
            places.contents(key)
    elif is_dict and name in ("keys", "values", "items", "copy"):
        places.contents(owner)
    elif is_a(owner, contextvars.ContextVar) and name == "get":
        places.read(Kind.CALL, owner, (contextvars.ContextVar.get,), owner.name)
    else:
        places.deeply(args if name == "__init__" else [owner, *args])
    return None
