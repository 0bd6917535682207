"""Splits what a launcher's function returns into a constant shape and the values of a plan.

A shape here is the structure of a result, such as "a tuple of two values". It is None for the next
value, `(constant,)` for a constant, or `(constructor, shapes)` for a container, whose constructor
takes a tuple of the items. csrc/torch/python/launcher_entry.cc rebuilds a result from its shape.
"""

import functools
from typing import Any

import torch

from .. import _compat
from .._fork import ForkSafeLock
from ..kernel.arguments import is_constant, sequence_of
from ..trace.arguments import fields_of, record_with


class FlatResult(list[Any]):
    """The number of a shape, and then the values that fill it. `original` is the whole result."""

    original: Any


def dict_with(keys: tuple[str, ...], values: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(keys, values, strict=True))


def record_of(cls: type, names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return record_with(cls, dict_with(names, values))


def wrapper_of(cls: Any, parts: tuple[Any, ...]) -> torch.Tensor:
    """Rebuilds an instance of a tensor subclass around the plain tensors that a plan returns."""
    return cls.__tensor_unflatten__(*parts)  # type: ignore[no-any-return]


class Shapes:
    """The shapes that one launcher has returned. A plan names one by its index in `by_number`."""

    def __init__(self) -> None:
        self.by_number: list[Any] = []
        self._numbers: dict[Any, int] = {}
        self._lock = ForkSafeLock()

    def flatten(self, result: Any) -> FlatResult:
        flat = FlatResult([0])
        flat.original = result
        flat[0] = self.number_of(*_split(result, flat))
        return flat

    def number_of(self, key: Any, shape: Any) -> int:
        """The number of the shape with this key. `shape` is added if the key is new."""
        with self._lock:
            number = self._numbers.setdefault(key, len(self.by_number))
            if number == len(self.by_number):
                self.by_number.append(shape)
        return number


def _split(value: Any, flat: FlatResult) -> tuple[Any, Any]:
    """Appends the values in `value` to `flat`. Returns a hashable key, and the shape."""
    cls = type(value)
    if cls in (str, torch.device):
        return (cls, value), (value,)
    if is_constant(value):
        return id(value), (value,)
    if cls is dict and all(type(key) is str for key in value):
        label: Any = tuple(value)
        constructor: Any = functools.partial(dict_with, label)
        value = value.values()
    elif cls is list or (isinstance(value, tuple) and not hasattr(value, "__dict__")):
        label = cls
        constructor = cls if cls in (tuple, list) else functools.partial(sequence_of, cls)
    elif _compat.is_wrapper_class(cls) and not value.requires_grad:
        label, constructor = cls, functools.partial(wrapper_of, cls)
        names, context = value.__tensor_flatten__()
        inner = {name: getattr(value, name) for name in names}
        with _compat.no_torch_function():
            value = inner, context, value.shape, value.stride()
    elif (fields := fields_of(value)) is not None:
        label = cls, *fields
        constructor = functools.partial(record_of, cls, tuple(fields))
        value = fields.values()
    else:
        flat.append(value)
        return None, None
    parts = [_split(item, flat) for item in value]
    return (label, *(key for key, _ in parts)), (constructor, tuple(shape for _, shape in parts))
