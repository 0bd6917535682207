"""Puts C++ kernels on top of an op's Python ones, and takes them off again."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from .. import _compat, _native
from .gate import enter_natively
from .op_misses import OpMissHandler

_DISPATCH_KEYS = {"cuda": "CUDA", "cpu": "CPU"}


class NativeKernels:
    """The C++ kernels that are registered for an op and its hidden ops."""

    def __init__(self) -> None:
        self._removers: list[Callable[[], None]] = []

    @property
    def are_attached(self) -> bool:
        return bool(self._removers)

    def attach(
        self,
        handler: OpMissHandler,
        device_types: Collection[str] = _DISPATCH_KEYS,
        gradient: Mapping[str, Any] | None = None,
        selects_backend: bool = False,
    ) -> None:
        """Registers the kernels that run `handler`'s plans, bump versions and record gradients.

        `gradient` is a NativeGradient of autograd/native.py. `selects_backend` is for an op
        with no tensor argument, whose calls have no CUDA or CPU dispatch key.
        """
        schema = _compat.schema_of(handler.overload)
        enter_natively(handler.overload)
        keys = [_DISPATCH_KEYS[kind] for kind in device_types]
        if selects_backend:
            keys.append("BackendSelect")
        self._removers += map(handler.attach_kernel, keys)
        writes = any(map(_compat.is_written, schema.arguments))
        if writes and not any(result.alias_info for result in schema.returns):
            self._removers.append(_native.torch.attach_versions(schema.name))
        for key in _DISPATCH_KEYS.values():
            attach = _native.torch.attach_autograd
            self._removers.append(attach(schema.name, f"Autograd{key}", gradient or {}))

    def detach_all(self) -> None:
        while self._removers:
            self._removers.pop()()
