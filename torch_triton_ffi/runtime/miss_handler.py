"""Runs a host function as Python, and makes plans from what it does."""

import collections
import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .. import _compat, _frozen, _interrupts, _native
from .._errors import KernelError, Reason
from .._fork import ForkSafeLock
from ..backends.variants import take_compile_error
from ..kernel import hooks
from ..plan.printing import format_plan
from ..plan.steps import Plan
from ..trace.inputs import Contract, Inputs, PendingWrite
from ..trace.real_run import RealRun
from ..trace.recording import Recording, Served
from .plan_cache import Key, PlanCache, Planned

if TYPE_CHECKING:
    from ..plan.assemble import LoadedPlan

HOOKS_REASON = "a Triton launch hook is set"


class Answer(BaseException):
    """Carries an explanation out through the dispatcher, in place of the call's result."""


@dataclass
class Question:
    learner: "MissHandler"
    # Whether the call raises an Answer. If it has a plan, it is then not run.
    explaining: bool
    served: Served | None = None


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: Inputs
    question: Question | None

    @property
    def explaining(self) -> bool:
        return self.question is not None and self.question.explaining


class _ThreadState(threading.local):
    question: Question | None = None


_thread = _ThreadState()
by_op_name: "weakref.WeakValueDictionary[str, MissHandler]" = weakref.WeakValueDictionary()
# The ops that host functions have called. Plans may have inlined them, or rely on their fakes.
_called: set[str] = set()


def forget_plans_that_use(op_name: str) -> None:
    if op_name in _called:
        hooks.forget_all_plans()


def note_call_of(op_name: str) -> None:
    _called.add(op_name)


def _observe(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Served | None]:
    note_call_of(name := _compat.op_name_of(function) or "")
    learner = by_op_name.get(name)
    if learner is None or not learner.has_source:
        return function(*args, **kwargs), None
    with learner.asking(explaining=False) as question:
        return function(*args, **kwargs), question.served


