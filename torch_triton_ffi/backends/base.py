"""What compiles and launches kernels for a device."""

import abc
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch

from .. import _compat
from ..kernel.arguments import leaves, tensors_in
from ..kernel.intercept import LaunchHandler, LaunchRequest, current_handler, intercept
from ..kernel.signature import Signature
from ..kernel.tuning import for_one_call


class LaunchBackend(abc.ABC):
    """What a run of a host function needs."""

    @abc.abstractmethod
    def compile(self, request: LaunchRequest, on_compile: Callable[[], None]) -> Any:
        """The compiled kernel for `request`. Calls `on_compile` unless it was already there."""

    @abc.abstractmethod
    def written(self, compiled: Any, request: LaunchRequest | None) -> frozenset[int]:
        """Positions of the written pointers, among the flat arguments."""

    @abc.abstractmethod
    def run(self, request: LaunchRequest) -> Any:
        """Serves `request` from Python."""

    def autotuner(self, autotuner: Any) -> Any:
        """What tunes in its place."""
        return autotuner


@dataclass(frozen=True)
class Portable:
    """A variant that any process can load."""

    record: dict[str, Any]
    code: bytes


class Backend(LaunchBackend):
    # Whether Triton's `add_stages_inspection_hook` has a say in what it compiles.
    runs_stages_hook = False

    @abc.abstractmethod
    def target_of(self, device: torch.device) -> str:
        """Such as "sm_90"."""

    @abc.abstractmethod
    def build(self, signature: Signature, target: str) -> Any:
        """The compiled kernel for stated types. The other methods take None as its request."""

    @abc.abstractmethod
    def describe(self, compiled: Any, request: LaunchRequest | None) -> dict[str, Any]:
        """What the runtime needs in order to launch `compiled`."""

    @abc.abstractmethod
    def export(self, request: LaunchRequest, target: str) -> Portable:
        """The variant for `request` on a bundle's target, which need not be in this machine."""


# Each is imported when a kernel first needs it.
MODULES = {"cuda": ".cuda", "cpu": ".cpu.backend"}


def backend_for(device: torch.device) -> Backend:
    """Any other type of device is left to Triton."""
    name = MODULES.get(device.type, MODULES["cuda"])
    return cast(Backend, importlib.import_module(name, __package__).BACKEND)


def launched_tensors(args: Any, kwargs: Any) -> list[torch.Tensor]:
    """A descriptor, or what triton.reinterpret gives, has its tensor as `base`."""
    values = leaves((args, kwargs))
    return tensors_in([v if isinstance(v, torch.Tensor) else getattr(v, "base", v) for v in values])


class DirectLaunches(LaunchHandler):
    """Sends each launch, unchecked, to the back end for its tensors."""

    def __init__(self, default_device: torch.device | None = None) -> None:
        """With no default, a launch that has no tensor is left to Triton."""
        self._default_device = default_device

    def backend_on(self, device: torch.device) -> LaunchBackend:
        return backend_for(device)

    def device_of(self, args: Any, kwargs: Any) -> torch.device:
        default = self._default_device
        if default and default.type == "cuda":  # its kernels can also address pinned memory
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
        return None if device.type == "cuda" else DirectLaunches(device)


def launching_on_cpu(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, whose kernels also take CPU tensors."""
    handler, has_hooks = DirectLaunches(), False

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
