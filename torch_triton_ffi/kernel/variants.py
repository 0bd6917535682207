"""Has Triton compile the variants that the runtime asks for."""

import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _compat, _native
from .arguments import CallForm, decode, encode
from .dlpack import to_device
from .intercept import LaunchRequest
from .writes import written_leaves

# From Triton 3.8, a collected kernel unloads its module, which a captured CUDA graph may still use.
_kept_loaded: dict[int, Any] = {}


class _Failure(threading.local):
    error: BaseException | None = None


_failure = _Failure()


def take_compile_error() -> BaseException | None:
    """The exception that this thread last raised into the runtime, as Triton raised it."""
    error, _failure.error = _failure.error, None
    return error


def compile_request(request: LaunchRequest, on_compile: Callable[[], None]) -> Any:
    """Triton's CompiledKernel for `request`. Calls `on_compile` unless Triton already had it."""
    before = _compat.compiled_count(request.kernel)
    compiled = request.forward(grid=None, warmup=True)
    if hasattr(compiled, "result"):  # under Triton's AsyncCompileMode
        compiled = compiled.result()
    if _compat.compiled_count(request.kernel) > before:
        on_compile()
    _kept_loaded[id(compiled)] = compiled
    return compiled


def describe(compiled: Any) -> dict[str, Any]:
    """What the runtime needs in order to load and launch `compiled`."""
    metadata = compiled.metadata
    parameters = [
        {"argument": index, "type": type_name}
        for index, type_name in enumerate(compiled.src.signature.values())
        if type_name != "constexpr"
    ]
    entry = re.search(r"\.entry\s[^(]*\(([^)]*)\)", compiled.asm.get("ptx", ""))
    if entry and entry[1].count(".param") != len(parameters) + 2:
        raise RuntimeError(
            f"this Triton passes parameters to {metadata.name} in a way that torch_triton_ffi "
            "does not know. Use the Triton that your torch pins."
        )
    return {
        "name": metadata.name,
        "cubin": compiled.asm["cubin"],
        "num_warps": metadata.num_warps,
        "num_ctas": metadata.num_ctas,
        "shared_bytes": metadata.shared,
        "cooperative": bool(metadata.launch_cooperative_grid),
        "dependent_launch": bool(metadata.launch_pdl),
        "scratch_bytes": metadata.global_scratch_size,
        "parameters": parameters,
        "written": sorted(written_leaves(compiled)),
    }


class NativeKernel:
    """The runtime's variants of one Triton kernel, for launches of one form.

    Its arguments are the kernel's parameters followed by the launch options.
    """

    def __init__(self, kernel: Any, form: CallForm) -> None:
        self._kernel = kernel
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
                compiled = compile_request(request, on_compile)
                _compat.check_resources(compiled)
                return describe(compiled)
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


_kernels: dict[tuple[int, str, CallForm], NativeKernel] = {}


def native_kernel(kernel: Any, form: CallForm) -> NativeKernel:
    key = (id(kernel), kernel.cache_key, form)
    if key not in _kernels:
        _kernels[key] = NativeKernel(kernel, form)
    return _kernels[key]
