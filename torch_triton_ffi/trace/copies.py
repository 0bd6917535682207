"""Copies tensors so that a call can be made, or made again, without writing the caller's."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .. import _compat
from .arguments import map_arguments


def with_copies(value: Any, written: Iterable[torch.Tensor]) -> Any:
    """`value`, with a copy of each tensor that shares its memory with one of `written`.

    The copies select the same plan, because they keep their strides and storage offsets, and they
    alias each other as the originals do.
    """
    # These two hold a copy, under the id of each plain tensor's storage and of each tensor.
    storages: dict[int, torch.UntypedStorage] = {}
    copies: dict[int, torch.Tensor] = {}
    for tensor in written:
        if not _has_plain_storage(tensor):
            copies[id(tensor)] = tensor.clone()
        elif _compat.storage_id(tensor) not in storages:
            storages[_compat.storage_id(tensor)] = tensor.untyped_storage().clone()

    def copy_of(leaf: Any) -> Any:
        is_plain = isinstance(leaf, torch.Tensor) and _has_plain_storage(leaf)
        if is_plain and id(leaf) not in copies and _compat.storage_id(leaf) in storages:
            place = storages[_compat.storage_id(leaf)], leaf.storage_offset()
            with torch.no_grad():
                copy = leaf.new_empty(0).set_(*place, leaf.shape, leaf.stride())
            copies[id(leaf)] = copy.requires_grad_(leaf.requires_grad)
        return copies.get(id(leaf), leaf)

    return map_arguments(copy_of, value)


@contextlib.contextmanager
def restored_afterwards(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Undoes the block's writes to tensors that it finds for itself, so that no copy can serve.

    They may be a whole model's weights, so their old bytes wait on the CPU.
    """
    plain = (tensor for tensor in tensors if _has_plain_storage(tensor) and not tensor.is_meta)
    memories = {_compat.storage_id(tensor): _bytes_of_storage(tensor) for tensor in plain}
    backups = [(memory, memory.to("cpu", copy=True)) for memory in memories.values()]
    try:
        yield
    finally:
        for memory, before in backups:
            if not torch.equal(memory.cpu(), before):
                memory.copy_(before)


def _bytes_of_storage(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _has_plain_storage(tensor: torch.Tensor) -> bool:
    return _compat.is_plain(tensor) and tensor.layout == torch.strided
