"""Says which places each of Python's operations reads, such as `config.block` or `len(sizes)`.

Calls are in state_calls.py. Nothing here runs a user's code. Where Python would, as for a property,
that code is watched when it runs. Code that is not watched, such as a function in C, is taken to
read all of every container and plain object that it is given.
"""

import array
import builtins
import collections
import enum
import functools
import gc
import operator
import re
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy
import torch

from .. import _compat, _native, _patches
from ..kernel.arguments import tensors_in
from ..plan.state import Kind, Place
from ..user_code.reach import is_user_class, parts_of_callable
from ..user_code.walk import Walk
from .state_record import Access, StateRecord
from .symbols import SYMBOLIC, Traced
from .type_tests import STAND_INS

# A read whose place gives the operation's result directly, so that a variable can stand for it.
Found = tuple[Place, Access] | None

_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
COLLECTIONS = (list, set, collections.deque)
_DICT_VIEWS: tuple[type, ...] = (
    types.MappingProxyType,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)
_ARRAYS = (numpy.ndarray, array.array, bytearray)
# A larger array is not guarded, because comparing it would cost more than the rest of a call.
LARGEST_ARRAY_BYTES = 4096
_KEY_TYPES = (
    *(str, bytes, int, float, type(None), type, enum.Enum, types.FunctionType),
    *(torch.dtype, torch.device),
)
_MADE_BY_THE_TRACE = (_compat.FakeTensor, Traced, *SYMBOLIC)
C_METHODS = (types.BuiltinFunctionType, types.MethodWrapperType)
MUTATING_METHODS = frozenset(
    (
        *("append", "appendleft", "extend", "extendleft", "insert", "add", "update", "clear"),
        *("remove", "discard", "sort", "reverse", "rotate", "move_to_end"),
    )
)
_CACHED_FUNCTION = type(functools.cache(len))


def is_a(value: Any, classes: Any) -> bool:
    """`isinstance`, but without asking for `__class__`, which a proxy may compute."""
    return issubclass(type(value), classes)


def is_key(value: Any) -> bool:
    """Whether `value` is a key that finds the same item in every call."""
    if is_a(value, tuple):
        return all(map(is_key, value))
    return is_a(value, _KEY_TYPES)


def _class_attribute(cls: type, name: str) -> Any:
    return _native.bridge().fetch(Kind.CLASS_ATTRIBUTE, cls, name)


def _is_absent(value: Any) -> bool:
    return value is _native.bridge().ABSENT


def _has_own(value: Any, method: str) -> bool:
    """Whether the class of `value` defines this method in Python."""
    return is_a(_class_attribute(type(value), method), types.FunctionType)


def instance_dict(value: Any) -> dict[str, Any] | None:
    members = Place(Kind.FIELD, value, "__dict__").fetch()
    return members if is_a(members, dict) else None


