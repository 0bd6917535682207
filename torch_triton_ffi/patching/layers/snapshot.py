"""Notices any change to a layer's modules, other than which tensors they hold.

Every call of a layer asks, so the check is the one that plans use for their state: it reads the
version of each dict in C++, and compares values only where a version has moved.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ... import _compat
from ...plan.state import Kind, Place, Read, StateGuard

# The parts of torch's bookkeeping that a call of a module depends on.
_CALL_TABLES = (_compat.MODULE_CHILDREN, *_compat.MODULE_TENSORS, *_compat.MODULE_HOOKS)


def modules_in(module: Any) -> Iterator[Any]:
    """`module` and its descendants, parents first. A module that is used twice comes twice."""
    yield module
    for child in vars(module)[_compat.MODULE_CHILDREN].values():
        if child is not None:
            yield from modules_in(child)


def tensor_places(module: Any) -> list[tuple[str | None, str]]:
    """The table and the name of each of a module's own tensors. An attribute is in no table."""
    state = vars(module)
    places = [(table, name) for table in _compat.MODULE_TENSORS for name in state[table]]
    return places + [(None, name) for name in state if isinstance(state[name], torch.Tensor)]


def _contents(
    table: dict[Any, Any], is_ignored: Callable[[str], bool] | None = None
) -> tuple[Any, ...]:
    """A dict's items, with a mark for each tensor, so that a replaced weight is freed."""
    return tuple(
        (key, torch.Tensor if isinstance(value, torch.Tensor) else value)
        for key, value in list(table.items())
        if not (is_ignored and is_ignored(key))
    )


class _DictOfLayer(Place):
    """The layer holds its snapshot, so owning the layer's `__dict__` would make a cycle."""

    @property
    def holder(self) -> Any:
        return vars(self.reference())


def _read(place: Place) -> Read:
    return Read(place, place.fetch(), "a part of the layer", None)


def _reads_inside(value: Any, seen: set[int]) -> Iterator[Read]:
    """Reads of the contents of `value`, if it is a container or a module, and of those within."""
    if isinstance(value, torch.nn.Module):
        if id(value) not in seen:
            seen.add(id(value))
            yield from (_read(Place(Kind.FIELD, value, name)) for name in ("__class__", "__dict__"))
            yield _read(Place(Kind.CALL_ON_DICT, vars(value), (_contents,)))
            yield from _reads_of_attributes(value, lambda name: False, seen)
        return
    if isinstance(value, dict):
        yield _read(Place(Kind.CALL_ON_DICT, value, (_contents,)))
    elif isinstance(value, list | set):
        yield _read(Place(Kind.CALL, value, (tuple,)))
    elif not isinstance(value, tuple):
        return
    for item in value.values() if isinstance(value, dict) else value:
        yield from _reads_inside(item, seen)


def _reads_of_attributes(
    module: Any, is_ignored: Callable[[str], bool], seen: set[int]
) -> Iterator[Read]:
    for name, value in vars(module).items():
        if not is_ignored(name) and (
            name in _CALL_TABLES or name not in _compat.MODULE_BOOKKEEPING
        ):
            yield from _reads_inside(value, seen)


class Snapshot:
    """A layer as it is now. It does not keep the layer alive.

    `is_ignored` returns True for the name of each attribute of the layer itself that its forward
    does not depend on.
    """

    def __init__(self, layer: Any, is_ignored: Callable[[str], bool]) -> None:
        self._layer, self._id_of_dict = weakref.ref(layer), id(vars(layer))
        reads = [_read(_DictOfLayer(Kind.CALL_ON_DICT, self._layer, (_contents, is_ignored)))]
        reads += _reads_of_attributes(layer, is_ignored, {id(layer)})
        self._guard = StateGuard(reads)
        # The dict and the key of each tensor. None stands for the layer's own `__dict__`.
        self._places = [
            (vars(module)[table] if table else None if module is layer else vars(module), name)
            for module in modules_in(layer)
            for table, name in tensor_places(module)
        ]

    def is_current(self, layer: Any) -> bool:
        # A shallow copy of a layer, as DataParallel makes, has the original's snapshot.
        is_same_layer = self._layer() is layer and id(vars(layer)) == self._id_of_dict
        return is_same_layer and bool(self._guard.native_check())

    def tensors(self, layer: Any) -> list[Any]:
        """The tensors that the modules have now, in the order in which a twin takes them."""
        own = vars(layer)
        return [(own if table is None else table)[name] for table, name in self._places]
