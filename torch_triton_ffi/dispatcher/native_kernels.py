"""Puts C++ kernels on top of an op's Python ones, and takes them off again."""

from collections.abc import Callable, Collection
from typing import Any

from .. import _compat, _native
from .gate import enter_natively
from .op_misses import OpMissHandler

_DISPATCH_KEYS = {"cuda": "CUDA", "cpu": "CPU"}


class NativeKernels:
    def __init__(self) -> None:
        self._detach: list[Callable[[], None]] = []

    def attach(
        self,
        runner: OpMissHandler,
        device_types: Collection[str] = _DISPATCH_KEYS,
        gradient: dict[str, Any] | None = None,
        selects_backend: bool = False,
    ) -> None:
        """`gradient` is a Gradient of csrc/torch/autograd/function_graph.h."""
        schema = _compat.schema_of(runner.overload)
        enter_natively(runner.overload)
        keys = [_DISPATCH_KEYS[kind] for kind in device_types]
        if selects_backend:
            keys.append("BackendSelect")
        for key in keys:
            attach = _native.function(runner.attach_function)
            self._detach.append(attach(schema.name, key, runner.launcher()))
        writes = any(map(_compat.is_written, schema.arguments))
        if writes and not any(result.alias_info for result in schema.returns):
            self._detach.append(_native.function("torch.attach_versions")(schema.name))
        for key in _DISPATCH_KEYS.values():
            attach = _native.function("torch.attach_autograd")
            self._detach.append(attach(schema.name, f"Autograd{key}", gradient or {}))

    def detach_all(self) -> None:
        while self._detach:
            self._detach.pop()()
