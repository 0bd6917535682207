"""Binds a launch's arguments to the kernel's parameters, and encodes them for the runtime.

It also has the helpers that walk nested arguments, which the whole package uses.
"""

import enum
import functools
import gc
import itertools
import struct
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .. import _compat
from .dlpack import DTYPES, TORCH_CONSTANTS

# The most programs that CUDA allows on each axis.
GRID_LIMITS = (2**31 - 1, 65535, 65535)


@dataclass(frozen=True)
class CallForm:
    """Which arguments of a launch were positional, and which were keywords.

    The form matters to Triton: a parameter named `num_warps` also sets the launch option, but only
    if it is passed as a keyword.
    """

    positional_count: int
    keywords: tuple[str, ...]
    # How each parameter's argument was flattened. It is empty if none is a tuple or a descriptor.
    structure: tuple[Any, ...] = ()


@dataclass(frozen=True)
class BoundLaunch:
    """A launch's arguments by name, defaults included, and its options such as `num_warps`."""

    kernel: Any
    parameters: dict[str, Any]
    options: dict[str, Any]
    form: CallForm

    @classmethod
    def of(cls, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "BoundLaunch":
        names = kernel.signature.parameters
        keywords = {name: value for name, value in kwargs.items() if name in names}
        bound = kernel.signature.bind(*args, **keywords)
        bound.apply_defaults()
        options = {name: value for name, value in kwargs.items() if name not in names}
        return cls(kernel, dict(bound.arguments), options, CallForm(len(args), tuple(kwargs)))

    def grid(self, grid: Any) -> tuple[Any, Any, Any]:
        return extents_of(grid, self.parameters)


def extents_of(grid: Any, parameters: dict[str, Any]) -> tuple[Any, Any, Any]:
    """Evaluates a grid to three extents. Like Triton, it ignores any beyond the third."""
    extents = grid(dict(parameters)) if callable(grid) else grid
    count = len(extents)
    return extents[0], extents[1] if count > 1 else 1, extents[2] if count > 2 else 1


def without_constexpr(value: Any) -> Any:
    import triton.language as tl

    return value.value if isinstance(value, tl.constexpr) else value


def leaves(value: Any) -> Iterator[Any]:
    """Yields the items of nested tuples, lists and dicts, depth first."""
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Copies nested tuples, lists and dicts, with `change(leaf)` in place of each leaf."""
    if isinstance(value, dict):
        return {key: map_leaves(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return sequence_of(type(value), (map_leaves(change, item) for item in value))
    return change(value)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def holds_tensors(value: Any) -> bool:
    return next(tensors_held_by(value), None) is not None


def tensors_held_by(value: Any) -> Iterator[torch.Tensor]:
    """The tensors that can be reached from `value`, other than through a class or a module."""
    seen, pending = {}, [value]
    while pending:
        item = pending.pop()
        if isinstance(item, torch.Tensor):
            yield item
        elif id(item) not in seen and not isinstance(item, type | types.ModuleType):
            seen[id(item)] = item
            scopes = [
                id(getattr(item, name))
                for name in ("__globals__", "__builtins__")
                if type(item) is types.FunctionType
            ]
            pending += [inner for inner in gc.get_referents(item) if id(inner) not in scopes]


def with_tensors(value: Any, tensors: Iterator[Any]) -> Any:
    """Rebuilds `value`, with the next of `tensors` in place of each one that `tensors_in` finds."""
    if isinstance(value, dict) and tensors_in(value):
        return {key: with_tensors(item, tensors) for key, item in value.items()}
    if isinstance(value, list | tuple) and tensors_in(value):
        return sequence_of(type(value), (with_tensors(item, tensors) for item in value))
    return next(tensors) if isinstance(value, torch.Tensor) else value


@functools.cache
def constant_types() -> tuple[type, ...]:
    """The classes whose instances we assume never change, and so compare by identity."""
    if not _compat.has_triton():
        return TORCH_CONSTANTS
    import triton.language as tl
    from triton.runtime import KernelInterface

    return *TORCH_CONSTANTS, tl.dtype, enum.Enum, KernelInterface


def is_constant(value: Any) -> bool:
    """Whether `value` can be compared by identity, unlike a closure or a bound method.

    IsConstant in csrc/torch/python/python_call.h must agree with this.
    """
    if isinstance(value, types.FunctionType):
        return value.__closure__ is None
    if isinstance(value, types.BuiltinFunctionType):
        return isinstance(value.__self__, types.ModuleType | type | None)
    return isinstance(value, constant_types())


def sequence_of(cls: Any, items: Iterable[Any]) -> Any:
    """Builds a list or tuple of class `cls`, even a named tuple, whose constructor differs."""
    is_built_in = cls in (list, torch.Size) or hasattr(cls, "n_fields") or issubclass(cls, list)
    return cls(list(items)) if is_built_in else tuple.__new__(cls, items)


class ArgumentKind(enum.IntEnum):
    """Numbered as KernelArgument::Kind in csrc/include/tff/detail/kernel_call.h."""

    POINTER = 0
    INT = 1
    FLOAT = 2
    BOOL = 3
    CONSTANT = 4


@dataclass(frozen=True)
class Address:
    """Stands in for a tensor, with only what Triton reads in order to choose a variant."""

    dtype: torch.dtype
    address: int

    def data_ptr(self) -> int:
        return self.address


def as_address(value: Any) -> Any:
    """The Address of an object that Triton takes for a pointer. Other values stay as they are."""
    is_pointer = hasattr(type(value), "data_ptr") and not isinstance(value, torch.Tensor)
    has_known_dtype = is_pointer and getattr(value, "dtype", None) in DTYPES
    return Address(value.dtype, value.data_ptr()) if has_known_dtype else value


def float_to_bits(value: float) -> int:
    return int(struct.unpack("q", struct.pack("d", value))[0])


def bits_to_float(bits: int) -> float:
    return float(struct.unpack("d", struct.pack("q", bits))[0])


def is_number(value: object) -> bool:
    """Whether `value` is a bool, a float or an int that fits the runtime's 64-bit registers."""
    return type(value) in (bool, float) or (type(value) is int and -(2**63) <= value < 2**63)


_constants: dict[int, Any] = {}
_constant_numbers: dict[Any, int] = {}
_unused_numbers = itertools.count()


def constant_number(value: Any) -> int:
    """The ID by which the runtime knows a constant that only Python can read, such as a dtype.

    Equal constants get the same ID. `constant_of` gives the constant back, so it is kept for ever.
    """
    try:
        key = (type(value), repr(value), value)
        hash(key)
    except TypeError:
        key = (type(value), repr(value), None)
    # There is no lock, because comparing two keys may run a user's `__eq__`.
    if key not in _constant_numbers:
        number = next(_unused_numbers)
        _constants[number] = value
        _constant_numbers.setdefault(key, number)
    return _constant_numbers[key]


def constant_of(number: int) -> Any:
    return _constants[number]


def encode(value: Any) -> tuple[int, int, int]:
    """Converts `value` to the kind, element type and bits of a C++ KernelArgument."""
    if isinstance(value, Address):
        return ArgumentKind.POINTER.value, DTYPES.index(value.dtype), value.address
    if not is_number(value):
        return ArgumentKind.CONSTANT.value, 0, constant_number(value)
    if isinstance(value, float):
        return ArgumentKind.FLOAT.value, 0, float_to_bits(value)
    return (ArgumentKind.BOOL if isinstance(value, bool) else ArgumentKind.INT).value, 0, int(value)


def decode(kind: int, element_type: int, bits: int) -> Any:
    """The inverse of `encode`."""
    match kind:
        case ArgumentKind.POINTER:
            return Address(DTYPES[element_type], bits)
        case ArgumentKind.FLOAT:
            return bits_to_float(bits)
        case ArgumentKind.BOOL:
            return bool(bits)
        case ArgumentKind.CONSTANT:
            return constant_of(bits)
    return bits
