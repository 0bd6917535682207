"""Runs a host function on real tensors, which is what a call does when it has no plan.

Each launch is checked first, for example for a write outside `mutates_args`. If the call is to be
traced, the run is also recorded, and the trace is later verified against that recording.
"""

import contextlib
import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .. import _compat, _interrupts
from .._errors import KernelError, TffNotImplementedError, TffRuntimeError
from ..backends.base import LaunchBackend
from ..backends.routing import LaunchRouter, is_launched_by_triton, launched_tensors
from ..direct.launch import direct_kernel
from ..kernel import frozen
from ..kernel.arguments import GRID_LIMITS, as_address, leaves, tensors_in
from ..kernel.intercept import CompiledLaunch, ForeignCall, LaunchHandler, LaunchRequest, intercept
from ..kernel.interpreted import undoing_writes
from ..kernel.parameters import flatten
from ..kernel.tuning import config_of, declarations_of, uses_tritons_run
from .addresses import AddressWatch, BackwardContract
from .arguments import tensor_arguments
from .inputs import Contract, Inputs, PendingWrite, SchemaViolation, undeclared_write_text
from .randomness import generator_states
from .recording import (
    CallLog,
    Observer,
    Recording,
    SeenForeignCall,
    SeenLaunch,
    Tuning,
    WriteCheck,
    seen,
)


