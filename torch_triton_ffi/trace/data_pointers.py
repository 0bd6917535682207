"""What `tensor.data_ptr()` gives a traced function.

An argument's address is a number that the plan reads on each call, and an outside tensor's is a
guarded constant. A tensor that the plan makes has no address until its step runs, which is after
the guards. So its address serves only for what the allocator decides in advance: see
`FutureAddress`.
"""

import sys
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from .. import _compat
from .._errors import is_called_by_user
from ..plan import expr
from ..plan.state import Kind, Place
from .builder import PlanBuilder, Root
from .current import refuse_tracing
from .numbers import computed, traced
from .symbols import NEEDS_EXACT_ADDRESS, Traced, hint_of

# What torch's allocators guarantee, in bytes.
_ALIGNMENTS = {"cpu": 64, "cuda": 256}


def data_ptr_of(builder: PlanBuilder, fake: torch.Tensor) -> Any:
    builder.note_not_storable("it uses a tensor's data_ptr; pass the tensor itself to the kernel")
    root = builder.root_of(fake)
    if any(size == 0 for size in fake.shape):
        return 0
    in_storage, root_in_storage = (t.storage_offset() * t.itemsize for t in (fake, root.fake))
    if root.is_new:
        return FutureAddress(builder, root, traced(builder.symbols, in_storage))
    offset = traced(builder.symbols, in_storage - root_in_storage)
    if (real := builder.real_of(root.fake)) is not root.fake:
        builder.state.read(Place(Kind.CALL, real, (address_of_real,)), "a tensor's address")
        builder.addresses_taken[address_of_real(real)] = root
        return address_of_real(real) + offset
    builder.pinned_slots.add(root.slot)
    argument = builder.inputs.tensors[root.slot.index]
    start = expr.data_ptr(argument.slot, argument.name)
    return computed(builder.symbols, start, argument.address) + offset


def place_of(builder: PlanBuilder, address: Any) -> tuple[Root, expr.Expr] | None:
    """The root that an address was computed from, and the distance in bytes from its start."""
    symbols = builder.symbols
    if type(address) is FutureAddress:
        root = address.root
        start = traced(symbols, root.fake.storage_offset() * root.fake.itemsize)
        return root, symbols.lower(address.offset - start)
    value = symbols.lower(address)
    if starts := [each for each in expr.operands_first(value) if each.op == "data_ptr"]:
        root = builder.root_of(builder.argument_in(int(starts[0].value)))
        return root, expr.const(0) if value is starts[0] else symbols.apply("sub", value, starts[0])
    earlier = [start for start in builder.addresses_taken if start <= hint_of(address)]
    if not earlier:
        return None
    return builder.addresses_taken[max(earlier)], symbols.lower(address - max(earlier))


def address_of_real(real: torch.Tensor) -> int:
    with _compat.no_torch_function():
        return real.data_ptr()


@dataclass(frozen=True, eq=False)
class FutureAddress:
    """An address in a tensor that a step makes. It can be offset, tested for alignment, compared
    with another address, and passed to a kernel. Any other use ends the trace.
    """

    builder: PlanBuilder
    root: Root
    offset: Any  # In bytes from the start of the storage.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int if is_called_by_user(sys._getframe(1)) else FutureAddress

    def __add__(self, offset: Any) -> "FutureAddress":
        if type(offset) is not int and not isinstance(offset, Traced):
            self._refuse()
        return FutureAddress(self.builder, self.root, self.offset + offset)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        if type(other) is not FutureAddress:
            return self + -other
        return self.offset - other.offset if other.root is self.root else self._refuse()

    def __mod__(self, modulus: Any) -> Any:
        alignment = _ALIGNMENTS[self.root.fake.device.type]
        if type(modulus) is not int or not self.root.is_aligned or alignment % modulus:
            self._refuse()
        return self.offset % modulus

    def __and__(self, mask: Any) -> Any:
        if type(mask) is not int or mask < 0:
            self._refuse()
        return self % (1 << mask.bit_length()) & mask

    def __eq__(self, other: Any) -> Any:
        if type(other) is FutureAddress:
            return other.root is self.root and self.offset == other.offset
        is_argument = isinstance(other, Traced) and expr.uses_address(other.symbols.lower(other))
        is_null = other is None or (type(other) is int and other == 0)
        return False if is_argument or is_null else self._refuse()

    def __ne__(self, other: Any) -> bool:
        return not self == other

    def _refuse(self, *operands: Any) -> NoReturn:
        refuse_tracing(NEEDS_EXACT_ADDRESS)
        raise TypeError(NEEDS_EXACT_ADDRESS)

    __hash__ = __index__ = __int__ = __format__ = _refuse  # type: ignore[assignment]
    __lt__ = __le__ = __gt__ = __ge__ = __floordiv__ = __rshift__ = __rsub__ = _refuse
