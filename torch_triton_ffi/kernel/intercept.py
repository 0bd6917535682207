"""Diverts the Triton launches of one thread. For every other thread Triton is unchanged."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .. import _compat
from .._errors import KernelError
from .._fork import ForkSafeLock
from .._native.build import BuildError


@dataclass(frozen=True)
class LaunchRequest:
    """One `kernel[grid](*args, **kwargs)`, or a `warmup` of it."""

    kernel: Any
    grid: Any
    warmup: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def forward(self) -> Any:
        """Hands the request to Triton."""
        with intercept(None), _compat.no_torch_function():
            return self.kernel.run(*self.args, grid=self.grid, warmup=self.warmup, **self.kwargs)


@dataclass(frozen=True)
class ForeignCall:
    """One call of a TVM-FFI function."""

    # A tvm_ffi.Function, or an object whose `loaded()` gives one.
    function: Any
    name: str
    args: tuple[Any, ...]
    forward: Callable[[], Any]


class LaunchHandler:
    """Skips every launch. Subclasses do more."""

    def launch(self, request: LaunchRequest) -> Any:
        return None

    def call_foreign(self, request: ForeignCall) -> Any:
        return request.forward()

    def called_for_effect(self) -> None:
        """After a call of a TVM-FFI function that took no tensor, and gave nothing."""

    def sets_knob(self, name: str) -> None:
        """Called after this thread has assigned a setting in `triton.knobs`."""

    def enters(self, wrapper: Any) -> bool:
        """Whether to run an autotuner, heuristics or the like, which then launches its kernel."""
        return False

    def tune(self, tuner: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Serves a call of an autotuner that it enters. `run` takes an autotuner first."""
        return run(tuner, *args, **kwargs)

    def reaches_base(self, tuner: Any) -> None:
        """Called when a subclass's `run` hands its call on to Triton's own."""

    def has_timed(self) -> None:
        """Called after an autotuner has timed one config."""

    def for_timing(self, request: LaunchRequest) -> "LaunchHandler | None":
        """What serves the launches that an autotuner repeats."""
        return None

    def for_misses(self) -> "LaunchHandler":
        """What serves the launches that direct/launch.py hands back."""
        return self


class _State(threading.local):
    handler: LaunchHandler | None = None
    # The kernels whose autotuners are running, so that a subclass's call of its base is no new one.
    tuning: tuple[Any, ...] = ()


_state = _State()
_hook_lock = ForkSafeLock()
_hooked: set[type] = set()


def current_handler() -> LaunchHandler | None:
    return _state.handler


def _skip(*args: Any, **kwargs: Any) -> None:
    return None


def _hook_launch(run: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run)
    def hooked(self: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if _state.handler is None:
            return run(self, *args, grid=grid, warmup=warmup, **kwargs)
        return _state.handler.launch(LaunchRequest(self, grid, warmup, args, kwargs))

    return hooked


def _hook_wrapper(method: Callable[..., Any], skipped: Any) -> Callable[..., Any]:
    @functools.wraps(method)
    def hooked(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        handler = _state.handler
        if handler is None or _compat.is_jit_callable(self) or handler.enters(self):
            return method(self, *args, **kwargs)
        return skipped

    return hooked


def _hook_tuning(run: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run)
    def hooked(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer = _state.tuning
        if _state.handler is None:
            return run(self, *args, **kwargs)
        if any(self.fn is kernel for kernel in outer):
            if run.__module__.startswith("triton."):
                _state.handler.reaches_base(self)
            return run(self, *args, **kwargs)
        _state.tuning = (*outer, self.fn)
        try:
            return _state.handler.tune(self, run, args, kwargs)
        finally:
            _state.tuning = outer

    return hooked


class _FirstLaunchOnly(LaunchHandler):
    def __init__(self, handler: LaunchHandler) -> None:
        self._handler = handler

    def launch(self, request: LaunchRequest) -> Any:
        _state.handler = self._handler.for_timing(request)
        return self._handler.launch(request)

    def enters(self, wrapper: Any) -> bool:
        return self._handler.enters(wrapper)


def _hook_benchmark(benchmark: Callable[..., Any]) -> Callable[..., Any]:
    """An autotuner must time its kernel, and not our checks of it."""

    @functools.wraps(benchmark)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        handler = _state.handler
        if handler is None:
            return benchmark(*args, **kwargs)
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise KernelError(
                RuntimeError,
                f"kernel {args[0].base_fn.__name__} must be tuned, which cannot be done while a "
                "CUDA graph is captured. Warm up first, with a call of the same sizes.",
            )
        with intercept(_FirstLaunchOnly(handler)), _compat.no_torch_function():
            timings = benchmark(*args, **kwargs)
        handler.has_timed()
        return timings

    return hooked


def _subclasses(cls: type) -> list[type]:
    direct: list[type] = cls.__subclasses__()
    return [cls, *(found for inner in direct for found in _subclasses(inner))]


def _install_hooks() -> None:
    if not _compat.has_triton():  # an op from a bundle needs none
        return
    from triton.runtime import Autotuner, KernelInterface

    with _hook_lock:
        if not _hooked:
            # Libraries write wrappers of their own, so subscripts are watched too.
            KernelInterface.__getitem__ = _hook_wrapper(KernelInterface.__getitem__, _skip)
            _compat.wrap_autotuner_benchmark(_hook_benchmark)
        for cls in set(_compat.launchable_classes()) - _hooked:
            cls.run = _hook_launch(cls.run)  # type: ignore[attr-defined]
            _hooked.add(cls)
        for cls in set(_subclasses(Autotuner)) - _hooked:
            if "run" in vars(cls) and "_tff_direct" not in vars(cls):
                cls.run = _hook_wrapper(_hook_tuning(cls.run), None)  # type: ignore[attr-defined]
                _hooked.add(cls)
    if "tvm_ffi" in sys.modules:
        from .foreign import watch_functions  # it imports this module

        with contextlib.suppress(BuildError):  # the first real call reports it
            watch_functions()


class intercept:
    """Sends this thread's launches to `handler`, or straight to Triton if that is None.

    `has_hooks` says that this host function has been intercepted before.
    """

    def __init__(self, handler: LaunchHandler | None, has_hooks: bool = False) -> None:
        if handler is not None and not has_hooks:
            _install_hooks()
        self._handler = handler

    def __enter__(self) -> None:
        self._previous = _state.handler, _compat.swap_wrap_triton(False)
        _state.handler = self._handler

    def __exit__(self, *error: object) -> None:
        _state.handler, enabled = self._previous
        _compat.swap_wrap_triton(enabled)
