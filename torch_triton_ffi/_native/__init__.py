"""Loads the native libraries, building them first if need be."""

import atexit
import ctypes
import functools
import importlib.util
import os
import weakref
from types import ModuleType
from typing import Any

from .._fork import ForkSafeLock
from . import build, shutdown

_lock = ForkSafeLock()
_bridge: ModuleType | None = None
_failure: build.BuildError | None = None


@atexit.register
def _at_exit() -> None:
    if _bridge is not None:
        # Torch removes ops in finalizers. The newest runs first, but after other atexit handlers,
        # which may wait for a daemon thread's calls.
        weakref.finalize(_bridge, shutdown.end_other_threads_calls, _bridge)


@functools.cache
def libraries() -> tuple[build.Library, build.Library]:
    return build.runtime_library(), build.torch_library()


def is_loaded() -> bool:
    return _bridge is not None


def is_built() -> bool:
    return _bridge is not None or all(library.find() for library in libraries())


def bridge() -> ModuleType:
    """The torch bridge's Python module. Raises BuildError if it cannot be had."""
    global _bridge, _failure
    with _lock:
        if _failure is not None:
            raise _failure.with_traceback(None)
        if _bridge is None:
            try:
                _bridge = _load()
            except build.BuildError as error:
                _failure = error
                raise
        return _bridge


def _import_tvm_ffi() -> None:
    """Without its patches for older torch, which start CUDA and so spoil it for forked children."""
    switch = "TVM_FFI_DISABLE_TORCH_C_DLPACK"
    is_users = switch in os.environ
    os.environ.setdefault(switch, "1")
    try:
        import tvm_ffi  # noqa: F401
    finally:
        if not is_users:
            del os.environ[switch]


def _load() -> ModuleType:
    _import_tvm_ffi()  # ours find libtvm_ffi and libtorch only because they are loaded
    runtime_path, bridge_path = build.ensure_built(libraries())
    spec = importlib.util.spec_from_file_location("tff_torch", bridge_path)
    assert spec is not None
    try:
        ctypes.CDLL(str(runtime_path))
        return importlib.util.module_from_spec(spec)
    except (OSError, ImportError) as error:
        raise build.BuildError(f"{error}. Delete that file to have it built again.") from error


@functools.cache
def function(name: str) -> Any:
    """A native function, by its name in TVM-FFI's registry less the `tff.` prefix."""
    bridge()
    import tvm_ffi

    return tvm_ffi.get_global_func(f"tff.{name}")