def under_default_device(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, seeing the default device that its caller set."""
    device = _compat.callers_default_device()
    if device is None:
        return fn

    def call(*args: Any, **kwargs: Any) -> Any:
        with device:
            return fn(*args, **kwargs)

    return call


class _Counters:
    """Plans hold it where the garbage collector cannot see, so it must not hold its learner."""

    def __init__(self, op_name: str) -> None:
        self.op_name = op_name
        self.lock = ForkSafeLock()
        self.counts: collections.Counter[str] = collections.Counter()

    def __call__(self, counter: str = "compiles") -> None:
        with self.lock:
            self.counts[counter] += 1


@dataclass(frozen=True)
class Stocked:
    """A plan that the launcher finds by its pattern. See csrc/runtime/plan/precompiled.h."""

    handle: Any
    text: str


class MissHandler:
    def __init__(self, fn: Callable[..., Any], contract: Contract, strict: bool) -> None:
        self._fn = fn
        self._contract = contract
        self.name = contract.name
        self._strict = strict
        self._warned: set[Reason] = set()
        self._count = self._on_compile = counters = _Counters(self.name)
        self._counts, self._counts_lock = counters.counts, counters.lock
        self.precompiled: list[Planned] = []
        self._stock: dict[int, Stocked] = {}
        # False for a function from a bundle, whose `fn` serves only fake tensors.
        self.has_source = True
        self.cache: PlanCache | None = None
        hooks.learners.add(self)

    def launcher(self) -> Any:
        """The native launcher, whose misses come here."""
        self.cache = self.cache or PlanCache(self._fn, self._on_compile)
        return self.cache.launcher_function

    @property
    def _cache(self) -> PlanCache:
        assert self.cache is not None
        return self.cache

    @property
    def epoch(self) -> object:
        self.launcher()
        return self._cache.epoch

    def unchanged_since(self, epoch: object) -> contextlib.AbstractContextManager[bool]:
        return self._cache.unchanged_since(epoch)

    @property
    def can_learn(self) -> bool:
        return self.has_source and _compat.has_triton()

    @property
    def has_stock(self) -> bool:
        return bool(self._stock)

    @property
    def has_bundled_plans(self) -> bool:
        return bool(self._stock.keys() - {own.assembled.id for own in self.precompiled})

    def stock(self, plans: dict[int, Stocked]) -> None:
        """`plans` has each by its id."""
        self.launcher()
        self._stock = self._stock | plans
        self._cache.set_precompiled([stocked.handle for stocked in self._stock.values()])

    def _consult_stock(self, call: Call, plan_id: int, lack: str) -> None:
        """Raises for a miss that Python must not serve. `lack` is the launcher's reason for it."""
        if call.explaining and plan_id in self._stock:
            raise Answer(self._stock[plan_id].text)
        if not self.can_learn:
            raise self.unserved(lack or "expected a bundle with a plan for it, but none is loaded")

    def unserved(self, lack: str) -> RuntimeError:
        remedy = "" if not self.has_source else ", or install Triton"
        return RuntimeError(
            f"{self.name}: {lack}. Precompile such a call, and save the bundle again{remedy}."
        )

    def counts(self) -> collections.Counter[str]:
        with self._counts_lock:
            counts = self._counts.copy()
        counts["native_calls"] += self.cache.native_calls if self.cache else 0
        return counts

    def reset(self) -> None:
        if self.can_learn:
            self.forget_plans()
        self._warned.clear()
        _compat.clear_shape_caches()
        with self._counts_lock:
            self._counts.clear()
            # The launcher's own count never goes back.
            self._counts["native_calls"] = -self.cache.native_calls if self.cache else 0

    def forget_plans(self) -> None:
        if self.cache and self.has_source:
            self.cache.clear()
            self.precompiled, self._stock = [], {}
            self._cache.set_precompiled([])

    @contextlib.contextmanager
    def asking(self, *, explaining: bool) -> Iterator[Question]:
        """Has this thread's next call come through Python, to tell which plan serves it."""
        question = Question(self, explaining)
        self._ask(question)
        try:
            yield question
        finally:
            self._ask(None)

    def _ask(self, question: Question | None) -> None:
        _thread.question = question
        if self.cache:
            _native.function("torch.ask")(self.cache.launcher_function if question else None)

    @property
    def _is_asked(self) -> bool:
        return _thread.question is not None and _thread.question.learner is self

    def _take_question(self) -> Question | None:
        if not self._is_asked:
            return None
        question = _thread.question
        self._ask(None)
        return question

    def _read_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        with _compat.no_torch_function():
            return Call(args, kwargs, Inputs(self._contract, args, kwargs), self._take_question())

    def _native_error(self, kind: str, message: str) -> BaseException:
        if kind == "SchemaViolation":
            return PendingWrite(message)
        error = take_compile_error() or KernelError(RuntimeError, message)
        return error.for_op(self.name) if isinstance(error, KernelError) else error

    def _python_plan(self, why: str) -> Plan:
        return Plan("python", 0, (), Reason.of_function(why, self._fn))

    def _run(self, call: Call) -> Any:
        self._count("python_calls")
        run = RealRun(self._contract, lambda: call.inputs, self._on_compile)
        return run.call(under_default_device(self._fn), call.args, call.kwargs)

    def _run_python(self, call: Call, plan: Plan) -> Any:
        if call.explaining or self._strict or not self.has_source:
            self._report(call.explaining, plan)
        result = self._run(call)
        self._report(False, plan)  # afterwards, so that a call which raises does not also warn
        return result

    def _run_as_asked(self, call: Call, why: str) -> Any:
        """No launch could be native, so this is no fall-back to warn of."""
        if not call.explaining:
            return self._run(call)
        from ..trace.planner import preview_plan

        preview = format_plan("Otherwise it", preview_plan(self._fn, call.inputs))
        raise Answer(f"{self.name} runs as Python: {why}\n{preview}")

    def _run_and_trace(self, call: Call, key: Key, registers: list[int], lack: str) -> Any:
        if hooks.are_launch_hooks_set():
            return self._run_python(call, self._python_plan(HOOKS_REASON))
        if why := _compat.why_triton_is_unchecked():
            return self._run_python(call, self._python_plan(why))
        if why := self._cache.why_not_trace(key, registers, call.inputs):
            return self._run_python(call, self._python_plan(why))
        if not _compat.can_use_dispatch_modes():
            return self._run_python(call, self._python_plan("dispatch modes are switched off"))
        news = _frozen.is_on() and self._cache.what_is_new(key, registers, call.inputs)
        if news:
            _frozen.check(self.name, "be traced", lack or news)
        self._count("python_calls")
        epoch = self._cache.epoch
        with _interrupts.held_firmly():
            result, real = self._record(call)
            made, traced = self._cache.learn(key, registers, call.inputs, real, bool(news), epoch)
        if traced:
            self._count("traces")
        if made:
            self._note(call, made)
            self._report(call.explaining, made.plan)
        elif call.explaining:
            raise Answer(
                f"{self.name} has no plan yet, because this call autotuned, another thread is "
                "tracing it, or an op was defined again. Ask again for its plan."
            )
        return result

    def _record(self, call: Call) -> tuple[Any, Recording]:
        run = RealRun(self._contract, lambda: call.inputs, self._on_compile)
        return run.record(under_default_device(self._fn), call.args, call.kwargs, _observe)

    def _note(self, call: Call, assembled: "LoadedPlan") -> None:
        if call.question and assembled.plan.tier != "python":
            call.question.served = Served(assembled, call.inputs)

    def _report(self, explaining: bool, plan: Plan) -> None:
        if explaining:
            raise Answer(format_plan(self.name, plan))
        reason = plan.reason
        if plan.tier != "python" or reason is None:
            return
        if not self.has_source:
            raise self.unserved(f"expected a call that a plan can serve, but {reason.text}")
        if self._strict:
            raise RuntimeError(
                f"{self.name} has strict=True but cannot run natively: {reason}\n"
                "Change that, or drop strict=True to let it run as Python."
            )
        if reason not in self._warned:
            self._warned.add(reason)
            message = f"{self.name} runs as Python, which is slower: {reason.text}"
            warnings.warn_explicit(message, RuntimeWarning, reason.file or "?", reason.line or 0)
