"""Wraps a TVM-FFI function so that it can be called, traced or made an op like a Python one."""

import collections
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat, _native
from .._errors import TffTypeError
from .._fork import ForkSafeLock
from ..kernel import hooks
from ..kernel.arguments import tensors_in
from ..kernel.counters import Counters
from ..kernel.intercept import call_foreign
from .arrays import ReadOnlyView, as_plain_tensors, call_with_tensors, has_arrays

# `load(on_compile)` returns the TVM-FFI function, and calls `on_compile()` if it had to compile.
Loader = Callable[[Callable[[], None]], Any]


class NativeFunction:
    """A TVM-FFI function that takes torch tensors, and is loaded on first use.

    `stub` is a Python function that supplies the signature and the docstring, and is never called.
    Once the function is loaded, a plain call goes straight to csrc/torch/python/function_entry.cc.
    A call with keywords or other libraries' arrays, or one during a trace, passes through
    `_in_python`.
    """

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
        self.counters = Counters()
        self._count_calls: Callable[[], int] = lambda: 0
        hooks.caches.add(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Once any instance has been called, C++ routes calls to `_entry`. Only Dynamo comes here.
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._in_python)(*args, **kwargs)
        return self._entry(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<tff native function {self.__name__}>"

    def __reduce__(self) -> str:
        """Pickles by name, as a Python function does."""
        return str(getattr(self, "__qualname__", self.__name__))

    def counts(self) -> collections.Counter[str]:
        return self.counters.read({"native_calls": self._count_calls()})

    def forget_plans(self) -> None:
        """Does nothing, because a native function has no plans."""

    def reset(self) -> None:
        self.counters.restart({"native_calls": self._count_calls()})

    def loaded(self) -> Any:
        with self._lock:
            if self._loaded is None:
                self._loaded = self._load(self.counters)
            return self._loaded

    @functools.cached_property
    def _counted(self) -> Any:
        function, self._count_calls, _ = _native.torch.load_on_first_use(self.loaded)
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
        """The entry that never comes back to Python. Making it also sets up the fast `_entry`."""
        self.loaded()
        with self._lock:
            if all(p.kind is not p.VAR_POSITIONAL for p in self._parameters):
                self._entry = self._make_entry(self._in_python)
            _native.bridge().route_calls_to_entry(NativeFunction)
            return self._make_entry(None)

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Puts keywords and defaults in order, because a TVM-FFI function takes only positionals.

        Positional arguments that do not fit the stub are passed on, for the function itself to
        check.
        """
        try:
            if self.__signature__ is None:
                raise TffTypeError("it has no stub to name its parameters")
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            if not kwargs:
                return args
            raise TffTypeError(f"{self.__name__}: {error}. Pass its arguments in order.") from None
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
            # We cannot tell what the C++ writes or how far it reads, so it gets only ordinary
            # tensors.
            if isinstance(tensor, ReadOnlyView) or not getattr(tensor, "is_whole", True):
                raise TffTypeError(
                    f"{self.__name__}: expected writable arrays that torch could hold, but got a "
                    "read-only one, a bare pointer or negative strides. Pass a copy."
                )
        return self._unwatched_entry(*as_plain_tensors(args))
