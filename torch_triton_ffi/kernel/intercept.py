"""Diverts one thread's Triton launches and TVM-FFI calls to a `LaunchHandler`.

The first `intercept` installs hooks in Triton's classes, and they stay. On a thread that has no
handler, each hook only calls the original method, so Triton behaves as it always does.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .. import _compat, _native
from .._errors import KernelError, TffTypeError, is_user_file
from .._native.build import BuildError
from .._patches import in_triton, in_tvm_ffi
from .arguments import BoundLaunch, leaves, tensors_in


@dataclass(frozen=True)
class LaunchRequest:
    """One `kernel[grid](*args, **kwargs)`, or a `warmup` of it."""

    kernel: Any
    grid: Any
    warmup: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def bind(self) -> BoundLaunch:
        return BoundLaunch.of(self.kernel, self.args, self.kwargs)

    def forward(self) -> Any:
        """Has Triton make the launch, with no handler in force."""
        with intercept(None), _compat.no_torch_function():
            return self.kernel.run(*self.args, grid=self.grid, warmup=self.warmup, **self.kwargs)


@dataclass(frozen=True)
class CompiledLaunch:
    """One `compiled_kernel[grid](*args, **kwargs)`. `forward()` really makes the launch."""

    compiled: Any
    grid: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    forward: Callable[[], Any]


@dataclass(frozen=True)
class ForeignCall:
    """One call of a TVM-FFI function. `forward()` really makes the call."""

    # A tvm_ffi.Function, or an object whose `loaded()` returns one.
    function: Any
    name: str
    args: tuple[Any, ...]
    forward: Callable[[], Any]


class LaunchHandler:
    """Decides what happens to the launches of a host function. This base class skips them all."""

    def launch(self, request: LaunchRequest) -> Any:
        """Called in place of a kernel's `run`. The result is what the launch returns."""
        return None

    def launch_compiled(self, request: CompiledLaunch) -> Any:
        """Called in place of a launch of a kernel that Triton has compiled already."""
        return request.forward()

    def call_foreign(self, request: ForeignCall) -> Any:
        """Called in place of a TVM-FFI function that takes tensors, or one from `tff.wrap`."""
        return request.forward()

    def called_for_effect(self) -> None:
        """Called after user code calls a TVM-FFI function that takes no tensor and returns None."""

    def sets_knob(self, name: str) -> None:
        """Called after this thread has assigned a setting in `triton.knobs`."""

    def enters(self, wrapper: Any) -> bool:
        """Whether to run a wrapper such as an autotuner or heuristics, or skip its whole launch."""
        return False

    def tune(self, tuner: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Called in place of an entered autotuner's `run`, which is passed unbound."""
        return run(tuner, *args, **kwargs)

    def reaches_base(self, tuner: Any) -> None:
        """Called when the `run` of an Autotuner subclass calls Triton's own `run`."""

    def has_timed(self) -> None:
        """Called after an autotuner has timed one config."""

    def for_timing(self, request: LaunchRequest) -> "LaunchHandler | None":
        """The handler for an autotuner's timed repeats of `request`. None means Triton itself."""
        return None

    def for_misses(self) -> "LaunchHandler":
        """The handler for a direct launch that missed its cache: see direct/launch.py."""
        return self


class _State(threading.local):
    handler: LaunchHandler | None = None
    # The kernels whose autotuners are running. This tells a subclass's call of `super().run` from a
    # new call.
    tuning: tuple[Any, ...] = ()


_state = _State()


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


def _hook_compiled(with_grid: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(with_grid)
    def hooked(compiled: Any, grid: Any) -> Any:
        if _state.handler is None:
            return with_grid(compiled, grid)

        def launch(*args: Any, **kwargs: Any) -> Any:
            def forward() -> Any:
                return with_grid(compiled, grid)(*args, **kwargs)

            # The caller may keep this function, and call it after the host function has returned.
            if _state.handler is None:
                return forward()
            request = CompiledLaunch(compiled, grid, args, kwargs, forward)
            return _state.handler.launch_compiled(request)

        return launch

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
    """Passes the first launch of a benchmark to `handler`, and the repeats to `for_timing`."""

    def __init__(self, handler: LaunchHandler) -> None:
        self._handler = handler

    def launch(self, request: LaunchRequest) -> Any:
        _state.handler = self._handler.for_timing(request)
        return self._handler.launch(request)

    def enters(self, wrapper: Any) -> bool:
        return self._handler.enters(wrapper)


def _hook_benchmark(benchmark: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps a handler's checks out of the times that an autotuner measures."""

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


def call_foreign(function: Any, name: str, args: tuple[Any, ...], run: Callable[..., Any]) -> Any:
    """Offers a call of `function` to this thread's handler. `run(*args)` really makes the call."""

    def forward() -> Any:
        for tensor in tensors_in(args):
            if not _compat.is_plain(tensor) or tensor.is_meta:
                raise TffTypeError(
                    f"{name}: expected tensors with memory of their own, but got a "
                    f"{type(tensor).__name__} on {tensor.device}. Call it from a tff.op."
                )
        with intercept(None), _compat.no_torch_function():
            return run(*args)

    handler = current_handler()
    return (
        handler.call_foreign(ForeignCall(function, name, args, forward)) if handler else forward()
    )


@_compat.never_compiled
def _on_foreign_call(function: Any, args: tuple[Any, ...]) -> Any:
    """Receives each call of a tvm_ffi.Function that C++ suspects to be part of a trace."""
    run = functools.partial(type(function).__call__, function)
    handler = current_handler()
    if handler and any(hasattr(type(leaf), "__dlpack__") for leaf in leaves(args)):
        return call_foreign(function, "tvm_ffi.Function", args, run)
    # A call with no tensor cannot be skipped, because compilers such as TileLang consist of them.
    result = run(*args)
    if handler and result is None and is_user_file(sys._getframe(1).f_code.co_filename):
        handler.called_for_effect()
    return result


def _subclasses(cls: type) -> list[type]:
    direct: list[type] = cls.__subclasses__()
    return [cls, *(found for inner in direct for found in _subclasses(inner))]


def _install_hooks() -> None:
    """Hooks the kernel and autotuner classes that have been defined since the last call."""
    if not _compat.has_triton():  # an op from a bundle runs without Triton
        return
    from triton.runtime import Autotuner

    in_triton.kernel_grid.install(lambda getitem: _hook_wrapper(getitem, _skip))
    in_triton.compiled_kernel_grid.install(_hook_compiled)
    in_triton.autotuner_benchmark.install(_hook_benchmark)
    in_triton.kernel_parse.install()
    for cls in _compat.launchable_classes():
        in_triton.kernel_run.install(cls, _hook_launch)
    for cls in _subclasses(Autotuner):
        if "run" in vars(cls) and "_tff_direct" not in vars(cls):
            in_triton.kernel_run.install(cls, lambda run: _hook_wrapper(_hook_tuning(run), None))
    if "tvm_ffi" in sys.modules and not in_tvm_ffi.function_calls.is_installed():
        with contextlib.suppress(BuildError):  # the first real call reports a failed build
            in_tvm_ffi.function_calls.install(_native.bridge().watch_calls_of, _on_foreign_call)


class intercept:
    """A context that sends this thread's launches to `handler`, or to Triton if that is None.

    Pass `has_hooks=True` to skip the search for new classes to hook, if the same host function has
    been intercepted before.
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
