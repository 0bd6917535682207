"""The Python side of direct launches: those that C++ makes one at a time, with no plan.

C++ looks each launch up in a cache: see csrc/torch/python/direct_launch.h. On a miss it calls
`DirectKernel.launch_in_python`, where Triton makes the launch. The result tells C++ how to make
every later launch that has the same key.
"""

import collections
import dataclasses
import functools
import struct
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

import numpy
import torch

from .. import _compat, _native, _switches
from .._errors import FallbackWarning
from .._native.build import BuildError
from ..backends.routing import LaunchRouter, backend_for
from ..kernel import frozen, hooks
from ..kernel.arguments import constant_types, encode, is_number, tensors_in
from ..kernel.counters import Counters
from ..kernel.dlpack import to_device
from ..kernel.intercept import LaunchHandler, LaunchRequest, current_handler, intercept
from ..kernel.parameters import OPTION_RULE, ParameterRule, Record, flatten, rule_of
from ..kernel.tuning import config_of
from .arrays import ArrayView, ReadOnlyView, check_not_read_only, has_arrays, launch_on_arrays

# The most launches that one cache holds. An autotuned kernel needs one for each tuning key.
MAX_KNOWN_LAUNCHES = 4096


@dataclasses.dataclass(frozen=True)
class KnownLaunch:
    """How C++ repeats a launch that Triton has made. See csrc/torch/python/direct_launch.h."""

    # The TVM-FFI function that launches the variant.
    variant: Any
    # The positions of the written pointers, among the flat arguments in the order given.
    written: list[int]
    blocks_per_program: int
    needs_scratch: bool
    # What a grid function sees. C++ fills in the arguments that the launch gave, which are None.
    grid_values: dict[str, Any]
    # The attributes that the launch would set on an autotuner.
    tuner_update: dict[str, Any] | None


class MissOutcome(NamedTuple):
    """What a launch from Python returned, and how C++ can repeat that launch, if it can."""

    compiled: Any
    known: KnownLaunch | None = None


class KernelFields(TypedDict):
    """What C++ needs to know of a kernel in order to read and count its launches."""

    name: str
    # The parameters' names.
    names: tuple[str, ...]
    # For each parameter, and then each launch option, its position in `rules`.
    positions: dict[str, int]
    rules: list[ParameterRule]
    # C++ counts in these.
    native_calls: bytearray
    graph_calls: bytearray


class GridOfOptions:
    """Wraps a grid function so that it also sees launch options such as `num_warps`."""

    def __init__(self, compute: Callable[[Record], Any]) -> None:
        self._compute = compute
        self.options: Record = {}

    def __call__(self, arguments: Record) -> Any:
        return self._compute(arguments | self.options)

    def note_options(self, kernel: Any, kwargs: Record) -> None:
        self.options = {k: v for k, v in kwargs.items() if k not in kernel.arg_names}


@dataclasses.dataclass(frozen=True)
class Diversion:
    """Passed as the grid to a wrapper from `tff.jit`, it catches the launches of that wrapper.

    `launch(args, kwargs)` is called in place of the kernel beneath the wrapper. A function that
    prunes configs is given the grid too, and may call it.
    """

    launch: Callable[[tuple[Any, ...], Record], Any]
    grid: Callable[[Record], Any]

    def __call__(self, arguments: Record) -> Any:
        return self.grid(arguments)


