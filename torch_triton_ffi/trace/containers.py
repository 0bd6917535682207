"""Notices when a launcher uses a list, a dict or a dataclass in a way that a plan could not repeat.

A plan gets the items of a call's containers, and never the containers themselves. So it can
neither change one nor return one.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from .arguments import fields_of, walk_arguments
from .current import refuse_tracing


def containers_in(value: Any) -> list[Any]:
    return [item for item in walk_arguments(value) if isinstance(item, list | dict)]


def identities(value: Any) -> list[tuple[int, Any]]:
    """A snapshot of `value`. Two are equal if nothing in it was added, removed or replaced.

    The ids decide a comparison. Each item is kept with its id only so that the id is not reused.
    """
    return [(id(item), item) for item in walk_arguments(value)]


@contextlib.contextmanager
def left_alone(arguments: tuple[Any, ...]) -> Iterator[list[Any]]:
    """Ends the trace if the block changes or returns a container in `arguments`.

    The block reports what it returns by adding that to the list that it is given.
    """
    before, results = identities(arguments), list[Any]()
    yield results
    if identities(arguments) != before:
        refuse_tracing("it changes a list or dict that it is given, or a dataclass; change a copy")
    if not _mutable_ids(arguments).isdisjoint(_mutable_ids(results)):
        refuse_tracing("it returns a list or dict that it is given, or a dataclass; return a copy")


def _mutable_ids(value: Any) -> set[int]:
    return {
        id(item)
        for item in walk_arguments(value)
        if isinstance(item, list | dict) or (type(item) is not slice and fields_of(item))
    }