class StatePlaces:
    """Adds to a StateRecord the places that each operation reads or writes.

    `is_watched` says whether the instructions of a function will be reported when it runs.
    """

    def __init__(self, record: StateRecord, is_watched: Callable[[types.CodeType], bool]) -> None:
        self._record = record
        # Whether a tensor has been looked up in a container, which finds it by identity.
        self.has_tensor_keys = False
        self._is_watched = is_watched
        self._names = record.names
        # The functions under `functools.lru_cache` that have been called, by their ids.
        self._cached_functions: dict[int, Any] = {}
        # The walk of the outermost running `deeply`, which an inner one adds to.
        self._walk: Walk[tuple[Any, int]] | None = None

    def read(self, kind: Kind, holder: Any, key: Any, name: str) -> Found:
        place = Place(kind, holder, key)
        if kind in (Kind.ITEM, Kind.CLASS_ATTRIBUTE) and _is_patched_by_us(key, place.fetch()):
            return None
        access = self._record.read(place, name)
        if access is None:
            return None
        if not is_key(access.value) and type(access.value) is not types.ModuleType:
            self._names[id(access.value)] = name
        return place, access

    def _name(self, container: Any) -> str:
        return self._names.get(id(container)) or f"a {type(container).__name__}"

    def label(self, owner: Any) -> str:
        """What messages call an object: the name that it was found under, or else its class's."""
        named = owner if is_a(owner, (type, types.ModuleType, types.FunctionType)) else type(owner)
        return self._names.get(id(owner)) or str(getattr(named, "__name__", "module"))

    def class_of(self, value: Any) -> None:
        cls = type(value)
        if not (cls.__flags__ & _IMMUTABLE_TYPE or is_a(value, _MADE_BY_THE_TRACE)):
            self.read(Kind.FIELD, value, "__class__", f"{self.label(value)}.__class__")

    def global_(self, namespace: dict[str, Any], name: str) -> Found:
        found = self.read(Kind.ITEM, namespace, name, name)
        if name in namespace:
            return found
        return self.read(Kind.ITEM, vars(builtins), name, name)

    def cell(self, cell: types.CellType, name: str) -> Found:
        return self.read(Kind.FIELD, cell, "cell_contents", name)

    def class_attribute(self, cls: type, name: str) -> Found:
        if cls.__flags__ & _IMMUTABLE_TYPE:
            return None
        return self.read(Kind.CLASS_ATTRIBUTE, cls, name, f"{cls.__name__}.{name}")

    def attribute(self, owner: Any, name: str) -> Found:
        """Follows Python's rules for `owner.name` as far as they need no Python code."""
        cls = type(owner)
        if issubclass(cls, _MADE_BY_THE_TRACE) or _is_per_call(cls):
            return None
        # A namespace in torch.ops is a cache that the collection of any library may clear. A plan
        # notices by other means that an op was defined again.
        if cls is type(torch.ops.aten):
            return None
        if issubclass(cls, type):
            self.class_attribute(cls, name)
            found = self.class_attribute(owner, name)
            return found if _is_absent(_class_attribute(cls, name)) else None
        if cls is super:
            for base in getattr(owner.__self_class__, "__mro__", ()):
                self.class_attribute(base, name)
            return None
        label = f"{self.label(owner)}.{name}"
        self.class_of(owner)
        found, member = self.class_attribute(cls, name), _class_attribute(cls, name)
        is_descriptor = hasattr(type(member), "__get__")
        if _compat.is_triton_settings(owner) or (
            is_a(owner, threading.local) and not is_descriptor
        ):
            self.read(Kind.CALL, owner, (getattr, name), label)
            return None
        if issubclass(cls, (torch.Tensor, *_ARRAYS)):
            self._data_of(owner)
        if type(member) is types.MemberDescriptorType and not cls.__flags__ & _IMMUTABLE_TYPE:
            found = self.read(Kind.FIELD, owner, member, label)
        elif (members := instance_dict(owner)) is not None:
            if cls is not types.ModuleType:
                self.read(Kind.FIELD, owner, "__dict__", f"{self.label(owner)}.__dict__")
            own = self.read(Kind.ITEM, members, name, label)
            found = own if name in members or _is_absent(member) else found
            if _is_absent(member) and name not in members:
                self._missing_attribute(owner, name)
        elif _is_absent(member):
            self._missing_attribute(owner, name)
        if type(member) is property and not is_a(member.fget, types.FunctionType):
            self.deeply([owner])
        is_computed = is_descriptor and type(member) is not types.MemberDescriptorType
        return None if is_computed or _has_own(owner, "__getattribute__") else found

    def _missing_attribute(self, owner: Any, name: str) -> None:
        """A `__getattr__` in C is not watched. A config class may use `dict.get` as its own."""
        lookup = _class_attribute(type(owner), "__getattr__")
        if not (_is_absent(lookup) or is_a(lookup, types.FunctionType)):
            self.item(owner, name) if is_a(owner, dict) else self.deeply([owner])

    def method(self, owner: Any, code: types.CodeType) -> None:
        """Records how a method that is starting was found, even if no code names it."""
        if is_a(owner, _MADE_BY_THE_TRACE):
            return
        for cls in type(owner).__mro__:
            member = vars(cls).get(code.co_name)
            function: Any = parts_of_callable(member).get("function", member)
            if is_a(function, types.FunctionType) and function.__code__ is code:
                self.class_attribute(type(owner), code.co_name)
                self.class_attribute(cls, code.co_name)
                self._function(function)

    def item(self, container: Any, key: Any) -> Found:
        """`container[key]`."""
        if is_a(container, _DICT_VIEWS):
            return self.item(gc.get_referents(container)[0], key)
        self.deeply([key])
        key = _decided(key) if is_a(container, dict) else key
        if is_a(container, dict) and is_key(key):
            found = self.read(Kind.ITEM, container, key, self._item_name(container, key))
            return None if _has_own(container, "__getitem__") else found
        if type(container) is list and type(key) is int:
            name = self._item_name(container, key)
            return self.read(Kind.CALL, container, (operator.getitem, key), name)
        self.has_tensor_keys |= bool(tensors_in(key))
        self.contents(container)
        return None

    def _item_name(self, container: Any, key: Any) -> str:
        if type(key) is bytes and self._name(container).lower().endswith("environ._data"):
            return f"os.environ[{key.decode(errors='replace')!r}]"
        name = self._name(container)
        # A module keeps its parameters, buffers and children in dicts, but they read as attributes.
        if (owner := re.fullmatch(r"(.*)\.__dict__\['_\w+s'\]", name)) and type(key) is str:
            return f"{owner[1]}.{key}"
        return f"{name}[{key!r}]"

    def membership(self, key: Any, container: Any) -> None:
        """`key in container`."""
        name = self._name(container)
        key = _decided(key) if is_a(container, (dict, set)) else key
        if is_a(container, dict) and is_key(key):
            # The item is read too if the function assigns to it, so that a memo is recognized.
            if self._record.has_written(Place(Kind.ITEM, container, key)) or key not in container:
                self.item(container, key)
            else:
                self.read(Kind.CALL_ON_DICT, container, (dict.__contains__, key), name)
        elif is_a(container, set) and is_key(key):
            self.read(Kind.CALL, container, (set.__contains__, key), name)
        else:
            self.has_tensor_keys |= bool(tensors_in(key))
            self.deeply([key, container])

    def measure(self, container: Any, function: Callable[[Any], Any]) -> None:
        """`len(container)` or `bool(container)`, given as `function`."""
        if is_a(container, (dict, *COLLECTIONS)) and not _has_own(container, "__len__"):
            kind = Kind.CALL_ON_DICT if is_a(container, dict) else Kind.CALL
            self.read(kind, container, (function,), self._name(container))
        else:
            self.contents(container)

    def _places_in(self, container: Any) -> Iterator[tuple[Place, str]]:
        """Yields the places of a container's contents. The first has its keys or its items."""
        name = self._name(container)
        if not is_a(container, dict):
            yield Place(Kind.CALL, container, (tuple,)), name
            return
        # An OrderedDict keeps its order outside the dict.
        is_reorderable = is_a(container, collections.OrderedDict) and len(container) > 1
        kind = Kind.CALL if is_reorderable else Kind.CALL_ON_DICT
        yield Place(kind, container, (tuple,)), name
        for key in filter(_is_hashable_constant, list(dict.keys(container))):
            yield Place(Kind.ITEM, container, key), f"{name}[{key!r}]" if is_key(key) else name

    def contents(self, value: Any) -> None:
        """Iterating over `value`, which reads its items but not what is inside those."""
        if is_a(value, _DICT_VIEWS):
            self.contents(gc.get_referents(value)[0])
        elif is_a(value, (dict, *COLLECTIONS)):
            self._record.read_written_items(value)
            for place, name in self._places_in(value):
                self._record.read(place, name)
        elif is_a(value, (torch.Tensor, *_ARRAYS)) and not is_a(value, _MADE_BY_THE_TRACE):
            self._data_of(value)

    def _data_of(self, value: Any) -> None:
        """A real tensor's metadata, or a small array's bytes. Both can change in place."""
        if is_a(value, torch.Tensor):
            name = f"the layout of {self._names.get(id(value), 'a tensor')}"
            self.read(Kind.TENSOR_METADATA, value, None, name)
        elif is_a(value, numpy.ndarray):
            self.read(Kind.CALL, value, (getattr, "shape"), "an array's shape")
            if value.nbytes <= LARGEST_ARRAY_BYTES:
                self.read(Kind.CALL, value, (numpy.ndarray.tobytes,), "an array")
        elif len(value) * getattr(value, "itemsize", 1) <= LARGEST_ARRAY_BYTES:
            self.read(Kind.CALL, value, (bytes,), "an array")

    def deeply(self, values: Iterable[Any], object_depth: int = 1) -> None:
        """Passing `values` to code that is not watched, and so may read anything in them.

        Following every object's objects could reach most of the program, so that stops after
        `object_depth` of them. Containers and dataclasses do not count.
        """
        entries = [(value, object_depth) for value in values]
        if self._walk:
            return self._walk.add(entries)
        self._walk = walk = Walk(entries)
        try:
            for value, depth in walk:
                is_leaf = is_a(value, (str, int, float, *_MADE_BY_THE_TRACE))
                if not is_leaf and walk.is_first_visit(value):
                    walk.add(self._open(value, depth))
        finally:
            self._walk = None

    def _open(self, value: Any, depth: int) -> list[tuple[Any, int]]:
        """Reads what `value` holds, and returns that with the depth that is left for it."""
        self.contents(value)
        if is_a(value, dict):
            return [(item, depth) for item in list(dict.values(value))]
        if is_a(value, (tuple, *COLLECTIONS, *_DICT_VIEWS)):
            return [(item, depth) for item in gc.get_referents(value)]
        if callable(value):
            self.callable(value)
        elif _is_record(value) and (depth > 0 or hasattr(type(value), "__dataclass_fields__")):
            if (members := instance_dict(value)) is not None:
                self.measure(members, len)
            reads = (self.attribute(value, name) for name in _attribute_names(value))
            return [(found[1].value, depth - 1) for found in reads if found]
        return []

    def _function(self, function: types.FunctionType) -> None:
        name = function.__name__
        self.read(Kind.FIELD, function, "__code__", f"{name}.__code__")
        for field in ("__defaults__", "__kwdefaults__"):
            if getattr(function, field):
                self.read(Kind.FIELD, function, field, f"{name}.{field}")
        self.contents(function.__kwdefaults__)

    def callable(self, callee: Any) -> bool:
        """Records the code that a call of `callee` runs.

        Returns whether that code is watched, so that we will see what it reads of its arguments.
        """
        if is_a(callee, types.FunctionType):
            if self._is_watched(callee.__code__):
                self._function(callee)
                return True
            # A library's decorator, or one of our wrappers, passes its arguments on.
            members = vars(callee)
            inner = members.get("calls_into") or [members.get("__wrapped__")]
            return any(list(map(self.callable, inner)))
        if _compat.is_function_apply(callee):
            return self.callable(callee.__self__.forward)
        if is_a(callee, types.MethodType):
            return self.callable(callee.__func__)
        if is_a(callee, functools.partial):
            self.contents(callee.keywords)
            self._record.fixed_tensors += _tensors_in_tuple(callee.args)
            if not (is_watched := self.callable(callee.func)):
                self.deeply([*callee.args, *callee.keywords.values()])
            return is_watched
        if is_a(callee, C_METHODS):  # As in `max(keys, key=table.get)`.
            if callee.__name__ in MUTATING_METHODS:
                self.mutate(callee.__self__)
            elif not is_a(callee.__self__, (types.ModuleType, type)):
                self.deeply([callee.__self__])
            return False
        if is_a(callee, type):
            return self._method_named(callee, "__init__")
        if type(callee) is _CACHED_FUNCTION:
            self._cached_functions[id(callee)] = callee
        self.class_of(callee)
        if self._method_named(type(callee), "__call__"):
            return True
        members = instance_dict(callee) or {}
        is_watched = "__wrapped__" in members and self.callable(members["__wrapped__"])
        # An op has `__wrapped__` too, but the dispatcher reads the lists that an op is given.
        return is_watched and (type(callee) is _CACHED_FUNCTION or "_is_class" in members)

    def guard_caches_of(self, tensors: Iterable[torch.Tensor]) -> None:
        """Guards the present entries of each `lru_cache` that has given one of `tensors`."""
        wanted = set(map(id, tensors))
        for function in self._cached_functions.values():
            held = [each for each in gc.get_referents(function) if each is not vars(function)]
            caches = [each for each in held if type(each) is dict]
            # A bounded cache keeps its results in links, which only the function refers through.
            results = _tensors_in_tuple((*held, *(v for cache in caches for v in cache.values())))
            if wanted.isdisjoint(map(id, results)):
                continue
            self._record.fixed_tensors += results
            name = f"a result of {function.__name__}"
            for cache in caches:
                for key in list(cache):
                    self._record.read(Place(Kind.ITEM, cache, key), name)

    def _method_named(self, cls: type, name: str) -> bool:
        method = _class_attribute(cls, name)
        is_watched = is_a(method, types.FunctionType) and self.callable(method)
        if is_watched:
            self.class_attribute(cls, name)
        return is_watched

    def mutate(self, container: Any, reads_it: bool = False) -> None:
        if is_a(container, (dict, *COLLECTIONS)):
            self._record.mutate(container, self._places_in(container))
            if reads_it:
                self.measure(container, len)

    def assign_item(self, container: Any, key: Any) -> Access | None:
        if is_a(container, dict) and is_key(key):
            place = Place(Kind.ITEM, container, key)
        elif type(container) is list and type(key) is int:
            place = Place(Kind.CALL, container, (operator.getitem, key))
        else:
            self.deeply([key])
            self.mutate(container)
            return None
        return self._record.write(place, self._item_name(container, key))

    def assign_attribute(self, owner: Any, name: str, value: Any = None) -> Access | None:
        cls = type(owner)
        if _is_per_call(cls):
            self.deeply([value])  # What is put on a `ctx` is taken apart when the forward ends.
        if issubclass(cls, _MADE_BY_THE_TRACE) or _is_per_call(cls):
            return None
        if issubclass(cls, type):
            place = Place(Kind.CLASS_ATTRIBUTE, owner, name)
        elif issubclass(cls, threading.local):
            place = Place(Kind.CALL, owner, (getattr, name))
        elif type(member := _class_attribute(cls, name)) is types.MemberDescriptorType:
            place = Place(Kind.FIELD, owner, member)
        elif (members := instance_dict(owner)) is not None:
            place = Place(Kind.ITEM, members, name)
        else:
            return None
        return self._record.write(place, f"{self.label(owner)}.{name}")


