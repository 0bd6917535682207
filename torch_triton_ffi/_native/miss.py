"""The record that C++ hands to Python when no plan has run a call.

It mirrors `Miss` in csrc/include/tff/framework.h, and csrc/torch/python/miss.cc builds it.
"""

import enum
from collections.abc import Iterable
from typing import NamedTuple

NO_ENTRY = -1


class MissKind(enum.Enum):
    """Why no plan ran. C++ picks a member by its position."""

    # No cache entry has the call's key and guards that hold.
    NO_ENTRY_MATCHES = enum.auto()
    # The call's cache entry says to run the host function as Python.
    FALLBACK = enum.auto()
    # The call has a plan, but the caller only wanted to know which.
    LOOKED_UP = enum.auto()
    # No plan could take these arguments, or a mode or a launch hook has to see the call.
    UNSUPPORTED = enum.auto()
    # A plan started and then raised.
    FAILED = enum.auto()
    # The call has not been through the plan runner, as when the native build has failed.
    NOT_TRIED = enum.auto()
    # No plan was tried, because `tff.disabled` or TFF_CHECK=1 has Python serve every call.
    DIVERTED = enum.auto()


class Registers(tuple[int, ...]):
    """A call's registers, with the address of each tensor argument and of its storage beside them.

    The addresses take no part in comparisons, because few plans read them.
    """

    addresses: tuple[int, ...]
    storages: tuple[int, ...]

    def __new__(
        cls, values: Iterable[int], addresses: Iterable[int], storages: Iterable[int]
    ) -> "Registers":
        registers = super().__new__(cls, values)
        registers.addresses, registers.storages = tuple(addresses), tuple(storages)
        return registers


class Miss(NamedTuple):
    """Why no plan ran a call, with what Python needs in order to file a new entry for it."""

    kind: MissKind
    # The reason in words, or the message of a failure. For NO_ENTRY_MATCHES it says how the call
    # differs from the closest precompiled plan, and is empty if the function has none.
    text: str = ""
    # The cache entry that a FALLBACK or a LOOKED_UP call selected.
    entry_id: int = NO_ENTRY
    # What a new entry for this call must be filed under. A FALLBACK has no key or registers. See
    # csrc/runtime/plan/call_key.cc.
    key: tuple[int, ...] = ()
    # The sizes, strides, offsets and numbers of the call, which an entry's expressions read.
    registers: tuple[int, ...] = ()
    # The TVM-FFI error kind of a failure, such as "ValueError".
    error_kind: str = ""
