"""Makes `isinstance(n, int)` true of a SymInt while a host function runs as an op's fake.

torch.compile runs the fake implementation on its own SymInts, which are not instances of `int`. So
for that time, the modules of the user's functions get globals that shadow `isinstance` and `type`.
A trace needs no such shadows, because it has numbers of its own: see trace/type_tests.py.
"""

import builtins
import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._fork import ForkSafeLock
from ..user_code.comparisons import compares_number_types
from ..user_code.reach import user_functions

_PLAIN_OF = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
_lock = ForkSafeLock()
# Maps the id of a module's globals and a name to the number of open blocks that need that shadow.
_users: collections.Counter[tuple[int, str]] = collections.Counter()


class _State(threading.local):
    is_shadowing = False


_state = _State()


def _isinstance(value: Any, classes: Any) -> bool:
    if _state.is_shadowing:
        value = _PLAIN_OF.get(type(value), value)
    return builtins.isinstance(value, classes)


class _TypeShadow(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        found = type(*args, **kwargs)
        return type(_PLAIN_OF[found]) if _state.is_shadowing and found in _PLAIN_OF else found

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)


class _Type(type, metaclass=_TypeShadow):
    pass


@contextlib.contextmanager
def plain_isinstance(fn: Callable[..., Any]) -> Iterator[None]:
    """Shadows `isinstance` in the modules that `fn` reaches, and `type` too if that could matter.

    On other threads, the shadows give the same answers as the builtins.
    """
    shadows: dict[str, Any] = {"isinstance": _isinstance}
    if compares_number_types(fn):
        shadows["type"] = _Type
    with _lock:
        places = {
            (id(function.__globals__), name): function.__globals__
            for function in user_functions(fn)
            for name, shadow in shadows.items()
            if function.__globals__.setdefault(name, shadow) is shadow
        }
        _users.update(places.keys())
    previous, _state.is_shadowing = _state.is_shadowing, True
    try:
        yield
    finally:
        _state.is_shadowing = previous
        with _lock:
            for place, namespace in places.items():
                _users[place] -= 1
                if _users[place] == 0:
                    del _users[place], namespace[place[1]]
