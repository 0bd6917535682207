"""Runs a callback once a module has been imported, without importing that module."""

import importlib.abc
import importlib.util
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .in_python import import_finder


class _Watcher(importlib.abc.MetaPathFinder):
    """Lets the other finders find a watched module, and wraps the loader that they choose."""

    def __init__(self) -> None:
        # By module, the callbacks as an ordered set.
        self.waiting: dict[str, dict[Callable[[], None], None]] = {}
        # By package, the callbacks that get each of its modules. This is an ordered set too.
        self.watching: dict[str, dict[Callable[[ModuleType], None], None]] = {}
        self._finding = threading.local()

    def watchers_of(self, name: str) -> list[Callable[[ModuleType], None]]:
        packages = [each for each in list(self.watching) if f"{name}.".startswith(f"{each}.")]
        return [callback for package in packages for callback in self.watching[package]]

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        is_watched = name in self.waiting or (self.watching and self.watchers_of(name))
        if not is_watched or getattr(self._finding, "name", None) == name:
            return None
        self._finding.name = name
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.name = None
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, name)
        return spec


class _Loader(importlib.abc.Loader):
    """Runs a module with its real loader, which the module keeps, and then its callbacks."""

    def __init__(self, loader: Any, module_name: str) -> None:
        self._loader = loader
        self._module_name = module_name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for callback in _watcher.waiting.pop(self._module_name, ()):
            callback()
        for watcher in _watcher.watchers_of(self._module_name):
            watcher(module)


_watcher = _Watcher()


def when_imported(name: str, callback: Callable[[], None]) -> None:
    """Calls `callback` now if the module is imported, and else once, when its import ends."""
    if name in sys.modules:
        importlib.import_module(name)  # waits for another thread's import
        return callback()
    _install()
    _watcher.waiting.setdefault(name, {})[callback] = None


def watch_package(name: str, callback: Callable[[ModuleType], None]) -> Callable[[], object]:
    """Calls `callback` with each module of a package whose import ends from now on.

    Returns a function that stops that.
    """
    _install()
    callbacks = _watcher.watching.setdefault(name, {})
    callbacks[callback] = None
    return lambda: callbacks.pop(callback, None)


def _install() -> None:
    if _watcher not in sys.meta_path:
        import_finder.undo()  # The program may have reset `sys.meta_path`.
    import_finder.install(_watcher)
