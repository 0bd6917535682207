"""The record of what a real run of a host function did, which its plan is checked against."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from .. import _compat
from .._errors import Reason
from ..kernel.arguments import Address, CallForm, leaves, tensors_in
from .addresses import AddressWatch
from .inputs import Inputs
from .torch_writes import written_by

if TYPE_CHECKING:
    from ..plan.loaded import LoadedEntry


@dataclass(frozen=True)
class SeenTensor:
    """A tensor's metadata. Holding the tensor itself would raise the call's peak memory."""

    # Even a weak reference stops the storage's ID from being reused.
    storage: StorageWeakRef
    pointer: Address
    device: torch.device
    byte_offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    # The `_compat.base_id` of a view, and None for any other tensor.
    base: int | None
    requires_grad: bool


def address_of(tensor: torch.Tensor) -> int:
    """A fake tensor's storage is taken to be aligned, as torch's allocators make it."""
    if isinstance(tensor, _compat.FakeTensor):
        return int(tensor.storage_offset()) * tensor.element_size()
    return tensor.data_ptr()


def seen(value: Any) -> Any:
    """`value`, with a SeenTensor in place of each tensor."""
    if type(value) in (tuple, list) and tensors_in(value):
        return [seen(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided or value.is_nested:
        return None
    return SeenTensor(
        StorageWeakRef(value.untyped_storage()),
        Address(value.dtype, address_of(value)),
        value.device,
        int(value.storage_offset()) * value.element_size(),
        tuple(value.shape),
        value.stride(),
        _compat.base_id(value) if _compat.is_view(value) else None,
        value.requires_grad,
    )


@dataclass(frozen=True)
class SeenLaunch:
    """One kernel launch of a real run."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    form: CallForm
    compiled: Any


@dataclass(frozen=True)
class SeenForeignCall:
    """One call of a TVM-FFI function in a real run."""

    function: Any
    # The leaves of its arguments.
    arguments: list[Any]
    result_type: type


@dataclass(frozen=True)
class InnerCall:
    """A host function's call of another of our ops, with the entry whose plan served it."""

    loaded: "LoadedEntry"
    inputs: Inputs


# Makes a torch call. It returns the result, and the InnerCall if one of our plans served it.
Observer = Callable[[Any, Any, dict[str, Any]], tuple[Any, InnerCall | None]]


@dataclass(frozen=True)
class SeenCall:
    """A call of a dispatcher op, or of a torch function that gave a tensor or wrote one."""

    name: str
    # Its number and string arguments, as text so that NaN equals itself.
    scalars: tuple[str, ...]
    strides: tuple[int, ...] | None = field(default=None, compare=False)
    inner: InnerCall | None = field(default=None, compare=False)
    # Whether a kernel was launched from Python during the call, as in the body of a custom op.
    launches: bool = field(default=False, compare=False)

    @classmethod
    def of(cls, function: Any, args: Any, kwargs: Any, result: Any) -> "SeenCall | None":
        name = getattr(function, "__name__", "")
        acts = name == "__setitem__" or _compat.op_name_of(function) or tensors_in(result)
        if name == "__get__" or not acts:
            return None
        scalars = []
        # The numbers that an op returns beside its tensors are compared too.
        for leaf in leaves((args, kwargs, result if isinstance(result, tuple) else ())):
            for part in (leaf.start, leaf.stop, leaf.step) if isinstance(leaf, slice) else (leaf,):
                if isinstance(part, torch.SymInt | torch.SymFloat | torch.SymBool):
                    scalars.append(repr(_compat.hint_of(part)))
                elif isinstance(part, numpy.generic):
                    scalars.append(repr(part.item()))
                elif isinstance(part, int | float | str):
                    scalars.append(repr(part))
        plain = type(result) is torch.Tensor and result.layout == torch.strided
        strides = result.stride() if plain and not result.is_nested else None
        return cls(name, tuple(scalars), strides)


