"""Runs code once a module has been imported, for modules too slow to import ourselves."""

import importlib.abc
import importlib.util
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher(importlib.abc.MetaPathFinder):
    """Leaves the finding and loading to the other finders."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[], None]]] = {}
        self._finding = threading.local()

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self.waiting or getattr(self._finding, "name", None) == name:
            return None
        self._finding.name = name
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.name = None
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, lambda: self._notify(name))
        return spec

    def _notify(self, name: str) -> None:
        for callback in self.waiting.pop(name, ()):
            callback()


class _Loader(importlib.abc.Loader):
    def __init__(self, loader: Any, when_done: Callable[[], None]) -> None:
        self._loader = loader
        self._when_done = when_done

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._when_done()


_watcher = _Watcher()


def when_imported(name: str, callback: Callable[[], None]) -> None:
    if name in sys.modules:
        importlib.import_module(name)  # waits for another thread's import
        return callback()
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.waiting.setdefault(name, []).append(callback)
