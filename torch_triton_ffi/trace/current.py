"""Access to the trace that is running on this thread, for code that has no reference to it.

Every function here also works outside a trace. To "refuse" is to end the trace without a plan, so
that calls like this one run as Python.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol

import torch

from .. import _compat
from ..kernel.arguments import bits_to_float, float_to_bits


class Trace(Protocol):
    """The part of `Tracer` that this file uses. Importing the class itself would make a circle."""

    def refuse(self, text: str) -> NoReturn: ...

    def guarded(self) -> contextlib.AbstractContextManager[None]: ...

    def note(self, error: Exception) -> None: ...

    def reads_attribute(self, owner: Any, name: str) -> None: ...

    def reads_contents(self, container: Any) -> None: ...

    def reinterpret(self, value: Any, hint: int | float) -> Any: ...

    def apply_function(self, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


class _State(threading.local):
    tracer: Trace | None = None


_state = _State()


@contextlib.contextmanager
def tracing(tracer: Trace) -> Iterator[None]:
    previous, _state.tracer = _state.tracer, tracer
    try:
        yield
    finally:
        _state.tracer = previous


def is_tracing() -> bool:
    return _state.tracer is not None


def apply_function(cls: type, apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `apply`, which is torch's `cls.apply`, unless a trace records the call on a tape."""
    result = _state.tracer.apply_function(cls, args, kwargs) if _state.tracer else NotImplemented
    return apply(*args, **kwargs) if result is NotImplemented else result


def refuse_tracing(why: str) -> None:
    """Fails the trace at once, by raising Untraceable. `why` is shown to the user."""
    if _state.tracer:
        _state.tracer.refuse(why)


def refuse_on_return(error: Exception) -> None:
    """Fails the trace with `error` once the host function ends, without interrupting it."""
    if _state.tracer:
        _state.tracer.note(error)


def guarded() -> contextlib.AbstractContextManager[None]:
    """An error in this block fails the trace, even if the host function catches it."""
    return _state.tracer.guarded() if _state.tracer else contextlib.nullcontext()


def guarded_attribute(owner: Any, name: str) -> Any:
    """`getattr`, for our own code that reads the user's state, which a trace would not notice."""
    if _state.tracer:
        _state.tracer.reads_attribute(owner, name)
    return getattr(owner, name)


def reads_contents(container: Any) -> None:
    """Guards the items of a dict, list or set that our own code has read."""
    if _state.tracer:
        _state.tracer.reads_contents(container)


def bits_of(value: float | torch.SymFloat) -> Any:
    """The 64 bits of a float as an int. In a trace, the result stays symbolic."""
    if _state.tracer and isinstance(value, torch.SymFloat):
        return _state.tracer.reinterpret(value, float_to_bits(_compat.hint_of(value)))
    return float_to_bits(float(value))


def float_of(bits: int | torch.SymInt) -> Any:
    """The inverse of `bits_of`."""
    if _state.tracer and isinstance(bits, torch.SymInt):
        return _state.tracer.reinterpret(bits, bits_to_float(_compat.hint_of(bits)))
    return bits_to_float(int(bits))