class DirectKernel:
    """Handles the misses of one kernel's direct launches, and counts its calls.

    The kernel is a JITFunction, or an Autotuner directly over one. The Autotuner must use Triton's
    own `run`, and have no config with a `pre_hook`.

    `entry(grid, *args, **kwargs)` launches the kernel. The C++ entry is made on the first launch,
    and replaced when its cache must be forgotten. `on_new_entry` is called with each new entry.
    """

    def __init__(self, kernel: Any, on_new_entry: Callable[[Any], None] = lambda _: None) -> None:
        self._outer = kernel
        self._tuner = None if _compat.is_jit_callable(kernel) else kernel
        self._kernel = kernel.fn if self._tuner else kernel
        self.name = f"kernel {self._kernel.__name__}"
        self._on_new_entry = on_new_entry
        self.counters = Counters()
        self._native_calls, self._graph_calls = bytearray(8), bytearray(8)
        self._has_warned = False
        self._variants: dict[tuple[int, str], Any] = {}
        self.forget_plans()
        hooks.caches.add(self)

    def _counted_natively(self) -> dict[str, int]:
        native_calls, graph_calls = struct.unpack("qq", self._native_calls + self._graph_calls)
        return {"native_calls": native_calls, "graph_calls": graph_calls}

    def counts(self) -> collections.Counter[str]:
        return self.counters.read(self._counted_natively())

    def reset(self) -> None:
        self.forget_plans()
        self.counters.restart(self._counted_natively())

    def forget_plans(self) -> None:
        self._native_entry: Any = None
        self._use(self._first_launch)

    def _use(self, entry: Callable[..., Any]) -> None:
        self.entry = entry
        self._on_new_entry(entry)

    @_compat.never_compiled
    def _first_launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The entry may exist already, if the caller kept a `kernel[grid]` from before it was made.
        entry = self._native_entry
        if entry is None:
            try:
                entry = _native.bridge().Entry("kernel", self._entry_fields())
            except BuildError:
                return self._on_miss([], False, grid, *args, **kwargs).compiled
            hooks.watch_triton()
            self._native_entry = entry
            self._use(entry)
        return entry(grid, *args, **kwargs)

    @property
    def _tuning_keys(self) -> set[str]:
        return set(self._tuner.keys) if self._tuner else set()

    def launches_all_of(self, kernel: Any) -> bool:
        """Whether `kernel` is this one, rather than a wrapper around it such as heuristics."""
        return vars(kernel) is vars(self._outer)

    def fields(self) -> KernelFields:
        kernel = self._kernel
        names = tuple(kernel.arg_names)
        options = [name for name in _compat.launch_option_names() if name not in names]
        rules = [rule_of(p, p.name in self._tuning_keys) for p in kernel.params]
        return KernelFields(
            name=kernel.__name__,
            names=names,
            positions={name: i for i, name in enumerate((*names, *options))},
            rules=rules + [OPTION_RULE] * len(options),
            native_calls=self._native_calls,
            graph_calls=self._graph_calls,
        )

    def _entry_fields(self) -> Record:
        import triton.language as tl

        return {
            **self.fields(),
            "on_miss": functools.partial(self._on_miss, []),
            "members": vars(self._outer),
            "constant_types": constant_types(),
            "constexpr_types": (tl.constexpr,),
            "descriptor_types": _compat.descriptor_classes(),
            "numpy_type": numpy.ndarray,
            "array_type": ArrayView,
            "read_only_type": ReadOnlyView,
        }

    @_compat.never_compiled
    def _on_miss(
        self, kept: list[Any], has_key: bool, grid: Any, /, *args: Any, **kwargs: Any
    ) -> MissOutcome:
        is_skipped = current_handler() is not None and _compat.has_dispatch_modes()
        if has_arrays(args, kwargs) and not is_skipped:
            names = self._kernel.arg_names
            return MissOutcome(launch_on_arrays(self.name, names, self.entry, grid, args, kwargs))
        return self.launch_in_python(kept, has_key, grid, args, kwargs)

    def launch_in_python(
        self, kept: list[Any], has_key: bool, grid: Any, args: Any, kwargs: Any
    ) -> MissOutcome:
        """Has Triton make a launch, and works out whether C++ can repeat it.

        `has_key` says that C++ could read the arguments, and would cache the launch. A key refers
        to constants by address, so `kept`, which must live as long as that cache, keeps them alive.
        """
        frozen.watch_triton_if_reporting()
        handler = current_handler()
        self.counters.count("python_calls")
        recorder = _LaunchRecorder(handler.for_misses() if handler else None, self.counters)
        is_recorded = has_key or handler is None or _has_read_only(args, kwargs)
        with (
            intercept(recorder if is_recorded else recorder.inner),
            frozen.on_behalf_of(None if handler else "tff.jit"),
        ):
            compiled = self._outer.run(*args, grid=grid, warmup=False, **kwargs)
        hooked = _switches.is_disabled or (_native.is_loaded() and hooks.are_launch_hooks_set())
        if not has_key or hooked or len(kept) >= MAX_KNOWN_LAUNCHES or recorder.request is None:
            return MissOutcome(compiled)
        if why := _compat.why_triton_is_unchecked():
            if not self._has_warned:
                self._has_warned = True
                message = f"{self.name} runs as Python, which is slower: {why}"
                warnings.warn(message, FallbackWarning, stacklevel=3)
            return MissOutcome(compiled)
        known = self._known_launch(recorder.request, compiled, args, kwargs)
        if known:
            kept.append(_without_tensors((args, tuple(kwargs.values()))))
        return MissOutcome(compiled, known)

    def _known_launch(
        self, made: LaunchRequest, compiled: Any, args: Any, kwargs: Any
    ) -> KnownLaunch | None:
        """Describes the launch `made`, or returns None if only Triton can repeat it.

        `args` and `kwargs` are the caller's. `made` also has what an autotuner has added to them.
        """
        kernel = self._kernel
        if kernel.pre_run_hooks or _compat.takes_varargs(kernel) or compiled is None:
            return None
        bound = made.bind()
        if any(isinstance(bound.parameters.get(name), tuple) for name in self._tuning_keys):
            return None
        _, arguments, groups = flatten(bound)
        # C++ has only the arguments that the caller gave, in the caller's order. Any other
        # parameter, such as a default or a tuned value, is passed as a constant.
        given = [*kernel.arg_names[: len(args)], *kwargs]
        order = [leaf for name in given for leaf in groups.get(name, [name])]
        flat = list(arguments.items())
        device = tensors_in(arguments)[0].device
        backend = backend_for(device)
        if backend.runs_stages_hook and _compat.stages_hook():  # it must run at every launch
            return None
        try:
            record = backend.describe(compiled, made)
        except NotImplementedError:
            return None
        parameters = []
        for parameter in record["parameters"]:
            if "argument" in parameter:
                name, value = flat[parameter["argument"]]
                is_tensor = name in order and isinstance(value, torch.Tensor)
                if not (is_tensor or is_number(value) or value is None):
                    return None
                if name in order:
                    parameter = parameter | {"argument": order.index(name)}
                else:
                    parameter = parameter | {"constant": [*encode(0 if value is None else value)]}
            parameters.append(parameter)
        # Tuning keys that chose the same config share one loaded variant.
        key = (id(compiled), repr((parameters, device)))
        if key not in self._variants:
            make = _native.kernel.variant_launch_function
            self._variants[key] = make(record | {"parameters": parameters}, to_device(device))
        return KnownLaunch(
            variant=self._variants[key],
            written=[order.index(flat[i][0]) for i in record["written"]],
            blocks_per_program=record.get("num_ctas", 1),
            needs_scratch=record["scratch_bytes"] != 0,
            grid_values={k: None if k in given else v for k, v in bound.parameters.items()},
            tuner_update=self._tuner and {"best_config": config_of(self._tuner, made.kwargs)},
        )


