"""The plans of one host function, as installed in its native launcher."""

import collections
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .. import _frozen, _native
from .._errors import Reason
from .._fork import ForkSafeLock
from ..kernel import hooks
from ..kernel.arguments import float_to_bits
from ..plan.printing import format_expr
from ..plan.steps import Plan
from ..trace import randomness
from ..trace.inputs import Inputs
from ..trace.pattern import current_modes, first_difference
from ..trace.recording import Recording

if TYPE_CHECKING:
    from ..plan.assemble import LoadedPlan

# A trace costs as much as thousands of calls, so a function that keeps missing stops being traced.
MAX_PLANS_PER_KEY = 32
MAX_PLANS = 1024
PLANS_ON_TRUST = 64
# After so many, with no native plan among them, other sizes are taken to fail in the same way.
REFUSALS_ALIKE = 4
# If NumPy's generator moves during so many calls, the function is taken to be what draws from it.
CALLS_TO_BLAME_FOR_DRAWS = 256
# The tuning keys of one plan.
MAX_TUNED = 65536
_FULL = "it has reached its limit of plans; tff.explain on an earlier call shows their guards"
_SELDOM_USED = "its plans are seldom used again, so a call is now traced only if it is repeated"
# After so many calls that were not repeated, the launcher itself looks for repeats.
UNREPEATED_IN_PYTHON = 64

Key = tuple[int, ...]


@dataclass(frozen=True)
class Planned:
    """A plan, with the call that it was traced for."""

    assembled: "LoadedPlan"
    # A key holds the address of each constant argument, which this keeps alive.
    inputs: Inputs
    modes: dict[str, str]
    # If it was made ahead of time.
    target: str | None = None
    # Whether only another function's call asked for it.
    is_inner: bool = False


