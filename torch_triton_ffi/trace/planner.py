"""Finds the most general plan that reproduces a real call."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from .. import _interrupts
from .._errors import Mismatch, OutOfRange, Reason, TraceError, Untraceable
from ..backends.variants import native_kernel
from ..plan.assemble import Evaluator, LoadedPlan
from ..plan.expr import Expr, apply, input_
from ..plan.steps import Plan
from . import randomness
from .inputs import Inputs
from .quiet import quiet
from .recording import Recording, SeenCall
from .tracer import Tracer
from .verify import verify

# A trace takes milliseconds for each.
MAX_INPUTS = 4096
MAX_CALLS = 8192


def _tracers(inputs: Inputs, varying: Collection[str]) -> Iterator[Tracer]:
    """Ever less general attempts. Each is asked for only if the one before has failed."""
    scalars = {scalar.name for scalar in inputs.scalars}
    constants = scalars - set(varying)
    while True:
        yield (tracer := Tracer(inputs, symbolic=True, constants=constants))
        more = (tracer.needed_constants - constants) or (scalars - constants)
        if not more:
            break
        constants = constants | more
    yield Tracer(inputs, symbolic=False, constants=())


def _best_tier(
    fn: Callable[..., Any],
    inputs: Inputs,
    varying: Collection[str],
    attempt: Callable[[Tracer], Plan],
) -> tuple[Plan, type[TraceError] | None]:
    """The first plan that `attempt` gives, or else a Python plan and the kind of refusal."""
    first = reason = kind = None
    with _interrupts.held_firmly(), quiet():
        for tracer in _tracers(inputs, varying):
            first = first or tracer
            try:
                plan = attempt(tracer)
            except TraceError as refusal:
                reason, kind = refusal.reason, type(refusal)
                if issubclass(kind, Mismatch | OutOfRange):  # found after the function returned
                    reason = Reason.of_function(reason.text, fn)
                if kind is Untraceable:
                    break
            else:
                return dataclasses.replace(
                    plan, reason=reason if plan.tier == "exact" else None
                ), None
        assert first is not None and reason is not None
        # The most general guards, so that one failure stands for every call like it.
        return first.python_plan(reason), kind


def _check_and_load(
    plan: Plan,
    value_of: Evaluator,
    inputs: Inputs,
    calls: list[SeenCall],
    real: Recording,
    on_compile: Callable[[], None],
) -> None:
    launches = verify(plan, value_of, inputs, calls, real)
    for step, values in () if real.is_dry else launches:  # a dry run has compiled for its target
        native_kernel(step.kernel, step.form, step.device).load(step.device, values, on_compile)


def also_serves(
    known: LoadedPlan,
    inputs: Inputs,
    registers: Sequence[int],
    real: Recording,
    on_compile: Callable[[], None],
) -> bool:
    """Whether a plan that was made for another call does what this one did."""
    value_of = known.evaluate(registers)
    if value_of is None or not known.plan.tuning_key:
        return value_of is not None
    if known.plan.choices != real.choices:
        return False
    try:
        _check_and_load(known.plan, value_of, inputs, real.calls, real, on_compile)
    except Mismatch:
        return False
    return True


def _too_large(registers: Sequence[int], real: Recording) -> str | None:
    if len(registers) > MAX_INPUTS:
        return f"its arguments have over {MAX_INPUTS} sizes, strides, offsets and numbers"
    if len(real.launches) + len(real.calls) + len(real.foreign_calls) > MAX_CALLS:
        return f"it makes over {MAX_CALLS} launches and calls"
    return None


def make_plan(
    fn: Callable[..., Any],
    inputs: Inputs,
    registers: Sequence[int],
    varying: Collection[str],
    real: Recording,
    on_compile: Callable[[], None],
) -> tuple[LoadedPlan, bool]:
    """A plan for the call whose inputs the runtime read as `registers`.

    With it comes whether it is a fall-back that a second look might avoid.
    """

    def in_python(reason: Reason | None, guards: tuple[Expr, ...] = ()) -> LoadedPlan:
        return LoadedPlan(Plan("python", len(registers), guards, reason), on_compile)

    def attempt(tracer: Tracer) -> Plan:
        plan = tracer.trace(fn, real)
        try:
            value_of = LoadedPlan(plan, on_compile).evaluate(registers)
            if value_of is None:
                raise OutOfRange("its grid or one of its numbers is outside the range of plans")
            _check_and_load(plan, value_of, inputs, tracer.calls, real, on_compile)
        except TraceError:
            raise
        except Exception as error:
            raise TraceError(
                f"preparing its plan raised {type(error).__name__}: {error}"
            ) from error
        return plan

    if why := real.obstacle or _too_large(registers, real):
        return in_python(Reason.of_function(why, fn)), False
    moved = real.moved_generators
    if randomness.NUMPY in moved or (moved and randomness.is_likely_drawer(fn)):
        return in_python(Reason.of_function(randomness.REASON, fn)), True
    if inputs.register_count != len(registers):
        return in_python(Reason.of_function("plans cannot take its arguments", fn)), False
    plan, refusal = _best_tier(fn, inputs, varying, attempt)
    assembled = LoadedPlan(plan, on_compile)
    if refusal is OutOfRange or not assembled.evaluate(registers):
        this_call = (apply("eq", input_(i, ""), bits) for i, bits in enumerate(registers))
        return in_python(plan.reason, tuple(this_call)), False
    return assembled, refusal is Mismatch


def preview_plan(fn: Callable[..., Any], inputs: Inputs) -> Plan:
    """The plan for a call that cannot run natively here. No real call has confirmed it."""
    return _best_tier(fn, inputs, (), lambda tracer: tracer.trace(fn, Recording()))[0]
