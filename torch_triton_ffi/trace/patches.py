"""Makes symbolic numbers behave as Python's own during a trace, and refuses what no mode sees.

The patches are process-wide but last only for the trace, and touch only its own symbols. Traces
run one at a time. See Note [Floats stay out of sympy].
"""

import contextlib
import math
import operator
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from unittest import mock

import torch
import triton

from .. import _compat
from .._errors import is_user_file
from ..plan.expr import apply, as_float
from .builder import PlanBuilder
from .host_code import plain_isinstance, tests_identity_of_bools
from .pattern import GETTERS
from .symbols import SYMBOLIC, Symbols, hint_of

_RANDOM = "it draws random numbers, or uses their generator"
_NUMBERS = (int, float, *SYMBOLIC)
_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv", "pow": "fpow"}
_DIVISIONS = ("floordiv", "mod")
_COMPARISONS = {"eq": "feq", "ne": "feq", "lt": "flt", "le": "fle", "gt": "flt", "ge": "fle"}
_UNARY: dict[str, tuple[str, Callable[[float], Any]]] = {
    "neg": ("fneg", operator.neg),
    "abs": ("fabs", abs),
    "floor": ("floor", math.floor),
    "ceil": ("ceil", math.ceil),
    "trunc": ("trunc", math.trunc),
}


def _is_user_frame(depth: int) -> bool:
    """Whether the user's code is `depth` frames above the caller."""
    return is_user_file(sys._getframe(depth + 1).f_code.co_filename)


def _binary(symbols: Symbols, name: str, left: Any, right: Any) -> Any:
    """The result of an operation that involves floats, or NotImplemented for one of integers."""
    if not any(isinstance(value, float | torch.SymFloat) for value in (left, right)):
        if name in _DIVISIONS and right == 0:  # a guard, in case sympy cancels the division
            raise ZeroDivisionError("integer division or modulo by zero")
        if name in _DIVISIONS and right < 0:  # torch's rewrites assume a positive divisor
            expr = apply(name, symbols.lower(left), symbols.lower(right))
            return symbols.define(expr, getattr(operator, name)(hint_of(left), hint_of(right)))
        if name != "truediv" and not (name == "pow" and right < 0):
            return NotImplemented
    compute = getattr(operator, name)
    try:
        hint = compute(hint_of(left), hint_of(right))
    except ArithmeticError:
        hint = None
    if name in _COMPARISONS:
        operands = [as_float(symbols.lower(value)) for value in (left, right)]
        test = apply(_COMPARISONS[name], *(operands[::-1] if name in ("gt", "ge") else operands))
        symbols.require(test if hint != (name == "ne") else apply("not", test))
        return hint
    if name not in _ARITHMETIC or not isinstance(hint, float):
        return compute(symbols.pin(left), symbols.pin(right))
    expr = apply(_ARITHMETIC[name], *(as_float(symbols.lower(value)) for value in (left, right)))
    symbols.evaluated.append(expr)
    return symbols.define(expr, hint)


