"""Finds the most general plan that reproduces a real call."""

import dataclasses
import threading
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

from .._errors import Reason, Refusal, Untraceable
from ..kernel.variants import native_kernel
from ..plan.assemble import Assembled
from ..plan.steps import Plan
from .inputs import Inputs
from .real_run import Recording
from .tracer import Tracer
from .verify import verify

# Tracing patches process-wide state, and sympy's caches are not thread-safe.
_one_at_a_time = threading.RLock()


def _best_tier(inputs: Inputs, varying: Collection[str], attempt: Callable[[Tracer], Plan]) -> Plan:
    tiers = [(True, varying), *([(True, ())] if varying else []), (False, ())]
    failures: list[tuple[Tracer, Reason]] = []
    with _one_at_a_time, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the real run has given them already
        for symbolic, names in tiers:
            tracer = Tracer(inputs, symbolic=symbolic, varying=names)
            try:
                plan = attempt(tracer)
            except Refusal as refusal:
                failures.append((tracer, refusal.reason))
                if isinstance(refusal, Untraceable):
                    break
            else:
                return plan if symbolic else dataclasses.replace(plan, reason=failures[-1][1])
        # The most general guards, so that one failure stands for every call like it.
        return failures[0][0].python_plan(failures[-1][1])


def make_plan(
    fn: Callable[..., Any],
    inputs: Inputs,
    registers: Sequence[int],
    varying: Collection[str],
    real: Recording,
    on_compile: Callable[[], None],
) -> Assembled:
    """A plan whose guards hold for `registers`, the call's inputs as the runtime read them."""

    def unguarded(reason: Reason | None) -> Assembled:
        return Assembled(Plan("python", len(registers), (), reason), on_compile)

    def attempt(tracer: Tracer) -> Plan:
        plan = tracer.trace(fn, real.calls)
        try:
            value_of = Assembled(plan, on_compile).evaluate(registers)
            if value_of is None:
                raise Refusal("its grid or one of its numbers is outside the range of plans")
            for step, values in verify(plan, value_of, inputs, tracer.calls, real):
                native_kernel(step.kernel, step.option_names).load(step.device, values, on_compile)
        except Refusal:
            raise
        except Exception as error:
            raise Refusal(f"preparing its plan raised {type(error).__name__}: {error}") from error
        return plan

    if real.drew_random_numbers:
        return unguarded(Reason.of_function("it draws random numbers", fn))
    if inputs.register_count != len(registers):
        return unguarded(Reason.of_function("plans cannot take its arguments", fn))
    assembled = Assembled(_best_tier(inputs, varying, attempt), on_compile)
    return assembled if assembled.evaluate(registers) else unguarded(assembled.plan.reason)


def preview_plan(fn: Callable[..., Any], inputs: Inputs) -> Plan:
    """The plan for a call that cannot run natively here. No real call has confirmed it."""
    return _best_tier(inputs, (), lambda tracer: tracer.trace(fn, []))
