"""Finds the most general cache entry whose plan reproduces a real call."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

from .. import _interrupts, _native
from .._errors import Mismatch, OutOfRange, Reason, StateChanged, TraceError, Untraceable
from ..backends.variants import native_kernel
from ..plan.entry import CacheEntry
from ..plan.expr import Expr, apply, input_
from ..plan.loaded import LoadedEntry
from . import randomness
from .inputs import Inputs
from .quiet import quiet
from .recording import Recording
from .tracer import Tracer
from .verify import CheckedLaunch, verify

# Larger calls run as Python, because a trace takes milliseconds for each input and each call.
MAX_TENSORS = 10_000
MAX_NUMBERS = 10_000
MAX_CALLS = 50_000
# The failures that a second trace might avoid.
_DOUBTFUL = (Mismatch, StateChanged)
_UNKNOWN_PYTHON = "this Python is too new to be traced; use 3.14, or upgrade torch_triton_ffi"


class WarmingUp(Exception):
    """The real call has made a table or compiled a kernel that its trace then found in a cache."""


# What is known to change: the names of arguments, and the identities of places.
Varying = Collection[Hashable]


def _tracers(inputs: Inputs, varying: Varying, fixed_sizes: Collection[str]) -> Iterator[Tracer]:
    """Yields ever less general attempts. The caller takes the next only if the last has failed.

    The first has symbolic sizes, and symbols for the `varying` numbers. Later ones fix
    more of those numbers, and the last fixes the sizes too.
    """
    scalars = {scalar.name for scalar in inputs.scalars}
    constants = set() if inputs.contract.is_tape else {n for n in scalars if n not in varying}
    while True:
        tracer = Tracer(
            inputs, symbolic=True, constants=constants, varying=varying, fixed_sizes=fixed_sizes
        )
        yield tracer
        more = (tracer.needed_constants - constants) or (
            scalars | tracer.variable_names
        ) - constants
        if not more:
            break
        constants = constants | more
    yield Tracer(inputs, symbolic=False, constants=())


def _most_general_entry(
    fn: Callable[..., Any],
    inputs: Inputs,
    varying: Varying,
    attempt: Callable[[Tracer], CacheEntry],
    fixed_sizes: Collection[str] = (),
) -> tuple[CacheEntry, type[TraceError] | None]:
    """The first entry that `attempt` gives, or else a fall-back and the class of the last error."""
    first = reason = failure = None
    with _interrupts.held_firmly(), quiet():
        for tracer in _tracers(inputs, varying, fixed_sizes):
            first = first or tracer
            try:
                entry = attempt(tracer)
            except TraceError as error:
                reason, failure = error.reason, type(error)
                # These two are raised after the function has returned, so they have no line in it.
                if failure in (Mismatch, OutOfRange):
                    reason = Reason.of_function(reason.text, fn)
                if failure in (Untraceable, StateChanged):
                    break
            else:
                return _blamed_on(reason, entry), None
        assert first is not None and reason is not None
        # The first attempt has the most general guards, so its entry covers every similar call.
        return first.fallback_entry(reason, failure in _DOUBTFUL), failure


def _blamed_on(failure: Reason | None, entry: CacheEntry) -> CacheEntry:
    """Notes that `entry` fixes numbers only because a more general attempt ended in `failure`."""
    lines = dict(entry.guard_lines)
    if failure and failure.file and failure.line:
        lines = dict.fromkeys(entry.guards, (failure.file, failure.line)) | lines
    return dataclasses.replace(entry, reason=failure if entry.is_exact else None, guard_lines=lines)


def _load_kernels(
    launches: list[CheckedLaunch], real: Recording, on_compile: Callable[[], None]
) -> None:
    if real.is_dry:  # A dry run has compiled its kernels for its target, which may be absent.
        return
    for step, values in launches:
        native_kernel(step.kernel, step.form, step.device).load(step.device, values, on_compile)


def also_serves(
    loaded: LoadedEntry,
    inputs: Inputs,
    registers: Sequence[int],
    real: Recording,
    on_compile: Callable[[], None],
) -> bool:
    """Whether an entry that was made for another call is right for the recorded one too."""
    value_of = None if loaded.state.changed_reads() else loaded.evaluate(registers)
    if value_of is None or not loaded.entry.tuning_key:
        return value_of is not None
    if loaded.entry.choices != real.choices:
        return False
    try:
        _load_kernels(verify(loaded.entry, value_of, inputs, real.calls, real), real, on_compile)
    except Mismatch:
        return False
    return True


def _too_large(inputs: Inputs, real: Recording) -> str | None:
    if len(inputs.tensors) > MAX_TENSORS:
        return f"it takes over {MAX_TENSORS:,} tensors; split it"
    if len(inputs.scalars) > MAX_NUMBERS:
        return f"it takes over {MAX_NUMBERS:,} numbers; split it"
    if len(real.launches) + len(real.calls) + len(real.foreign_calls) > MAX_CALLS:
        return f"it makes over {MAX_CALLS:,} launches and calls; split it"
    return None


def make_entry(
    fn: Callable[..., Any],
    inputs: Inputs,
    registers: Sequence[int],
    varying: Varying,
    real: Recording,
    on_compile: Callable[[], None],
    may_be_warming_up: bool = False,
    fixed_sizes: Collection[str] = (),
) -> tuple[LoadedEntry, bool]:
    """Traces the call that `real` recorded, and whose inputs C++ read as `registers`.

    Returns its entry, and whether that is a fall-back which a second trace might avoid. With
    `may_be_warming_up`, this raises WarmingUp if the real call seems to have filled a cache.
    `fixed_sizes` names the arguments' sizes that are known not to vary.
    """

    def fallback(reason: Reason | None, guards: tuple[Expr, ...] = ()) -> LoadedEntry:
        return LoadedEntry(CacheEntry(len(registers), guards, reason=reason), on_compile)

    def attempt(tracer: Tracer) -> CacheEntry:
        try:
            return trace_and_verify(tracer)
        except Mismatch as error:
            if may_be_warming_up and tracer.has_used_cache and type(error) is Mismatch:
                raise WarmingUp from None
            raise

    def trace_and_verify(tracer: Tracer) -> CacheEntry:
        entry = tracer.trace(fn, real)
        try:
            value_of = LoadedEntry(entry, on_compile).evaluate(registers)
            if value_of is None:
                raise OutOfRange(
                    "its grid or one of its numbers is outside the range of plans; use smaller ones"
                )
            _load_kernels(verify(entry, value_of, inputs, tracer.calls, real), real, on_compile)
        except TraceError:
            raise
        except Exception as error:
            why = f"preparing its plan raised {type(error).__name__}: {error}"
            raise TraceError(f"{why}; launch that kernel outside the function") from error
        return entry

    if not _native.bridge().knows_frames:
        return fallback(Reason.of_function(_UNKNOWN_PYTHON, fn)), False
    if why := real.obstacle or _too_large(inputs, real):
        return fallback(Reason.of_function(why, fn) if isinstance(why, str) else why), False
    moved = real.moved_generators
    if randomness.NUMPY in moved or (moved and randomness.is_likely_drawer(fn)):
        return fallback(Reason.of_function(randomness.REASON, fn)), True
    if inputs.register_count != len(registers):
        return fallback(
            Reason.of_function(
                "plans cannot take its arguments; pass plain tensors and numbers", fn
            )
        ), False
    entry, failure = _most_general_entry(fn, inputs, varying, attempt, fixed_sizes)
    loaded = LoadedEntry(entry, on_compile)
    if failure is OutOfRange or not loaded.evaluate(registers):
        only_this_call = (apply("eq", input_(i, ""), bits) for i, bits in enumerate(registers))
        return fallback(entry.reason, tuple(only_this_call)), False
    return loaded, failure in _DOUBTFUL


def preview_entry(fn: Callable[..., Any], inputs: Inputs) -> CacheEntry:
    """The entry for a call that cannot run natively here. No real call has confirmed it."""
    return _most_general_entry(fn, inputs, (), lambda tracer: tracer.trace(fn, Recording()))[0]
