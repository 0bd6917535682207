"""Reads and writes compiled code in the cache on disk: CPU kernels and C++ host functions."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path

from . import build

# The limits of each folder. The number of files is limited because each write scans them all.
MAX_BYTES = 2**30
MAX_FILES = 8192


@functools.cache
def predefined_macros(command: tuple[str, ...]) -> str:
    """The macros that a compiler command predefines, for use in cache keys.

    They identify the compiler, its version, and every CPU feature that it will use.
    """
    return "".join(sorted(build.run([*command, "-E", "-dM", "-x", "c++", os.devnull]).splitlines()))


read = build.read_sealed


def write(path: Path, data: bytes) -> None:
    """Writes `path` atomically, and deletes the oldest files in its folder to meet the limits."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix="writing-") as scratch:
        (draft := Path(scratch, path.name)).write_bytes(build.sealed(data))
        draft.replace(path)
    room = MAX_BYTES
    for newer, (file, size) in enumerate(build.newest_first(path.parent.iterdir())):
        room -= size
        if (room < 0 or newer >= MAX_FILES) and file != path:
            with contextlib.suppress(OSError):
                file.unlink()
