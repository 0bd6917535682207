"""Says which places each of Python's operations reads, such as `config.block` or `len(sizes)`.

Nothing here runs a user's code. Where Python would, as for a property, that code is watched when it
runs. Code that is not watched, such as a function in C, is taken to read all of every container and
plain object that it is given.
"""

import builtins
import collections
import contextvars
import enum
import functools
import gc
import operator
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy
import torch

from .. import _compat, _native, _patches
from ..plan.state import Kind, Place
from ..user_code.reach import is_user_class, parts_of_callable
from ..user_code.walk import Walk
from .state_record import Access, StateRecord
from .symbols import SYMBOLIC, Traced
from .type_tests import STAND_INS

# A read whose place gives the operation's result directly, so that a variable can stand for it.
Found = tuple[Place, Access] | None

_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_COLLECTIONS = (list, set, collections.deque)
_DICT_VIEWS: tuple[type, ...] = (
    types.MappingProxyType,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)
_ARRAYS = (numpy.ndarray, bytearray)
# A larger array is not guarded, because comparing it would cost more than the rest of a call.
LARGEST_ARRAY_BYTES = 4096
_TENSOR_METADATA = ("shape", "dtype", "device", "requires_grad")
_KEY_TYPES = (
    *(str, bytes, int, float, type(None), type, enum.Enum, types.FunctionType),
    *(torch.dtype, torch.device),
)
_MADE_BY_THE_TRACE = (_compat.FakeTensor, Traced, *SYMBOLIC)
_C_METHODS = (types.BuiltinFunctionType, types.MethodWrapperType)
_C_METHOD_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_MUTATING_METHODS = frozenset(
    (
        *("append", "appendleft", "extend", "extendleft", "insert", "add", "update", "clear"),
        *("remove", "discard", "sort", "reverse", "rotate", "move_to_end"),
    )
)
# These methods also return something that was in the container.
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


def _is_a(value: Any, classes: Any) -> bool:
    """`isinstance`, but without asking for `__class__`, which a proxy may compute."""
    return issubclass(type(value), classes)


def _is_key(value: Any) -> bool:
    """Whether `value` is a key that finds the same item in every call."""
    if _is_a(value, tuple):
        return all(map(_is_key, value))
    return _is_a(value, _KEY_TYPES)


def _class_attribute(cls: type, name: str) -> Any:
    return _native.bridge().fetch(Kind.CLASS_ATTRIBUTE, cls, name)


def _is_absent(value: Any) -> bool:
    return value is _native.bridge().ABSENT


def _has_own(value: Any, method: str) -> bool:
    """Whether the class of `value` defines this method in Python."""
    return _is_a(_class_attribute(type(value), method), types.FunctionType)


def _label(value: Any) -> str:
    """What messages call an object whose variable's name is not known."""
    named = value if _is_a(value, (type, types.ModuleType, types.FunctionType)) else type(value)
    return str(getattr(named, "__name__", "module"))


def _instance_dict(value: Any) -> dict[str, Any] | None:
    members = Place(Kind.FIELD, value, "__dict__").fetch()
    return members if _is_a(members, dict) else None


