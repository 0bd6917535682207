"""Has a back end compile the variants that the runtime asks for."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _compat, _native
from .arguments import CallForm, decode, encode
from .backend import Backend, backend_for
from .dlpack import to_device
from .intercept import LaunchRequest


class _Failure(threading.local):
    error: BaseException | None = None


_failure = _Failure()


def take_compile_error() -> BaseException | None:
    """The exception that this thread last raised into the runtime, as Triton raised it."""
    error, _failure.error = _failure.error, None
    return error


class NativeKernel:
    """The runtime's variants of one Triton kernel, for launches of one form.

    Its arguments are the kernel's parameters followed by the launch options.
    """

    def __init__(self, kernel: Any, form: CallForm, backend: Backend) -> None:
        self._kernel = kernel
        self._backend = backend
        self._form = form
        option_names = [name for name in form.keywords if name not in kernel.arg_names]
        self._names = (*kernel.arg_names, *option_names)
        rules = [
            {
                "is_constexpr": parameter.is_constexpr,
                "specialize": not parameter.do_not_specialize,
                "on_alignment": not parameter.do_not_specialize_on_alignment,
            }
            for parameter in kernel.params
        ]
        option = {"is_constexpr": True, "specialize": False, "on_alignment": False}
        self.handle = _native.function("kernel.create")(rules + [option] * len(option_names))

    def compiler(self, on_compile: Callable[[], None]) -> Callable[..., Any]:
        """The function that the runtime calls for a variant that it lacks."""

        def compile_variant(device: Any, arguments: Sequence[Sequence[int]]) -> dict[str, Any]:
            try:
                values = [decode(*argument) for argument in arguments]
                by_name = dict(zip(self._names, values, strict=True))
                args = tuple(values[: self._form.positional_count])
                keywords = {name: by_name[name] for name in self._form.keywords}
                request = LaunchRequest(self._kernel, None, True, args, keywords)
                return self._backend.describe(self._backend.compile(request, on_compile))
            except BaseException as error:
                _failure.error = error
                raise

        return _compat.without_dynamo(compile_variant)

    def load(
        self, device: torch.device, values: Sequence[Any], on_compile: Callable[[], None]
    ) -> None:
        """Loads the variant for `values` now, so that the next call needs no Python."""
        try:
            _native.function("kernel.load_variant")(
                self.handle,
                to_device(device),
                [encode(value) for value in values],
                self.compiler(on_compile),
            )
        finally:
            take_compile_error()


_kernels: dict[tuple[int, str, CallForm, Backend], NativeKernel] = {}


def native_kernel(kernel: Any, form: CallForm, device: torch.device) -> NativeKernel:
    backend = backend_for(device)
    key = (id(kernel), kernel.cache_key, form, backend)
    if key not in _kernels:
        _kernels[key] = NativeKernel(kernel, form, backend)
    return _kernels[key]
