"""The object that `tff.launcher` returns."""

import copy
import functools
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, Protocol, overload

import torch

from .. import _compat, _native
from .._errors import Reason, TffTypeError
from .._fork import ForkSafeLock
from .._native.build import BUILD_REMEDY, BuildError
from .._native.miss import Miss, MissKind
from .._signatures import P, R
from ..autograd.cpu_nodes import differentiable_on_cpu, on_cpu
from ..autograd.formula import base_for_subclass, is_function_class, members_of_class
from ..autograd.values import find_named
from ..dispatcher.undefined_ops import watch_undefined_ops
from ..kernel.intercept import current_handler
from ..runtime.late_definitions import warn_if_defined_late
from ..runtime.miss_handler import MissHandler
from ..runtime.options import RunOptions
from ..runtime.routes import Answer, Fallback, MissedCall
from ..trace.arguments import tensor_arguments
from ..trace.current import apply_function
from . import function
from .backward import BackwardMissHandler, ClassBackward, TapeBackward
from .forward import LauncherMissHandler, host_function_of
from .results import Shapes

_lock = ForkSafeLock()
launchers: "weakref.WeakSet[Launcher]" = weakref.WeakSet()


class Launcher(Generic[P, R]):
    """A function, or an autograd.Function's `apply`, whose warm calls run in C++.

    `_entry` is what a call goes to. The first call replaces it by the native entry, which is in
    csrc/torch/python/launcher_entry.cc.
    """

    __slots__ = ("__dict__", "__weakref__", "_entry")

    def __init__(self, fn: Any, options: RunOptions, has_source: bool = True) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._definition = fn
        self._binds = isinstance(fn, types.FunctionType)
        self._name = name = getattr(fn, "__name__", _compat.op_name_of(fn) or type(fn).__name__)
        self._is_class = is_function_class(fn)
        # `tff.accelerate` replaces a class's `apply` by this launcher, so it is looked up now.
        self._call_undecorated: Callable[..., R] = fn.apply if self._is_class else fn
        # Whether a call from outside every host function has gone to the class's own `apply`.
        self._has_used_torchs_apply = False
        self._backward: BackwardMissHandler
        self._entry: Callable[..., R] = self._first_call
        shapes = Shapes()
        if self._is_class:
            self._take_members_of(fn)
        # A class that overrides `apply` is treated as the plain function `cls.apply`.
        if self._is_class and not _compat.has_own_apply(fn):
            self._backward = ClassBackward(name, fn, options, has_source)
            host_function = function.forward_of(name, fn, self._backward.formula, shapes)
        else:
            self._backward = TapeBackward(name, self._call_undecorated, options, has_source)
            host_function = host_function_of(self._call_undecorated, shapes)
        self._handler = LauncherMissHandler(
            name, host_function, shapes, options, has_source, self._backward
        )
        self._backward.has_native_forward = self._handler.cache.has_plans
        if isinstance(self._backward, TapeBackward):
            self._backward.forget_forward_plans = self._handler.forget_plans
        launchers.add(self)

    def _take_members_of(self, cls: type) -> None:
        """Dynamo looks for an object's methods in its class, so this one gets its own class."""
        members = members_of_class(cls, self) | {"apply": self}
        methods = {name: staticmethod(v) for name, v in members.items() if callable(v)}
        self.__class__ = type("Launcher", (Launcher,), methods)
        vars(self).update(item for item in members.items() if item[0] not in methods)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        # Only Dynamo and first calls come here. Later calls go from Python straight to `_entry`.
        if torch.compiler.is_compiling():
            fn: Callable[P, R] = self._definition.apply if self._is_class else self._definition
            return fn(*args, **kwargs)
        return self._entry(*args, **kwargs)

    if TYPE_CHECKING:
        # A launcher of a Function has `apply`, and the other members of that class.
        def __getattr__(self, name: str) -> Any: ...

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return types.MethodType(self, instance) if self._binds and instance is not None else self

    def __repr__(self) -> str:
        return f"<tff.launcher {self._name}>"

    def __reduce__(self) -> Any:
        """Pickles a decorated function by its name, and any other launcher by its function."""
        path = getattr(self, "__qualname__", "")
        if find_named(self.__module__, path) is self:
            return path
        strict, graphs = self._handler.options
        return functools.partial(launcher, strict=strict, graphs=graphs), (self._definition,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A bound method, a partial or a module is copied, so the copy uses the copied state."""
        definition = copy.deepcopy(self._definition, memo)
        if definition is self._definition:
            return self
        # If the definition's state holds this launcher, copying that state has made the copy.
        return memo.get(id(self)) or Launcher(definition, self._handler.options)

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        return (base_for_subclass(self, self._definition),)

    @property
    def _handlers(self) -> list[MissHandler]:
        return [self._handler, self._backward]

    def _handlers_for(self, needs_gradient: bool) -> tuple[MissHandler, MissHandler | None]:
        """The handlers of a call's forward and of its backward, if it has one."""
        return self._handler, self._backward if needs_gradient else None

    def _may_write(self, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
        return tensor_arguments((args, kwargs))

    def _look_up(self, args: Any, kwargs: dict[str, Any]) -> "Answer":
        """The route of a call, or None if it has to be traced first. Nothing runs."""
        self._go_native()
        route: Answer = self._lookup_entry(*args, **kwargs)
        if route is NotImplemented:
            return Fallback(
                Reason(
                    "it gets a sparse tensor or a tensor subclass, or a mode or transform is on; "
                    "pass plain tensors, outside any mode"
                )
            )
        return route

    def _first_call(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            self._go_native()
        except BuildError as error:
            miss = Miss(MissKind.NOT_TRIED, f"the native build failed: {error}; {BUILD_REMEDY}")
            self._handler.serve(MissedCall(miss, self._handler.contract, args, kwargs))
            return self._undecorated()["undecorated_on_cpu"](*args, **kwargs)
        return self._entry(*args, **kwargs)

    def _undecorated(self) -> dict[str, Any]:
        fn = self._call_undecorated
        if not self._handler.contract.is_class:
            return {"undecorated": fn, "undecorated_on_cpu": differentiable_on_cpu(fn)}
        cls, cls_on_cpu = self._definition, on_cpu(self._definition)
        return {
            "undecorated": functools.partial(self._apply, cls, fn),
            "undecorated_on_cpu": functools.partial(self._apply, cls_on_cpu, cls_on_cpu.apply),
        }

    def _apply(self, cls: type, apply: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._has_used_torchs_apply |= current_handler() is None
        return apply_function(cls, apply, *args, **kwargs)

    @_compat.never_compiled
    def _go_native(self) -> None:
        bridge = _native.bridge()
        watch_undefined_ops()
        # Subclassing or inspecting a Function can run the user's code, so no lock is held for it.
        fields = self._undecorated()
        if self._handler.contract.is_class:
            fields |= function.binding_fields(self._name, self._definition)
        with _lock:
            if type(self._entry) is bridge.Entry:
                return
            fields |= self._handler.entry_fields()
            self._lookup_entry = bridge.Entry("lookup", fields)
            self._handler.plan_entry = bridge.Entry("plan", fields)
            self._entry = bridge.Entry("launcher", fields)
            bridge.route_calls_to_entry(type(self))


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: type) -> Launcher: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, fn: Callable[P, R]) -> Launcher[P, R]: ...


@overload
def launcher(
    fn: None = None, /, *, strict: bool = False, graphs: bool | None = None
) -> _Decorator: ...
@overload
def launcher(fn: type, /, *, strict: bool = False, graphs: bool | None = None) -> Launcher: ...  # type: ignore[overload-overlap]
@overload
def launcher(
    fn: Callable[P, R], /, *, strict: bool = False, graphs: bool | None = None
) -> Launcher[P, R]: ...
def launcher(fn: Any = None, /, *, strict: bool = False, graphs: bool | None = None) -> Any:
    """Runs a Triton host function from C++, with no annotations and no op.

    On a call that no plan serves yet, the function's body runs once for real and again on fake
    tensors. After that it runs only if a global, an attribute or a setting that it read changes.

    Args:
        fn: The function, or an `autograd.Function` class, whose launcher is called as its `apply`.
        strict: Raise where a call would otherwise fall back to Python with a warning.
        graphs: By default, its kernel launches are replayed as CUDA graphs. True captures its
            matmuls and other torch calls too. False launches one by one.
    """
    options = RunOptions.checked("tff.launcher", strict, graphs)
    if fn is None:
        return lambda fn: launcher(fn, strict=strict, graphs=graphs)
    if isinstance(fn, Launcher):
        fn = fn._definition
    if is_function_class(owner := getattr(fn, "__self__", None)) and fn == owner.apply:  # type: ignore[attr-defined]
        fn = owner
    if not callable(fn) or (isinstance(fn, type) and not is_function_class(fn)):
        raise TffTypeError(
            f"tff.launcher: expected a host function, but got {fn!r}. Pass a function or an "
            "autograd.Function class."
        )
    if hasattr(fn, "arg_names") and hasattr(fn, "run"):
        raise TffTypeError(
            f"tff.launcher: expected a host function, but got the kernel {fn!r}. Use tff.jit for "
            "a kernel."
        )
    defined = Launcher(fn, options)
    warn_if_defined_late(defined._name)
    return defined