def _unrecorded(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `fn` so that its torch calls stay out of the recording."""

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _compat.no_torch_function():
            return fn(*args, **kwargs)

    return call


def _pack_hook_unrecorded() -> contextlib.AbstractContextManager[Any]:
    """The caller's saved-tensor hooks are no part of the function. A plan's node calls them too."""
    if (hooks := _compat.saved_tensors_hooks()) is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_unrecorded(hooks[0]), hooks[1])


class _WarmLaunches(LaunchHandler):
    """Launches kernels straight from C++, for a call that is known to run as Python.

    A launch that needs a new variant, or that writes a read-only argument, goes to `checks`.
    """

    def __init__(self, checks: "RealRun") -> None:
        self._checks = checks

    def launch(self, request: LaunchRequest) -> Any:
        if request.warmup or _compat.is_interpreted(request.kernel):
            return self._checks.launch(request)
        entry = direct_kernel(request.kernel).entry
        if self._checks.addresses is None:
            return entry(request.grid, *request.args, **request.kwargs)
        with _compat.no_torch_function():
            self._checks.addresses.before_launch(request)
            return entry(request.grid, *request.args, **request.kwargs)

    def enters(self, wrapper: Any) -> bool:
        return True

    def tune(self, tuner: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self._checks.tune(tuner, run, args, kwargs)

    def for_timing(self, request: LaunchRequest) -> LaunchHandler | None:
        return self._checks.for_timing(request)

    def for_misses(self) -> LaunchHandler:
        return self._checks


class RealRun(LaunchRouter):
    """One call of a host function on real tensors. Each launch is checked before it is made.

    `read_inputs` is called only when a check needs the arguments' metadata, and should cache it.
    """

    def __init__(
        self, contract: Contract, read_inputs: Callable[[], Inputs], on_compile: Callable[[], None]
    ) -> None:
        self._contract = contract
        self._read_inputs = read_inputs
        self._op_name = contract.name
        self._on_compile = on_compile
        self._recording: Recording | None = None
        self.addresses: AddressWatch | None = None
        self._random_state: dict[str, Any] = {}
        self._reached_base: Any = None
        self._after_timing: Callable[[], None] = lambda: None

    @property
    def _inputs(self) -> Inputs:
        return self._read_inputs()

    @property
    def _default_device(self) -> torch.device | None:  # type: ignore[override]
        return self._inputs.device

    def call(self, fn: Callable[..., Any], args: Any, kwargs: Any, is_warm: bool = False) -> Any:
        """Calls `fn`, and checks that its results do not alias unless the contract allows it.

        `is_warm` is for a call whose cache entry is a fall-back. The op's native kernel then guards
        the read-only arguments, so launches can go straight to C++.
        """
        contract = self._contract
        # Autocast caches the casts of weights. One made inside an op has no gradient, so the
        # caller's ops must not find it in the cache.
        caches_casts = not contract.is_launcher and torch.is_autocast_cache_enabled()
        try:
            if caches_casts:
                torch.set_autocast_cache_enabled(False)
            with (
                intercept(_WarmLaunches(self) if is_warm else self, has_hooks=is_warm),
                frozen.on_behalf_of(self._op_name),
            ):
                if isinstance(contract, BackwardContract):
                    result = self._call_backward(fn, args, kwargs)
                elif contract.uses_autograd:
                    with _compat.with_autograd():
                        result = fn(*args, **kwargs)
                else:
                    result = fn(*args, **kwargs)
        except KernelError as error:
            raise error.for_op(self._op_name).with_traceback(error.__traceback__) from None
        finally:
            if caches_casts:
                torch.set_autocast_cache_enabled(True)
        if contract.results_may_alias:
            return result
        if is_warm and not _compat.any_result_aliases(args, kwargs, result):
            return result
        if not any(declared.alias_info for declared in contract.schema.returns):
            with _compat.no_torch_function():
                self._check_results_are_new(result)
        return result

    def _call_backward(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls a backward, and watches for writes to its gradients and saved tensors.

        Every run is watched, because a run as Python may write a tensor that no earlier run wrote.
        """
        addresses = self.addresses = self.addresses or self._watch_addresses(args)
        assert addresses is not None
        mode = WriteCheck(self._check_write, addresses)
        # While the call is being recorded, its CallLog makes the same checks.
        watch = contextlib.nullcontext() if self._recording else _compat.only_function_mode(mode)
        try:
            with watch, _compat.with_autograd():
                return fn(*args, **kwargs)
        except TypeError:
            addresses.raise_if_stopped()
            raise

    def _watch_addresses(self, args: Any) -> AddressWatch | None:
        if not isinstance(self._contract, BackwardContract):
            return None
        # The watch must not refer to `self`: a cycle would keep the call's tensors alive.
        return AddressWatch(self._read_inputs, self._contract.copyable(*args))

    def record(
        self, fn: Callable[..., Any], args: Any, kwargs: Any, observe: Observer
    ) -> tuple[Any, Recording]:
        """Calls `fn`, and returns its result with a recording of its torch calls and launches."""
        self._recording = recording = Recording()
        self._random_state = self._read_random_state()
        tensors = tensor_arguments((args, kwargs)) if self._contract.is_launcher else []
        if self._contract.is_tape:  # Its backward frees each argument after the last use.
            recording.argument_storages = [StorageWeakRef(t.untyped_storage()) for t in tensors]
            tensors = list(map(_compat.version_counter_of, tensors))
        versions = list(map(_compat.version_of, tensors))
        self.addresses = self._watch_addresses(args)
        device = self._inputs.device
        ops_may_launch = device is not None and is_launched_by_triton(device)
        log = CallLog(self._check_write, self.addresses, recording, observe, ops_may_launch)
        with _interrupts.held_firmly(), _pack_hook_unrecorded(), _compat.only_function_mode(log):
            result = self.call(_interrupts.held(presses=0)(fn), args, kwargs)
        self._note_moved_generators(recording)
        with _compat.no_torch_function():
            recording.results = [seen(leaf) for leaf in leaves(result)]
            if self._made_in_another_inference_mode(tensors_in(result)):
                recording.obstacle = (
                    "it switches inference mode on or off to make a result; "
                    "switch it around the call"
                )
        now = map(_compat.version_of, tensors)
        recording.written = [i for i, version in enumerate(now) if version != versions[i]]
        return result, recording

    def _made_in_another_inference_mode(self, results: list[torch.Tensor]) -> bool:
        """Whether the function switched inference mode to make a result.

        A plan cannot do that: its new tensors are inference tensors exactly if its caller is in
        that mode.
        """
        arguments = {tensor.storage for tensor in self._inputs.tensors}
        return any(
            result.is_inference() != torch.is_inference_mode_enabled()
            for result in results
            if result.layout == torch.strided and _compat.storage_id(result) not in arguments
        )

    def _note_moved_generators(self, recording: Recording) -> None:
        """Records the random generators that have advanced since their state was last read."""
        before, now = self._random_state, self._read_random_state()
        recording.moved_generators |= {name for name in now if now[name] != before.get(name)}

    def _read_random_state(self) -> dict[str, Any]:
        return generator_states()

    def tune(self, tuner: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs an autotuner, and keeps its timing runs out of the recording."""
        recording = self._recording
        if recording is None:
            return super().tune(tuner, run, args, kwargs)
        calls, launches, timed = len(recording.calls), len(recording.launches), []

        def forget_timing() -> None:
            del recording.calls[calls:], recording.launches[launches:]
            timed.append(True)
            recording.timed = True

        def run_and_note(stand_in: Any, /, *args: Any, **kwargs: Any) -> Any:
            reset, declared = stand_in.pre_hook, declarations_of(stand_in)
            self._reached_base = None
            if uses_tritons_run(tuner):  # Triton resets the arguments once more after the timing.
                stand_in.pre_hook = _unrecorded(reset)
            try:
                result = run(stand_in, *args, **kwargs)
            finally:
                stand_in.pre_hook = reset
            made = recording.launches[launches:]
            config = config_of(stand_in, made[-1].arguments) if made else None
            by_key = uses_tritons_run(tuner) or self._reached_base == declared
            recording.tunings.append(Tuning(config, by_key))
            has_leftovers = len(made) > 1 or (timed and len(recording.calls) > calls)
            recording.unsettled |= bool(has_leftovers) and not uses_tritons_run(tuner)
            return result

        outer, self._after_timing = self._after_timing, forget_timing
        try:
            return super().tune(tuner, run_and_note, args, kwargs)
        finally:
            self._after_timing = outer

    def reaches_base(self, tuner: Any) -> None:
        self._reached_base = declarations_of(tuner)

    def has_timed(self) -> None:
        self._after_timing()
        if self._recording is not None:  # A benchmark function may draw random numbers.
            self._random_state = self._read_random_state()

    def launch(self, request: LaunchRequest) -> Any:
        if self.addresses:
            with _compat.no_torch_function():
                self.addresses.before_launch(request)
        if self._recording is None:
            return self._checked_launch(request)
        # Compiling takes seconds, in which other threads may well draw random numbers.
        self._note_moved_generators(self._recording)
        compiled = self._checked_launch(request)
        self._random_state = self._read_random_state()
        return compiled

    def call_foreign(self, request: ForeignCall) -> Any:
        result = request.forward()
        if self._recording is not None:
            with _compat.no_torch_function():
                arguments = list(map(seen, leaves(request.args)))
            call = SeenForeignCall(request.function, arguments, type(result))
            self._recording.foreign_calls.append(call)
        return result

    def _checked_launch(self, request: LaunchRequest) -> Any:
        """Compiles the kernel, checks its devices, writes and grid, and then launches it."""
        kernel = request.kernel
        if request.warmup:
            compiled = super().launch(request)
            if self._recording is not None:
                self._recording.warmups.append(compiled)
            return compiled
        if _compat.is_interpreted(kernel):
            return self._interpreted_launch(request)
        device = self.device_of(request.args, request.kwargs)
        backend = self.backend_on(device)
        with _compat.no_torch_function():
            for tensor in launched_tensors(request.args, request.kwargs):
                self._check_device(kernel, device, tensor)
            compiled = backend.compile(request, self._on_compile)
        return backend.run(
            replace(request, grid=self._check_and_record(request, compiled, backend))
        )

    def _check_and_record(
        self, request: LaunchRequest, compiled: Any, backend: LaunchBackend
    ) -> tuple[int, ...]:
        """Checks a launch's writes and grid, records it, and returns the extents of the grid."""
        kernel = request.kernel
        with _compat.no_torch_function():
            bound = request.bind()
            form, flat, _ = flatten(bound)
            if not self._contract.is_launcher:
                values = list(flat.values())
                written = [values[position] for position in backend.written(compiled, request)]
                self._check_write(f"kernel {kernel.__name__}", written)
        grid = tuple(map(operator.index, bound.grid(request.grid)))
        self._check_grid(kernel, grid)
        if self._recording is not None:
            with _compat.no_torch_function():
                arguments = {k: seen(as_address(v)) for k, v in (flat | bound.options).items()}
            self._recording.launches.append(SeenLaunch(kernel, grid, arguments, form, compiled))
        return grid

    def launch_compiled(self, request: CompiledLaunch) -> Any:
        """Makes the launch, and records it as the ordinary one that would use the same variant."""
        result = request.forward()
        if self._recording is not None and not self._record_as_ordinary(request):
            self._recording.obstacle = (
                "it launches a compiled kernel on a stream, or with other arguments than it was "
                "compiled for; launch it as kernel[grid](...)"
            )
        return result

    def _record_as_ordinary(self, request: CompiledLaunch) -> bool:
        source = _compat.source_of_compiled(request.compiled, request.args)
        if source is None or request.kwargs.get("stream") is not None:
            return False
        kernel, arguments = source
        keywords = _compat.options_of_compiled(request.compiled) | arguments
        ordinary = LaunchRequest(kernel, request.grid, False, (), keywords)
        backend = self.backend_on(self.device_of((), keywords))
        # The launch has been made, so whatever an ordinary one would raise must not reach the user.
        with contextlib.suppress(Exception), _compat.no_torch_function():
            if backend.compile(ordinary, self._on_compile).hash == request.compiled.hash:
                self._check_and_record(ordinary, request.compiled, backend)
                return True
        return False

    def _interpreted_launch(self, request: LaunchRequest) -> Any:
        """Launches in Triton's interpreter.

        There is no IR in which to find stores, so an undeclared write is detected after the launch,
        and undone.
        """
        with _compat.no_torch_function():
            tensors = launched_tensors(request.args, request.kwargs)
            watched = [t for t in tensors if self._inputs.read_only_names(_compat.storage_id(t))]
        refuse = functools.partial(self._check_write, f"kernel {request.kernel.__name__}")
        with undoing_writes([] if self._contract.is_launcher else watched, refuse):
            return super().launch(request)

    def _name_on(self, device: torch.device) -> str:
        """Names a tensor on `device`, for an error message."""
        name = next((t.name for t in self._inputs.tensors if t.device == device), None)
        return f"argument '{name}'" if name else "a tensor that the function made"

    def _check_device(self, kernel: Any, expected: torch.device, tensor: torch.Tensor) -> None:
        device = tensor.device
        if expected.type not in ("cuda", "cpu"):
            raise TffNotImplementedError(
                f"{self._op_name}: expected a CUDA or CPU tensor, but {self._name_on(expected)} is "
                f"on {expected}. Move it, or give the op a kernel with "
                f"register_kernel('{expected.type}')."
            )
        if self._contract.is_launcher and device.type == expected.type:
            return  # The function may have switched to that device.
        if device != expected and not (expected.type == "cuda" and tensor.is_pinned()):
            raise TffRuntimeError(
                f"{self._op_name}: expected all tensors to be on the same device, but kernel "
                f"{kernel.__name__} got {self._name_on(device)} on {device} while "
                f"{self._name_on(expected)} is on {expected}. Move them to one device."
            )

    def _check_write(self, writer: str, target: Any) -> None:
        """Raises if `target` shares memory with a read-only argument."""
        for written in tensors_in(target):
            written = torch.func.debug_unwrap(written)  # A transform's tensor has no storage.
            storage = _compat.storage_id(written) if written.layout == torch.strided else None
            if names := self._inputs.read_only_names(storage):
                text = undeclared_write_text(self._op_name, writer, names[0])
                raise PendingWrite(text, self._op_name, names)

    def _check_results_are_new(self, results: Any) -> None:
        owners = {t.storage: f"argument '{t.name}'" for t in reversed(self._inputs.tensors)}
        for position, result in enumerate(leaves(results)):
            if not isinstance(result, torch.Tensor) or result.layout != torch.strided:
                continue
            name = f"result {position}"
            if (owner := owners.setdefault(_compat.storage_id(result), name)) != name:
                raise SchemaViolation(
                    f"{self._op_name}: expected new tensors as results, but {name} aliases "
                    f"{owner}. Return a clone of it."
                )

    def _check_grid(self, kernel: Any, grid: tuple[int, ...]) -> None:
        for axis, extent, limit in zip("xyz", grid, GRID_LIMITS, strict=True):
            if extent > limit and min(grid) > 0:
                raise TffRuntimeError(
                    f"{self._op_name}: kernel {kernel.__name__} has {extent} programs on grid axis "
                    f"{axis}, but CUDA allows at most {limit}. Give each program more work, or "
                    "fold the axis into another."
                )