class StatePlaces:
    """Adds to a StateRecord the places that each operation reads or writes.

    `is_watched` says whether the instructions of a function will be reported when it runs.
    """

    def __init__(self, record: StateRecord, is_watched: Callable[[types.CodeType], bool]) -> None:
        self._record = record
        self._is_watched = is_watched
        # The name under which each container was last found, by its id. It is only for messages.
        self._names: dict[int, str] = {}

    def _read(self, kind: Kind, holder: Any, key: Any, name: str) -> Found:
        place = Place(kind, holder, key)
        if kind in (Kind.ITEM, Kind.CLASS_ATTRIBUTE) and _is_patched_by_us(key, place.fetch()):
            return None
        access = self._record.read(place, name)
        if access is None:
            return None
        if _is_a(access.value, (dict, *_COLLECTIONS)) and key != "__dict__":
            self._names[id(access.value)] = name
        return place, access

    def _name(self, container: Any) -> str:
        return self._names.get(id(container)) or f"a {type(container).__name__}"

    def global_(self, namespace: dict[str, Any], name: str) -> Found:
        found = self._read(Kind.ITEM, namespace, name, name)
        if name in namespace:
            return found
        return self._read(Kind.ITEM, vars(builtins), name, name)

    def cell(self, cell: types.CellType, name: str) -> Found:
        return self._read(Kind.FIELD, cell, "cell_contents", name)

    def class_attribute(self, cls: type, name: str) -> Found:
        if cls.__flags__ & _IMMUTABLE_TYPE:
            return None
        return self._read(Kind.CLASS_ATTRIBUTE, cls, name, f"{cls.__name__}.{name}")

    def attribute(self, owner: Any, name: str) -> Found:
        """Follows Python's rules for `owner.name` as far as they need no Python code."""
        cls = type(owner)
        if issubclass(cls, _MADE_BY_THE_TRACE) or _is_per_call(cls):
            return None
        if issubclass(cls, type):
            return self.class_attribute(owner, name)
        if cls is super:
            for base in getattr(owner.__self_class__, "__mro__", ()):
                self.class_attribute(base, name)
            return None
        label = f"{_label(owner)}.{name}"
        if not cls.__flags__ & _IMMUTABLE_TYPE:
            self._read(Kind.FIELD, owner, "__class__", f"{cls.__name__}.__class__")
        found, member = self.class_attribute(cls, name), _class_attribute(cls, name)
        is_descriptor = hasattr(type(member), "__get__")
        if _compat.is_triton_settings(owner) or (
            _is_a(owner, threading.local) and not is_descriptor
        ):
            self._read(Kind.CALL, owner, (getattr, name), label)
            return None
        if issubclass(cls, (torch.Tensor, *_ARRAYS)):
            self._data_of(owner)
        if type(member) is types.MemberDescriptorType and not cls.__flags__ & _IMMUTABLE_TYPE:
            found = self._read(Kind.FIELD, owner, member, label)
        elif (members := _instance_dict(owner)) is not None:
            if cls is not types.ModuleType:
                self._read(Kind.FIELD, owner, "__dict__", f"{_label(owner)}.__dict__")
            own = self._read(Kind.ITEM, members, name, label)
            found = own if name in members or _is_absent(member) else found
            if is_descriptor:
                return None
        return None if _has_own(owner, "__getattribute__") else found

    def method(self, owner: Any, code: types.CodeType) -> None:
        """Records how a method that is starting was found, even if no code names it."""
        if _is_a(owner, _MADE_BY_THE_TRACE):
            return
        for cls in type(owner).__mro__:
            member = vars(cls).get(code.co_name)
            function: Any = parts_of_callable(member).get("function", member)
            if _is_a(function, types.FunctionType) and function.__code__ is code:
                self.class_attribute(type(owner), code.co_name)
                self.class_attribute(cls, code.co_name)
                self._function(function)

    def item(self, container: Any, key: Any) -> Found:
        """`container[key]`."""
        if _is_a(container, _DICT_VIEWS):
            return self.item(gc.get_referents(container)[0], key)
        self.deeply([key])
        if _is_a(container, dict) and _is_key(key):
            found = self._read(Kind.ITEM, container, key, self._item_name(container, key))
            return None if _has_own(container, "__getitem__") else found
        if type(container) is list and type(key) is int:
            name = self._item_name(container, key)
            return self._read(Kind.CALL, container, (operator.getitem, key), name)
        self.contents(container)
        return None

    def _item_name(self, container: Any, key: Any) -> str:
        if type(key) is bytes and self._name(container) == "_Environ._data":
            return f"os.environ[{key.decode(errors='replace')!r}]"
        return f"{self._name(container)}[{key!r}]"

    def membership(self, key: Any, container: Any) -> None:
        """`key in container`."""
        name = self._name(container)
        if _is_a(container, dict) and _is_key(key):
            # The item is read too if the function assigns to it, so that a memo is recognized.
            if self._record.has_written(Place(Kind.ITEM, container, key)) or key not in container:
                self.item(container, key)
            else:
                self._read(Kind.CALL_ON_DICT, container, (dict.__contains__, key), name)
        elif _is_a(container, set) and _is_key(key):
            self._read(Kind.CALL, container, (set.__contains__, key), name)
        else:
            self.deeply([key, container])

    def measure(self, container: Any, function: Callable[[Any], Any]) -> None:
        """`len(container)` or `bool(container)`, given as `function`."""
        if _is_a(container, (dict, *_COLLECTIONS)) and not _has_own(container, "__len__"):
            kind = Kind.CALL_ON_DICT if _is_a(container, dict) else Kind.CALL
            self._read(kind, container, (function,), self._name(container))
        else:
            self.contents(container)

    def _places_in(self, container: Any) -> Iterator[tuple[Place, str]]:
        """Yields the places of a container's contents. The first has its keys or its items."""
        name = self._name(container)
        if not _is_a(container, dict):
            yield Place(Kind.CALL, container, (tuple,)), name
            return
        # An OrderedDict keeps its order outside the dict.
        is_reorderable = _is_a(container, collections.OrderedDict) and len(container) > 1
        kind = Kind.CALL if is_reorderable else Kind.CALL_ON_DICT
        yield Place(kind, container, (tuple,)), name
        for key in filter(_is_hashable_constant, list(dict.keys(container))):
            yield Place(Kind.ITEM, container, key), f"{name}[{key!r}]" if _is_key(key) else name

    def contents(self, value: Any) -> None:
        """Iterating over `value`, which reads its items but not what is inside those."""
        if _is_a(value, _DICT_VIEWS):
            self.contents(gc.get_referents(value)[0])
        elif _is_a(value, (dict, *_COLLECTIONS)):
            self._record.read_written_items(value)
            for place, name in self._places_in(value):
                self._record.read(place, name)
        elif _is_a(value, (torch.Tensor, *_ARRAYS)) and not _is_a(value, _MADE_BY_THE_TRACE):
            self._data_of(value)

    def _data_of(self, value: Any) -> None:
        """A real tensor's metadata, or a small array's bytes. Both can change in place."""
        if _is_a(value, torch.Tensor):
            with _compat.no_torch_function():
                for name in _TENSOR_METADATA:
                    self._read(Kind.CALL, value, (getattr, name), f"a tensor's {name}")
                self._read(Kind.CALL, value, (torch.Tensor.stride,), "a tensor's strides")
        elif type(value) is bytearray:
            if len(value) <= LARGEST_ARRAY_BYTES:
                self._read(Kind.CALL, value, (bytes,), "a bytearray")
        elif value.nbytes <= LARGEST_ARRAY_BYTES:
            self._read(Kind.CALL, value, (numpy.ndarray.tobytes,), "an array")

    def deeply(self, values: Iterable[Any]) -> None:
        """Passing `values` to code that is not watched, and so may read anything in them."""
        walk = Walk((value, True) for value in values)
        for value, may_open in walk:
            if _is_a(value, (str, int, float, *_MADE_BY_THE_TRACE)) or not walk.is_first_visit(
                value
            ):
                continue
            self.contents(value)
            if _is_a(value, _DICT_VIEWS):
                walk.add([(gc.get_referents(value)[0], may_open)])
            elif _is_a(value, dict):
                walk.add((item, may_open) for item in list(dict.values(value)))
            elif _is_a(value, (tuple, *_COLLECTIONS)):
                walk.add((item, may_open) for item in gc.get_referents(value))
            elif callable(value):
                self.callable(value)
            elif _is_record(value) and (may_open or hasattr(type(value), "__dataclass_fields__")):
                # Following every object's objects could reach most of the program.
                for name in _attribute_names(value):
                    if found := self.attribute(value, name):
                        walk.add([(found[1].value, False)])

    def _function(self, function: types.FunctionType) -> None:
        name = function.__name__
        self._read(Kind.FIELD, function, "__code__", f"{name}.__code__")
        for field in ("__defaults__", "__kwdefaults__"):
            if getattr(function, field):
                self._read(Kind.FIELD, function, field, f"{name}.{field}")
        self.contents(function.__kwdefaults__)

    def callable(self, callee: Any) -> bool:
        """Records the code that a call of `callee` runs. Returns whether that code is watched."""
        if _is_a(callee, types.FunctionType):
            if self._is_watched(callee.__code__):
                self._function(callee)
                return True
            # A library's decorator, or one of our wrappers, may call the user's function.
            members = vars(callee)
            for inner in members.get("calls_into") or [members.get("__wrapped__")]:
                self.callable(inner)
            return False
        if _is_a(callee, types.MethodType):
            return self.callable(callee.__func__)
        if _is_a(callee, functools.partial):
            self.contents(callee.keywords)
            if not self.callable(callee.func):
                self.deeply([*callee.args, *callee.keywords.values()])
                return False
            return True
        cls, name = (callee, "__init__") if _is_a(callee, type) else (type(callee), "__call__")
        method = _class_attribute(cls, name)
        if _is_a(method, types.FunctionType) and self.callable(method):
            self.class_attribute(cls, name)
            return True
        if not _is_a(callee, type) and (members := _instance_dict(callee)):
            self.callable(members.get("__wrapped__"))
        return False

    def call(self, callee: Any, args: list[Any]) -> Found:
        """`callee(*args)`. Keyword arguments are among `args` too."""
        if _is_a(callee, _C_METHODS) and not _is_a(callee.__self__, (types.ModuleType, type(None))):
            return self._method_call(callee.__name__, callee.__self__, args)
        if _is_a(callee, _C_METHOD_DESCRIPTORS) and args:
            return self._method_call(callee.__name__, args[0], args[1:])
        name = _BUILTIN_NAMES.get(id(callee))
        if name in ("getattr", "hasattr") and len(args) > 1 and type(args[1]) is str:
            found = self.attribute(args[0], args[1])
            return found if name == "getattr" else None
        if name in ("setattr", "delattr") and len(args) > 1 and type(args[1]) is str:
            self.assign_attribute(args[0], args[1], *args[2:3])
        elif name in ("len", "bool") and args:
            self.measure(args[0], callee)
        elif name == "vars" and args:
            self._read(Kind.FIELD, args[0], "__dict__", f"{_label(args[0])}.__dict__")
        elif name in _ITERATING_BUILTINS:
            for value in args:
                self.contents(value)
        elif _compat.is_flag_getter(callee) and all(map(_is_key, args)):
            self._flag(callee, args)
        elif name not in _SHALLOW_BUILTINS and not self.callable(callee):
            self.deeply(args)
        return None

    def _flag(self, getter: Any, args: list[Any]) -> None:
        if _compat.is_flag_in_key(getter, args):
            return
        key: tuple[Any, ...] = (type(getter).__call__, *args)
        value = Place(Kind.CALL, getter, key).fetch()
        if hasattr(type(value), "__members__"):  # A C++ enum gives a new object each time.
            key = (_number_of_enum, *args)
        elif value is None or not _is_key(value):
            return  # This is no flag but torch's own state, such as its modes.
        self._read(Kind.CALL, getter, key, f"torch's setting {getter.__name__}")

    def _method_call(self, name: str, owner: Any, args: list[Any]) -> Found:
        """A call of a method that is written in C."""
        key = args[0] if args else None
        is_dict = _is_a(owner, (dict, types.MappingProxyType))
        if is_dict and name in ("get", "__getitem__") and args:
            return self.item(owner, key)
        if _is_a(owner, dict) and name in ("setdefault", "pop") and _is_key(key):
            found = self.item(owner, key)
            if name == "setdefault" and key in owner:
                return found
            self.assign_item(owner, key)
        elif name in ("__setitem__", "__delitem__") and args:
            self.assign_item(owner, key)
        elif name == "__contains__" and args:
            self.membership(key, owner)
        elif name in ("__getattribute__", "__setattr__") and type(key) is str:
            (self.assign_attribute if name == "__setattr__" else self.attribute)(owner, *args[:2])
        elif _is_a(owner, (dict, *_COLLECTIONS)) and name in _MUTATING_METHODS | _TAKING_METHODS:
            self.mutate(owner, reads_it=name in _TAKING_METHODS)
            if name in ("extend", "extendleft", "update"):
                self.contents(key)
        elif is_dict and name in ("keys", "values", "items", "copy"):
            self.contents(owner)
        elif _is_a(owner, contextvars.ContextVar) and name == "get":
            self._read(Kind.CALL, owner, (contextvars.ContextVar.get,), owner.name)
        elif name != "__init__":
            self.deeply([owner, *args])
        return None

    def mutate(self, container: Any, reads_it: bool = False) -> None:
        if _is_a(container, (dict, *_COLLECTIONS)):
            self._record.mutate(container, self._places_in(container))
            if reads_it:
                self.measure(container, len)

    def assign_item(self, container: Any, key: Any) -> Access | None:
        if _is_a(container, dict) and _is_key(key):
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
        elif (members := _instance_dict(owner)) is not None:
            place = Place(Kind.ITEM, members, name)
        else:
            return None
        return self._record.write(place, f"{_label(owner)}.{name}")


def _number_of_enum(getter: Callable[..., Any], *args: Any) -> int:
    return int(getter(*args).value)


def _is_hashable_constant(key: Any) -> bool:
    return not _is_a(key, _MADE_BY_THE_TRACE)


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
    return [*slots, *(_instance_dict(value) or ())]
