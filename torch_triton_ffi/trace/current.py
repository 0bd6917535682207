"""What a host function of our own may ask of the trace that it runs in, if there is one."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NoReturn, Protocol

import torch

from .. import _compat
from ..kernel.arguments import bits_to_float, float_to_bits


class Trace(Protocol):
    def refuse(self, text: str) -> NoReturn: ...

    def guarded(self) -> contextlib.AbstractContextManager[None]: ...

    def note(self, error: Exception) -> None: ...

    def reinterpret(self, value: Any, hint: int | float) -> Any: ...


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


def refuse_tracing(why: str) -> None:
    if _state.tracer:
        _state.tracer.refuse(why)


def refuse_on_return(refusal: Exception) -> None:
    """Fails the trace without interrupting the function."""
    if _state.tracer:
        _state.tracer.note(refusal)


def guarded() -> contextlib.AbstractContextManager[None]:
    """An error in this block fails the trace, even if the host function catches it."""
    return _state.tracer.guarded() if _state.tracer else contextlib.nullcontext()


def bits_of(value: float | torch.SymFloat) -> Any:
    if _state.tracer and isinstance(value, torch.SymFloat):
        return _state.tracer.reinterpret(value, float_to_bits(_compat.hint_of(value)))
    return float_to_bits(float(value))


def float_of(bits: int | torch.SymInt) -> Any:
    if _state.tracer and isinstance(bits, torch.SymInt):
        return _state.tracer.reinterpret(bits, bits_to_float(_compat.hint_of(bits)))
    return bits_to_float(int(bits))
