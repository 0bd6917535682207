"""Makes a plan with no real call: the function runs on fake tensors, and launches nothing."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .. import _compat, _frozen
from .._errors import KernelError, Reason
from ..backends.base import LaunchBackend
from ..backends.routing import backend_for
from ..backends.variants import native_kernel
from ..kernel.arguments import Address, BoundLaunch, encode
from ..kernel.intercept import ForeignCall, LaunchRequest, intercept
from ..kernel.parameters import flatten, joined
from ..library.op import Op
from ..runtime.miss_handler import MissHandler
from ..runtime.observation import inlinable_ops, note_call_of
from ..runtime.plan_cache import TracedCall
from ..trace.inputs import Inputs, ScalarInput, TensorInput
from ..trace.pattern import current_modes, first_difference
from ..trace.planner import also_serves, make_entry
from ..trace.real_run import RealRun
from ..trace.recording import InnerCall, Recording, address_of
from . import targets
from .describing import use_in_this_process
from .examples import as_dispatched
from .functions import check_has_plans

_TRIES = 3


class NeedsTuning(Exception):
    """Its argument is the kernel's name."""


class Unplannable(RuntimeError):
    def __init__(self, name: str, reason: Reason | str | None) -> None:
        super().__init__(
            f"{name}: expected a call that a plan can serve, but {reason}\nChange that, or leave "
            "this call to Python, which a bundle cannot hold."
        )


@dataclass(frozen=True)
class Job:
    target: str
    device: torch.device
    # Whether this process can run the result on `device`.
    is_local: bool
    # A triton.Config for every autotuner, or one for each by its kernel or its kernel's name.
    config: Any
    # The key of `config` for each autotuned kernel that has run, or None.
    keys_by_kernel: dict[str, Any] = dataclasses.field(default_factory=dict)

    def config_for(self, tuner: Any) -> Any:
        if not isinstance(self.config, Mapping):
            return self.config
        name = tuner.base_fn.__name__
        key = next((key for key in self.config if key is tuner or key == name), None)
        self.keys_by_kernel[name] = key
        return self.config.get(key)


class _DryBackend(LaunchBackend):
    def __init__(self, job: Job) -> None:
        self._job = job

    def compile(self, request: LaunchRequest, on_compile: Callable[[], None]) -> Any:
        job, kernel = self._job, request.kernel
        bound = BoundLaunch.of(kernel, request.args, request.kwargs)
        form, groups = flatten(kernel, bound)
        values = [
            Address(value.dtype, address_of(value)) if isinstance(value, torch.Tensor) else value
            for value in joined((*groups, bound.options)).values()
        ]
        native, arguments = native_kernel(kernel, form, job.device), tuple(map(encode, values))
        with _compat.unobserved():
            portable = native.export(job.target, arguments, on_compile)
            if job.is_local:
                native.load(job.device, values, lambda: None)
        needed, most = portable.record.get("shared_bytes", 0), targets.most_shared_bytes(job.target)
        if most and needed > most:
            raise KernelError(
                RuntimeError,
                f"expected kernel {kernel.__name__} to fit the {most} bytes of shared memory of "
                f"{job.target}, but it needs {needed}. Use smaller blocks or fewer stages.",
            )
        if arguments not in (examples := native.examples.setdefault(job.target, [])):
            examples.append(arguments)
        return portable

    def written(self, compiled: Any, request: LaunchRequest | None) -> frozenset[int]:
        return frozenset(compiled.record["written"])

    def run(self, request: LaunchRequest) -> Any:
        return None

    def autotuner(self, autotuner: Any) -> Any:
        def refuse(*args: Any, **kwargs: Any) -> Any:
            raise NeedsTuning(autotuner.base_fn.__name__)

        tuned = backend_for(self._job.device).autotuner(autotuner)
        twin = _compat.copy_autotuner(autotuner, dict(tuned.cache), refuse)
        twin.cache_results = tuned.cache_results  # Triton's results on disk count as tuned
        if config := self._job.config_for(autotuner):
            twin.configs = [config]
        return twin


class _DryRun(RealRun):
    def __init__(self, handler: MissHandler, inputs: Inputs, job: Job) -> None:
        super().__init__(inputs.contract, lambda: inputs, handler.counters)
        self._backend = _DryBackend(job)

    def backend_on(self, device: torch.device) -> LaunchBackend:
        return self._backend

    def _read_random_state(self) -> dict[str, Any]:
        return {}  # the trace refuses a draw

    def launch(self, request: LaunchRequest) -> Any:
        if request.warmup or request.kernel.pre_run_hooks:
            return None  # and these
        return super().launch(request)

    def call_foreign(self, request: ForeignCall) -> Any:
        raise Unplannable(self._op_name, f"it calls {request.name}, which is no Triton kernel")


