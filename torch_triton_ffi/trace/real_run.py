"""Runs a host function for real, checking its launches and noting what it does."""

import functools
import operator
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from .. import _compat
from .._errors import KernelError
from ..kernel.arguments import GRID_LIMITS, Address, BoundLaunch, leaves, tensors_in
from ..kernel.backend import DirectLaunches, backend_for, launched_tensors
from ..kernel.direct import direct_kernel
from ..kernel.intercept import LaunchHandler, LaunchRequest, intercept
from ..kernel.parameters import flatten
from ..kernel.tuning import config_of, is_stock
from .inputs import Contract, Inputs, PendingWrite, SchemaViolation, undeclared_write_text
from .torch_writes import written_by

if TYPE_CHECKING:
    from ..plan.assemble import Assembled


@dataclass(frozen=True)
class SeenTensor:
    """A tensor's metadata. Holding the tensor itself would raise the call's peak memory."""

    storage: StorageWeakRef  # weak, yet it stops the storage's id from being reused
    pointer: Address
    device: torch.device
    byte_offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    base: int | None  # its base_id, if it is a view


def _seen(value: Any) -> Any:
    if type(value) in (tuple, list) and tensors_in(value):
        return [_seen(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided or value.is_nested:
        return None
    return SeenTensor(
        StorageWeakRef(value.untyped_storage()),
        Address(value.dtype, value.data_ptr()),
        value.device,
        int(value.storage_offset()) * value.element_size(),
        tuple(value.shape),
        value.stride(),
        _compat.base_id(value) if _compat.is_view(value) else None,
    )


@dataclass(frozen=True)
class SeenLaunch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    structure: tuple[Any, ...]


@dataclass(frozen=True)
class Served:
    """The native plan of a call to another of our ops."""

    assembled: "Assembled"
    inputs: Inputs


# Makes a call, and gives its result and what served it.
Observer = Callable[[Any, Any, dict[str, Any]], tuple[Any, Served | None]]


@dataclass(frozen=True)
class SeenCall:
    """A call of a dispatcher op, or of a torch function that gave a tensor or wrote one."""

    name: str
    # Its number and string arguments, as text so that NaN equals itself.
    scalars: tuple[str, ...]
    strides: tuple[int, ...] | None = field(default=None, compare=False)
    served: Served | None = field(default=None, compare=False)

    @classmethod
    def of(cls, function: Any, args: Any, kwargs: Any, result: Any) -> "SeenCall | None":
        name = getattr(function, "__name__", "")
        acts = name == "__setitem__" or _compat.op_name_of(function) or tensors_in(result)
        if name == "__get__" or not acts:
            return None
        scalars = []
        for leaf in leaves((args, kwargs)):
            for part in (leaf.start, leaf.stop, leaf.step) if isinstance(leaf, slice) else (leaf,):
                if isinstance(part, torch.SymInt | torch.SymFloat | torch.SymBool):
                    scalars.append(repr(_compat.hint_of(part)))
                elif isinstance(part, int | float | str):
                    scalars.append(repr(part))
        plain = type(result) is torch.Tensor and result.layout == torch.strided
        return cls(
            name, tuple(scalars), result.stride() if plain and not result.is_nested else None
        )


@dataclass
class Recording:
    launches: list[SeenLaunch] = field(default_factory=list)
    calls: list[SeenCall] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    drew_random_numbers: bool = False
    # The config that each autotuner chose, or None if there is no telling.
    configs: list[Any] = field(default_factory=list)
    # Whether tuning has left launches or calls here that the next run may not make.
    unsettled: bool = False
    # The slots of the arguments whose version counters moved.
    written: list[int] = field(default_factory=list)
    # Why no plan can do what this call did.
    obstacle: str | None = None

    @property
    def choices(self) -> tuple[Any, ...]:
        """Every autotuner's, those inside other ops included."""
        inner = [call.served.assembled for call in self.calls if call.served]
        return *self.configs, *(known.id for known in inner if known.plan.tuning_key)


class _CallLog(TorchFunctionMode):
    """Unlike a dispatch mode, this does not change which kernels torch picks."""

    def __init__(
        self, calls: list[SeenCall], check_write: Callable[[str, Any], None], observe: Observer
    ) -> None:
        self._calls = calls
        self._check_write = check_write
        self._observe = observe

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._check_write(getattr(func, "__name__", ""), written_by(func, args, kwargs))
        result, served = self._observe(func, args, kwargs)
        if call := SeenCall.of(func, args, kwargs, result):
            self._calls.append(replace(call, served=served))
        return result


def _random_state(device: torch.device | None) -> list[Any]:
    state = [random.getstate(), bytes(torch.get_rng_state().tolist())]
    if numpy := sys.modules.get("numpy"):
        state.append(
            [bytes(memoryview(p)) if hasattr(p, "shape") else p for p in numpy.random.get_state()]
        )
    if device and device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        state.append(torch.cuda.get_rng_state(device).tolist())
    return state


def _unlogged(fn: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with _compat.no_torch_function():
            return fn(*args, **kwargs)

    return call


class _Quickly(LaunchHandler):
    """Launches from C++, which hands back to `checks` whatever is new or writes an argument."""

    def __init__(self, checks: "RealRun") -> None:
        self._checks = checks

    def launch(self, request: LaunchRequest) -> Any:
        if request.warmup or _compat.is_interpreted(request.kernel):
            return self._checks.launch(request)
        return direct_kernel(request.kernel).entry(request.grid, *request.args, **request.kwargs)

    def enters(self, wrapper: Any) -> bool:
        return True

    def tune(self, tuner: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self._checks.tune(tuner, run, args, kwargs)

    def for_timing(self, request: LaunchRequest) -> LaunchHandler | None:
        return self._checks.for_timing(request)

    def for_misses(self) -> LaunchHandler:
        return self._checks


class RealRun(DirectLaunches):
    """One call of a host function, whose launches are checked before they are made."""

    def __init__(
        self, contract: Contract, read_inputs: Callable[[], Inputs], on_compile: Callable[[], None]
    ) -> None:
        self._contract = contract
        self._read_inputs = read_inputs
        self._op_name = contract.name
        self._on_compile = on_compile
        self._recording: Recording | None = None
        self._random_state: list[Any] = []
        self._after_timing: Callable[[], None] = lambda: None

    @functools.cached_property
    def _inputs(self) -> Inputs:
        with _compat.no_torch_function():
            return self._read_inputs()

    @functools.cached_property
    def _default_device(self) -> torch.device:  # type: ignore[override]
        return self._inputs.device or torch.device("cpu")

    def call(self, fn: Callable[..., Any], args: Any, kwargs: Any, quickly: bool = False) -> Any:
        """`quickly` is for a function whose plan says Python, and whose op is guarding writes."""
        contract = self._contract
        # A weight's cast made here has no gradient, so the caller's ops must not reuse it.
        caches_casts = not contract.is_launcher and torch.is_autocast_cache_enabled()
        try:
            if caches_casts:
                torch.set_autocast_cache_enabled(False)
            with intercept(_Quickly(self) if quickly else self, has_hooks=quickly):
                if contract.uses_autograd:
                    with _compat.with_autograd():
                        result = fn(*args, **kwargs)
                else:
                    result = fn(*args, **kwargs)
        except KernelError as error:
            raise error.for_op(self._op_name).with_traceback(error.__traceback__) from None
        finally:
            if caches_casts:
                torch.set_autocast_cache_enabled(True)
        if contract.results_may_alias or (
            quickly and not _compat.any_result_aliases(args, kwargs, result)
        ):
            return result
        if not any(declared.alias_info for declared in contract.schema.returns):
            with _compat.no_torch_function():
                self._check_results_are_new(result)
        return result

    def record(
        self, fn: Callable[..., Any], args: Any, kwargs: Any, observe: Observer
    ) -> tuple[Any, Recording]:
        self._recording = recording = Recording()
        self._random_state = _random_state(self._inputs.device)
        tensors = tensors_in((args, kwargs)) if self._contract.is_launcher else []
        versions = list(map(_compat.version_of, tensors))
        with _compat.only_function_mode(_CallLog(recording.calls, self._check_write, observe)):
            result = self.call(fn, args, kwargs)
        recording.drew_random_numbers |= _random_state(self._inputs.device) != self._random_state
        with _compat.no_torch_function():
            recording.results = [_seen(leaf) for leaf in leaves(result)]
        now = map(_compat.version_of, tensors)
        recording.written = [i for i, version in enumerate(now) if version != versions[i]]
        return result, recording

    def tune(self, tuner: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Leaves in the recording only what a call that needs no tuning does."""
        recording = self._recording
        if recording is None:
            return super().tune(tuner, run, args, kwargs)
        calls, launches, timed = len(recording.calls), len(recording.launches), []

        def forget_timing() -> None:
            del recording.calls[calls:], recording.launches[launches:]
            timed.append(True)

        def run_and_note(stand_in: Any, /, *args: Any, **kwargs: Any) -> Any:
            reset = stand_in.pre_hook
            if is_stock(tuner):  # it resets its arguments once more, after the timing
                stand_in.pre_hook = _unlogged(reset)
            try:
                result = run(stand_in, *args, **kwargs)
            finally:
                stand_in.pre_hook = reset
            made = recording.launches[launches:]
            recording.configs.append(config_of(stand_in, made[-1].arguments) if made else None)
            has_leftovers = len(made) > 1 or (timed and len(recording.calls) > calls)
            recording.unsettled |= bool(has_leftovers) and not is_stock(tuner)
            return result

        outer, self._after_timing = self._after_timing, forget_timing
        try:
            return super().tune(tuner, run_and_note, args, kwargs)
        finally:
            self._after_timing = outer

    def has_timed(self) -> None:
        self._after_timing()
        if self._recording is not None:  # a timer may shuffle
            self._random_state = _random_state(self._inputs.device)

    def launch(self, request: LaunchRequest) -> Any:
        if self._recording is None:
            return self._checked_launch(request)
        # Compiling takes seconds, in which other threads may well draw random numbers.
        with _compat.no_torch_function():
            state = _random_state(self._inputs.device)
        self._recording.drew_random_numbers |= state != self._random_state
        compiled = self._checked_launch(request)
        with _compat.no_torch_function():
            self._random_state = _random_state(self._inputs.device)
        return compiled

    def _checked_launch(self, request: LaunchRequest) -> Any:
        kernel = request.kernel
        # Compiling ahead of the launch would run a kernel's pre-run hooks twice.
        if request.warmup or _compat.is_interpreted(kernel) or kernel.pre_run_hooks:
            return super().launch(request)
        device = self.device_of(request.args, request.kwargs)
        backend = backend_for(device)
        with _compat.no_torch_function():
            for tensor in launched_tensors(request.args, request.kwargs):
                self._check_device(kernel, device, tensor)
            compiled = backend.compile(request, self._on_compile)
            bound = BoundLaunch.of(request, kernel)
            form, groups = flatten(kernel, bound)
            flat = {name: value for group in groups for name, value in group.items()}
            if not self._contract.is_launcher:
                values = list(flat.values())
                written = [values[position] for position in backend.written(compiled, request)]
                self._check_write(f"kernel {kernel.__name__}", written)
        grid = tuple(map(operator.index, bound.grid(request.grid)))
        self._check_grid(kernel, grid)
        if self._recording is not None:
            with _compat.no_torch_function():
                arguments = {k: _seen(v) for k, v in (flat | bound.options).items()}
            self._recording.launches.append(SeenLaunch(kernel, grid, arguments, form.structure))
        return backend.run(replace(request, grid=grid))

    def _name_on(self, device: torch.device) -> str:
        name = next((t.name for t in self._inputs.tensors if t.device == device), None)
        return f"argument '{name}'" if name else "a tensor that the function made"

    def _check_device(self, kernel: Any, expected: torch.device, tensor: torch.Tensor) -> None:
        device = tensor.device
        if expected.type not in ("cuda", "cpu"):
            raise NotImplementedError(
                f"{self._op_name}: expected a CUDA or CPU tensor, but {self._name_on(expected)} is "
                f"on {expected}. Move it, or give the op a kernel with "
                f"register_kernel('{expected.type}')."
            )
        if self._contract.is_launcher and device.type == expected.type:
            return  # the function may have switched to that device
        if device != expected and not (expected.type == "cuda" and tensor.is_pinned()):
            raise RuntimeError(
                f"{self._op_name}: expected all tensors to be on the same device, but kernel "
                f"{kernel.__name__} got {self._name_on(device)} on {device} while "
                f"{self._name_on(expected)} is on {expected}. Move them to one device."
            )

    def _check_write(self, writer: str, target: Any) -> None:
        for written in tensors_in(target):
            storage = _compat.storage_id(written) if written.layout == torch.strided else None
            if names := [t.name for t in self._inputs.read_only() if t.storage == storage]:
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
                raise RuntimeError(
                    f"{self._op_name}: kernel {kernel.__name__} has {extent} programs on grid axis "
                    f"{axis}, but CUDA allows at most {limit}. Give each program more work, or "
                    "fold the axis into another."
                )
