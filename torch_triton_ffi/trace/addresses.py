"""Stops a backward that may write an argument through its address, which no kernel's IR shows.

A gradient is taken to be written as soon as the backward asks for its address. The address of a
saved tensor may also be the key of a user's table, which a copy would break. So a saved tensor is
taken to be written only once its address may have reached a kernel.
"""

import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch

from .. import _compat
from ..kernel.arguments import leaves
from ..kernel.intercept import LaunchRequest
from .inputs import Contract, Inputs, PendingWrite

_GIVE_ADDRESSES = (torch.Tensor.data_ptr, torch.Tensor.untyped_storage, torch.Tensor.numpy)
_TABLE_DTYPES = (torch.int64, torch.uint64)


@dataclass(frozen=True)
class BackwardContract(Contract):
    # Takes a call's arguments, and names those that the formula could yet be given copies of.
    copyable: Callable[..., Collection[str]] = lambda *args: ()


def _calling_module() -> str:
    """The name of the module whose call the innermost `__torch_function__` is serving."""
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
    """Whether Triton's launcher makes this torch call, for a compiled kernel called directly."""
    return func is torch.Tensor.data_ptr and _calling_module().startswith("triton.backends.")


class AddressWatch:
    """Raises PendingWrite for one call's `copyable` arguments."""

    def __init__(self, read_inputs: Callable[[], Inputs], copyable: Collection[str]) -> None:
        self._read_inputs = read_inputs
        self._inputs: Inputs | None = None
        self._copyable = copyable
        # Each saved tensor whose address was taken, with the addresses that its storage spans.
        self._taken: list[tuple[list[str], range]] = []
        self._stopped_for: list[str] = []

    def before_torch_call(self, func: Any, args: Any) -> None:
        if func not in _GIVE_ADDRESSES or args[0].layout != torch.strided:
            return
        self._inputs = self._inputs or self._read_inputs()
        names = self._inputs.read_only_names(_compat.storage_id(args[0]))
        if not (names := [name for name in names if name in self._copyable]):
            return
        if is_from_compiled_kernel(func):
            self._stop(names)
        # We ask for addresses too, and so does a tensor descriptor, to check its alignment.
        if _calling_module().startswith(("triton.", "torch_triton_ffi.")):
            return
        if any(name.startswith("grads") for name in names):
            self._stop(names)
        storage = args[0].untyped_storage()
        start = storage.data_ptr()
        self._taken.append((names, range(start, start + storage.nbytes())))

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
        """Triton's launcher replaces any error from `data_ptr()` with a TypeError."""
        if (names := self._stopped_for) and self._inputs:
            op_name = self._inputs.contract.name
            text = f"{op_name}: it may write {names[0]} through its address"
            raise PendingWrite(text, op_name, names) from None
