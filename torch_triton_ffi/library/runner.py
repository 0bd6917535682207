"""An op's Python kernel: it runs whatever the native launcher hands back."""

import collections
import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .. import _compat, _native
from .._build import BuildError
from .._errors import KernelError, Reason
from ..kernel.variants import take_compile_error
from ..plan.printing import format_plan
from ..plan.steps import Plan
from ..trace.inputs import Inputs, SchemaViolation
from ..trace.real_run import RealRun
from .plan_cache import Key, PlanCache


class Answer(BaseException):
    """Carries an explanation out through the dispatcher, in place of the op's result."""


@dataclass(frozen=True)
class _Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: Inputs
    explaining: bool


class _ThreadState(threading.local):
    asked: "Runner | None" = None
    retried: "Runner | None" = None


_thread = _ThreadState()


def under_default_device(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, seeing the default device that its op's caller set."""
    device = _compat.callers_default_device()
    if device is None:
        return fn

    def call(*args: Any, **kwargs: Any) -> Any:
        with device:
            return fn(*args, **kwargs)

    return call


class Runner:
    def __init__(
        self,
        fn: Callable[..., Any],
        overload: _compat.OpOverload,
        strict: bool,
        go_native: Callable[[], None],
    ) -> None:
        self._fn = fn
        self._overload = overload
        self._schema = _compat.schema_of(overload)
        self._name = self._schema.name
        self._strict = strict
        self._go_native = go_native
        self._warned: set[Reason] = set()
        self._counts: collections.Counter[str] = collections.Counter()
        self._counts_lock = threading.Lock()
        self._on_compile = functools.partial(self._count, "compiles")
        self.cache: PlanCache | None = None

    def new_cache(self) -> PlanCache:
        return PlanCache(self._fn, self._on_compile)

    def _count(self, counter: str) -> None:
        with self._counts_lock:
            self._counts[counter] += 1

    def counts(self) -> collections.Counter[str]:
        with self._counts_lock:
            counts = self._counts.copy()
        counts["native_calls"] += self.cache.native_calls if self.cache else 0
        return counts

    def reset(self) -> None:
        if self.cache:
            self.cache.clear()
        self._warned.clear()
        with self._counts_lock:
            self._counts.clear()
            # The launcher's own count never goes back.
            self._counts["native_calls"] = -self.cache.native_calls if self.cache else 0

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """Makes this thread's next call raise an Answer. A call with a plan is not run."""
        self._ask(True)
        try:
            yield
        finally:
            self._ask(False)

    def _ask(self, asking: bool) -> None:
        _thread.asked = self if asking else None
        if self.cache:
            _native.function("torch.ask")(self.cache.launcher_function if asking else None)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # See Note [Handoff] in csrc/torch/dispatch.cc.
        kind, *note = (self.cache and _native.function("torch.take_handoff")()) or (None,)
        if kind == "error":
            raise self._native_error(*note)
        with _compat.no_torch_function():
            call = _Call(args, kwargs, Inputs(self._schema, args, kwargs), _thread.asked is self)
        if call.explaining:
            self._ask(False)

        if kind == "miss" and (known := self._cache.plan(note[2])):
            return self._run_python(call, known)
        if _compat.triton_interprets():
            return self._run_as_asked(call, "TRITON_INTERPRET=1 is set")
        if call.inputs.device is None:
            return self._run_as_asked(call, "its arguments name no CUDA or CPU device")
        if kind == "miss":
            return self._run_and_trace(call, tuple(note[0]), list(note[1]))
        if kind == "unsupported":
            text = "plans take only strided tensors of common dtypes, numbers and strings"
            return self._run_python(call, self._python_plan(text))
        return self._call_again_natively(call)

    @property
    def _cache(self) -> PlanCache:
        assert self.cache is not None
        return self.cache

    def _native_error(self, kind: str, message: str) -> BaseException:
        if kind == "SchemaViolation":
            return SchemaViolation(message)
        error = take_compile_error() or KernelError(RuntimeError, message)
        return error.for_op(self._name) if isinstance(error, KernelError) else error

    def _python_plan(self, why: str) -> Plan:
        return Plan("python", 0, (), Reason.of_function(why, self._fn))

    def _call_again_natively(self, call: _Call) -> Any:
        """Serves a call that came before the native kernels were registered."""
        if _thread.retried is self:
            return self._run_python(call, self._python_plan("no native kernel serves it"))
        try:
            self._go_native()
        except BuildError as error:
            return self._run_python(call, self._python_plan(f"the native build failed: {error}"))
        if call.explaining:
            self._ask(True)
        _thread.retried = self
        try:
            return self._overload(*call.args, **call.kwargs)
        finally:
            _thread.retried = None

    def _run(self, call: _Call) -> Any:
        self._count("python_calls")
        run = RealRun(call.inputs, self._on_compile)
        return run.call(under_default_device(self._fn), call.args, call.kwargs)

    def _run_python(self, call: _Call, plan: Plan) -> Any:
        if call.explaining or self._strict:
            self._report(call, plan)
        result = self._run(call)
        self._report(call, plan)  # afterwards, so that a call which raises does not also warn
        return result

    def _run_as_asked(self, call: _Call, why: str) -> Any:
        """No launch could be native, so this is no fall-back to warn of."""
        if not call.explaining:
            return self._run(call)
        from ..trace.planner import preview_plan

        preview = format_plan("Otherwise it", preview_plan(self._fn, call.inputs))
        raise Answer(f"{self._name} runs as Python: {why}\n{preview}")

    def _run_and_trace(self, call: _Call, key: Key, registers: list[int]) -> Any:
        if why := self._cache.why_full(key):
            return self._run_python(call, self._python_plan(why))
        if not _compat.can_use_dispatch_modes():
            return self._run_python(call, self._python_plan("dispatch modes are switched off"))
        self._count("python_calls")
        run = RealRun(call.inputs, self._on_compile)
        result, real = run.record(under_default_device(self._fn), call.args, call.kwargs)
        plan, traced = self._cache.learn(key, registers, call.inputs, real)
        if traced:
            self._count("traces")
        self._report(call, plan)
        return result

    def _report(self, call: _Call, plan: Plan) -> None:
        if call.explaining:
            raise Answer(format_plan(self._name, plan))
        reason = plan.reason
        if plan.tier != "python" or reason is None:
            return
        if self._strict:
            raise RuntimeError(
                f"{self._name} has strict=True but cannot run natively: {reason}\n"
                "Change that, or drop strict=True to let it run as Python."
            )
        if reason not in self._warned:
            self._warned.add(reason)
            message = f"{self._name} runs as Python, which is slower: {reason.text}"
            warnings.warn_explicit(message, RuntimeWarning, reason.file or "?", reason.line or 0)
