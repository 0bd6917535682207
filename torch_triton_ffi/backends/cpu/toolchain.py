"""Compiles a translated kernel with the system's compiler, through a cache on disk."""

import contextlib
import ctypes
import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..._native import build, code_cache

_FLAGS = (
    *("-std=c++17", "-O3", "-fPIC", "-w", "-fno-exceptions"),
    # Integers and addresses wrap, and a pointer may be cast to any type.
    *("-fno-strict-overflow", "-fno-strict-aliasing", "-fno-delete-null-pointer-checks"),
    # Floats round as written, and no kernel reads errno or the floating-point flags.
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    # A loop that loads a row stays a loop. As a call to memmove, it is slower at these lengths.
    "-fno-builtin",
)


def _cache_path(command: tuple[str, ...], source: str) -> Path:
    key = hashlib.sha256(repr((command, code_cache.predefined_macros(command), source)).encode())
    return build.cache_dir() / "cpu" / f"{key.hexdigest()[:32]}.so"


@contextlib.contextmanager
def _compiled(command: tuple[str, ...], source: str, name: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tff-") as scratch:
        text, built = Path(scratch, "kernel.cc"), Path(scratch, name)
        text.write_text(source, "utf-8")
        build.run([*command, "-shared", "-Wl,--as-needed", str(text), "-o", str(built)])
        yield built


def load(source: str) -> ctypes.CDLL:
    """Compiles `source` for this machine's CPU, and loads it. The library is never unloaded."""
    command = (*build.compiler(), *_FLAGS, "-march=native")
    path = _cache_path(command, source)
    if code_cache.read(path):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(path))
    with _compiled(command, source, path.name) as built:
        # A read-only or full cache is no error. The next process just compiles again.
        with contextlib.suppress(OSError):
            code_cache.write(path, built.read_bytes())
            return ctypes.CDLL(str(path))
        return ctypes.CDLL(str(built))


def portable_library(source: str, target: str) -> bytes:
    """Compiles `source` for a bundle, and returns the library's bytes.

    `target` is one of the CPU targets in csrc/runtime/bundle/targets.cc, such as "x86-64-v3".
    """
    command = (*build.compiler(), *_FLAGS, f"-march={target}", "-s", "-Wl,-z,noseparate-code")
    path = _cache_path(command, source)
    if library := code_cache.read(path):
        return library
    with _compiled(command, source, path.name) as built:
        library = built.read_bytes()
    with contextlib.suppress(OSError):
        code_cache.write(path, library)
    return library
