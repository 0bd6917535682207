"""Says how a launcher reads an argument that is not a tensor, a number or a plain container.

csrc/torch/python/argument_reader.h reads them by the same rules:

- A record, which is a dataclass, a namespace or a slice, is read by its fields.
- A NumPy scalar is read as a number.
- Any other instance of a class that is written in Python, such as a module, is compared by
  identity. What the function reads from it is guarded as other state is.
"""

import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

from ..kernel.arguments import is_constant, sequence_of

NUMPY_FLOATS = (numpy.float64, numpy.float32, numpy.float16)
NUMPY_INTS = (
    *(numpy.int64, numpy.int32, numpy.int16, numpy.int8),
    *(numpy.uint64, numpy.uint32, numpy.uint16, numpy.uint8),
)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # Among CPython's `Py_TPFLAGS`.


@functools.lru_cache(maxsize=1024)
def slots_of_record(cls: type) -> tuple[str, ...] | None:
    """The fields of a record that are not in its `__dict__`. It is None for any other class."""
    if cls is slice:
        return "start", "stop", "step"
    if cls is types.SimpleNamespace:
        return ()
    # A dataclass with `eq=False` is compared by identity, by us as by Python.
    if not dataclasses.is_dataclass(cls) or cls.__eq__ is object.__eq__ or not _is_pure_python(cls):
        return None
    members = (pair for base in cls.__mro__ for pair in vars(base).items())
    return tuple(name for name, member in members if type(member) is types.MemberDescriptorType)


def _is_pure_python(cls: type) -> bool:
    """Whether the class keeps all its state in attributes, unlike a subclass of `dict` or `int`."""
    flags = (base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) for base in cls.__mro__[:-1])
    return type(cls).__name__ != "pybind11_type" and all(flag == _HEAP_TYPE for flag in flags)


def is_compared_by_identity(cls: type) -> bool:
    """Such an object's plans are dropped when it dies, so it must take weak references."""
    has_attributes = cls.__dictoffset__ != 0 and cls.__weakrefoffset__ != 0
    return has_attributes and _is_pure_python(cls) and slots_of_record(cls) is None


def is_object(value: Any) -> bool:
    return is_compared_by_identity(type(value)) and not is_constant(value)


class KindsOfTypes(dict[type, Any]):
    """What LauncherTypes in argument_reader.h needs to know of each class.

    A record's class has its slots here. Any other has whether it is compared by identity.
    """

    def __missing__(self, cls: type) -> Any:
        slots = slots_of_record(cls)
        self[cls] = is_compared_by_identity(cls) if slots is None else slots
        return self[cls]


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a record, in the order in which C++ reads them, or None for another value."""
    cls: type = type(value)
    slots = slots_of_record(cls)
    if slots is None:
        return None
    members = vars(value) if cls.__dictoffset__ else {}
    return {name: object.__getattribute__(value, name) for name in slots} | members


def record_with(cls: Any, fields: dict[str, Any]) -> Any:
    """Makes a record without running its constructor, which has run for the original."""
    if cls is slice:
        return slice(*fields.values())
    record = cls() if cls is types.SimpleNamespace else object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def walk_arguments(value: Any) -> Iterator[Any]:
    """Yields `value` and then everything inside its containers and records, with their keys."""
    yield value
    items: Any = value if isinstance(value, dict | tuple | list) else fields_of(value) or ()
    if isinstance(items, dict):
        yield from items
        items = items.values()
    for item in items:
        yield from walk_arguments(item)


def tensor_arguments(value: Any) -> list[torch.Tensor]:
    """As `tensors_in`, but it looks inside records too."""
    return [item for item in walk_arguments(value) if isinstance(item, torch.Tensor)]


def map_arguments(change: Callable[[Any], Any], value: Any) -> Any:
    """As `map_leaves`, but it looks inside records too. What does not change is not copied."""
    fields = None if isinstance(value, dict | tuple | list | torch.Tensor) else fields_of(value)
    if fields is not None:
        changed = map_arguments(change, fields)
        return value if changed is fields else record_with(type(value), changed)
    if not isinstance(value, dict | tuple | list):
        return change(value)
    old = list(value.values() if isinstance(value, dict) else value)
    new = [map_arguments(change, item) for item in old]
    if all(map(operator.is_, old, new)):
        return value
    return (
        dict(zip(value, new, strict=True))
        if isinstance(value, dict)
        else sequence_of(type(value), new)
    )
