"""Chooses the back end for a device, and sends launches from Python to it."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, cast

import torch

from .. import _compat
from ..kernel.arguments import leaves, tensors_in
from ..kernel.intercept import LaunchHandler, LaunchRequest, current_handler, intercept
from ..kernel.tuning import for_one_call
from .base import Backend, LaunchBackend

# Each back end is imported on first use, so a program that only uses a GPU never loads the CPU's.
MODULES = {"cuda": ".cuda", "cpu": ".cpu.backend"}


def backend_for(device: torch.device) -> Backend:
    """The back end for `device`. Every device but the CPU gets the CUDA one, which calls Triton."""
    name = MODULES.get(device.type, MODULES["cuda"])
    return cast(Backend, importlib.import_module(name, __package__).BACKEND)


def is_launched_by_triton(device: torch.device) -> bool:
    """Whether kernels run on `device` without our help, as they do outside a host function."""
    return MODULES.get(device.type) == MODULES["cuda"]


def launched_tensors(args: Any, kwargs: Any) -> list[torch.Tensor]:
    """A launch's tensors, with the `base` of each descriptor and each `triton.reinterpret`."""
    values = leaves((args, kwargs))
    return tensors_in([v if isinstance(v, torch.Tensor) else getattr(v, "base", v) for v in values])


class LaunchRouter(LaunchHandler):
    """Sends each launch to the back end for its tensors' device, with no check of its writes."""

    def __init__(self, default_device: torch.device | None = None) -> None:
        """A launch with no tensor goes to `default_device`, or to Triton if that is None."""
        self._default_device = default_device

    def backend_on(self, device: torch.device) -> LaunchBackend:
        return backend_for(device)

    def device_of(self, args: Any, kwargs: Any) -> torch.device:
        default = self._default_device
        if default and default.type == "cuda":  # a GPU kernel can also take pinned CPU tensors
            return default
        with _compat.no_torch_function():
            devices = [tensor.device for tensor in launched_tensors(args, kwargs)]
        others = (device for device in devices if device.type != "cpu")
        return next(others, default or next(iter(devices), torch.device("cuda")))

    def launch(self, request: LaunchRequest) -> Any:
        if _compat.is_interpreted(request.kernel):
            return request.forward()
        return self.backend_on(self.device_of(request.args, request.kwargs)).run(request)

    def enters(self, wrapper: Any) -> bool:
        return True

    def tune(self, tuner: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        stand_in = tuner
        if not _compat.triton_interprets():
            stand_in = self.backend_on(self.device_of(args, kwargs)).autotuner(tuner)
        stand_in = for_one_call(stand_in)
        result = run(stand_in, *args, **kwargs)
        if hasattr(stand_in, "best_config"):
            tuner.best_config = stand_in.best_config
        return result

    def for_timing(self, request: LaunchRequest) -> LaunchHandler | None:
        device = self.device_of(request.args, request.kwargs)
        return None if device.type == "cuda" else LaunchRouter(device)


def launching_on_cpu(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `fn` so that the Triton kernels that it launches also accept CPU tensors."""
    handler, has_hooks = LaunchRouter(), False

    @functools.wraps(fn)
    @_compat.never_compiled
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_hooks
        first = args[0] if args else None
        if not isinstance(first, torch.Tensor):
            first = next((a for a in leaves(args) if isinstance(a, torch.Tensor)), None)
        if (first is not None and first.is_cuda) or current_handler():
            return fn(*args, **kwargs)
        # Looking for new classes to hook takes ten times as long as the rest of this function.
        with intercept(handler, has_hooks):
            has_hooks = True
            return fn(*args, **kwargs)

    return call
