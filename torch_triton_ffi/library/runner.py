"""An op's Python kernel: it runs whatever the native launcher hands back."""

import collections
import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .. import _compat, _native
from .._build import BuildError
from .._errors import KernelError, Reason
from ..kernel.arguments import tensors_in
from ..kernel.variants import take_compile_error
from ..plan.printing import format_plan
from ..plan.steps import Plan
from ..trace.inputs import Contract, Inputs, PendingWrite
from ..trace.real_run import RealRun, Served
from .plan_cache import Key, PlanCache

if TYPE_CHECKING:
    from ..plan.assemble import Assembled


class Answer(BaseException):
    """Carries an explanation out through the dispatcher, in place of the op's result."""


@dataclass
class _Question:
    runner: "Runner"
    # Whether the call raises an Answer. If it has a plan, it is then not run.
    explaining: bool
    served: Served | None = None


@dataclass(frozen=True)
class _Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: Inputs
    question: _Question | None

    @property
    def explaining(self) -> bool:
        return self.question is not None and self.question.explaining


class _ThreadState(threading.local):
    question: _Question | None = None
    retried: "Runner | None" = None


_thread = _ThreadState()
_by_op_name: "weakref.WeakValueDictionary[str, Runner]" = weakref.WeakValueDictionary()
# The ops that host functions have called. Plans may have inlined them, or rely on their fakes.
_called: set[str] = set()


def forget_plans_that_use(op_name: str) -> None:
    if op_name in _called:
        for runner in list(_by_op_name.values()):
            runner.forget_plans()


def _observe(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Served | None]:
    name = _compat.op_name_of(function) or ""
    _called.add(name)
    runner = _by_op_name.get(name)
    if runner is None:
        return function(*args, **kwargs), None
    with runner.asking(explaining=False) as question:
        return function(*args, **kwargs), question.served


def under_default_device(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, seeing the default device that its op's caller set."""
    device = _compat.callers_default_device()
    if device is None:
        return fn

    def call(*args: Any, **kwargs: Any) -> Any:
        with device:
            return fn(*args, **kwargs)

    return call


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


class Runner:
    def __init__(
        self,
        fn: Callable[..., Any],
        contract: Contract,
        strict: bool,
        go_native: Callable[[], None],
    ) -> None:
        self._fn = fn
        self._contract = contract
        self.overload = _compat.lookup_overload(contract.schema.name)
        self.name = contract.name
        self._strict = strict
        self._go_native = go_native
        self._warned: set[Reason] = set()
        self._counts: collections.Counter[str] = collections.Counter()
        self._counts_lock = threading.Lock()
        self._on_compile = functools.partial(self._count, "compiles")
        self.cache: PlanCache | None = None
        _by_op_name[contract.schema.name] = self

    def launcher(self) -> Any:
        """The native launcher, which from here on hands its misses to this runner."""
        self.cache = self.cache or PlanCache(self._fn, self._on_compile)
        return self.cache.launcher_function

    def _count(self, counter: str) -> None:
        with self._counts_lock:
            self._counts[counter] += 1

    def counts(self) -> collections.Counter[str]:
        with self._counts_lock:
            counts = self._counts.copy()
        counts["native_calls"] += self.cache.native_calls if self.cache else 0
        return counts

    def reset(self) -> None:
        self.forget_plans()
        self._warned.clear()
        with self._counts_lock:
            self._counts.clear()
            # The launcher's own count never goes back.
            self._counts["native_calls"] = -self.cache.native_calls if self.cache else 0

    def forget_plans(self) -> None:
        if self.cache:
            self.cache.clear()

    @contextlib.contextmanager
    def asking(self, *, explaining: bool) -> Iterator[_Question]:
        """Has this thread's next call come through Python, to tell which plan serves it."""
        question = _Question(self, explaining)
        self._ask(question)
        try:
            yield question
        finally:
            self._ask(None)

    def _ask(self, question: _Question | None) -> None:
        _thread.question = question
        if self.cache:
            _native.function("torch.ask")(self.cache.launcher_function if question else None)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # See Note [Handoff] in csrc/torch/dispatch.cc.
        kind, *note = (self.cache and _native.function("torch.take_handoff")()) or (None,)
        if kind == "error":
            raise self._native_error(*note)
        question = _thread.question
        if question and question.runner is self:
            self._ask(None)
        else:
            question = None
        with _compat.no_torch_function():
            call = _Call(args, kwargs, Inputs(self._contract, args, kwargs), question)

        if kind == "miss" and (known := self._cache.find(note[2])):
            if known.plan.tier == "python" or call.explaining:
                return self._run_python(call, known.plan)
            self._note(call, known)
            return self.overload(*args, **kwargs)
        if _compat.triton_interprets():
            return self._run_as_asked(call, "TRITON_INTERPRET=1 is set")
        if call.inputs.device is None:
            return self._run_as_asked(call, "its arguments name no CUDA or CPU device")
        if kind == "miss":
            return self._run_and_trace(call, tuple(note[0]), list(note[1]))
        if kind == "unsupported" and (resolved := _with_lazy_views_resolved(self._contract, args)):
            return self.overload(*resolved, **kwargs)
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
            return PendingWrite(message)
        error = take_compile_error() or KernelError(RuntimeError, message)
        return error.for_op(self.name) if isinstance(error, KernelError) else error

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
        if call.question:
            self._ask(call.question)
        _thread.retried = self
        try:
            return self.overload(*call.args, **call.kwargs)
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
        raise Answer(f"{self.name} runs as Python: {why}\n{preview}")

    def _run_and_trace(self, call: _Call, key: Key, registers: list[int]) -> Any:
        if why := self._cache.why_full(key):
            return self._run_python(call, self._python_plan(why))
        if not _compat.can_use_dispatch_modes():
            return self._run_python(call, self._python_plan("dispatch modes are switched off"))
        self._count("python_calls")
        run = RealRun(call.inputs, self._on_compile)
        result, real = run.record(under_default_device(self._fn), call.args, call.kwargs, _observe)
        made, traced = self._cache.learn(key, registers, call.inputs, real)
        if traced:
            self._count("traces")
        self._note(call, made)
        self._report(call, made.plan)
        return result

    def _note(self, call: _Call, assembled: "Assembled") -> None:
        if call.question and assembled.plan.tier != "python":
            call.question.served = Served(assembled, call.inputs)

    def _report(self, call: _Call, plan: Plan) -> None:
        if call.explaining:
            raise Answer(format_plan(self.name, plan))
        reason = plan.reason
        if plan.tier != "python" or reason is None:
            return
        if self._strict:
            raise RuntimeError(
                f"{self.name} has strict=True but cannot run natively: {reason}\n"
                "Change that, or drop strict=True to let it run as Python."
            )
        if reason not in self._warned:
            self._warned.add(reason)
            message = f"{self.name} runs as Python, which is slower: {reason.text}"
            warnings.warn_explicit(message, RuntimeWarning, reason.file or "?", reason.line or 0)
