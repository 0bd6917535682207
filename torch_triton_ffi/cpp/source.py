"""Reads a user's C++ source, and generates the lines that are compiled before it."""

import codecs
import linecache
import os
import re
import types
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._errors import TffTypeError

_FILE_NAME = re.compile(r"[^\n;{}#]*\.(cc|cpp|cxx|cu)")


@dataclass(frozen=True)
class Source:
    text: bytes
    # The file and line that the compiler's messages should point to.
    file: str
    first_line: int = 1
    # The folder in which `#include "..."` looks first.
    folder: Path | None = None


def read_source(caller: str, code: Any, frame: types.FrameType) -> Source:
    """Reads `code`, which is a path, an open file or source text.

    `frame` is the user's. If its file holds the text as a literal, compiler errors point there.
    """
    path = None
    if isinstance(code, os.PathLike):
        path = Path(code).absolute()
        try:
            code = path.read_bytes()
        except OSError as error:
            raise type(error)(
                f"{caller}: expected 'code' to be a readable file, but {path}: {error.strerror}. "
                "A relative path starts at the working folder: use Path(__file__).parent."
            ) from None
    elif hasattr(code, "read"):
        name = getattr(code, "name", None)
        path = Path(name).absolute() if isinstance(name, str) and os.path.isfile(name) else None
        code = code.read()
    elif not isinstance(code, str) or _FILE_NAME.fullmatch(code):
        raise TffTypeError(
            f"{caller}: expected 'code' to be a Path, an open file or source text, but got "
            f"{code!r}. Pass a file's name as pathlib.Path(name)."
        )
    text = code.encode(errors="surrogateescape") if isinstance(code, str) else code
    text = text.removeprefix(codecs.BOM_UTF8)
    if path:
        return Source(text, str(path), folder=path.parent)
    file = frame.f_code.co_filename
    before, found, _ = "".join(linecache.getlines(file)).encode().partition(text or b"\0")
    return Source(text, file, before.count(b"\n") + 1) if found else Source(text, "<code>")


def global_name(host_name: str) -> str:
    """The name under which a source registers its host function with TVM-FFI."""
    return f"tff.host.{host_name}"


def preamble(host_name: str, kernel_names: Sequence[str]) -> bytes:
    """Defines the macros that name the host function and its kernels, which must be identifiers."""
    lines = [
        "#include <tff/preamble.h>",
        f'#define TFF_HOST_NAME "{global_name(host_name)}"',
        f"#define {host_name.upper()}_NAME TFF_HOST_NAME",
    ]
    for index, name in enumerate(kernel_names):
        lines += [
            f"[[maybe_unused]] static constexpr tff::TritonKernel tff_kernel_{name}({index});",
            f"#define {name.upper()}_STUB(...) ::tff::detail::LaunchStub(tff_kernel_{name}, "
            "__VA_ARGS__)",
        ]
    return "".join(f"{line}\n" for line in lines).encode()


def line_directive(source: Source) -> bytes:
    escaped = "".join(f"\\{byte:03o}" for byte in os.fsencode(source.file))
    return f'#line {source.first_line} "{escaped}"\n'.encode()
