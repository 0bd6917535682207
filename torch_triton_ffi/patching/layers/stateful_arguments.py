"""Turns the objects that a layer updates, such as its key-value cache, into arguments and results.

A plan cannot assign to an object. So the launcher takes the object's contents, its function updates
a twin of the object, and the caller stores the contents that the twin ends up with. There are two
such objects: transformers' `DynamicCache`, and the `UserDict` through which Gemma 4's layers share
their keys and values.
"""

import collections
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..functions import is_from
from .description import NotPlannable
from .own_kernels import with_our_append

# A launcher reads arguments of these types by value, so a layer's plan takes them as they are.
_PLAIN_TYPES = frozenset(
    (Tensor, torch.nn.Parameter, type(None), bool, int, float, str, tuple, list, dict)
)
# The entries of a cache that replace their tensors on an update, and never write them in place.
_ENTRY_CLASSES = ("DynamicLayer", "DynamicSlidingWindowLayer")
_CACHE_ATTRIBUTES = {"layers", "layer_class_to_replicate", "offloading"}


def _library() -> Any:
    return sys.modules["transformers.cache_utils"]


def _is_mapping(value: Any) -> bool:
    """Later releases of transformers share keys and values through a subclass of UserDict."""
    cls = type(value)
    return cls is collections.UserDict or cls is vars(_library()).get("KVSharingDict")


class _EmptyEntry:
    """Stands in for an entry before its first update, which the caller then makes for real.

    That update makes empty tensors and copies one from the host. In a plan, those steps would cost
    time and split its CUDA graph.
    """

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        if vars(self):
            raise NotPlannable("it updates its cache twice")
        self.keys, self.values = keys, values
        return keys, values

    def get_seq_length(self) -> int:
        return self.keys.size(-2) if vars(self) else 0


class _CacheTwin:
    """Stands in for the cache inside a plan's function. It has the entry of one layer alone."""

    __slots__ = ("_entry", "_layer_index")

    def __init__(self, entry: Any, layer_index: int | None) -> None:
        self._entry, self._layer_index = entry, layer_index

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Layers ask `isinstance` which kind of cache they have."""
        return _library().DynamicCache

    def _entry_at(self, index: int) -> Any:
        if index != self._layer_index:
            raise NotPlannable("it uses an entry of its cache that is missing, or is not its own")
        return self._entry

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        entry = self._entry_at(layer_idx)
        return with_our_append(type(entry).update)(entry, keys, values, *args, **kwargs)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._entry_at(layer_idx).get_seq_length()

    def _refuse(self, *args: object) -> Any:
        raise NotPlannable("it does more with its cache than update it")

    def __getattr__(self, name: str) -> Any:
        if name in _CACHE_ATTRIBUTES or hasattr(_library().DynamicCache, name):
            self._refuse()
        raise AttributeError(name)

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self.__slots__:
            self._refuse()
        object.__setattr__(self, name, value)

    __len__ = __iter__ = __getitem__ = _refuse


class _CacheContents(NamedTuple):
    """A cache's entry for one layer."""

    # This is None if the cache has no entry for the layer.
    class_name: str | None
    # This is None before the entry's first update.
    attributes: dict[str, Any] | None

    def twin(self, layer_index: int | None) -> tuple[Any, Callable[[], Any]]:
        if self.class_name is None:
            return _CacheTwin(None, None), lambda: None
        if self.attributes is None:
            entry: Any = _EmptyEntry()
        else:
            entry = object.__new__(getattr(_library(), self.class_name))
            vars(entry).update(self.attributes)
        return _CacheTwin(entry, layer_index), lambda: vars(entry)


class _MappingContents(NamedTuple):
    class_name: str
    items: tuple[tuple[Any, Any], ...]

    def twin(self, layer_index: int | None) -> tuple[Any, Callable[[], Any]]:
        mapping = getattr(_library(), self.class_name, collections.UserDict)(self.items)
        return mapping, lambda: tuple(mapping.data.items())


@functools.lru_cache(maxsize=16)
def _are_from_transformers(*functions: Any) -> bool:
    return all(is_from(function, "transformers") for function in functions)


def _has_own_methods(value: Any) -> bool:
    """Whether a cache or an entry still has the methods that its twin stands in for."""
    cls = type(value)
    return "update" not in vars(value) and _are_from_transformers(cls.update, cls.get_seq_length)


def _entry_of(cache: Any, layer_index: int | None) -> Any:
    """A layer has no entry if it reads the keys of another layer, or if the cache adds it later."""
    if layer_index is None or layer_index >= len(cache.layers):
        return None
    entry = cache.layers[layer_index]
    return None if type(entry).__name__ == "DummyLayer" else entry


def objects_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments of a layer that its plan cannot take as they are."""
    return [value for value in (*args, *kwargs.values()) if type(value) not in _PLAIN_TYPES]


def phase_of(objects: list[Any], layer_index: int | None) -> str | None:
    """Names the state of a call's cache, such as "decoding". None if no plan can serve it."""
    phase, library = "no cache", _library()
    for value in objects:
        if _is_mapping(value):
            continue
        is_plain = type(value) is library.DynamicCache and vars(value).keys() == _CACHE_ATTRIBUTES
        if not is_plain or value.offloading or not _has_own_methods(value):
            return None
        if (entry := _entry_of(value, layer_index)) is None:
            phase = "no entry in the cache"
            continue
        name = type(entry).__name__
        if name not in _ENTRY_CLASSES or type(entry) is not getattr(library, name):
            return None
        if not _has_own_methods(entry):
            return None
        phase = "decoding" if entry.is_initialized else "prefill"
    return phase


def with_contents(
    args: tuple[Any, ...], kwargs: dict[str, Any], layer_index: int | None
) -> tuple[list[Any], dict[str, Any]]:
    """A layer's arguments as its launcher takes them, with each object's contents in its place."""

    def contents(value: Any) -> Any:
        if _is_mapping(value):
            return _MappingContents(type(value).__name__, tuple(value.data.items()))
        if (entry := _entry_of(value, layer_index)) is None:
            return _CacheContents(None, None)
        return _CacheContents(type(entry).__name__, vars(entry) if entry.is_initialized else None)

    return (
        [value if type(value) in _PLAIN_TYPES else contents(value) for value in args],
        {
            k: value if type(value) in _PLAIN_TYPES else contents(value)
            for k, value in kwargs.items()
        },
    )


class Twins:
    """A layer's arguments as its forward takes them, with a twin in place of each object."""

    def __init__(self, args: list[Any], kwargs: dict[str, Any], layer_index: int | None) -> None:
        self._readers: list[Callable[[], Any]] = []
        self.args = [self._twin_of(value, layer_index) for value in args]
        self.kwargs = {name: self._twin_of(value, layer_index) for name, value in kwargs.items()}

    def _twin_of(self, value: Any, layer_index: int | None) -> Any:
        if not isinstance(value, _CacheContents | _MappingContents):
            return value
        twin, read_contents = value.twin(layer_index)
        self._readers.append(read_contents)
        return twin

    def contents(self) -> list[Any]:
        return [read() for read in self._readers]


def store(objects: list[Any], all_contents: list[Any], layer_index: int | None) -> None:
    """Gives each of a layer's real objects the update that its twin has had."""
    for value, contents in zip(objects, all_contents, strict=True):
        if _is_mapping(value):
            value.data = dict(contents)
        elif not contents:
            continue
        elif (entry := value.layers[layer_index]).is_initialized:
            vars(entry).update(contents)
        else:
            entry.update(contents["keys"], contents["values"])
