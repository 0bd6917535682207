"""Files of compiled code in the user's cache."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path

from . import build

# Of one folder. Each write looks at every file.
MAX_BYTES = 2**30
MAX_FILES = 8192


@functools.cache
def predefined_macros(command: tuple[str, ...]) -> str:
    """They name the compiler, its version and every CPU feature that it will use."""
    return "".join(sorted(build.run([*command, "-E", "-dM", "-x", "c++", os.devnull]).splitlines()))


read = build.read_sealed


def write(path: Path, data: bytes) -> None:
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