@dataclass(frozen=True)
class Tuning:
    """The outcome of one call of an autotuner."""

    # The triton.Config that it launched with, or None if the launch matched none of its configs.
    config: Any
    # Whether the autotuner went by its declared key alone.
    by_key: bool


@dataclass
class Recording:
    """One real run of a host function."""

    launches: list[SeenLaunch] = field(default_factory=list)
    foreign_calls: list[SeenForeignCall] = field(default_factory=list)
    calls: list[SeenCall] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    # The global generators that moved, be it by this call or by another thread. See randomness.py.
    moved_generators: set[str] = field(default_factory=set)
    tunings: list[Tuning] = field(default_factory=list)
    # Whether tuning has left launches or calls here that the next run may not make.
    unsettled: bool = False
    # Whether an autotuner timed its configs.
    timed: bool = False
    # The slots of the arguments whose version counters moved.
    written: list[int] = field(default_factory=list)
    # These stop the IDs of the arguments' storages from being reused, if the call frees those.
    argument_storages: list[StorageWeakRef] = field(default_factory=list)
    # By its id, the version that each tensor had when it first reached a torch call.
    first_versions: dict[int, int] = field(default_factory=dict)
    # The compiled kernel that each call of `warmup` gave.
    warmups: list[Any] = field(default_factory=list)
    # If autograd recorded the call, this makes a trace's GradientRecorder from its PlanBuilder
    # and its FunctionWatch.
    record_gradients: Callable[..., Any] | None = None
    # Why no plan can do what this call did.
    obstacle: str | Reason | None = None
    # Whether this was `tff.precompile`'s dry run, on fake tensors and with no launch.
    is_dry: bool = False

    @property
    def choices(self) -> tuple[Any, ...]:
        """What every autotuner chose. Inside another op, the choice shows in the entry's ID."""
        inner = [call.inner.loaded for call in self.calls if call.inner]
        return *self.tunings, *(loaded.id for loaded in inner if loaded.entry.tuning_key)


@dataclass(eq=False)
class WriteCheck(TorchFunctionMode):
    """Calls `check_write` before each torch call, with the tensors that the call will write."""

    check_write: Callable[[str, Any], None]
    addresses: AddressWatch | None

    def _check(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.check_write(getattr(func, "__name__", ""), written_by(func, args, kwargs))
        if self.addresses:
            self.addresses.before_torch_call(func, args)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_dynamo_compiling():
            self._check(func, args, kwargs)
        return func(*args, **kwargs)


@dataclass(eq=False)
class CallLog(WriteCheck):
    """Also adds each torch call to a recording.

    This is a function mode, because a dispatch mode would change which kernels torch picks.
    """

    recording: Recording
    observe: Observer
    # Whether a plan may call an op whose kernel is Python that launches Triton kernels.
    ops_may_launch: bool

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            # Dynamo replays this. A trace would run the compiled function's eager code instead.
            self.recording.obstacle = (
                "it calls a function that torch.compile has compiled; call the uncompiled function"
            )
            return func(*args, **kwargs)
        self._check(func, args, kwargs)
        recording = self.recording
        logs: list[list[Any]] = [recording.launches, recording.tunings, recording.warmups]
        lengths = list(map(len, logs))
        with _compat.no_torch_function():
            for tensor in tensors_in((args, kwargs)):
                recording.first_versions.setdefault(id(tensor), _compat.version_of(tensor))
        result, inner = self.observe(func, args, kwargs)
        if call := SeenCall.of(func, args, kwargs, result):
            launches = len(recording.launches) > lengths[0]
            name = _compat.op_name_of(func)
            if launches and self.ops_may_launch and name and not _compat.only_function_of(name):
                # No trace can see inside this op, so the plan calls it through the dispatcher.
                for log, length in zip(logs, lengths, strict=True):
                    del log[length:]
            recording.calls.append(replace(call, inner=inner, launches=launches))
        return result