def _fakes_of(inputs: Inputs) -> tuple[Any, list[Any], dict[str, Any]]:
    mode = _compat.new_fake_mode(_compat.new_shape_env())
    made: dict[int, torch.Tensor] = {}

    def fake(leaf: TensorInput | ScalarInput) -> Any:
        if isinstance(leaf, ScalarInput):
            return leaf.value
        if leaf.identity not in made:
            layout = leaf.sizes, leaf.strides, leaf.offset, leaf.dtype, leaf.device
            made[leaf.identity] = _compat.new_fake_tensor(mode, *layout, leaf.requires_grad)
        return made[leaf.identity]

    return mode, *inputs.rebuild(fake)


def _record(handler: MissHandler, example: Inputs, job: Job) -> tuple[Inputs, Any, Recording]:
    def observe(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, InnerCall | None]:
        if function is torch.Tensor.data_ptr:
            return address_of(args[0]), None
        note_call_of(name := _compat.op_name_of(function) or "")
        inner = None
        if name in inlinable_ops:
            with _compat.unobserved(), intercept(None):
                inner = _plan_inner_call(name, args, kwargs, job)
        return function(*args, **kwargs), inner

    mode, args, kwargs = _fakes_of(example)
    inputs = Inputs(example.contract, tuple(args), kwargs)
    try:
        with mode:
            result, recording = _DryRun(handler, inputs, job).record(
                handler.fn, args, kwargs, observe
            )
    except Exception as error:
        if not _compat.is_data_dependent(error):
            raise
        raise Unplannable(
            handler.name, Reason.of_error("it reads a tensor's data", error)
        ) from None
    return inputs, result, dataclasses.replace(recording, is_dry=True)


def plan_ahead(
    handler: MissHandler, example: Inputs, job: Job, is_inner: bool = False
) -> tuple[TracedCall, Any]:
    """The plan for a call, which the handler keeps, and the call's fake results."""
    for _ in range(_TRIES):
        if kept := _plan_and_keep(handler, example, job, is_inner):
            return kept
    raise RuntimeError(
        f"{handler.name}: expected plans to last while it is precompiled, but they were forgotten "
        f"{_TRIES} times. Precompile while nothing calls tff.reset() or defines an op again."
    )


def _plan_and_keep(
    handler: MissHandler, example: Inputs, job: Job, is_inner: bool
) -> tuple[TracedCall, Any] | None:
    """None if plans were forgotten meanwhile, as this one may have inlined a stale one."""
    modes, epoch = current_modes(), handler.cache.epoch
    with _compat.below_autograd():
        inputs, result, recording = _record(handler, example, job)
        registers, on_compile = inputs.registers, handler.counters
        for position, known in enumerate(earlier := handler.cache.traced_ahead):
            is_alike = (
                known.target == job.target
                and not first_difference(inputs, modes, known.inputs, known.modes).parts
            )
            if is_alike and also_serves(known.loaded, inputs, registers, recording, on_compile):
                known.loaded.admit(registers)
                if not is_inner:
                    earlier[position] = dataclasses.replace(known, is_inner=False)
                return known, result
            if is_alike and job.config and known.loaded.is_tuned_for(registers):
                _check_same_configs(handler.name, known, recording)
        _frozen.check(handler.name, "be traced", "tff.precompile was called")
        varying = [scalar.name for scalar in inputs.scalars]
        made, _ = make_entry(handler.fn, inputs, registers, varying, recording, on_compile)
    handler.counters.count("traces")
    with handler.cache.unchanged_since(epoch) as is_current:
        if not is_current:
            return None
        if made.entry.plan is None:
            raise Unplannable(handler.name, made.entry.reason)
        made.admit(registers)
        handler.cache.traced_ahead.append(
            traced := TracedCall(made, inputs, modes, job.target, is_inner)
        )
        if job.is_local:
            use_in_this_process(handler, traced, job.device)
    return traced, result


def _check_same_configs(name: str, known: TracedCall, recording: Recording) -> None:
    if known.loaded.entry.choices != recording.choices:
        configs = "; ".join(dict.fromkeys(known.plan.provenance.configs))
        raise ValueError(
            f"{name}: expected one 'config' for a tuning key, but this call is precompiled with "
            f"another ({configs}). Call tff.reset() first, to start again."
        )


def _plan_inner_call(name: str, args: Any, kwargs: dict[str, Any], job: Job) -> InnerCall:
    op = _compat.find_custom_op(name)
    check_has_plans(op, job.device)
    assert isinstance(op, Op)
    with as_dispatched(op, args, kwargs, job.device) as (args, kwargs):
        inputs = Inputs(op._contract, args, kwargs)
        return InnerCall(plan_ahead(op._handler, inputs, job, is_inner=True)[0].loaded, inputs)
