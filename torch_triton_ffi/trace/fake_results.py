"""Remembers what torch's ops gave for fake tensors, within one trace.

A model calls the same few ops on the same symbolic sizes in every layer, and running one on fakes
takes milliseconds. A repeated call can add no guard that the first has not added, so its results
are built straight from the layouts that the first gave.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from .. import _compat
from ..kernel.arguments import map_leaves, tensors_in
from .symbols import SYMBOLIC


@dataclass(frozen=True)
class _Result:
    """One tensor among an op's results. The positions are among the call's tensors."""

    same_as: int | None  # The argument that it is.
    view_of: int | None  # The argument whose storage it has.
    sizes: Any
    strides: Any
    offset: Any
    dtype: torch.dtype
    device: torch.device


def _key_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        numbers = map(_key_of, (*value.shape, *value.stride(), value.storage_offset()))
        return value.dtype, _compat.device_of_fake(value), value.requires_grad, *numbers
    if isinstance(value, list | tuple):
        return tuple(map(_key_of, value))
    if isinstance(value, SYMBOLIC):
        return type(value), _compat.sympy_of(value)
    return (type(value), repr(value)) if isinstance(value, float | complex | bool) else value


class FakeResults:
    """The known results of one trace's calls."""

    def __init__(self, fake_mode: Any) -> None:
        self._fake_mode = fake_mode
        self._known: dict[Hashable, Any] = {}

    def call(self, op: Any, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        """Returns `run()`, which calls `op` on these fake arguments, or an equal result."""
        if op.namespace != "aten":  # A user's fake may read any state.
            return run()
        tensors = tensors_in((args, kwargs))
        # Each tensor's first position shows which are the same, and which share their memory.
        objects = {id(tensor): i for i, tensor in reversed(list(enumerate(tensors)))}
        storage_ids = list(map(_compat.storage_id, tensors))
        storages = {storage: i for i, storage in reversed(list(enumerate(storage_ids)))}
        aliasing = tuple(
            (objects[id(t)], storages[s]) for t, s in zip(tensors, storage_ids, strict=True)
        )
        modes = (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.get_default_dtype(),
        )
        key = op, _key_of(args), _key_of(tuple(kwargs.items())), aliasing, modes
        if key in self._known:
            with _compat.without_dispatch_modes():
                return map_leaves(lambda leaf: self._built(leaf, tensors), self._known[key])

        result = run()
        made = tensors_in(result)
        new_storages = [
            s for s in map(_compat.storage_id, filter(_is_strided, made)) if s not in storages
        ]
        if all(map(_is_strided, made)) and len(set(new_storages)) == len(new_storages):
            self._known[key] = map_leaves(lambda leaf: _described(leaf, objects, storages), result)
        return result

    def _built(self, known: Any, tensors: list[torch.Tensor]) -> Any:
        if not isinstance(known, _Result):
            return known
        geometry = known.sizes, known.strides, known.offset
        if known.same_as is not None:
            return tensors[known.same_as]
        if known.view_of is not None:
            return _compat.new_fake_view(tensors[known.view_of], *geometry, known.dtype)
        return _compat.new_fake_tensor(self._fake_mode, *geometry, known.dtype, known.device, False)


def _is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or _compat.is_lazy(tensor))


def _described(value: Any, objects: dict[int, int], storages: dict[int, int]) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    origin = objects.get(id(value)), storages.get(_compat.storage_id(value))
    geometry = value.shape, value.stride(), value.storage_offset()
    return _Result(*origin, *geometry, value.dtype, _compat.device_of_fake(value))
