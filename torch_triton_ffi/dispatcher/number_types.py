"""Makes `isinstance(n, int)` true of a SymInt while a host function runs as an op's fake.

torch.compile runs the fake implementation on its own SymInts, which are not instances of `int`. So
for that time, the modules of the user's functions get globals that shadow `isinstance` and `type`.
A trace needs no such shadows, because it has numbers of its own: see trace/type_tests.py.
"""

import builtins
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._patches import in_python
from ..user_code.comparisons import compares_number_types
from ..user_code.reach import user_functions

_PLAIN_OF = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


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
    """The shadow of `type`. Calling it on a SymInt gives `int`."""


@contextlib.contextmanager
def plain_isinstance(fn: Callable[..., Any]) -> Iterator[None]:
    """Shadows `isinstance` in the modules that `fn` reaches, and `type` too if that could matter.

    On other threads, the shadows give the same answers as the builtins.
    """
    namespaces = {id(each.__globals__): each.__globals__ for each in user_functions(fn)}
    shadows_type = compares_number_types(fn)
    with contextlib.ExitStack() as shadows:
        for namespace in namespaces.values():
            shadows.enter_context(in_python.global_isinstance.applied(namespace, _isinstance))
            if shadows_type:
                shadows.enter_context(in_python.global_type.applied(namespace, _Type))
        previous, _state.is_shadowing = _state.is_shadowing, True
        try:
            yield
        finally:
            _state.is_shadowing = previous
