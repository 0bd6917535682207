"""Makes `isinstance` in a host function treat symbolic numbers as the numbers they stand for."""

import builtins
import collections
import contextlib
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._errors import is_user_file

Watcher = Callable[[Any, Any], None]

_PLAIN_OF = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
_lock = threading.Lock()
# How many threads need each namespace patched, by its id.
_users: collections.Counter[int] = collections.Counter()


class _State(threading.local):
    watcher: Watcher | None = None


_state = _State()


def _isinstance(value: Any, classes: Any) -> bool:
    if _state.watcher is not None:
        _state.watcher(value, classes)
        value = _PLAIN_OF.get(type(value), value)
    return builtins.isinstance(value, classes)


@contextlib.contextmanager
def plain_isinstance(
    fn: Callable[..., Any], watcher: Watcher = lambda value, classes: None
) -> Iterator[None]:
    """Shadows the builtin in the modules that `fn` reaches. `watcher` sees this thread's checks."""
    with _lock:
        namespaces = [
            namespace
            for namespace in _user_namespaces(fn)
            if namespace.setdefault("isinstance", _isinstance) is _isinstance
        ]
        _users.update(map(id, namespaces))
    previous, _state.watcher = _state.watcher, watcher
    try:
        yield
    finally:
        _state.watcher = previous
        with _lock:
            for namespace in namespaces:
                _users[id(namespace)] -= 1
                if _users[id(namespace)] == 0:
                    del _users[id(namespace)], namespace["isinstance"]


def _user_namespaces(fn: Callable[..., Any]) -> list[dict[str, Any]]:
    """The globals of `fn`, and of the user's functions that it names, directly or not."""
    found: dict[int, dict[str, Any]] = {}
    seen: set[int] = set()
    pending: list[Any] = [fn]
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, types.FunctionType):
            for cell in item.__closure__ or ():
                with contextlib.suppress(ValueError):  # not assigned yet
                    pending.append(cell.cell_contents)
            if is_user_file(item.__code__.co_filename):
                found[id(item.__globals__)] = item.__globals__
                pending += _named_by(item.__code__, item.__globals__)
    return list(found.values())


def _named_by(code: types.CodeType, namespace: dict[str, Any]) -> list[Any]:
    named = [namespace[name] for name in code.co_names if name in namespace]
    for holder in [item for item in named if isinstance(item, types.ModuleType | type)]:
        members = (vars(holder).get(name) for name in code.co_names)
        named += [getattr(member, "__func__", member) for member in members]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            named += _named_by(inner, namespace)
    return named