def _number_methods(symbols: Symbols, cls: type) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Replacement methods. Each may return NotImplemented to have torch's own method run."""

    def binary(name: str, reflected: bool) -> Callable[..., Any]:
        def method(self: Any, other: Any) -> Any:
            if not isinstance(other, _NUMBERS):
                return NotImplemented
            return _binary(symbols, name, *((other, self) if reflected else (self, other)))

        return method

    def unary(op: str, compute: Callable[[Any], Any]) -> Callable[..., Any]:
        def method(self: Any) -> Any:
            expr = apply(op, symbols.lower(self))
            symbols.evaluated.append(expr)
            return symbols.define(expr, compute(hint_of(self)))

        return method

    def note_hash(self: Any) -> Any:
        # It stays unhashable, or it would end up in the user's caches.
        if _is_user_frame(2):
            symbols.note_hashed(self)
        return NotImplemented

    def text(self: Any, spec: str = "") -> Any:
        # Torch prints symbols for its own logs, which must not pin them.
        return format(symbols.pin(self), spec) if _is_user_frame(2) else NotImplemented

    yield from ((name, text) for name in ("__repr__", "__str__", "__format__"))
    if cls is torch.SymBool:
        yield "__eq__", lambda self, other: bool(self) == other
        yield "__ne__", lambda self, other: bool(self) != other
        return
    for name in (*_ARITHMETIC, *_DIVISIONS, *_COMPARISONS):
        yield f"__{name}__", binary(name, reflected=False)
        if name not in _COMPARISONS:
            yield f"__r{name}__", binary(name, reflected=True)
    yield "__round__", lambda self, digits=None: round(symbols.pin(self), digits)
    yield "__divmod__", lambda self, other: (self // other, self % other)
    yield "__rdivmod__", lambda self, other: (other // self, other % self)
    if cls is torch.SymInt:
        yield "__sym_float__", unary("float", float)
        yield "__hash__", note_hash
    else:
        yield "__bool__", lambda self: self != 0.0
        yield from ((f"__{name}__", unary(*how)) for name, how in _UNARY.items())


def _for_own_symbols(symbols: Symbols, ours: Callable[..., Any], theirs: Any) -> Any:
    def method(self: Any, *args: Any) -> Any:
        result = ours(self, *args) if symbols.owns(self) else NotImplemented
        return theirs(self, *args) if result is NotImplemented and theirs else result

    return method


def _deciding(symbols: Symbols, compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`compare`, giving a plain bool and a guard."""

    def method(self: Any, other: Any) -> Any:
        result = compare(self, other)
        return bool(result) if symbols.owns(result) else result

    return method


@contextlib.contextmanager
def tracing_patches(
    builder: PlanBuilder, fn: Callable[..., Any], refuse: Callable[[str], NoReturn]
) -> Iterator[None]:
    symbols, fake_mode = builder.symbols, builder.fake_mode
    plain_power_of_2 = triton.next_power_of_2.fn

    def next_power_of_2(n: Any) -> Any:
        if not (isinstance(n, torch.SymInt) and symbols.owns(n)):
            return plain_power_of_2(n)
        expr = apply("next_power_of_2", symbols.lower(n))
        return symbols.define(expr, plain_power_of_2(hint_of(n)))

    def is_traced_tensor(value: Any) -> bool:
        return type(value) is _compat.FakeTensor and vars(value).get("fake_mode") is fake_mode

    def watch_isinstance(value: Any, classes: Any) -> None:
        if is_traced_tensor(value) and issubclass(torch.nn.Parameter, classes) != issubclass(
            torch.Tensor, classes
        ):
            refuse("it asks whether a tensor is a Parameter")

    def refusing_on_this_thread(original: Callable[..., Any], why: str) -> Callable[..., Any]:
        thread = threading.get_ident()

        def call(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                refuse(why)
            return original(*args, **kwargs)

        return call

    def missing_attribute(self: Any, name: str) -> NoReturn:
        if is_traced_tensor(self) and _is_user_frame(1):
            refuse(f"it looks for the Python attribute '{name}' on a tensor")
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

    set_on_any_fake: Any = _compat.FakeTensor.__setattr__

    def set_attribute(self: Any, name: str, value: Any) -> None:
        if is_traced_tensor(self) and _is_user_frame(1):
            refuse(f"it assigns to a tensor's {name}")
        set_on_any_fake(self, name, value)

    def refusing_users_draws(draw: Callable[..., Any]) -> Callable[..., Any]:
        refusing = refusing_on_this_thread(draw, _RANDOM)

        def call(*args: Any) -> Any:
            depth = 1
            while sys._getframe(depth).f_code.co_filename == random.__file__:
                depth += 1
            return (refusing if _is_user_frame(depth) else draw)(*args)

        return call

    def noting(mode: str, getter: Callable[[], Any]) -> Callable[[], Any]:
        def call() -> Any:
            if _is_user_frame(1):
                builder.note_read(mode)
            return getter()

        return call

    with contextlib.ExitStack() as patches:

        def patch(target: Any, name: str, value: Any) -> None:
            patches.enter_context(mock.patch.object(target, name, value, create=True))

        for cls in SYMBOLIC:
            for name, method in _number_methods(symbols, cls):
                patch(cls, name, _for_own_symbols(symbols, method, getattr(cls, name, None)))
        if tests_identity_of_bools(fn):
            for name in (f"__{comparison}__" for comparison in _COMPARISONS):
                patch(torch.SymInt, name, _deciding(symbols, getattr(torch.SymInt, name)))
        for mode, name in GETTERS.items():
            patch(torch, name, noting(mode, getattr(torch, name)))
        patch(triton.next_power_of_2, "fn", next_power_of_2)
        patch(_compat.FakeTensor, "__getattr__", missing_attribute)
        patch(_compat.FakeTensor, "__setattr__", set_attribute)
        for name in ("random", "getrandbits"):
            patch(random.Random, name, refusing_users_draws(getattr(random.Random, name)))
        for points, why in (
            (
                _compat.cuda_synchronisation_points(),
                "it uses CUDA streams, events or synchronisation",
            ),
            (_compat.random_state_points(), _RANDOM),
            ([_compat.compiled_launch_point()], "it launches a compiled kernel directly"),
        ):
            for target, name in points:
                patch(target, name, refusing_on_this_thread(getattr(target, name), why))
        with plain_isinstance(fn, watch_isinstance):
            yield
