"""What compiles and launches kernels for a device."""

import abc
import importlib
from collections.abc import Callable
from typing import Any, cast

import torch

from .. import _compat
from .arguments import tensors_in
from .intercept import LaunchHandler, LaunchRequest


class Backend(abc.ABC):
    @abc.abstractmethod
    def compile(self, request: LaunchRequest, on_compile: Callable[[], None]) -> Any:
        """The compiled kernel for `request`. Calls `on_compile` unless it was already there."""

    @abc.abstractmethod
    def signature(self, compiled: Any) -> dict[str, Any]:
        """Triton's type for each parameter."""

    @abc.abstractmethod
    def written(self, compiled: Any) -> frozenset[int]:
        """Positions of the written pointers, among the arguments with tuples flattened."""

    @abc.abstractmethod
    def describe(self, compiled: Any) -> dict[str, Any]:
        """What the runtime needs in order to launch `compiled`."""

    @abc.abstractmethod
    def run(self, request: LaunchRequest) -> Any:
        """Serves `request` from Python."""

    def autotuner(self, autotuner: Any) -> Any:
        """What tunes in its place."""
        return autotuner


# Each is imported when a kernel first needs it.
MODULES = {"cuda": ".cuda", "cpu": "..cpu.backend"}


def backend_for(device: torch.device) -> Backend:
    """Any other type of device is left to Triton."""
    name = MODULES.get(device.type, MODULES["cuda"])
    return cast(Backend, importlib.import_module(name, __package__).BACKEND)


class DirectLaunches(LaunchHandler):
    """Sends each launch, unchecked, to the back end for its tensors."""

    def __init__(self, default_device: torch.device) -> None:
        self._default_device = default_device

    def device_of(self, args: Any, kwargs: Any) -> torch.device:
        if self._default_device.type == "cuda":  # its kernels can also address pinned memory
            return self._default_device
        with _compat.no_torch_function():
            devices = [tensor.device for tensor in tensors_in((args, kwargs))]
        return next((device for device in devices if device.type != "cpu"), self._default_device)

    def launch(self, request: LaunchRequest) -> Any:
        if _compat.is_interpreted(request.kernel):
            return request.forward()
        return backend_for(self.device_of(request.args, request.kwargs)).run(request)

    def enters(self, wrapper: Any) -> bool:
        return True

    def autotuner(self, autotuner: Any, args: Any, kwargs: Any) -> Any:
        if _compat.triton_interprets():
            return super().autotuner(autotuner, args, kwargs)
        return backend_for(self.device_of(args, kwargs)).autotuner(autotuner)

    def for_timing(self) -> LaunchHandler | None:
        return None if self._default_device.type == "cuda" else DirectLaunches(self._default_device)
