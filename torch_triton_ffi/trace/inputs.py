"""A call's arguments as the runtime read them, before the host function could change them.

A plan refers to a tensor argument by its slot, and to a number by its register. Each size, stride,
offset and scalar argument has one register, and this file numbers them as the runtime does.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import _compat
from .._errors import TffRuntimeError
from .._native.miss import Registers
from ..kernel.arguments import float_to_bits, leaves, sequence_of
from ..plan.state import WeakHolder
from .arguments import NUMPY_FLOATS, NUMPY_INTS, fields_of, is_object, record_with

# A call with this many tensors is first traced as if its equal sizes were always equal. Once one of
# them has differed, UNEQUAL_SIZES is among what is known to vary.
TENSORS_TO_SHARE = 32
UNEQUAL_SIZES = "<sizes that were equal>"


@dataclass(frozen=True)
class TensorInput:
    """The metadata of one tensor among a call's arguments."""

    name: str
    slot: int
    # The register of the first size. The other sizes, the strides and the byte offset follow, as in
    # csrc/runtime/plan/call_key.cc.
    register: int
    # The ids of the Python object, of the tensor that it is a view of, and of its storage.
    identity: int
    base: int
    storage: int
    writable: bool
    dtype: torch.dtype
    device: torch.device
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    requires_grad: bool
    is_inference: bool
    is_cast_once: bool
    address: int

    @property
    def storage_address(self) -> int:
        return self.address and self.address - self.offset * self.dtype.itemsize


@dataclass(frozen=True)
class ScalarInput:
    """One int or float among a call's arguments."""

    name: str
    register: int
    value: int | float
    # The class of a NumPy scalar, and None for one of Python's own numbers.
    numpy_type: Any = None


@dataclass(frozen=True)
class RecordInput:
    """A dataclass, a namespace or a slice among a launcher's arguments."""

    cls: type
    fields: dict[str, Any]


def is_cast_once(tensor: torch.Tensor) -> bool:
    """Whether autocast would share one cast of this tensor among ops, as it does for a weight."""
    return tensor.requires_grad and not _compat.is_view(tensor) and tensor.is_leaf


@dataclass(frozen=True)
class Contract:
    """How a host function takes its arguments, and what it may do with them."""

    name: str  # The name of the op or the launcher in messages.
    schema: torch.FunctionSchema
    results_may_alias: bool = False
    # An autograd.Function's methods may build and differentiate graphs of their own.
    uses_autograd: bool = False
    # A launcher may write any argument. Its forward has no schema, only its arguments' `names`.
    is_launcher: bool = False
    names: tuple[str, ...] | None = None
    # The launcher wraps an autograd.Function. Its forward then gets an extra first argument, which
    # says whether a gradient is needed.
    is_class: bool = False
    # The function runs a tape's backward. Its plan frees each argument after its last use, and its
    # numbers are sizes, which are expected to vary.
    is_tape: bool = False

    @classmethod
    def of_launcher(
        cls,
        name: str,
        schema: torch.FunctionSchema | None = None,
        names: tuple[str, ...] | None = None,
        is_class: bool = False,
    ) -> "Contract":
        schema = schema or _compat.parse_schema("launcher() -> ()")
        return cls(
            name, schema, results_may_alias=True, is_launcher=True, names=names, is_class=is_class
        )

    @property
    def returns_context(self) -> bool:
        """Whether the function's last three results are a packed `ctx`."""
        return self.is_class or self.schema.name.endswith("__forward")

    def named(self, args: Sequence[Any]) -> list[tuple[str, Any]]:
        """Pairs a launcher's positional arguments with their names."""
        names = [*(self.names or ()), *(f"args[{i}]" for i in range(len(args)))]
        return list(zip(names, args, strict=False))


class SizeStandIn(list[Any]):
    """Replaces a torch.Size among the arguments, because a real one cannot hold ScalarInputs."""


def _mapped(container: Any, change: Callable[[Any, Any], Any]) -> Any:
    """A copy of `container` with `change(key, item)` in place of each item."""
    if isinstance(container, dict):
        return {key: change(key, item) for key, item in container.items()}
    cls: Any = type(container)
    cls = SizeStandIn if cls is torch.Size else torch.Size if cls is SizeStandIn else cls
    return sequence_of(cls, [change(*pair) for pair in enumerate(container)])