class PlanCache:
    def __init__(self, fn: Callable[..., Any], on_compile: Callable[[], None]) -> None:
        self._fn = fn
        self._on_compile = on_compile
        self._launcher = _native.function("plan_runner.create")()
        self.launcher_function = _native.function("plan_runner.as_function")(self._launcher)
        # It is never held during a trace, which runs the user's code.
        self._lock = ForkSafeLock()
        # The process in which each key is being traced. A forked child has no such thread.
        self._being_traced: dict[Key, int] = {}
        # The plans under which the launcher reports the misses that are no longer traced.
        self._for_untraced: dict[str, LoadedPlan] = {}
        self._by_key: dict[Key, list[LoadedPlan]] = {}
        self._by_id: dict[int, LoadedPlan] = {}
        # Keys whose first fall-back was not installed, so that the next call is traced again.
        self._doubted: set[Key] = set()
        self._calls_with_draws: collections.Counter[Key] = collections.Counter()
        self._first_scalars: dict[str, tuple[type, int]] = {}
        self._varying: set[str] = set()
        self.planned: list[Planned] = []
        self._recent: dict[tuple[Key, Key], Inputs] = {}
        self._calls_before = 0
        self._times_cleared = 0
        # Tuning keys that are whole sizes, which a stream of new sizes would record for ever.
        self._keys_by_size = 0

    @property
    def epoch(self) -> object:
        """It changes when these plans are forgotten, or those that they may inline."""
        return self._times_cleared, hooks.sweeps.epoch()

    @contextlib.contextmanager
    def unchanged_since(self, epoch: object) -> Iterator[bool]:
        """Whether a plan begun in `epoch` may be kept. A `clear` waits for the block."""
        with self._lock:
            yield epoch == self.epoch

    @property
    def native_calls(self) -> int:
        return int(_native.function("plan_runner.native_calls")(self._launcher))

    def find(self, plan_id: int) -> "LoadedPlan | None":
        untraced = (known for known in list(self._for_untraced.values()) if known.id == plan_id)
        return self._by_id.get(plan_id) or next(untraced, None)

    def plans(self) -> list["LoadedPlan"]:
        return list(self._by_id.values())

    def set_precompiled(self, handles: list[Any]) -> None:
        _native.function("plan_runner.set_precompiled")(self._launcher, handles)

    def what_is_new(self, key: Key, registers: Sequence[int], inputs: Inputs) -> str | None:
        """Why this call must be traced, beside the plan that comes closest. None if it need not."""
        with self._lock:
            alike, planned = list(self._by_key.get(key, ())), list(self.planned)
        if any(known.evaluate(registers) for known in alike):
            return None
        if alike:
            _, guard = max((known.failing_guard(registers) for known in alike), key=lambda p: p[0])
            return (
                f"the guard `{format_expr(guard)}` fails" if guard else "its arithmetic overflows"
            )
        if not planned:
            return "it has no plan yet"
        modes = current_modes()
        return min(first_difference(inputs, modes, old.inputs, old.modes) for old in planned)[1]

    def has_native_plans(self) -> bool:
        return any(known.plan.tier != "python" for known in self.plans())

    def why_not_trace(self, key: Key, registers: Sequence[int], inputs: Inputs) -> str | None:
        """The limit that keeps this miss from being traced, if there is one.

        The launcher is told of it, so that later misses go straight to the function.
        """
        with self._lock:
            plans = self._by_key.get(key, [])
            if len(self._by_id) >= MAX_PLANS:
                _native.function("plan_runner.stop_all_misses")(
                    self._launcher, self._untraced(_FULL)
                )
                return _FULL
            if len(plans) >= MAX_PLANS_PER_KEY or any(len(p.admitted) >= MAX_TUNED for p in plans):
                if plans[-1].plan.guards or plans[-1].plan.tier != "python":
                    reason = Reason.of_function(_FULL, self._fn)
                    self._install(key, self._for_every_call(reason, registers), inputs)
                return _FULL
            learnt = (
                len(self._by_id)
                + self._keys_by_size
                + sum(k not in self._by_key for k in self._doubted)
            )
            calls_needed = self._calls_before + learnt
            if learnt < PLANS_ON_TRUST or self.native_calls >= calls_needed:
                return None
            if self._is_repeated(key, registers, inputs):
                return None
            if len(self._recent) >= UNREPEATED_IN_PYTHON:
                stop = _native.function("plan_runner.stop_unrepeated_misses")
                stop(self._launcher, self._untraced(_SELDOM_USED), calls_needed)
        return _SELDOM_USED

    def _untraced(self, why: str) -> int:
        """The id of a Python plan that gives this reason, and that no key leads to."""
        if why not in self._for_untraced:
            self._for_untraced[why] = self._for_every_call(Reason.of_function(why, self._fn), ())
        return self._for_untraced[why].id

    def _is_repeated(self, key: Key, registers: Sequence[int], inputs: Inputs) -> bool:
        call = (key, tuple(registers))
        if self._recent.pop(call, None):
            return True
        self._recent[call] = inputs
        if len(self._recent) > MAX_PLANS:
            del self._recent[next(iter(self._recent))]
        return False

    def learn(
        self,
        key: Key,
        registers: Sequence[int],
        inputs: Inputs,
        real: Recording,
        was_expected: bool,
        epoch: object,
    ) -> tuple["LoadedPlan | None", bool]:
        """The plan for a call that has just run, and whether it had to be traced.

        There is none yet if tuning has blurred the recording, if another thread is tracing such a
        call, or if plans have been forgotten since the call began, in `epoch`. `was_expected` says
        that `tff.frozen` has heard of the trace.
        """
        from ..trace.planner import also_serves, make_plan

        with self._turn_to_trace(key) as has_turn:
            if not has_turn or epoch != self.epoch:
                return None, False
            # Threads that miss together each run the function, but one trace serves them all.
            for known in list(self._by_key.get(key, ())):
                if also_serves(known, inputs, registers, real, self._on_compile):
                    known.admit(registers)
                    self._keys_by_size += not all(tuning.by_key for tuning in real.tunings)
                    return known, False
            with self._lock:
                if real.unsettled and not self._is_repeated(key, registers, inputs):
                    return None, False
                if self._awaits_call_without_draws(key, real):
                    return None, False
                varying = self._varying_scalars(inputs)
            if not was_expected:
                _frozen.check(inputs.contract.name, "be traced", "its kernels have other configs")
            made, doubtful = make_plan(self._fn, inputs, registers, varying, real, self._on_compile)
            with self.unchanged_since(epoch) as is_current:
                if not is_current:
                    return None, True
                return self._keep(key, registers, inputs, made, doubtful), True

    def _awaits_call_without_draws(self, key: Key, real: Recording) -> bool:
        """Only a call during which NumPy's generator stands still shows that `fn` draws nothing."""
        if randomness.NUMPY not in real.moved_generators or randomness.is_likely_drawer(self._fn):
            return False
        self._calls_with_draws[key] += 1
        return self._calls_with_draws[key] < CALLS_TO_BLAME_FOR_DRAWS

    @contextlib.contextmanager
    def _turn_to_trace(self, key: Key) -> Iterator[bool]:
        """False while another thread traces this key.

        Waiting for that thread could deadlock, because its trace may need a lock that this thread's
        caller holds.
        """
        with self._lock:
            has_turn = self._being_traced.get(key) != os.getpid()
            self._being_traced[key] = os.getpid()
        try:
            yield has_turn
        finally:
            if has_turn:
                with self._lock:
                    del self._being_traced[key]

    def _keep(
        self, key: Key, registers: Sequence[int], inputs: Inputs, made: "LoadedPlan", doubtful: bool
    ) -> "LoadedPlan":
        if doubtful and key not in self._doubted:
            self._doubted.add(key)
            return made
        earlier = [known.plan for known in self._by_key.get(key, ())]
        alike = [plan.tier == "python" and plan.reason == made.plan.reason for plan in earlier]
        if made.plan.tier == "python" and len(alike) >= REFUSALS_ALIKE and all(alike):
            made = self._for_every_call(made.plan.reason, registers)
        made.admit(registers)
        self._install(key, made, inputs)
        return made

    def _for_every_call(self, reason: Reason | None, registers: Sequence[int]) -> "LoadedPlan":
        from ..plan.assemble import LoadedPlan

        return LoadedPlan(Plan("python", len(registers), (), reason), self._on_compile)

    def _install(self, key: Key, made: "LoadedPlan", inputs: Inputs) -> None:
        self._by_key.setdefault(key, []).append(made)
        self._by_id[made.id] = made
        self.planned.append(Planned(made, inputs, current_modes()))
        _native.function("plan_runner.install")(self._launcher, key, made.record)

    def _varying_scalars(self, inputs: Inputs) -> set[str]:
        """A scalar argument stays a constant until it is seen with a second value."""
        for scalar in inputs.scalars:
            value = scalar.value
            seen = (type(value), float_to_bits(value) if isinstance(value, float) else value)
            if self._first_scalars.setdefault(scalar.name, seen) != seen:
                self._varying.add(scalar.name)
        return self._varying & {scalar.name for scalar in inputs.scalars}

    def clear(self) -> None:
        with self._lock:
            _native.function("plan_runner.forget_plans")(self._launcher)
            self._calls_before, self._keys_by_size = self.native_calls, 0
            self._times_cleared += 1
            for known in (
                self._by_key,
                self._by_id,
                self._doubted,
                self._calls_with_draws,
                self._first_scalars,
                self._varying,
                self.planned,
                self._recent,
                self._for_untraced,
            ):
                known.clear()
