"""An op's Python kernel: it runs whatever the native launcher hands back."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from .. import _compat, _frozen, _native
from .._native.build import BuildError
from ..kernel import hooks
from ..kernel.arguments import tensors_in
from ..runtime.miss_handler import HOOKS_REASON, Call, MissHandler, by_op_name, under_default_device
from ..trace.inputs import Contract, Inputs
from ..trace.real_run import RealRun
from ..trace.recording import Recording


class _ThreadState(threading.local):
    retried: "OpMissHandler | None" = None


_thread = _ThreadState()


def _with_lazy_views_resolved(contract: Contract, args: tuple[Any, ...]) -> list[Any] | None:
    """Torch resolves negated, conjugated and zero tensors first, except in a `Tensor?[]`."""
    resolved, changed = list(args), False
    for position, (formal, value) in enumerate(zip(contract.schema.arguments, args, strict=False)):
        lazy = isinstance(value, list) and any(map(_compat.is_lazy, tensors_in(value)))
        if lazy and not _compat.is_written(formal):
            resolved[position] = [
                t.clone() if t is not None and _compat.is_lazy(t) else t for t in value
            ]
            changed = True
    return resolved if changed else None


class OpMissHandler(MissHandler):
    # The native function that registers a kernel for its launcher.
    attach_function = "torch.attach"

    def __init__(
        self,
        fn: Callable[..., Any],
        contract: Contract,
        strict: bool,
        go_native: Callable[[], None],
    ) -> None:
        super().__init__(fn, contract, strict)
        self.overload = _compat.lookup_overload(contract.schema.name)
        self._go_native = go_native
        # Serves by way of another call one that the stock lacks, or gives NotImplemented.
        self.detour: Callable[..., Any] = lambda *args, **kwargs: NotImplemented
        self.check_real_run: Callable[[Recording], None] = lambda real: None
        by_op_name[contract.schema.name] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # See Note [Handoff] in csrc/torch/dispatch/dispatch.h.
        wants_details = self._strict or self._is_asked
        note = _native.function("torch.take_handoff")(wants_details) if self.cache else None
        if type(note) is int:
            self._count("python_calls")
            inputs = functools.partial(Inputs, self._contract, args, kwargs)
            run = RealRun(self._contract, inputs, self._on_compile)
            return run.call(under_default_device(self._fn), args, kwargs, quickly=True)
        kind, *note = note or (None,)
        if kind == "error":
            raise self._native_error(*note)
        call = self._read_call(args, kwargs)

        if kind == "miss" and (known := self._cache.find(note[2])):
            if known.plan.tier == "python" or call.explaining:
                return self._run_python(call, known.plan)
            self._note(call, known)
            return self.overload(*args, **kwargs)
        if kind == "miss":
            cannot_trace = note[3] and (_frozen.is_on() or not self.can_learn)
            if cannot_trace and (result := self.detour(*args, **kwargs)) is not NotImplemented:
                return result
            self._consult_stock(call, *note[2:])
        elif not self.can_learn:
            return self._without_learning(call, kind)
        if _compat.triton_interprets():
            return self._run_as_asked(call, "TRITON_INTERPRET=1 is set")
        if call.inputs.device is None:
            return self._run_as_asked(call, "its arguments name no CUDA or CPU device")
        if kind == "miss":
            return self._run_and_trace(call, tuple(note[0]), list(note[1]), note[3])
        if kind != "unsupported":
            return self._call_again_natively(call)
        if resolved := _with_lazy_views_resolved(self._contract, args):
            return self.overload(*resolved, **kwargs)
        text = "plans take only strided tensors of common dtypes, numbers and strings"
        return self._run_python(
            call, self._python_plan(HOOKS_REASON if hooks.are_launch_hooks_set() else text)
        )

    def _record(self, call: Call) -> tuple[Any, Recording]:
        result, real = super()._record(call)
        self.check_real_run(real)
        return result, real

    def _without_learning(self, call: Call, kind: str | None) -> Any:
        if kind is None and _thread.retried is not self:
            return self._call_again_natively(call)
        if resolved := _with_lazy_views_resolved(self._contract, call.args):
            return self.overload(*resolved, **call.kwargs)
        raise self.unserved(
            "expected strided CUDA or CPU tensors of common dtypes, and no Triton launch hook"
        )

    def _call_again_natively(self, call: Call) -> Any:
        """Serves a call that came before the native kernels were registered."""
        if _thread.retried is self:
            return self._run_python(call, self._python_plan("no native kernel serves it"))
        try:
            self._go_native()
        except BuildError as error:
            return self._run_python(call, self._python_plan(f"the native build failed: {error}"))
        if call.question:
            self._ask(call.question)
        _thread.retried = self
        try:
            return self.overload(*call.args, **call.kwargs)
        finally:
            _thread.retried = None
