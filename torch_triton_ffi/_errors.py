"""Reasons to refuse a call or keep it in Python, each with the user's line behind it."""

import dataclasses
import functools
import inspect
import os
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from types import FrameType

import torch

_PACKAGE = os.path.dirname(__file__) + os.sep
_SITE = os.path.dirname(os.path.dirname(torch.__file__)) + os.sep
# Sympy computes with mpmath.
_LIBRARIES = ("triton", "sympy", "mpmath")
_STDLIB = sysconfig.get_path("stdlib") + os.sep


@functools.lru_cache(maxsize=4096)
def is_user_file(path: str) -> bool:
    """Whether `path` can hold host functions, as opposed to the machinery that runs them."""
    if path.startswith(_PACKAGE):
        return path.startswith(_PACKAGE + "ops" + os.sep)
    if path.endswith(f"{os.sep}typing_extensions.py"):
        return False
    if any(f"site-packages{os.sep}{name}{os.sep}" in path for name in _LIBRARIES):
        return False
    if path.startswith(tuple(f"{_SITE}{name}{os.sep}" for name in ("torch", *_LIBRARIES))):
        return False
    return not _is_standard_library(path)


def _is_standard_library(path: str) -> bool:
    return path.startswith((_STDLIB, "<frozen")) and "-packages" not in path


def is_user_frame(frame: FrameType) -> bool:
    """A generated method, such as a dataclass's `__eq__`, belongs to the module of its class."""
    path = frame.f_code.co_filename
    return is_user_file(frame.f_globals.get("__file__") or path if path == "<string>" else path)


def is_called_by_user(frame: FrameType | None) -> bool:
    """Whether `frame` runs the user's code, or Python's standard library on that code's behalf."""
    while frame is not None and _is_standard_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and is_user_frame(frame)


@dataclasses.dataclass(frozen=True)
class Reason:
    text: str
    file: str | None = None
    line: int | None = None
    source: str | None = None

    @classmethod
    def at(cls, text: str, frames: Iterable[traceback.FrameSummary]) -> "Reason":
        """A reason located at the innermost of `frames` that is the user's."""
        for frame in reversed(list(frames)):
            if is_user_file(frame.filename):
                return cls(text, frame.filename, frame.lineno, frame.line)
        return cls(text)

    @classmethod
    def of_error(cls, text: str, error: BaseException) -> "Reason":
        return cls.at(text, traceback.extract_tb(error.__traceback__))

    @classmethod
    def of_function(cls, text: str, fn: Callable[..., object]) -> "Reason":
        """A reason located at the start of `fn`."""
        code = getattr(inspect.unwrap(fn), "__code__", None)
        if code is None:
            return cls(text)
        return cls.at(text, [traceback.FrameSummary(code.co_filename, code.co_firstlineno, "")])

    def __str__(self) -> str:
        if self.file is None:
            return self.text
        return f"{self.text}\n  at {self.file}:{self.line}: {self.source}"


class KernelError(RuntimeError):
    """From a back end, which does not know the op. Whoever does raises `for_op` instead."""

    def __init__(self, kind: type[Exception], text: str) -> None:
        super().__init__(text)
        self._kind = kind

    @classmethod
    def lacking(cls, kernel_name: str, what: str, place: Reason) -> "KernelError":
        reason = dataclasses.replace(
            place, text=f"kernel {kernel_name} uses {what}, which the CPU back end lacks."
        )
        remedy = "Run it on a GPU, or give the op a kernel with register_kernel('cpu')."
        return cls(NotImplementedError, f"{reason}\n{remedy}")

    def for_op(self, op_name: str) -> Exception:
        return self._kind(f"{op_name}: {self}")


class TraceError(Exception):
    """The call cannot be planned at the tier being tried."""

    def __init__(self, why: str | Reason) -> None:
        self.reason = Reason.at(why, traceback.extract_stack()) if isinstance(why, str) else why
        super().__init__(self.reason.text)


class Untraceable(TraceError):
    """No tier can plan the call."""


class Mismatch(TraceError):
    """The trace and the real call differ, perhaps only because that call filled a cache."""


class OutOfRange(TraceError):
    """A plan's own guards reject the very call that it was traced for."""
