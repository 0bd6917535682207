"""A kernel's global scratch memory: from the user's Triton allocator, or else from torch."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from .. import _compat, _native

# The latest buffer, which must outlive the call that queues its kernel.
_thread = threading.local()


def ask_users_allocator(alignment: int, size: int, stream: int) -> int:
    """For a native launch. Zero leaves the allocation to torch."""
    _thread.buffer = None
    allocate = _compat.users_allocator()
    if allocate is None:
        return 0
    _thread.buffer = allocate(size, alignment, stream)
    return int(_thread.buffer.data_ptr())


def _from_torch(size: int, alignment: int, stream: int | None) -> Any:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.empty(size, dtype=torch.int8, device=device)


@contextlib.contextmanager
def an_allocator() -> Iterator[None]:
    """For a launch by Triton. Native launches call into Python only once this has found one."""
    if _compat.users_allocator() is None:
        with _compat.using_allocator(_from_torch):
            yield
        return
    if _native.is_loaded():
        _native.function("kernel.ask_allocators")(True)
    yield


def forget_allocator() -> None:
    if _native.is_loaded():
        _native.function("kernel.ask_allocators")(False)
