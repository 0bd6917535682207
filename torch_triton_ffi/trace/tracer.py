"""Runs a host function on fake tensors, and turns what it does into a cache entry.

Launches and calls of TVM-FFI functions come to the Tracer. Torch calls go to torch_calls.py and
op_recorder.py. All of them append steps to one PlanBuilder.
"""

import contextlib
import functools
import traceback
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

import torch
from triton.runtime import Autotuner, Heuristics

from .. import _compat, _interrupts
from .._errors import Mismatch, Reason, StateChanged, TraceError, Untraceable
from ..kernel.arguments import BoundLaunch, as_address, leaves
from ..kernel.intercept import CompiledLaunch, ForeignCall, LaunchHandler, LaunchRequest, intercept
from ..kernel.tuning import deciding_values
from ..kernel.unknown_result import UnknownResult
from ..plan.entry import CacheEntry
from ..plan.expr import reinterpreted
from ..plan.state import Read
from ..plan.steps import Plan, Provenance
from . import current
from .builder import PlanBuilder
from .code_watch import CodeWatch
from .foreign_calls import foreign_step
from .gradients import GradientRecorder
from .identities import (
    guards_against_identity,
    ids_of_records,
    refuse_lookups_by_identity,
    refuse_records_that_are_not_new,
)
from .inputs import TENSORS_TO_SHARE, UNEQUAL_SIZES, Inputs, SchemaViolation
from .launches import LaunchLowering
from .numbers import close, traced
from .op_recorder import OpRecorder
from .outside_tensors import check_found_in_state
from .recording import Recording, SeenCall, SeenForeignCall, SeenLaunch, Tuning
from .results import results_of
from .state_watch import StateWatch
from .symbols import SYMBOLIC
from .torch_calls import FunctionWatch

_CHANGES_STATE = (
    "it reads {}, which changes while it runs; change that outside the function, and pass it in"
)
_KEEPS_TENSOR = "it leaves a tensor in {}, which a plan would not do; return that tensor instead"
_USES_COMPILED_KERNEL = "it uses a compiled kernel; launch the kernel as kernel[grid](...)"


def _numerics_settings() -> tuple[Any, ...]:
    """The global settings that change an op's result without showing in its arguments."""
    cuda = torch.backends.cuda
    return (
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        cuda.matmul.fp32_precision,
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        torch.backends.cudnn.enabled,
        torch.backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
    )


class _CompiledKernelStandIn:
    """Stands for the compiled kernel that a launch or a `warmup` returns.

    Most functions ignore that. One that uses it gets the real run's, and `look_up` then adds guards
    that other calls have the same variant.
    """

    def __init__(self, look_up: Callable[[], Any]) -> None:
        self._look_up = functools.cache(look_up)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._look_up(), name)

    def __getitem__(self, grid: Any) -> Any:
        return self._look_up()[grid]


