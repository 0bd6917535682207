"""Finds the writes of a launch under TRITON_INTERPRET=1, where a kernel has no IR to read."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch

from .. import _compat


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


@contextlib.contextmanager
def undoing_writes(
    tensors: Iterable[torch.Tensor], refuse: Callable[[torch.Tensor], None]
) -> Iterator[None]:
    """Detects the block's writes to `tensors` by comparing bytes, and undoes them.

    Each tensor that had changed is then passed to `refuse`.
    """
    with _compat.no_torch_function():
        watched = [(tensor, _bytes_of(tensor).clone()) for tensor in tensors]
    yield
    with _compat.no_torch_function():
        changed = [pair for pair in watched if not torch.equal(_bytes_of(pair[0]), pair[1])]
        for tensor, before in changed:
            _bytes_of(tensor).copy_(before)
        for tensor, _ in changed:
            refuse(tensor)
