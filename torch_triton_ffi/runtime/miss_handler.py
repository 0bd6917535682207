"""Serves every call that C++ does not: it runs the host function as Python, and traces it."""

import collections
import dataclasses
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any

from .. import _compat, _frozen, _interrupts, _native, _switches
from .._errors import FallbackWarning, KernelError, Reason, TffRuntimeError
from .._native import callback_errors
from .._native.miss import Miss, MissKind
from ..kernel import frozen, hooks
from ..kernel.counters import Counters
from ..trace.inputs import Contract, PendingWrite
from ..trace.pattern import current_modes
from ..trace.real_run import RealRun
from ..trace.recording import Recording
from . import check
from .observation import observe_inner_call, observing_again_after, take_observation
from .options import RunOptions
from .plan_cache import PlanCache, PrecompiledPlan
from .routes import Answer, Fallback, MissedCall, Route, answer_for
from .trace_policy import TracePolicy

if TYPE_CHECKING:
    from ..plan.loaded import LoadedEntry

_HOOK_IS_SET = "a Triton launch hook is set; remove it when you have finished profiling"
_DISABLED = "tff.disabled() is on, or TFF_DISABLE=1 is set"
_NOT_TRIED = Miss(MissKind.NOT_TRIED)


def take_miss() -> Miss:
    """The miss of the call that C++ has just passed to a Python kernel on this thread.

    See Note [Handoff] in csrc/torch/dispatch/dispatch.h.
    """
    miss = _native.bridge().take_miss() if _native.is_loaded() else None
    return miss or _NOT_TRIED


