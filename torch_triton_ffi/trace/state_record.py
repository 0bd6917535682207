"""Collects the places that one trace reads and writes, and decides which of them need a guard.

A place needs no guard in these cases:

- Its holder was made during the call, as a local list is.
- The function assigns to it before reading it. An attribute of a module, or of an object among the
  arguments, still needs one, because that object's other methods expect the assignment.
- The function only adds to it, as to a counter of calls or a log.

If the function reads a place and leaves another value there, no plan is right, because a plan does
not repeat Python's side effects.
"""

import collections
import operator
import sys
import types
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _compat, _native
from .._errors import Line, Untraceable
from ..kernel.arguments import is_number
from ..plan.state import Kind, Place, Read, WeakHolder
from .symbols import Traced


@dataclass(eq=False)
class Access:
    """What one trace has done with one place."""

    # The value before the function first touched the place.
    value: Any
    name: str
    line: Line | None
    # The number of reads that depend on the exact value.
    uses: int = 0
    is_written: bool = False
    # Whether the first access was an assignment, so that later reads get the function's own value.
    is_own: bool = False
    # Whether two reads have found different values, although we saw no assignment between them.
    is_unsteady: bool = False
    variable: Read | None = None

    def as_read(self, place: Place, is_variable: bool = False) -> Read:
        return Read(place, self.value, self.name, self.line, is_variable, self.is_written)


@dataclass(eq=False)
class _Holder:
    """An object with the accesses to its places. Only `value` refers to that object."""

    value: Any
    accesses: dict[tuple[Kind, Hashable], Access] = field(default_factory=dict)
    # For a container that a method such as `append` has changed, the accesses to what it held.
    earlier_contents: list[Access] | None = None
    was_read_after_change: bool = False
    # Whether we saw the call make the object. A cycle may keep such an object alive for a while.
    is_new: bool = False

    def reference_count(self) -> int:
        return sys.getrefcount(self.value)


_UNSHARED = _Holder(object()).reference_count()


class StateRecord:
    """The accesses of one trace. Set `line` to the user's file and line before each access."""

    def __init__(self) -> None:
        self.line: Line | None = None
        # Whether the running code is another op's fake, whose real call is a step of the plan.
        self.is_in_fake = False
        self._holders: dict[int, _Holder] = {}
        self._written_by_caller: set[Hashable] = set()
        self._inherited: dict[Read, None] = {}
        # The name under which each object was last found, by its id. It is only for messages.
        self.names: dict[int, str] = {}
        # Tensors that need no guarded place, because what holds them cannot change or is guarded.
        self.fixed_tensors: list[Any] = []
        # The first place in which the function has left one of the trace's own tensors.
        self.leak: Read | None = None

    def name_of(self, value: Any) -> str | None:
        return self.names.get(id(value))

    def _holder(self, value: Any) -> _Holder:
        if id(value) not in self._holders:
            self._holders[id(value)] = _Holder(value)
        return self._holders[id(value)]

    def _access(self, place: Place, name: str) -> Access:
        accesses = self._holder(place.holder).accesses
        if (place.kind, place.key) not in accesses:
            accesses[place.kind, place.key] = Access(place.fetch(), name, self.line)
        return accesses[place.kind, place.key]

    def read(self, place: Place, name: str) -> Access | None:
        """Records a read. The result is None if the function has changed the value itself."""
        holder = self._holder(place.holder)
        if self.is_in_fake:
            self._check_not_set_by_caller(place, name)
        if holder.earlier_contents is not None:
            if not holder.was_read_after_change:
                holder.was_read_after_change = True
                for access in holder.earlier_contents:
                    access.uses += 1
            return None
        is_repeated = (place.kind, place.key) in holder.accesses
        access = self._access(place, name)
        if access.is_own:
            return None
        access.uses += 1
        if access.is_written:
            return None
        if is_repeated:
            self.check_again(place, access)
        return access

    def check_again(self, place: Place, access: Access) -> None:
        """Notices if another thread has changed a place while the function was reading it."""
        access.is_unsteady |= access.variable is None and not place.has(access.value)

    def read_written_items(self, container: Any) -> None:
        """Records that a read of a whole container has also read the items that were assigned."""
        for access in self._holder(container).accesses.values():
            access.uses += access.is_written and not access.is_own

    def write(self, place: Place, name: str) -> Access:
        """Records an assignment that is about to happen."""
        is_first = (place.kind, place.key) not in self._holder(place.holder).accesses
        access = self._access(place, name)
        access.is_own |= is_first
        access.is_written = True
        if not self.is_in_fake:
            self._written_by_caller.add(place.identity)
        return access

    def mutate(self, container: Any, places: Iterator[tuple[Place, str]]) -> None:
        """Records that a container is about to change. `places` yields those of its contents."""
        holder = self._holder(container)
        if not self.is_in_fake:
            self._written_by_caller.add(id(container))
        if holder.earlier_contents is None:
            holder.earlier_contents = [self._access(*pair) for pair in places]
            for access in holder.accesses.values():
                access.is_written = True

    def note_new(self, value: Any) -> None:
        self._holder(value).is_new = True

    def has_written(self, place: Place) -> bool:
        holder = self._holders.get(id(place.holder))
        if holder is None:
            return False
        access = holder.accesses.get((place.kind, place.key))
        return holder.earlier_contents is not None or (access is not None and access.is_written)

    def inherit(self, reads: tuple[Read, ...]) -> None:
        """Adds the reads of an op whose plan is being inlined."""
        for read in reads:
            self._check_not_set_by_caller(read.place, read.name)
        self._inherited |= dict.fromkeys(reads)

    def _check_not_set_by_caller(self, place: Place, name: str) -> None:
        """A plan would not make that assignment, so the op that it calls would miss it."""
        if not self._written_by_caller.isdisjoint((place.identity, id(place.holder))):
            raise Untraceable(
                f"it sets `{name}`, which an op that it calls reads; pass the value as an argument"
            )

    def finish(
        self, by_value: Collection[Hashable], objects: Collection[WeakHolder]
    ) -> tuple[tuple[Read, ...], Read | None]:
        """Call this once the function's results have been dropped.

        Returns the reads to guard, and the first place that changed during the call, if any did.
        `by_value` has the places whose objects are known to be replaced by equal ones. `objects`
        are the arguments that no guard may keep alive.
        """
        self._drop_temporaries()
        weak = {id(reference()): reference for reference in objects}
        attributes = {id(vars(reference())) for reference in objects}
        reads = list(self._inherited)
        changed = [read for read in reads if self.has_written(read.place)]
        for holder in self._holders.values():
            for (kind, key), access in holder.accesses.items():
                place = Place(kind, weak.get(id(holder.value), holder.value), key)
                # A traced number that was stored counts as a change, since it varies by call.
                is_changed = access.is_written and not place.has(access.value)
                if access.is_written and not holder.is_new:
                    self._take_back_fakes(place, access)
                if access.is_written:
                    _untrace(place)
                if access.variable:
                    reads.append(access.variable)
                    # A variable has other values on other calls, so any assignment may change it.
                    if access.is_written:
                        changed.append(access.variable)
                is_attribute = id(holder.value) in attributes or _compat.is_dict_of_module(
                    holder.value
                )
                if access.uses <= 0 and not (access.is_own and is_attribute and not holder.is_new):
                    continue
                read = access.as_read(place)
                if is_changed:
                    # A memo may get a key that exists only in a trace, such as a fake's class.
                    if not (holder.is_new or access.value is _native.bridge().ABSENT):
                        changed.append(read)
                elif not access.is_unsteady:
                    reads += _guards_for(read, by_value)
                elif not holder.is_new:
                    changed.append(read)
                    reads += _guards_for(read, by_value)
            if holder.earlier_contents is not None:
                _without_traced_numbers(holder.value)
        self._holders.clear()
        return tuple(dict.fromkeys(reads)), next(iter(changed), None)

    def _take_back_fakes(self, place: Place, access: Access) -> None:
        """Undoes an assignment or an `append` of a fake, which restores the real run's tensor."""
        if not _holds_fakes(place.fetch()) or _holds_fakes(access.value):
            return
        self.leak = self.leak or access.as_read(place)
        if place.key == (tuple,) and isinstance(place.holder, list | set | collections.deque):
            refill = place.holder.update if isinstance(place.holder, set) else place.holder.extend
            place.holder.clear()
            refill(access.value)
        else:
            _store(place, access.value)

    def _drop_temporaries(self) -> None:
        """Forgets the objects that only this record keeps alive, since the call has made those."""
        count = None
        while count != (count := len(self._holders)):
            for key in list(self._holders):
                if self._holders[key].reference_count() == _UNSHARED:
                    del self._holders[key]


