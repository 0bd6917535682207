"""The plans of one host function, as installed in its native launcher."""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .. import _native
from ..kernel.arguments import float_to_bits
from ..trace.inputs import Inputs
from ..trace.real_run import Recording

if TYPE_CHECKING:
    from ..plan.assemble import Assembled

# A trace costs as much as thousands of calls, so a function that keeps missing stops being traced.
MAX_PLANS_PER_KEY = 32
MAX_PLANS = 1024

Key = tuple[int, ...]


class PlanCache:
    def __init__(self, fn: Callable[..., Any], on_compile: Callable[[], None]) -> None:
        self._fn = fn
        self._on_compile = on_compile
        self._launcher = _native.function("launcher.create")()
        self.launcher_function = _native.function("launcher.as_function")(self._launcher)
        self._lock = threading.RLock()
        self._by_key: dict[Key, list[Assembled]] = {}
        self._by_id: dict[int, Assembled] = {}
        # Keys whose first fall-back was not installed, so that the next call is traced again.
        self._doubted: set[Key] = set()
        self._first_scalars: dict[str, tuple[type, int]] = {}
        self._varying: set[str] = set()

    @property
    def native_calls(self) -> int:
        return int(_native.function("launcher.native_calls")(self._launcher))

    def find(self, plan_id: int) -> "Assembled | None":
        return self._by_id.get(plan_id)

    def plans(self) -> list["Assembled"]:
        return list(self._by_id.values())

    def why_full(self, key: Key) -> str | None:
        if len(self._by_key.get(key, ())) < MAX_PLANS_PER_KEY and len(self._by_id) < MAX_PLANS:
            return None
        return (
            "it has reached its limit of plans; tff.explain on an earlier call shows their guards"
        )

    def learn(
        self, key: Key, registers: Sequence[int], inputs: Inputs, real: Recording
    ) -> tuple["Assembled", bool]:
        """The plan for a call that has just run, and whether it had to be traced."""
        from ..trace.planner import make_plan

        with self._lock:
            # Threads that miss together each run the function, but one trace serves them all.
            for known in self._by_key.get(key, ()):
                if known.evaluate(registers):
                    return known, False
            varying = self._varying_scalars(inputs)
            made, doubtful = make_plan(self._fn, inputs, registers, varying, real, self._on_compile)
            if doubtful and key not in self._doubted:
                self._doubted.add(key)
                return made, True
            self._by_key.setdefault(key, []).append(made)
            self._by_id[made.id] = made
            _native.function("launcher.install")(self._launcher, key, made.record)
            return made, True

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
            _native.function("launcher.forget_plans")(self._launcher)
            for known in (
                self._by_key,
                self._by_id,
                self._doubted,
                self._first_scalars,
                self._varying,
            ):
                known.clear()
