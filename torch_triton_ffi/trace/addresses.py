"""Stops a backward before it writes an argument through a raw address.

A kernel's IR shows which tensor arguments the kernel writes, but not what it writes through an
address that it gets as an integer. When such a write is possible, `PendingWrite` is raised, so that
the caller can run the backward again on a copy of the argument.

A gradient counts as written as soon as the backward asks for its address. A saved tensor counts as
written only once its address may have reached a kernel. That is because the user may key a table by
a saved tensor's address, and a copy would break the lookup.
"""

import sys
from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .. import _compat
from ..kernel.arguments import leaves
from ..kernel.intercept import LaunchRequest
from .inputs import Contract, Inputs, PendingWrite

_GIVE_ADDRESSES = (torch.Tensor.data_ptr, torch.Tensor.untyped_storage, torch.Tensor.numpy)
# A tensor with one of these dtypes may be a table of addresses.
_TABLE_DTYPES = (torch.int64, torch.uint64)


class Copyable(NamedTuple):
    """The names of a backward's arguments that can still be replaced by copies."""

    grads: Set[str] = frozenset()
    saved: Set[str] = frozenset()


@dataclass(frozen=True)
class BackwardContract(Contract):
    """The contract of a backward formula, which can be run again on copies of its arguments."""

    # Takes a call's arguments.
    copyable: Callable[..., Copyable] = lambda *args: Copyable()


def _calling_module() -> str:
    """The name of the module that made the torch call which `__torch_function__` is handling."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    while frame.f_back and (
        frame.f_code.co_name == "__torch_function__"
        or frame.f_globals.get("__name__", "").startswith("torch.")
    ):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", ""))


def is_from_compiled_kernel(func: Any) -> bool:
    """Whether `func` is Triton asking for an address, in a direct call of a compiled kernel."""
    return func is torch.Tensor.data_ptr and _calling_module().startswith("triton.backends.")


class _TakenAddress(NamedTuple):
    """A saved tensor whose address the backward has asked for."""

    names: list[str]  # The arguments that share the tensor's storage.
    addresses: range  # The addresses that the storage spans.


class AddressWatch:
    """Watches one call, and raises PendingWrite if it may write a `copyable` argument.

    `read_inputs` must cache its result, as for RealRun.
    """

    def __init__(self, read_inputs: Callable[[], Inputs], copyable: Copyable) -> None:
        self._read_inputs = read_inputs
        self._copyable = copyable
        self._taken: list[_TakenAddress] = []
        self._stopped_for: list[str] = []

    def before_torch_call(self, func: Any, args: Any) -> None:
        if func not in _GIVE_ADDRESSES or args[0].layout != torch.strided:
            return
        names = self._read_inputs().read_only_names(_compat.storage_id(args[0]))
        grads, saved = self._copyable
        if not (names := [name for name in names if name in grads or name in saved]):
            return
        if is_from_compiled_kernel(func):
            self._stop(names)
        # This package asks for addresses too, and so does a tensor descriptor, to check alignment.
        if _calling_module().startswith(("triton.", "torch_triton_ffi.")):
            return
        if not grads.isdisjoint(names):
            self._stop(names)
        storage = args[0].untyped_storage()
        start = storage.data_ptr()
        self._taken.append(_TakenAddress(names, range(start, start + storage.nbytes())))

    def before_launch(self, request: LaunchRequest) -> None:
        for names, addresses in self._taken:
            for value in leaves((request.args, request.kwargs)):
                may_be_table = isinstance(value, torch.Tensor) and value.dtype in _TABLE_DTYPES
                if may_be_table or (type(value) is int and value in addresses):
                    self._stop(names)

    def _stop(self, names: list[str]) -> None:
        self._stopped_for = names
        self.raise_if_stopped()

    def raise_if_stopped(self) -> None:
        """Raises PendingWrite if the call was stopped.

        Callers need this because Triton replaces any error from `data_ptr()` with a TypeError.
        """
        if names := self._stopped_for:
            op_name = self._read_inputs().contract.name
            text = f"{op_name}: it may write {names[0]} through its address"
            raise PendingWrite(text, op_name, names) from None
