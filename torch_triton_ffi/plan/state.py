"""The Python state that a cache entry depends on, such as globals and attributes.

A trace records each place that the host function reads: see trace/state_watch.py. The entry serves
a call only while those places keep their values, which csrc/torch/python/state_guard.cc checks.
"""

import enum
import types
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from .. import _native
from .._errors import Line, Reason
from .expr import Expr


class Kind(enum.IntEnum):
    """How a place is read from its holder. PlaceKind in state_guard.cc mirrors this."""

    # The key is one of a dict's. Globals and most attributes of objects are items of dicts.
    ITEM = 0
    # The key is a name, which is looked up in a class and its bases.
    CLASS_ATTRIBUTE = 1
    # The key is a slot's descriptor, or the name of a pointer inside an object, such as "__code__".
    FIELD = 2
    # The key is `(function, *arguments)`, and the value is `function(holder, *arguments)`. For the
    # first of these two kinds, the holder is a dict whose items decide that value.
    CALL_ON_DICT = 3
    CALL = 4
    # The holder is a tensor. The value is its dtype, device, layout and autograd flags, as bytes.
    TENSOR_METADATA = 5


class WeakHolder(weakref.ref[Any]):
    """Refers to an object that is part of a call's key. Its entries are dropped when it dies."""


@dataclass(frozen=True, eq=False)
class Place:
    """Where Python keeps one value."""

    kind: Kind
    # The holder, or a WeakHolder of it.
    reference: Any
    key: Hashable

    @property
    def holder(self) -> Any:
        return self.reference() if type(self.reference) is WeakHolder else self.reference

    @property
    def identity(self) -> Hashable:
        return self.kind, id(self.holder), self.key

    def fetch(self) -> Any:
        """The value that is there now, or the bridge's ABSENT."""
        return _native.bridge().fetch(self.kind, self.holder, self.key)

    def has(self, value: Any) -> bool:
        """Whether the place holds `value` itself, or an equal number, string or tuple."""
        return _native.bridge().is_same_value(self.fetch(), value)


@dataclass(frozen=True, eq=False)
class Read:
    """A place that a host function has read, and what it found there."""

    place: Place
    value: Any
    # The place's name in messages, such as `SCALE` or `Config.block`, and the line that reads it.
    name: str
    line: Line | None
    # A variable is a number that the plan fetches on every call, so only its type is guarded.
    is_variable: bool = False
    # Whether the function also assigns to the place, and then puts the old value back.
    is_written: bool = False

    def reason(self, text: str) -> Reason:
        """A reason at this read's line. `{}` in `text` stands for the place's name."""
        is_prose = self.name.startswith(("a ", "an ", "the ", "torch's "))
        return Reason.on_line(text.format(self.name if is_prose else f"`{self.name}`"), self.line)

    def by_value(self) -> list["Read"]:
        """Reads that accept an equal copy of this one's object, as long as that stays as it is."""
        place, value = self.place, snapshot(self.value)
        copy = Place(Kind.CALL, place.reference, (_snapshot_at, place.kind, place.key))
        original = Place(Kind.CALL, self.value, (snapshot,))
        return [Read(each, value, self.name, self.line) for each in (copy, original)]

    def as_expr(self) -> Expr:
        """The expression for a variable. It refers to this object by its id."""
        return Expr("variable", type(self.value), value=id(self), name=self.name)


def snapshot(value: Any, depth: int = 4) -> Any:
    """A container, a namespace or a dataclass as nested tuples, which compare by value."""
    cls = type(value)
    is_record = cls is types.SimpleNamespace or hasattr(cls, "__dataclass_fields__")
    if depth and cls in (list, tuple, set):
        return cls, *(snapshot(item, depth - 1) for item in value)
    if depth and (cls is dict or (is_record and not hasattr(cls, "__slots__"))):
        items = (value if cls is dict else vars(value)).items()
        return cls, *((key, snapshot(item, depth - 1)) for key, item in items)
    return value


def _snapshot_at(holder: Any, kind: Kind, key: Hashable) -> Any:
    return snapshot(Place(kind, holder, key).fetch())


class StateGuard:
    """Checks the reads of one cache entry. C++ borrows this object's values, so it must outlive
    every plan that was given `native_check`.
    """

    def __init__(self, reads: Sequence[Read]) -> None:
        self._reads = reads
        self._positions = {id(read): position for position, read in enumerate(reads)}
        self._latest_values = [read.value for read in reads]
        fields = [
            (r.place.kind, r.place.holder, r.place.key, r.value, r.is_variable) for r in reads
        ]
        self.native_check, self._changed_positions, self._address_at = _native.bridge().state_guard(
            fields, self._latest_values
        )
        self.changed_reads()

    def changed_reads(self) -> list[Read]:
        """The reads whose places have other values now. This also updates the variables."""
        return [self._reads[position] for position in self._changed_positions()]

    def read_of(self, variable: Expr) -> Read:
        return self._reads[self._positions[int(variable.value)]]

    def latest_value_of(self, variable: Expr) -> Any:
        return self._latest_values[self._positions[int(variable.value)]]

    def address_of(self, variable: Expr) -> int:
        """Where C++ keeps the variable's latest value."""
        return self._address_at(self._positions[int(variable.value)])
