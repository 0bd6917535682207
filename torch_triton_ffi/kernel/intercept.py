"""Diverts the Triton launches of one thread. For every other thread Triton is unchanged."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .. import _compat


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


class LaunchHandler:
    """Skips every launch. Subclasses do more."""

    def launch(self, request: LaunchRequest) -> Any:
        return None

    def enters(self, wrapper: Any) -> bool:
        """Whether to run an autotuner, heuristics or the like, which then launches its kernel."""
        return False

    def autotuner(self, autotuner: Any, args: Any, kwargs: Any) -> Any:
        """What tunes this call in the place of `autotuner`."""
        return autotuner

    def for_timing(self) -> "LaunchHandler | None":
        """What serves the launches that an autotuner repeats."""
        return None


class _State(threading.local):
    handler: LaunchHandler | None = None


_state = _State()
_hook_lock = threading.Lock()
_hooked: set[type] = set()
_tuning_locks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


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
        if _state.handler is None:
            return run(self, *args, **kwargs)
        # An autotuner keeps the call's arguments, and copies of them to restore, on itself.
        with _tuning_locks.setdefault(self, threading.RLock()):
            tuner = _state.handler.autotuner(self, args, kwargs)
            result = run(tuner, *args, **kwargs)
            self.best_config = tuner.best_config
        return result

    return hooked


class _FirstLaunchOnly(LaunchHandler):
    def __init__(self, handler: LaunchHandler) -> None:
        self._handler = handler

    def launch(self, request: LaunchRequest) -> Any:
        _state.handler = self._handler.for_timing()
        return self._handler.launch(request)

    def enters(self, wrapper: Any) -> bool:
        return self._handler.enters(wrapper)


def _hook_benchmark(benchmark: Callable[..., Any]) -> Callable[..., Any]:
    """An autotuner must time its kernel, and not our checks of it."""

    @functools.wraps(benchmark)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        if _state.handler is None:
            return benchmark(*args, **kwargs)
        with intercept(_FirstLaunchOnly(_state.handler)), _compat.no_torch_function():
            return benchmark(*args, **kwargs)

    return hooked


def _install_hooks() -> None:
    from triton.runtime import Autotuner, KernelInterface

    with _hook_lock:
        if not _hooked:
            # Libraries subclass Autotuner and replace its `run`, so subscripts are watched too.
            KernelInterface.__getitem__ = _hook_wrapper(KernelInterface.__getitem__, _skip)
            Autotuner.run = _hook_wrapper(_hook_tuning(Autotuner.run), None)
            _compat.wrap_autotuner_benchmark(_hook_benchmark)
        for cls in set(_compat.launchable_classes()) - _hooked:
            cls.run = _hook_launch(cls.run)  # type: ignore[attr-defined]
            _hooked.add(cls)


@contextlib.contextmanager
def intercept(handler: LaunchHandler | None) -> Iterator[None]:
    """Sends this thread's launches to `handler`, or straight to Triton if that is None."""
    if handler is not None:
        _install_hooks()
    previous, _state.handler = _state.handler, handler
    try:
        with _compat.set_wrap_triton_enabled(False):
            yield
    finally:
        _state.handler = previous
