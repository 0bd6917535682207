"""Writes and opens bundle files. csrc/runtime/bundle/bundle_file.cc does the reading."""

import contextlib
import errno
import json
import os
import secrets
import shutil
import stat
import struct
import zlib
from pathlib import Path
from typing import Any

from .. import _native
from .._errors import TffValueError

FORMAT = 1
_MAGIC = b"\x89TFF\r\n\x1a\n"
_HEADER = struct.Struct("<8sIIQQ")


def packed(manifest: dict[str, Any], code: bytes) -> bytes:
    """Returns the bytes of a bundle: the header, the manifest as JSON, and the kernels' code."""
    text = json.dumps(manifest, separators=(",", ":")).encode()
    checksum = zlib.crc32(code, zlib.crc32(text))
    return _HEADER.pack(_MAGIC, FORMAT, checksum, len(text), len(code)) + text + code


def _check_replaceable(path: str | os.PathLike[str], final: Path) -> None:
    """Raises if `path` is a pipe, a socket or a device, which the final rename would replace."""
    try:
        found = os.stat(path)
    except FileNotFoundError:
        return
    if stat.S_ISDIR(found.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    # /proc/self/fd also has links to regular files that no folder holds, such as deleted ones.
    if not (stat.S_ISREG(found.st_mode) and final.exists() and final.samefile(path)):
        raise TffValueError(
            f"tff.save: expected 'path' to be a regular file or a new one, but {os.fspath(path)} "
            "is a pipe, a socket, a device or a file with no name. Save to a file, and copy that."
        )


def write(path: str | os.PathLike[str], manifest: dict[str, Any], code: bytes) -> None:
    """Writes a bundle atomically. If `path` is a symbolic link, its target is replaced."""
    final = Path(os.path.realpath(path))
    draft = final.with_name(f".tff-{secrets.token_hex(8)}")
    try:
        _check_replaceable(path, final)
        with open(draft, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(final, draft)
            file.write(packed(manifest, code))
            file.flush()
            os.fsync(file.fileno())
        try:
            OpenBundle(draft)  # This refuses what tff.load would, such as too large a file.
        except ValueError as error:
            raise TffValueError(f"tff.save: {str(error).replace(str(draft), str(path))}") from None
        draft.replace(final)
    except OSError as error:
        raise type(error)(error.errno, f"tff.save: {error.strerror}", str(path)) from None
    finally:
        if os.path.lexists(draft):
            draft.unlink()


class BundleError(TffValueError):
    """Raised for a bundle that is undamaged, but conflicts with what this process has defined."""


class OpenBundle:
    """A bundle that the C++ runtime has read and checked."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        os.stat(path)  # This raises Python's own error, such as FileNotFoundError.
        self.handle = _native.bundle.open(os.fsencode(path))
        text = str(_native.bundle.manifest(self.handle))
        self.manifest: dict[str, Any] = json.loads(text)
        self.digest = zlib.crc32(text.encode())

    def error(self, why: str) -> BundleError:
        return BundleError(f"cannot load the bundle {self.path}: {why}")
