"""`tff.wrap` and `tff.torch_wrap`, which make a host function in C++ callable from Python."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import IO, Any, Protocol, overload

from .. import _compat
from .._errors import TffTypeError, TffValueError
from .._signatures import P, R
from ..direct.function import NativeFunction
from ..direct.jit import jit
from .build import load_host_function
from .flags import flags_for
from .launches import KernelForCpp
from .source import read_source

Code = str | os.PathLike[str] | IO[str]
Words = Sequence[str | os.PathLike[str]] | None


class Decorator(Protocol):
    """Takes a stub, whose signature the result keeps, or only the host function's name."""

    @overload
    def __call__(self, stub: str) -> Callable[..., Any]: ...
    @overload
    def __call__(self, stub: Callable[P, R]) -> Callable[P, R]: ...


def wrap(
    fns: Iterable[Any],
    code: Code,
    extra_cflags: Words = None,
    extra_cuda_cflags: Words = None,
    extra_ldflags: Words = None,
    extra_include_paths: Words = None,
) -> Decorator:
    """Returns a decorator that replaces a stub with a host function written in C++.

    The stub is a Python function that only supplies the name and the signature. The decorator also
    takes a bare name. The source is compiled on the first call, and cached on disk.

    Args:
        fns: The Triton kernels that the host function launches.
        code: The C++ source, as a Path, an open text file or text.
        extra_cflags: More flags for the compiler.
        extra_cuda_cflags: Ignored, because the source is plain C++ and nvcc never runs.
        extra_ldflags: More flags for the linker.
        extra_include_paths: More folders of headers.
    """
    return _decorator(fns, code, extra_cflags, extra_ldflags, extra_include_paths, with_torch=False)


def torch_wrap(
    fns: Iterable[Any],
    code: Code,
    extra_cflags: Words = None,
    extra_cuda_cflags: Words = None,
    extra_ldflags: Words = None,
    extra_include_paths: Words = None,
) -> Decorator:
    """Like `wrap`, but the source may also use torch's and CUDA's headers and libraries."""
    return _decorator(fns, code, extra_cflags, extra_ldflags, extra_include_paths, with_torch=True)


def _decorator(fns: Iterable[Any], code: Code, *extras: Words, with_torch: bool) -> Decorator:
    caller = "tff.torch_wrap" if with_torch else "tff.wrap"
    kernels = _by_name(caller, fns)
    source = read_source(caller, code, sys._getframe(2))
    names = ("extra_cflags", "extra_ldflags", "extra_include_paths")
    words = [_words(caller, *pair) for pair in zip(names, extras, strict=True)]

    def decorate(stub: Callable[..., Any] | str) -> Callable[..., Any]:
        name = stub if isinstance(stub, str) else getattr(stub, "__name__", "")
        _check_identifier(caller, "a stub function or a name", name, stub)

        def load(on_compile: Callable[[], None]) -> Any:
            launches = {name: KernelForCpp(name, each).launch for name, each in kernels.items()}
            flags = flags_for(with_torch, *words)
            return load_host_function(name, source, launches, flags, on_compile)

        return NativeFunction(name, None if isinstance(stub, str) else stub, load)

    return decorate


def _check_identifier(caller: str, expected: str, name: str, given: Any) -> None:
    """The name becomes part of a C++ macro, so it must be an identifier."""
    if not name.isidentifier():
        raise TffValueError(
            f"{caller}: expected {expected} that can name a macro, but got {given!r}. Use letters, "
            "digits and underscores."
        )


def _words(caller: str, name: str, words: Words) -> list[str]:
    if isinstance(words, str | os.PathLike):
        raise TffTypeError(
            f"{caller}: expected a list as '{name}', but got {words!r}. Put it in a list."
        )
    return [os.fspath(word) for word in words or ()]


def _by_name(caller: str, fns: Iterable[Any]) -> dict[str, Any]:
    from triton.runtime import KernelInterface

    listed = list(fns) if isinstance(fns, Iterable) else None
    if listed is None or not all(isinstance(kernel, KernelInterface) for kernel in listed):
        raise TffTypeError(
            f"{caller}: expected 'fns' to be a list of Triton kernels, but got {fns!r}. Write "
            "[my_kernel]."
        )
    kernels: dict[str, Any] = {}
    for kernel in {id(kernel): kernel for kernel in listed}.values():
        name = _compat.innermost_kernel(kernel).fn.__name__
        _check_identifier(caller, "a kernel", name, name)
        if name.upper() in map(str.upper, kernels):
            raise TffValueError(
                f"{caller}: expected each of 'fns' to have a macro of its own, but two would be "
                f"{name.upper()}_STUB. Rename one."
            )
        kernels[name] = jit(kernel)
    return kernels
