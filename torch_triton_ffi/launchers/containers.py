"""Notices when a launcher uses a list or a dict in a way that a plan could not repeat.

A plan gets the items of a call's containers, and never the containers themselves. So it can
neither change one nor return one.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from ..trace.current import refuse_tracing


def _walk(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    for item in value if isinstance(value, tuple | list) else ():
        yield from _walk(item)


def containers_in(value: Any) -> list[Any]:
    return [item for item in _walk(value) if isinstance(item, list | dict)]


def identities(value: Any) -> list[tuple[int, Any]]:
    """A snapshot of `value`. Two are equal if nothing in it was added, removed or replaced.

    The ids decide a comparison. Each item is kept with its id only so that the id is not reused.
    """
    return [(id(item), item) for item in _walk(value)]


@contextlib.contextmanager
def left_alone(arguments: tuple[Any, ...]) -> Iterator[list[Any]]:
    """Ends the trace if the block changes or returns a container in `arguments`.

    The block reports what it returns by adding that to the list that it is given.
    """
    before, results = identities(arguments), list[Any]()
    yield results
    if identities(arguments) != before:
        refuse_tracing("it changes a list or dict that it is given; change a copy")
    if set(map(id, containers_in(arguments))) & set(map(id, containers_in(results))):
        refuse_tracing("it returns a list or dict that it is given; return a copy")