def variable_for(place: Place, access: Access) -> Read:
    """Turns the latest use of `access` from one of its exact value into one of a variable."""
    access.uses -= 1
    access.variable = access.variable or access.as_read(place, is_variable=True)
    return access.variable


def _guards_for(read: Read, by_value: Collection[Hashable]) -> list[Read]:
    is_by_value = read.place.identity in by_value and not is_number(read.value)
    return read.by_value() if is_by_value else [read]


def _untrace(place: Place) -> None:
    """Puts plain numbers in place of the traced ones that the function has stored."""
    value = place.fetch()
    if (plain := _without_traced_numbers(value)) is not value:
        _store(place, plain)


def _store(place: Place, value: Any) -> None:
    if place.kind is Kind.ITEM and value is _native.bridge().ABSENT:
        del place.holder[place.key]
    elif place.kind is Kind.ITEM:
        dict.__setitem__(place.holder, place.key, value)
    elif type(place.holder) is types.CellType:
        place.holder.cell_contents = value
    elif type(place.key) is types.MemberDescriptorType:
        place.key.__set__(place.holder, value)
    elif place.kind is Kind.CLASS_ATTRIBUTE:
        setattr(place.holder, str(place.key), value)
    elif type(place.holder) is list:
        match place.key:
            case (operator.getitem, int(index)):
                place.holder[index] = value


def _holds_fakes(value: Any, depth: int = 3) -> bool:
    if depth and type(value) in (tuple, list, dict):
        items = value.values() if type(value) is dict else value
        return any(_holds_fakes(item, depth - 1) for item in items)
    return issubclass(type(value), _compat.FakeTensor)


def _without_traced_numbers(value: Any, depth: int = 3) -> Any:
    """`value` with plain numbers, to `depth` containers. Lists and dicts are changed in place."""
    if issubclass(type(value), Traced):
        return value.traced_value
    if type(value) is torch.Size and any(issubclass(type(size), Traced) for size in value):
        return torch.Size(map(_without_traced_numbers, value))
    if depth == 0 or type(value) not in (tuple, list, dict):
        return value
    items = list(value.items() if type(value) is dict else enumerate(value))
    for key, item in items:
        if (plain := _without_traced_numbers(item, depth - 1)) is item:
            continue
        if type(value) is tuple:
            value = (*value[:key], plain, *value[key + 1 :])
        else:
            value[key] = plain
    return value
