"""The one traversal of the objects that a user's function refers to, directly or indirectly."""

import collections
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

Entry = TypeVar("Entry")


class Walk(Generic[Entry]):
    """A work list that grows while it is iterated. The loop's body decides what to follow:

        walk = Walk([function])
        for item in walk:
            if walk.is_first_visit(item):
                walk.add(parts_of(item))

    An entry is usually the object itself, but may also carry a label.

    Objects are passed from function to function, so bytecode does not show which object a call such
    as `config.block_size()` is made on. Following every member of every object would reach most of
    the program. `add_when_named` therefore holds a member back until the loop's body has put its
    name in `names`, which it does for the names in each function that it finds.
    """

    def __init__(
        self, roots: Iterable[Entry], names: Iterable[str] = (), *, breadth_first: bool = False
    ) -> None:
        self.names = set(names)
        self._pending = collections.deque(roots)
        self._take = self._pending.popleft if breadth_first else self._pending.pop
        self._held_back: list[tuple[str, Entry]] = []
        # The objects are kept alive, so that no temporary object can reuse the id of another.
        self._visited: dict[int, object] = {}

    def __iter__(self) -> Iterator[Entry]:
        while self._pending:
            yield self._take()
            if not self._pending:
                self.add(entry for name, entry in self._held_back if name in self.names)
                self._held_back = [pair for pair in self._held_back if pair[0] not in self.names]

    def is_first_visit(self, item: object) -> bool:
        """Marks `item` as visited, and returns whether it was new."""
        is_new = id(item) not in self._visited
        self._visited[id(item)] = item
        return is_new

    def add(self, entries: Iterable[Entry]) -> None:
        self._pending += entries

    def add_when_named(self, members: Iterable[tuple[str, Entry]]) -> None:
        """Takes pairs of a name and an entry. Each entry is visited once its name is in `names`."""
        self._held_back += members