def _address_of(tensor: torch.Tensor) -> int:
    """0 for a tensor that has no memory of its own, which no plan takes."""
    if not _compat.is_plain(tensor) or tensor.is_meta or _compat.is_lazy(tensor):
        return 0
    return int(tensor.untyped_storage().data_ptr() + tensor.storage_offset() * tensor.itemsize)


def _exists(device: torch.device) -> bool:
    """Whether this machine has `device`. A function may be passed one that it never uses."""
    if device.type != "cuda":
        return True
    try:
        torch.cuda.current_device()  # This also succeeds while precompiling for another machine.
    except (AssertionError, RuntimeError):
        return False
    return (device.index or 0) < max(torch.cuda.device_count(), 1)


class Inputs:
    """The tensors and numbers in one call's arguments, at any depth. No tensor is kept alive."""

    def __init__(self, contract: Contract, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.contract = contract
        self.tensors: list[TensorInput] = []
        self.scalars: list[ScalarInput] = []
        # The arguments that a launcher compares by identity, such as modules.
        self.objects: list[WeakHolder] = []
        self.record_classes: list[type] = []
        self.register_count = 0
        # Ordered sets: the devices of the tensors, and the devices that are passed as arguments.
        self._tensor_devices: dict[torch.device, None] = {}
        self._named_devices: dict[torch.device, None] = {}
        self._by_storage: dict[int | None, list[TensorInput]] = {}
        # The call's arguments, with the record of each tensor and number in its place.
        self.args: list[Any] = []
        self.kwargs: dict[str, Any] = {}
        # The leaves of the arguments that the call leaves out. The function uses its own defaults.
        self.omitted: list[Any] = []
        if contract.names is not None:
            self.args = [self._read(None, name, value) for name, value in contract.named(args)]
            self.kwargs = {name: self._read(None, name, value) for name, value in kwargs.items()}
        for position, formal in enumerate(contract.schema.arguments):
            if position < len(args):
                self.args.append(self._read(formal, formal.name, args[position]))
            elif formal.name in kwargs:
                self.kwargs[formal.name] = self._read(formal, formal.name, kwargs[formal.name])
            else:  # The dispatcher drops arguments that equal their defaults.
                self.omitted += leaves(self._read(formal, formal.name, formal.default_value))

    @property
    def device(self) -> torch.device | None:
        """The device on which the op's kernels run, or None if the arguments name no usable one."""
        devices = [*self._tensor_devices, *filter(_exists, self._named_devices)]
        cuda = next((device for device in devices if device.type == "cuda"), None)
        if cuda is None:
            on_cpu = {device.type for device in devices} == {"cpu"}
            return torch.device("cpu") if on_cpu else None
        return torch.device("cuda", torch.cuda.current_device()) if cuda.index is None else cuda

    @property
    def registers(self) -> Registers:
        """The value of each register as the runtime reads it. A float is given as its bits."""
        registers = [0] * self.register_count
        for tensor in self.tensors:
            fields = (*tensor.sizes, *tensor.strides, tensor.offset * tensor.dtype.itemsize)
            registers[tensor.register : tensor.register + len(fields)] = fields
        for scalar in self.scalars:
            value = scalar.value
            registers[scalar.register] = float_to_bits(value) if isinstance(value, float) else value
        return self.with_addresses(registers)

    def with_addresses(self, registers: Sequence[int]) -> Registers:
        addresses = [tensor.address for tensor in self.tensors]
        return Registers(registers, addresses, [tensor.storage_address for tensor in self.tensors])

    def shares_storage(self, tensor: TensorInput) -> bool:
        """Whether another argument has this one's storage, as the plan instruction tells it."""
        alike = (other for other in self.tensors if other.storage_address == tensor.storage_address)
        return tensor.storage_address != 0 and any(other is not tensor for other in alike)

    def _read(self, formal: torch.Argument | None, name: str, value: Any) -> Any:
        """Records the tensors and numbers in `value`, and returns `value` with their records."""
        if isinstance(value, list | tuple | dict):
            return _mapped(value, lambda key, item: self._read(formal, f"{name}[{key!r}]", item))
        is_strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
        if is_strided and not value.is_nested:
            writable = formal is None or self.contract.is_launcher or _compat.is_written(formal)
            return self._read_tensor(name, value, writable)
        if type(value) in (int, float) and not (formal and _compat.is_enum(formal)):
            return self._read_scalar(name, value)
        if isinstance(value, torch.device):
            self._named_devices[value] = None
        return self._read_for_launcher(name, value) if formal is None else value

    def _read_scalar(self, name: str, value: int | float, numpy_type: Any = None) -> ScalarInput:
        self.scalars.append(ScalarInput(name, self.register_count, value, numpy_type))
        self.register_count += 1
        return self.scalars[-1]

    def _read_for_launcher(self, name: str, value: Any) -> Any:
        """Reads the kinds of argument that no schema has. See arguments.py."""
        if type(value) in (*NUMPY_FLOATS, *NUMPY_INTS):
            return self._read_scalar(name, value.item(), type(value))
        if (fields := fields_of(value)) is not None:
            read = {key: self._read(None, f"{name}.{key}", item) for key, item in fields.items()}
            self.record_classes.append(type(value))
            return RecordInput(type(value), read)
        if is_object(value):
            self.objects.append(WeakHolder(value))
            return self.objects[-1]
        return value

    def _read_tensor(self, name: str, tensor: torch.Tensor, writable: bool) -> TensorInput:
        record = TensorInput(
            name=name,
            slot=len(self.tensors),
            register=self.register_count,
            identity=id(tensor),
            base=_compat.base_id(tensor),
            storage=_compat.storage_id(tensor),
            writable=writable,
            dtype=tensor.dtype,
            device=tensor.device,
            sizes=tuple(tensor.shape),
            strides=tensor.stride(),
            offset=int(tensor.storage_offset()),
            requires_grad=tensor.requires_grad,
            is_inference=tensor.is_inference(),
            is_cast_once=is_cast_once(tensor),
            address=_address_of(tensor),
        )
        self.tensors.append(record)
        self._by_storage.setdefault(record.storage, []).append(record)
        self._tensor_devices[record.device] = None
        self.register_count += 2 * tensor.dim() + 1
        return record

    def rebuild(
        self, replace: Callable[[TensorInput | ScalarInput], Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The call's args and kwargs, with each tensor and number replaced."""

        def visit(value: Any) -> Any:
            if isinstance(value, list | tuple | dict):
                return _mapped(value, lambda _, item: visit(item))
            if isinstance(value, RecordInput):
                return record_with(value.cls, visit(value.fields))
            if isinstance(value, WeakHolder):
                return value()
            return replace(value) if isinstance(value, TensorInput | ScalarInput) else value

        return visit(self.args), visit(self.kwargs)

    def read_only_names(self, storage: int | None) -> list[str]:
        """The names of the arguments that use `storage`, or none if any of them is writable."""
        users = self._by_storage.get(storage, [])
        return [] if any(tensor.writable for tensor in users) else [t.name for t in users]


class SchemaViolation(TffRuntimeError):
    """A host function writes or returns memory in a way that its schema does not declare."""


class PendingWrite(SchemaViolation):
    """An undeclared write that was stopped before it happened.

    `arguments` names what would have been written. It is empty if a plan stopped the write.
    """

    def __init__(self, text: str, op_name: str = "", arguments: Sequence[str] = ()) -> None:
        super().__init__(text)
        self.op_name = op_name
        self.arguments = arguments


def by_name(schema: torch.FunctionSchema, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Maps each parameter of `schema` to its value in a call, or else to its default."""
    return {
        formal.name: args[i] if i < len(args) else kwargs.get(formal.name, formal.default_value)
        for i, formal in enumerate(schema.arguments)
    }


def undeclared_write_text(op_name: str, writer: str, argument: str) -> str:
    formal = argument.partition("[")[0]
    return (
        f"{op_name}: {writer} writes to argument '{argument}', which is not in mutates_args. "
        f"Add '{formal}' to mutates_args, or write to a clone of it."
    )
