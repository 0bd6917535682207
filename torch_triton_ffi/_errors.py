"""The package's errors and warnings, and the `Reason` that points a user to a line of their code.

Finding that line means telling the user's files from those of torch, Triton and this package.
"""

import dataclasses
import functools
import inspect
import linecache
import os
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from types import FrameType

import torch

_PACKAGE = os.path.dirname(__file__) + os.sep
_SITE = os.path.dirname(os.path.dirname(torch.__file__)) + os.sep
# Libraries that run during a trace. mpmath is here because sympy computes with it.
_LIBRARIES = ("triton", "sympy", "mpmath")
_STDLIB = sysconfig.get_path("stdlib") + os.sep


@functools.lru_cache(maxsize=4096)
def is_user_file(path: str) -> bool:
    """Whether `path` may contain host functions, as opposed to the libraries that run them.

    The built-in ops count as user code, because they are traced like any other host function.
    """
    if path.startswith(_PACKAGE):
        return path.startswith(_PACKAGE + "ops" + os.sep)
    if path.endswith(f"{os.sep}typing_extensions.py"):
        return False
    if any(f"site-packages{os.sep}{name}{os.sep}" in path for name in _LIBRARIES):
        return False
    if path.startswith(tuple(f"{_SITE}{name}{os.sep}" for name in ("torch", *_LIBRARIES))):
        return False
    return not _is_standard_library(path)


def is_own_file(path: str) -> bool:
    return path.startswith(_PACKAGE)


def _is_standard_library(path: str) -> bool:
    return path.startswith((_STDLIB, "<frozen")) and "-packages" not in path


def is_user_frame(frame: FrameType) -> bool:
    """Whether `frame` runs the user's code.

    A generated method, such as a dataclass's `__eq__`, has no file. It counts as part of the module
    that defines its class.
    """
    path = frame.f_code.co_filename
    return is_user_file(frame.f_globals.get("__file__") or path if path == "<string>" else path)


def is_called_by_user(frame: FrameType | None) -> bool:
    """Whether `frame` runs the user's code, or Python's standard library on that code's behalf."""
    while frame is not None and _is_standard_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and is_user_frame(frame)


# A file's path, and the number of a line in it.
Line = tuple[str, int]


@dataclasses.dataclass(frozen=True)
class Reason:
    """Why a call was refused or runs as Python, with the user's source line if that is known.

    The text of a fall-back has its cause, a semicolon, and then what to change.
    """

    text: str
    file: str | None = None
    line: int | None = None
    source: str | None = None

    @classmethod
    def at(cls, text: str, frames: Iterable[traceback.FrameSummary]) -> "Reason":
        """A reason located at the innermost of `frames` that is in the user's code."""
        for frame in reversed(list(frames)):
            if is_user_file(frame.filename):
                return cls(text, frame.filename, frame.lineno, frame.line)
        return cls(text)

    @classmethod
    def on_line(cls, text: str, line: Line | None) -> "Reason":
        return cls(text, *line, linecache.getline(*line).strip()) if line else cls(text)

    @classmethod
    def of_error(cls, text: str, error: BaseException) -> "Reason":
        """A reason located at the innermost line of user code in `error`'s traceback."""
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


class Error(Exception):
    """The base of the errors that this package raises.

    Each is also an instance of the built-in class that fits it, such as ValueError.
    """

    __module__ = "torch_triton_ffi"


class FallbackWarning(RuntimeWarning):
    """A function runs as Python, or is traced again and again, so it is slower than it could be."""

    __module__ = "torch_triton_ffi"


class TffRuntimeError(Error, RuntimeError): ...


class TffNotImplementedError(Error, NotImplementedError): ...


class TffTypeError(Error, TypeError): ...


class TffValueError(Error, ValueError): ...


class TffLookupError(Error, LookupError): ...


class TffIndexError(Error, IndexError): ...


class TffKeyError(Error, KeyError): ...


_OUR_CLASS_OF = {cls.__bases__[1]: cls for cls in Error.__subclasses__()}
# TVM-FFI carries an error through C++ by the name of its class.
for _builtin, _ours in _OUR_CLASS_OF.items():
    _ours.__name__ = _builtin.__name__


def our_class_of(kind: type[Exception]) -> type[Exception]:
    """The `tff.Error` that stands for a built-in class. Any other class stays as it is."""
    return _OUR_CLASS_OF.get(kind, kind)


class KernelError(TffRuntimeError):
    """A kernel could not be compiled or launched.

    The code that raises this does not know which op is running. A caller that does know catches the
    error and raises `for_op(name)`, which is an exception of the class `kind`.
    """

    def __init__(self, kind: type[Exception], text: str) -> None:
        super().__init__(text)
        self._kind = kind

    @classmethod
    def lacking(cls, kernel_name: str, what: str, place: Reason) -> "KernelError":
        """The error for a kernel that uses `what`, which the CPU back end does not support."""
        reason = dataclasses.replace(
            place, text=f"kernel {kernel_name} uses {what}, which the CPU back end lacks."
        )
        remedy = "Run it on a GPU, or give the op a kernel with register_kernel('cpu')."
        return cls(NotImplementedError, f"{reason}\n{remedy}")

    def for_op(self, op_name: str) -> Exception:
        return our_class_of(self._kind)(f"{op_name}: {self}")


class TraceError(Exception):
    """This attempt to trace a call gave no plan.

    The planner may try again with more of the arguments held constant.
    """

    def __init__(self, why: str | Reason) -> None:
        self.reason = Reason.at(why, traceback.extract_stack()) if isinstance(why, str) else why
        super().__init__(self.reason.text)


class Untraceable(TraceError):
    """No attempt can give a plan for the call, so there is no point in trying again."""


class Mismatch(TraceError):
    """The trace did not do what the real call did.

    That may be temporary, for example when the real call filled a cache that the trace then found.
    """


class StateChanged(Mismatch):
    """Something that the function reads changed while it ran, so no attempt will do better."""


class OutOfRange(TraceError):
    """The plan's guards reject the call that it was traced from, as when a grid is too large."""