class Tracer(LaunchHandler):
    """One attempt to trace a call. The host function's launches come here and become steps.

    Sizes are symbols if `symbolic` is set, except for the `fixed_sizes`. `constants` names the
    numbers that earlier attempts have needed as plain values. `varying` has the places whose
    numbers become variables, and whose other objects are compared by value.
    """

    def __init__(
        self,
        inputs: Inputs,
        *,
        symbolic: bool,
        constants: Collection[str],
        varying: Collection[Hashable] = (),
        fixed_sizes: Collection[str] = (),
    ) -> None:
        self._symbolic = symbolic
        with _compat.below_autograd():
            shares_sizes = len(inputs.tensors) >= TENSORS_TO_SHARE and UNEQUAL_SIZES not in varying
            self._builder = PlanBuilder(inputs, symbolic, constants, shares_sizes, fixed_sizes)
        self._varying = varying
        self._state_watch = StateWatch(self._builder, varying)
        self._reads: tuple[Read, ...] = ()
        # If the arguments name no device, the plan is only a preview for `tff.explain`.
        self._device = inputs.device or torch.device("cpu")
        self._has_streams = self._device.type == "cuda" and torch.cuda.is_available()
        # A function that makes the exception. Keeping the exception itself would keep its
        # traceback, and with that the call's tensors, alive.
        self._first_error: Callable[[], Exception] | None = None
        self.calls: list[SeenCall] = []
        self._real = Recording()
        self._tunings: Iterator[Tuning] = iter(())
        self._foreign_calls: Iterator[SeenForeignCall] = iter(())
        self._launches: Iterator[SeenLaunch] = iter(())
        self._warmups: Iterator[Any] = iter(())
        self._gradients: GradientRecorder | None = None
        self._has_launched_compiled = False
        # The ids of the records among a launcher's results, and among its arguments.
        self._records: tuple[list[int], list[int]] = [], []

    def trace(self, fn: Callable[..., Any], real: Recording) -> CacheEntry:
        """Traces the call that `real` recorded. Raises TraceError or SchemaViolation."""
        builder = self._builder
        self._tunings = iter(real.tunings)
        self._foreign_calls = iter(real.foreign_calls)
        self._launches, self._warmups = iter(real.launches), iter(real.warmups)
        self._real = real
        autograd = contextlib.nullcontext if real.record_gradients else _compat.below_autograd
        # A trace that fails midway may stop between two calls of `set_grad_enabled`.
        grad_mode = torch.set_grad_enabled(torch.is_grad_enabled())
        with grad_mode, contextlib.suppress(Exception), self.guarded(), autograd():
            results = self._run(fn)
            guards = builder.symbols.guards()
        self._gradients = None
        close(builder.symbols)
        outside = [each.real for each in builder.outside.values()]
        with _compat.no_torch_function():
            self._state_watch.places.guard_caches_of(outside)
            self._reads, changed = builder.state.finish(self._varying, builder.inputs.objects)
            builder.versions_moved.update(
                id(tensor)
                for tensor in outside
                if real.first_versions.get(id(tensor)) != _compat.version_of(tensor)
            )
        if changed:
            self.note(StateChanged(changed.reason(_CHANGES_STATE)))
        if leak := builder.state.leak:
            self.note(Untraceable(leak.reason(_KEEPS_TENSOR)))
        # The function may have caught the error, and gone down a path that real calls never take.
        if self._first_error is not None:
            raise self._first_error()
        refuse_lookups_by_identity(builder, self._reads)
        refuse_records_that_are_not_new(*self._records, self._reads)
        if self._code_watch.tests_identity or self._state_watch.places.has_tensor_keys:
            with _compat.no_torch_function():
                more_guards, more_reads = guards_against_identity(builder, self._reads)
            guards, self._reads = (*guards, *more_guards), (*self._reads, *more_reads)
        steps = builder.finished_steps(results)
        plan = Plan(
            builder.slot_count,
            steps,
            results,
            written=tuple(slot for slot in real.written if slot in builder.written),
            provenance=builder.provenance,
        )
        check_found_in_state(plan.outside_tensors, self._reads, builder.state.fixed_tensors)
        return CacheEntry(
            builder.inputs.register_count,
            guards,
            plan,
            is_exact=not self._symbolic,
            evaluated=tuple(builder.symbols.evaluated),
            choices=real.choices,
            tuning_key=tuple(dict.fromkeys(builder.tuning_key)),
            reads=self._reads,
            coincidences=frozenset(builder.numbers.coincidences),
            guard_lines=builder.symbols.guard_lines(),
        )

    @property
    def needed_constants(self) -> set[str]:
        """The numbers that this attempt found the function to need as plain Python values."""
        return self._builder.symbols.needed_constants

    @property
    def has_used_cache(self) -> bool:
        """Whether the function found a tensor or a kernel that its real run may have just made."""
        return bool(self._builder.outside) or self._has_launched_compiled

    @property
    def variable_names(self) -> set[str]:
        return self._builder.variable_names

    def fallback_entry(self, reason: Reason, is_doubtful: bool) -> CacheEntry:
        """Returns an entry that runs as Python every call that takes the path traced so far.

        A doubtful failure may be due to a number that another thread was changing, so its entry
        holds only for the present values of the variables.
        """
        try:
            guards = self._builder.symbols.guards()
        except TraceError:
            guards = ()
        # Running Python is right in any state, so no tensor need be kept alive for a guard.
        reads = tuple(read for read in self._reads if read.is_variable or not _has_tensor(read))
        if is_doubtful:
            reads += tuple(replace(read, is_variable=False) for read in reads if read.is_variable)
        return CacheEntry(self._builder.inputs.register_count, guards, reason=reason, reads=reads)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Wraps our own code. An error in it fails the trace, even if the function catches it."""
        try:
            with _interrupts.held_firmly():
                yield
        except Exception as error:
            self.note(error)
            raise

    def note(self, error: Exception) -> None:
        """Fails the trace with this error when the function ends, unless another came first."""
        self._first_error = self._first_error or _error_factory(error)

    def refuse(self, text: str) -> NoReturn:
        with self.guarded():
            raise Untraceable(text)

    def _run(self, fn: Callable[..., Any]) -> tuple[Any, ...]:
        """Calls `fn` on fake arguments, with every observer on, and returns the plan's results."""
        builder = self._builder
        self._code_watch = CodeWatch(builder, self._state_watch)
        args, kwargs = builder.fake_arguments()
        watch = FunctionWatch(builder, self.guarded, self._before_step, self._real.calls)
        if self._real.record_gradients:
            self._gradients = watch.gradients = self._real.record_gradients(builder, watch)
        self.calls = watch.calls
        with contextlib.ExitStack() as stack:
            if self._has_streams:
                # The trace runs on a new stream, so that any switch of streams is noticed, even one
                # to the stream that the caller happens to be on.
                stack.enter_context(torch.cuda.Stream(self._device))
            self._entry_state = self._state()
            stack.enter_context(intercept(self))
            stack.enter_context(current.tracing(self))
            stack.enter_context(builder.fake_mode)
            stack.enter_context(OpRecorder(builder, watch, self._code_watch.paused))
            if self._gradients:
                stack.enter_context(self._gradients.recording())
            stack.enter_context(_compat.only_function_mode(watch))
            with _interrupts.held():  # The function may never end, so a second Ctrl-C stops it.
                returned = self._code_watch.call(fn, args, kwargs)
            self._refuse_changed_state()
        if builder.inputs.contract.names is not None:
            self._records = ids_of_records(returned[0].original), ids_of_records((args, kwargs))
        with _compat.no_torch_function():
            return results_of(builder, returned, self._real, self._gradients)

    def _state(self) -> tuple[Any, tuple[Any, ...]]:
        stream = torch.accelerator.current_stream() if self._has_streams else None
        return stream, _numerics_settings()

    def _before_step(self) -> None:
        self._code_watch.before_step()
        self._refuse_changed_state()

    def _refuse_changed_state(self) -> None:
        """Ends the trace if the function has changed state that a plan's steps cannot reproduce."""
        stream, settings = self._state()
        if stream != self._entry_state[0]:
            raise Untraceable("it switches the CUDA stream or device; do that around the call")
        if settings != self._entry_state[1]:
            raise Untraceable("it changes one of torch's global settings; do that around the call")

    def enters(self, wrapper: Any) -> bool:
        places = self._state_watch.places
        if not (isinstance(wrapper, Autotuner) or type(wrapper).run is Heuristics.run):
            places.attribute(wrapper, "run")  # That is a library's own code, and is traced as such.
            return True
        if isinstance(wrapper, Autotuner):
            places.attribute(wrapper, "configs")
        elif places.attribute(wrapper, "values"):
            places.contents(wrapper.values)
        inner = wrapper.fn
        return _compat.is_jit_callable(inner) or self.enters(inner)

    def tune(self, tuner: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Launches with the config of the real run. See Note [Tuned plans] in plan/loaded.py."""
        tuning = next(self._tunings, Tuning(tuner.configs[0], True))  # A preview has no tunings.
        config = tuning.config
        if config is None:
            self.refuse(
                f"its {type(tuner).__name__} launches with none of its configs; "
                "launch with one of them"
            )
        with self.guarded(), _compat.no_torch_function():
            for value in leaves(deciding_values(tuner, tuning.by_key, args, kwargs)):
                if isinstance(value, torch.Tensor):
                    raise Untraceable(
                        "it has a tensor in an autotuner's key; use its sizes in the key"
                    )
                if isinstance(value, SYMBOLIC):
                    self._builder.tuning_key.append(self._builder.symbols.lower(value))
        is_narrow = not (tuning.by_key and self._guards_pruning(tuner, config, args, kwargs))
        chosen = f"{tuner.base_fn.__name__}: {config}"
        self._builder.provenance |= Provenance(configs=(chosen,), is_tuned_narrowly=is_narrow)
        self._state_watch.places.assign_attribute(tuner, "best_config")
        tuner.best_config = config
        kwargs = kwargs | config.all_kwargs()
        if config.pre_hook:
            config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | kwargs)
        return tuner.fn.run(*args, **kwargs)

    def _guards_pruning(self, tuner: Any, config: Any, args: Any, kwargs: Any) -> bool:
        """Whether `config` survives the tuner's pruning wherever the plan's guards hold."""
        if not tuner.early_config_prune or len(tuner.configs) == 1:
            return True
        if not self._real.is_dry:  # Triton itself prunes on a key's first call.
            return False
        named = dict(zip(tuner.arg_names, args, strict=False))
        with contextlib.suppress(Exception):
            kept = tuner.early_config_prune(list(tuner.configs), named, **kwargs)
            return any(other.all_kwargs() == config.all_kwargs() for other in kept)
        return False

    def launch(self, request: LaunchRequest) -> Any:
        with self.guarded():
            kernel = _compat.as_jit_function(request.kernel)
            bound = BoundLaunch.of(kernel, request.args, request.kwargs)
            if request.warmup:
                self._builder.note_not_storable(_USES_COMPILED_KERNEL)
                compiled = next(self._warmups, None)
            else:
                real = next(self._launches, None)
                compiled = real and real.compiled
                self._add_launch(bound, request.grid)
        return _CompiledKernelStandIn(functools.partial(self._use_compiled, compiled, bound))

    def _add_launch(self, bound: BoundLaunch, grid: Any) -> None:
        extents = bound.grid(grid)
        parameters = {name: as_address(value) for name, value in bound.parameters.items()}
        bound = replace(bound, parameters=parameters)
        self._before_step()
        with _compat.no_torch_function():
            step = LaunchLowering(self._builder, bound.kernel, self._device).step(bound, extents)
        self._builder.steps.append(step)
        for namespace, name in _compat.globals_of_kernel(bound.kernel):
            self._state_watch.places.global_(namespace, name)

    def _use_compiled(self, compiled: Any, bound: BoundLaunch) -> Any:
        if self._builder.symbols.is_closed:  # The function has kept the stand-in.
            return compiled
        if compiled is None or self._real.is_dry:
            self.refuse(_USES_COMPILED_KERNEL)
        self._builder.note_not_storable(_USES_COMPILED_KERNEL)
        with self.guarded(), _compat.no_torch_function():
            LaunchLowering(self._builder, bound.kernel, self._device).require_same_variant(bound)
        return compiled

    def launch_compiled(self, request: CompiledLaunch) -> None:
        """Adds the ordinary launch that the real run has found to use the same variant."""
        self._has_launched_compiled = True
        self._builder.note_not_storable(_USES_COMPILED_KERNEL)
        with self.guarded():
            real, source = (
                next(self._launches, None),
                _compat.source_of_compiled(request.compiled, request.args),
            )
            if not (
                real and source and getattr(real.compiled, "hash", "") == request.compiled.hash
            ):
                raise Mismatch(
                    "its trace and its real run launch different compiled kernels; "
                    "make it do the same when it is called twice"
                )
            kernel, parameters = source
            parameters |= {p.name: real.arguments[p.name] for p in kernel.params if p.is_constexpr}
            options = {
                name: real.arguments[name] for name in real.form.keywords if name not in parameters
            }
            self._add_launch(BoundLaunch(real.kernel, parameters, options, real.form), request.grid)

    def apply_function(self, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._builder.provenance |= Provenance(calls_formulas=True)
        return (
            self._gradients.apply_function(cls, args, kwargs) if self._gradients else NotImplemented
        )

    def reads_contents(self, container: Any) -> None:
        self._state_watch.places.contents(container)

    def call_foreign(self, request: ForeignCall) -> Any:
        real = next(self._foreign_calls, None)
        result_type = real.result_type if real else type(None)
        with self.guarded(), _compat.no_torch_function():
            self._before_step()
            step = foreign_step(self._builder, request, result_type)
        self._builder.steps.append(step)
        if step.gives_none:
            return None
        why = (
            f"it uses what {request.name} returns; pass that its outputs as arguments, or call it "
            "from an op with register_fake that only returns its result"
        )
        return UnknownResult(functools.partial(self.refuse, why), step.result)

    def sets_knob(self, name: str) -> None:
        # A plan compiles further variants later, when the setting may be gone.
        self.refuse(f"it sets Triton's knob '{name}'; set that outside the function")

    def called_for_effect(self) -> None:
        self.refuse(
            "it calls a tvm_ffi.Function that takes no tensor and returns nothing; "
            "do that outside the function"
        )

    def reads_attribute(self, owner: Any, name: str) -> None:
        self._state_watch.places.attribute(owner, name)

    def reinterpret(self, value: Any, hint: int | float) -> Any:
        """A traced float's bits as an int, or the reverse."""
        symbols = self._builder.symbols
        return traced(
            symbols, self._builder.numbers.number(reinterpreted(symbols.lower(value)), hint)
        )


def _has_tensor(read: Read) -> bool:
    return any(issubclass(type(each), torch.Tensor) for each in (read.value, read.place.holder))


def _error_factory(error: Exception) -> Callable[[], Exception]:
    """Returns a function that makes the error with which the trace fails, with no traceback."""
    if isinstance(error, SchemaViolation):
        return functools.partial(SchemaViolation, str(error))
    if isinstance(error, TraceError):
        return functools.partial(type(error), error.reason)
    first_line = str(error).partition("\n")[0]
    frames = [*traceback.extract_stack(), *traceback.extract_tb(error.__traceback__)]
    text = f"tracing it raised {type(error).__name__}: {first_line}"
    reason = Reason.at(f"{text}; move what fake tensors cannot do out of the function", frames)
    return functools.partial(TraceError, reason)