def _tensors_in_tuple(value: Any) -> list[torch.Tensor]:
    """The tensors in nested tuples. What is in a list or a dict can be replaced."""
    if is_a(value, tuple):
        return [tensor for item in value for tensor in _tensors_in_tuple(item)]
    return [value] if is_a(value, torch.Tensor) else []


def _decided(key: Any) -> Any:
    """`key` with plain bools and floats in place of traced ones, which hashing would pin anyway."""
    if type(key) is tuple:
        return tuple(map(_decided, key))
    is_pinned = is_a(key, Traced) and type(key.traced_value) is not int
    return key.symbols.pin(key) if is_pinned else key


def _is_hashable_constant(key: Any) -> bool:
    return not is_a(key, _MADE_BY_THE_TRACE)


def _is_per_call(cls: type) -> bool:
    """Whether this is the class of `ctx`, which we make anew for each call."""
    return "_tff_state" in vars(cls)


def _is_patched_by_us(key: Any, value: Any) -> bool:
    """Whether one of our patches is in this place, or may be while another thread compiles."""
    if type(key) is str and key in STAND_INS and (_is_absent(value) or callable(value)):
        return True
    return _patches.is_replacement(value)


def _is_record(value: Any) -> bool:
    """Whether `value` is a plain object that a library could take apart, such as a config."""
    cls = type(value)
    is_namespace = cls is types.SimpleNamespace or cls.__module__ == "argparse"
    if is_namespace or hasattr(cls, "__dataclass_fields__"):
        return True
    return not cls.__flags__ & _IMMUTABLE_TYPE and is_user_class(cls)


def _attribute_names(value: Any) -> list[str]:
    members = (pair for cls in type(value).__mro__ for pair in vars(cls).items())
    slots = [name for name, member in members if type(member) is types.MemberDescriptorType]
    return [*slots, *(instance_dict(value) or ())]