def under_default_device(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `fn` so that it sees its caller's default device, which the dispatcher hides."""
    device = _compat.callers_default_device()
    if device is None:
        return fn

    def call(*args: Any, **kwargs: Any) -> Any:
        with device:
            return fn(*args, **kwargs)

    return call


class MissHandler:
    """The Python side of one host function. It owns the function's plans and counters.

    C++ runs each call that has a plan. Every other call comes to `serve`, which chooses its route.
    Ops, launchers and launchers' backwards each have a subclass, which says how the call arrives
    and how the function is run as Python.

    `has_source` is False for a function that `tff.load` defined. Its `fn` is only a stand-in, so
    precompiled plans are all that can serve it.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        contract: Contract,
        options: RunOptions,
        has_source: bool = True,
    ) -> None:
        self.fn = fn
        self.contract = contract
        self.name = contract.name
        self.has_source = has_source
        self.cache = PlanCache(options.graphs)
        self.counters = Counters(self.name)
        self._known_fixed_sizes: set[str] = set()
        self._policy = TracePolicy(fn, self.cache, self.counters)
        self.options = options
        self.warns = True
        self._warned: set[Reason] = set()
        # Why calls have run as Python, for `tff.stats`. This is an ordered set.
        self.fallback_reasons: dict[Reason, None] = {}
        hooks.caches.add(self)

    @property
    def can_trace(self) -> bool:
        return self.has_source and _compat.has_triton()

    def serve(self, call: MissedCall) -> Any:
        """Raises a plan's failure, or falls back to Python, or runs the function and traces it."""
        miss = call.miss
        if miss.kind is MissKind.DIVERTED:
            return self._serve_diverted(call)
        if miss.kind is MissKind.FAILED:
            raise self._error_of(miss)
        observation = take_observation(self.cache)
        if miss.kind is MissKind.FALLBACK and not (self.options.strict or observation):
            return self._run_python(call, is_warm=True)

        is_explained = observation is not None and observation.is_explained
        # `tff.explain` has looked the call up, which counted it against the limits already.
        route = self._route(call, use_precompiled=is_explained, check_limits=not is_explained)
        if observation:
            observation.inputs = call.inputs()
        if route is None:
            with observing_again_after(PendingWrite, observation):
                result, loaded = self._run_and_trace(call)
            route = loaded and _route_of(loaded)
        elif isinstance(route, Fallback):
            self._check_may_fall_back(route, is_explained)
            result = self._run_python(call)
        else:
            result = self._run_natively(call)

        if observation:
            observation.route = route
        # The warning comes last, so that a call which raises does not warn as well.
        if isinstance(route, Fallback) and not (route.is_expected or is_explained):
            self._check_may_fall_back(route, is_explained)
            self._report_fallback(route.reason)
        elif not is_explained and (tie := self._policy.take_tie()):
            self._warn_once("is traced again and again, which is slow", tie)
        return result

    def _serve_diverted(self, call: MissedCall) -> Any:
        """Serves a call under `tff.disabled` or TFF_CHECK=1. A bundle's function has only plans."""
        if self._can_run_python and _switches.is_disabled:
            return self._run_python(call)
        if self._can_run_python and check.is_in_reference():
            return self._as_returned(self._run_reference(call))
        is_checked = _switches.is_checking and self._can_run_python and check.Check.is_possible()
        pending = check.Check(call, self.cache.outside_tensors()) if is_checked else None
        results = self._run_plan(call)
        if isinstance(results, Miss):
            call.miss = results
            return self.serve(call)
        if pending:
            pending.compare(results, self._run_reference)
        return self._as_returned(results)

    def _run_plan(self, call: MissedCall) -> list[Any] | Miss:
        """Runs the plan for a diverted call, and returns a list of its results."""
        runner = self.cache.runner_function
        return _native.bridge().run_plan(runner, self.contract.schema, call.args, call.kwargs)

    def _run_reference(self, call: MissedCall) -> list[Any]:
        """Runs the host function for a check, and returns its results as `_run_plan` does."""
        run = RealRun(self.contract, call.inputs, self.counters)
        returned = run.call(check.as_reference(self.fn), call.args, call.kwargs)
        count = len(self.contract.schema.returns)
        return [returned] if count == 1 else list(returned or ())

    def _as_returned(self, results: list[Any]) -> Any:
        return results[0] if len(results) == 1 else tuple(results) or None

    def look_up(self, call: MissedCall) -> Answer:
        """The route of a call, or None if the call has to be traced first. Nothing runs."""
        if self._can_run_python and _switches.is_disabled:
            return Fallback(Reason(_DISABLED), is_expected=True)
        route = self._route(call, use_precompiled=True, check_limits=True)
        if isinstance(route, Fallback) and route.is_expected:
            from ..trace.planner import preview_entry

            preview = preview_entry(self.fn, call.inputs()), call.inputs()
            return dataclasses.replace(route, preview=preview)
        registers = call.inputs().with_addresses(call.miss.registers)
        return answer_for(route, call.inputs(), registers)

    def _route(
        self, call: MissedCall, *, use_precompiled: bool, check_limits: bool
    ) -> "Route | None":
        miss = call.miss
        found = self.cache.find(miss.entry_id)
        if isinstance(found, PrecompiledPlan):
            if use_precompiled:
                return found
        elif found:
            return _route_of(found)
        if miss.kind is MissKind.FALLBACK:
            return Fallback(
                Reason("its plans were just forgotten; call it again"),
                is_expected=not self.options.strict,
            )
        was_looked_up = miss.kind in (MissKind.NO_ENTRY_MATCHES, MissKind.LOOKED_UP)
        if was_looked_up and not self.can_trace:
            why = miss.text or "expected a bundle with a plan for it, but none is loaded"
            raise self._unserved(why)
        if expected := self._why_python_is_expected(call):
            return Fallback(Reason(expected), is_expected=True)
        if miss.kind is not MissKind.NOT_TRIED and self._is_hook_set():
            return self._fallback(_HOOK_IS_SET)
        if not was_looked_up:
            return self._fallback(miss.text)
        call.miss = miss = miss._replace(registers=call.inputs().with_addresses(miss.registers))
        if unchecked := _compat.why_triton_is_unchecked():
            return self._fallback(unchecked)
        if check_limits and (limit := self._policy.why_not_to_trace(miss, call.inputs())):
            return Fallback(limit)
        if not _compat.can_use_dispatch_modes():
            return self._fallback(
                "dispatch modes are switched off; make its first call outside that"
            )
        return None

    def _why_python_is_expected(self, call: MissedCall) -> str | None:
        """The reason that no launch can be native here, such as Triton's interpreter, or None."""
        if _switches.is_disabled and self.can_trace:
            return _DISABLED
        is_interpreted = self.can_trace and _compat.triton_interprets()
        return "TRITON_INTERPRET=1 is set" if is_interpreted else None

    def _is_hook_set(self) -> bool:
        return _compat.has_triton() and hooks.are_launch_hooks_set()

    def _fallback(self, why: str) -> Fallback:
        return Fallback(Reason.of_function(why, self.fn))

    def _run_and_trace(self, call: MissedCall) -> tuple[Any, "LoadedEntry | None"]:
        """Runs the call for real, and then traces it and checks the plan against that run."""
        miss, inputs = call.miss, call.inputs()
        frozen.watch_triton_if_reporting()
        difference = _frozen.is_reporting() and self._policy.what_is_new(miss, inputs)
        if difference:
            _frozen.check(self.name, "be traced", miss.text or difference)
        self.counters.count("python_calls")
        epoch = self.cache.epoch
        with _interrupts.held_firmly():
            result, real = self._record(call)
            loaded = self._policy.entry_for(
                miss,
                inputs,
                real,
                epoch,
                frozen_knows=bool(difference),
                fixed_sizes=self._fixed_sizes_of(call),
            )
        return result, loaded

    def _record(self, call: MissedCall) -> tuple[Any, Recording]:
        """Runs the host function as Python, and notes each launch and torch call."""
        run = RealRun(self.contract, call.inputs, self.counters)
        modes = current_modes()
        result, real = run.record(
            under_default_device(self.fn), call.args, call.kwargs, observe_inner_call
        )
        if changed := [name for name, value in current_modes().items() if value != modes[name]]:
            real.obstacle = f"it leaves {changed[0]} changed; change that around the call"
            # A function that makes a setting once has another key from its next call on.
            real.unsettled = True
        return result, real

    def _run_python(self, call: MissedCall, is_warm: bool = False) -> Any:
        """Runs the host function. `is_warm` says that the call's cache entry is a fall-back."""
        raise NotImplementedError

    def _run_natively(self, call: MissedCall) -> Any:
        """Serves a call that has a plan and came here only to be observed. Ops override this."""
        return self._run_python(call)

    def _check_may_fall_back(self, fallback: Fallback, is_explained: bool) -> None:
        if fallback.is_expected:
            return
        if not self._can_run_python:
            why = f"expected a call that a plan can serve, but {fallback.reason.text}"
            raise self._unserved(why)
        if self.options.strict and not is_explained:
            raise TffRuntimeError(
                f"{self.name} has strict=True but cannot run natively: {fallback.reason}\n"
                "Change that, or drop strict=True to let it run as Python."
            )

    @property
    def _can_run_python(self) -> bool:
        return self.has_source

    def _report_fallback(self, reason: Reason) -> None:
        if reason not in self.fallback_reasons:
            self.fallback_reasons[reason] = None
            _frozen.log.info("%s runs as Python: %s", self.name, reason)
        self._warn_once("runs as Python, which is slower", reason)

    def _warn_once(self, symptom: str, reason: Reason) -> None:
        if self.warns and reason not in self._warned:
            self._warned.add(reason)
            message = f"{self.name} {symptom}: {reason.text}"
            warnings.warn_explicit(message, FallbackWarning, reason.file or "?", reason.line or 0)

    def _unserved(self, miss_reason: str) -> RuntimeError:
        remedy = ", or install Triton" if self.has_source else ""
        return _frozen.Unserved(
            f"{self.name}: {miss_reason}. Precompile such a call, and save the bundle again"
            f"{remedy}.{_frozen.remedy_for_models(self.name)}"
        )

    def _error_of(self, miss: Miss) -> BaseException:
        if miss.error_kind == "SchemaViolation":
            return PendingWrite(miss.text)
        error = callback_errors.take() or KernelError(RuntimeError, miss.text)
        return error.for_op(self.name) if isinstance(error, KernelError) else error

    def _counted_natively(self) -> dict[str, int]:
        return {"native_calls": self.cache.native_calls, "graph_calls": self.cache.graph_calls}

    def counts(self) -> collections.Counter[str]:
        return self.counters.read(self._counted_natively())

    def expect_to_vary(self, argument: str) -> None:
        """Saves the trace in which the number called `argument` would still be a constant."""
        self._policy.known_to_vary.add(argument)

    def expect_to_be_fixed(self, sizes: Iterable[str]) -> None:
        """Makes traces quicker by giving these sizes no symbols. Guards still check them."""
        self._known_fixed_sizes.update(sizes)

    def _fixed_sizes_of(self, call: MissedCall) -> Collection[str]:
        return self._known_fixed_sizes

    def forget_plans(self) -> None:
        if self.has_source:
            self._policy.start_again()

    def reset(self) -> None:
        """Does this function's part of `tff.reset`. Plans that cannot be traced again are kept."""
        if self.can_trace:
            self.forget_plans()
        self._warned.clear()
        self.fallback_reasons.clear()
        _compat.clear_shape_caches()
        self.counters.restart(self._counted_natively())


def _route_of(loaded: "LoadedEntry") -> "LoadedEntry | Fallback":
    if loaded.entry.plan:
        return loaded
    assert loaded.entry.reason is not None
    return Fallback(loaded.entry.reason)
