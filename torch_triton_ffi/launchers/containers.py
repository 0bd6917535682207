"""A plan sees what a call's lists and dicts hold, and not the containers themselves."""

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


def identities(value: Any) -> list[Any]:
    """Equal for as long as nothing in `value` is added, removed or replaced."""
    return [_Identity(item) for item in _walk(value)]


class _Identity:
    def __init__(self, item: Any) -> None:
        self._item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._item is other._item


@contextlib.contextmanager
def left_alone(arguments: tuple[Any, ...]) -> Iterator[list[Any]]:
    """Refuses a plan if the block changes a container, or puts one in the list of its results."""
    before, results = identities(arguments), list[Any]()
    yield results
    if identities(arguments) != before:
        refuse_tracing("it changes a list or dict that it is given")
    if set(map(id, containers_in(arguments))) & set(map(id, containers_in(results))):
        refuse_tracing("it returns a list or dict that it is given")
