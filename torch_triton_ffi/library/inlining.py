"""`inline=True`: shows a compiler the op's host function in place of the op.

AOTAutograd functionalizes each call that it traces, and a rule here takes over that step for the
op and its hidden ops. The rule runs the host function, so that its torch calls enter the graph one
by one. Each launch enters it as torch's own node for a Triton kernel, as under `wrap_triton`.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from .. import _compat
from .._errors import Error, TffNotImplementedError, TffRuntimeError
from ..dispatcher.number_types import plain_isinstance
from ..dispatcher.randomness import Randomness
from ..kernel.arguments import tensors_in, with_tensors
from ..kernel.intercept import CompiledLaunch, ForeignCall, LaunchHandler, LaunchRequest, intercept
from .graph_uses import note_inlined_body


class _HasKernels(BaseException):
    """Stops a trial run. A host function's own `except Exception` does not catch it."""


class _StopAtLaunch(LaunchHandler):
    def _stop(self, request: Any) -> NoReturn:
        raise _HasKernels

    launch = launch_compiled = call_foreign = enters = _stop  # type: ignore[assignment]


class _RecordLaunches(LaunchHandler):
    """Adds each launch to the graph. Inductor does the tuning of an autotuned kernel."""

    def __init__(self, op_name: str) -> None:
        self._op_name = op_name

    def launch(self, request: LaunchRequest) -> None:
        if request.warmup:
            self._reject("uses a compiled kernel")
        self._record(request.kernel, request.grid, request.args, request.kwargs)

    def enters(self, wrapper: Any) -> bool:
        return True

    def tune(self, tuner: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> None:
        options = {name: value for name, value in kwargs.items() if name not in ("grid", "warmup")}
        self._record(tuner, kwargs["grid"], args, options)

    def launch_compiled(self, request: CompiledLaunch) -> NoReturn:
        self._reject("uses a compiled kernel")

    def call_foreign(self, request: ForeignCall) -> NoReturn:
        self._reject(f"calls {request.name}")

    def _reject(self, action: str) -> NoReturn:
        raise TffNotImplementedError(
            f"{self._op_name}: expected only torch calls and launches such as kernel[grid](...), "
            f"because the op has inline=True, but it {action}. Drop inline=True."
        )

    def _record(self, kernel: Any, grid: Any, args: Any, kwargs: Any) -> None:
        with intercept(None):
            _compat.swap_wrap_triton(True)  # `intercept` restores the switch.
            torch.library.wrap_triton(kernel)[grid](*args, **kwargs)


class Inlining:
    """The rules that inline one op's overloads.

    `may_inline(args)` says whether the op's host function is what would serve a call.
    """

    def __init__(self, op_name: str, may_inline: Callable[[Any], bool]) -> None:
        self._op_name = op_name
        self._may_inline = may_inline
        self._undo: dict[_compat.OpOverload, Callable[[], None]] = {}

    def add(
        self,
        overload: _compat.OpOverload,
        body: Callable[..., Any],
        randomness: Callable[[], Randomness],
    ) -> None:
        """Replaces calls of `overload` by `body`, whose draws `randomness()` knows of."""

        def rule(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
            if not all(map(_compat.is_traced_class, types)):
                return NotImplemented  # A subclass goes first, and may call the op on its parts.
            if self._may_inline(args) and not _compat.export_keeps_ops():
                with mode:
                    result = self._inline(body, randomness(), args, kwargs)
                if result is not NotImplemented:
                    return result
            return randomness().functionalize(mode, op, types, args, kwargs)

        if overload not in self._undo:
            self._undo[overload] = _compat.functionalize_with(overload, rule)

    def release(self) -> None:
        while self._undo:
            self._undo.popitem()[1]()

    def _inline(
        self, body: Callable[..., Any], randomness: Randomness, args: Any, kwargs: Any
    ) -> Any:
        """Returns NotImplemented if the call has to stay whole. `body` may return that too."""
        if not randomness.can_be_inlined() or _needs_cpu_kernel(body, args, kwargs):
            return NotImplemented
        note_inlined_body()
        try:
            with intercept(_RecordLaunches(self._op_name)), plain_isinstance(body):
                return body(*args, **kwargs)
        except Error:
            raise
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            raise TffRuntimeError(
                f"{self._op_name}: expected code that a compiler can trace, because the op has "
                f"inline=True, but got {type(error).__name__}: {first_line}. Pass every tensor "
                "as an argument and branch on no tensor's data, or drop inline=True."
            ) from error


def _needs_cpu_kernel(body: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Whether the call launches a kernel on the CPU, where only our own back end can run it."""
    tensors = tensors_in((args, kwargs))
    devices = [tensor.device for tensor in tensors]
    devices += [value for value in (*args, *kwargs.values()) if isinstance(value, torch.device)]
    if any(device.type != "cpu" for device in devices):
        return False
    args, kwargs = with_tensors((args, kwargs), map(_compat.with_own_writes, tensors))
    # Any other error is reported when the function is inlined.
    with contextlib.suppress(Exception), _compat.trial_call(tensors):
        try:
            with intercept(_StopAtLaunch()), plain_isinstance(body):
                body(*args, **kwargs)
        except _HasKernels:
            return True
    return False
