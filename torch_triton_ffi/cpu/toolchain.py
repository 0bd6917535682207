"""Compiles a translated kernel with the system's compiler, through a cache on disk."""

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
from pathlib import Path

from .. import _build

_FLAGS = (
    *("-std=c++17", "-O3", "-march=native", "-fPIC", "-w", "-fno-exceptions"),
    # Integers and addresses wrap, and a pointer may be cast to any type.
    *("-fno-strict-overflow", "-fno-strict-aliasing", "-fno-delete-null-pointer-checks"),
    # Floats round as written, and nobody reads their flags.
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
)
_DIGEST_BYTES = hashlib.sha256().digest_size


@functools.cache
def _predefined_macros(command: tuple[str, ...]) -> str:
    """They name the compiler, its version and every CPU feature that it will use."""
    return "".join(
        sorted(_build.run([*command, "-E", "-dM", "-x", "c++", os.devnull]).splitlines())
    )


def _is_whole(path: Path) -> bool:
    """A library ends with the digest of the rest. Loading a damaged one could crash."""
    try:
        data = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(data[:-_DIGEST_BYTES]).digest() == data[-_DIGEST_BYTES:]


def _publish(data: bytes, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix="writing-") as scratch:
        (draft := Path(scratch, path.name)).write_bytes(data + hashlib.sha256(data).digest())
        draft.replace(path)


def load(source: str) -> ctypes.CDLL:
    """The library that `source` compiles to. It is never unloaded."""
    command = (*_build.compiler(), *_FLAGS)
    key = hashlib.sha256(repr((command, _predefined_macros(command), source)).encode())
    path = _build.cache_dir() / "cpu" / f"{key.hexdigest()[:32]}.so"
    if _is_whole(path):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(path))
    with tempfile.TemporaryDirectory(prefix="tff-") as scratch:
        text, built = Path(scratch, "kernel.cc"), Path(scratch, path.name)
        text.write_text(source, "utf-8")
        _build.run([*command, "-shared", "-Wl,--as-needed", str(text), "-o", str(built)])
        # A cache that is read-only or full only costs the next process a compile.
        with contextlib.suppress(OSError):
            _publish(built.read_bytes(), path)
            return ctypes.CDLL(str(path))
        return ctypes.CDLL(str(built))
