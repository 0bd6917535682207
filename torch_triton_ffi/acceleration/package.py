"""Finds the autograd.Functions and Triton kernels of a package, and makes each of them native."""

import contextlib
import importlib
import sys
from types import ModuleType
from typing import Any

from .. import _compat
from .._errors import TffTypeError
from .._fork import ForkSafeLock
from .._patches import watch_package
from ..autograd.formula import is_function_class, overridden
from ..direct.jit import jit_in_place
from ..launchers.define import Launcher
from ..runtime.options import RunOptions
from .report import Report

_lock = ForkSafeLock()
_reports: dict[str, Report] = {}  # The reports of the packages that are accelerated now.


def accelerate(package: ModuleType | str) -> Report:
    """Makes a package's `autograd.Function`s and Triton kernels run from C++, with no edit.

    Each Function's `apply` becomes a `tff.launcher`, and each kernel launches as under `tff.jit`.
    That holds for the package's modules that are imported later too. What cannot be native runs as
    Python with no warning, and the report says why.

    Args:
        package: The package or module, or its name.

    Returns:
        A report, which stays up to date and has `undo()`. Until that is called, accelerating the
        package again gives the same report.
    """
    if isinstance(package, str):
        package = importlib.import_module(package)
    if not isinstance(package, ModuleType):
        raise TffTypeError(
            f"tff.accelerate: expected 'package' to be a module or its name, but got {package!r}. "
            "Use tff.launcher for one function or class, and tff.patch for a model."
        )
    name = package.__name__
    with _lock:
        if name not in _reports:
            _reports[name] = _Acceleration(name).start()
        return _reports[name]


class _Apply:
    """Takes the place of a Function's `apply`. A subclass keeps its usual `apply`."""

    def __init__(self, cls: type, launcher: Launcher) -> None:
        self.launcher = launcher
        self._cls = cls
        self._own = vars(cls).get("apply")

    def __get__(self, instance: Any, owner: type) -> Any:
        if owner is self._cls:
            return self.launcher
        return self._own.__get__(instance, owner) if self._own else super(self._cls, owner).apply  # type: ignore[arg-type]

    def remove(self) -> None:
        if vars(self._cls).get("apply") is not self:  # Other code has replaced it since.
            return
        if self._own:
            self._cls.apply = self._own  # type: ignore[attr-defined]
        else:
            del self._cls.apply  # type: ignore[attr-defined]


class _Acceleration:
    """The changes to one package."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._undo = contextlib.ExitStack()
        self._report = Report(name, self._end)
        self._launchers: dict[type, Launcher] = {}

    def start(self) -> Report:
        self._undo.callback(watch_package(self._name, self._add_module))
        for name, module in list(sys.modules.items()):
            if self._is_own(name) and isinstance(module, ModuleType):
                self._add_module(module)
        return self._report

    def _end(self) -> None:
        with _lock:
            self._undo.close()
            if _reports.get(self._name) is self._report:
                del _reports[self._name]

    def _is_own(self, module_name: object) -> bool:
        return f"{module_name}.".startswith(f"{self._name}.")

    def _add_module(self, module: ModuleType) -> None:
        with _lock:
            for name, value in list(vars(module).items()):
                # `type` is used because a lazy module's placeholder may raise on any attribute.
                if _compat.is_function_apply(value):
                    self._add_alias(vars(module), name, value)
                elif issubclass(type(value), type):
                    self._add_class(value)
                else:
                    self._add_kernel(value)

    def _add_class(self, cls: Any) -> None:
        is_function = is_function_class(cls) and overridden(cls, "forward")  # type: ignore[arg-type]
        if not is_function or not self._is_own(cls.__module__):
            return
        if isinstance(vars(cls).get("apply"), _Apply):
            return
        self._launchers[cls] = launcher = Launcher(cls, RunOptions())
        for handler in launcher._handlers:
            handler.warns = False
        cls.apply = apply = _Apply(cls, launcher)
        self._undo.callback(apply.remove)
        self._report._add(f"{cls.__module__}.{cls.__qualname__}", launcher)

    def _add_alias(self, namespace: dict[str, Any], name: str, apply: Any) -> None:
        """A module may have taken `SomeFunction.apply` under a name of its own."""
        self._add_class(apply.__self__)
        launcher = self._launchers.get(apply.__self__)
        if launcher is None or _compat.has_own_apply(apply.__self__):
            return
        namespace[name] = launcher

        def restore() -> None:
            if namespace.get(name) is launcher:
                namespace[name] = apply

        self._undo.callback(restore)

    def _add_kernel(self, value: Any) -> None:
        if "triton" not in sys.modules or not issubclass(type(value), _compat.kernel_interface()):
            return
        function = _compat.function_of_kernel(value)
        if function and self._is_own(function.__module__) and (kernel := jit_in_place(value)):
            self._undo.callback(setattr, kernel, "__class__", type(kernel).__base__)
            name = f"{function.__module__}.{function.__qualname__}"
            self._report._add(name, type(kernel)._tff_direct)