def _has_read_only(args: Any, kwargs: Any) -> bool:
    return any(isinstance(tensor, ReadOnlyView) for tensor in tensors_in((args, kwargs)))


def _without_tensors(value: Any) -> Any:
    """The parts of an argument that a key may refer to, which is all but the tensors."""
    if isinstance(value, _compat.descriptor_classes()):
        return _without_tensors(tuple(vars(value).values()))
    if isinstance(value, tuple | list):
        return type(value), [_without_tensors(item) for item in value]
    return None if isinstance(value, torch.Tensor) else value


class _LaunchRecorder(LaunchRouter):
    """Records the last launch, and checks that it writes to no read-only array.

    It then passes the launch on to `inner`, the handler that was in force, or else to a back end.
    """

    def __init__(self, inner: LaunchHandler | None, on_compile: Callable[[], None]) -> None:
        super().__init__()
        self.inner = inner
        self.request: LaunchRequest | None = None
        self._on_compile = on_compile

    def launch(self, request: LaunchRequest) -> Any:
        self.request = dataclasses.replace(request, grid=None)
        if isinstance(request.grid, GridOfOptions):
            request.grid.note_options(request.kernel, request.kwargs)
        if _has_read_only(request.args, request.kwargs):
            self._check_writes(request)
        if self.inner:
            return self.inner.launch(request)
        device = self.device_of(request.args, request.kwargs)
        backend_for(device).compile(request, self._on_compile)
        return super().launch(request)

    def _check_writes(self, request: LaunchRequest) -> None:
        backend = backend_for(self.device_of(request.args, request.kwargs))
        written = backend.written(backend.compile(request, self._on_compile), request)
        flat = list(flatten(request.bind()).arguments.items())
        check_not_read_only(request.kernel.__name__, dict(flat[i] for i in sorted(written)))

    def enters(self, wrapper: Any) -> bool:
        return self.inner is None or self.inner.enters(wrapper)

    def has_timed(self) -> None:
        if self.inner:
            self.inner.has_timed()

    def tune(self, tuner: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        tune = self.inner.tune if self.inner else super().tune
        return tune(tuner, run, args, kwargs)


_direct_kernels: dict[int, DirectKernel] = {}


def direct_kernel(kernel: Any) -> DirectKernel:
    """The shared DirectKernel for a kernel that need not come from `tff.jit`."""
    if id(kernel) not in _direct_kernels:
        _direct_kernels[id(kernel)] = DirectKernel(kernel)
    return _direct_kernels[id(kernel)]


def is_shared(direct: DirectKernel) -> bool:
    """Whether this came from `direct_kernel`, and so serves other functions' launches."""
    return _direct_kernels.get(id(direct._outer)) is direct
