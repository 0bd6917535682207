"""A TVM-FFI function that is called, or made an op, as a Python function would be."""

import collections
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat, _native
from .._fork import ForkSafeLock
from ..kernel import hooks
from ..kernel.arguments import tensors_in
from ..kernel.intercept import call_foreign
from .arrays import ReadOnlyView, as_plain_tensors, call_with_tensors, has_arrays

# It gives the function, and calls its argument for each compile.
Loader = Callable[[Callable[[], None]], Any]


class NativeFunction:
    """`stub` gives it its signature. It is loaded on first use."""

    __slots__ = ("__dict__", "__weakref__", "_entry")

    def __init__(self, name: str, stub: Callable[..., Any] | None, load: Loader) -> None:
        if stub:
            functools.update_wrapper(self, stub, updated=())
        self.__name__ = name
        self.__signature__ = signature = inspect.signature(stub) if stub else None
        self._stub = stub
        self._parameters = list(signature.parameters.values()) if signature else []
        self._load = load
        self._lock = ForkSafeLock()
        self._loaded: Any = None
        self._entry: Callable[..., Any] = self._in_python
        self._counts: collections.Counter[str] = collections.Counter()
        self._count_calls: Callable[[], int] = lambda: 0
        hooks.learners.add(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Once one of these has been called, only Dynamo comes here.
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._in_python)(*args, **kwargs)
        return self._entry(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<tff native function {self.__name__}>"

    def __reduce__(self) -> str:
        """By name, as a function is."""
        return str(getattr(self, "__qualname__", self.__name__))

    def counts(self) -> collections.Counter[str]:
        counts = self._counts.copy()
        counts["native_calls"] += self._count_calls()
        return counts

    def forget_plans(self) -> None:
        """It has none."""

    def reset(self) -> None:
        self._counts = collections.Counter(native_calls=-self._count_calls())

    def loaded(self) -> Any:
        with self._lock:
            if self._loaded is None:
                self._loaded = self._load(lambda: self._counts.update(compiles=1))
            return self._loaded

    @functools.cached_property
    def _counted(self) -> Any:
        function, self._count_calls, _ = _native.function("torch.load_on_first_use")(self.loaded)
        return function

    def _make_entry(self, in_python: Callable[..., Any] | None) -> Any:
        parameters = self._parameters
        defaults = [p.default for p in parameters]
        first = max((i + 1 for i, p in enumerate(parameters) if p.default is p.empty), default=0)
        fields = {
            "function": self._counted,
            "name": self.__name__,
            "parameter_count": len(parameters),
            "defaults": tuple(defaults[first:]),
            "in_python": in_python,
        }
        return _native.bridge().Entry("function", fields)

    @functools.cached_property
    def _unwatched_entry(self) -> Any:
        self.loaded()
        with self._lock:
            if all(p.kind is not p.VAR_POSITIONAL for p in self._parameters):
                self._entry = self._make_entry(self._in_python)
            _native.bridge().route_calls_to_entry(NativeFunction)
            return self._make_entry(None)

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """What cannot be bound is left for the function itself to judge, if it has no keyword."""
        try:
            if self.__signature__ is None:
                raise TypeError("it has no stub to name its parameters")
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            if not kwargs:
                return args
            raise TypeError(f"{self.__name__}: {error}. Pass its arguments in order.") from None
        bound.apply_defaults()
        return *bound.args, *bound.kwargs.values()

    @_compat.never_compiled
    def _in_python(self, /, *args: Any, **kwargs: Any) -> Any:
        args = self._positional(args, kwargs)
        if has_arrays(args, {}):
            names = [parameter.name for parameter in self._parameters]
            return call_with_tensors(self.__name__, names, self._in_python, args, {})
        return call_foreign(self, self.__name__, args, self._run)

    def _run(self, *args: Any) -> Any:
        for tensor in tensors_in(args):
            # Nothing tells us what its C++ writes.
            if isinstance(tensor, ReadOnlyView) or not getattr(tensor, "is_whole", True):
                raise TypeError(
                    f"{self.__name__}: expected writable arrays that torch could hold, but got a "
                    "read-only one, a bare pointer or negative strides. Pass a copy."
                )
        return self._unwatched_entry(*as_plain_tensors(args))
