"""Compiles and launches Triton kernels for CPU tensors."""

import ctypes
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat, _native
from .._build import BuildError
from .._errors import KernelError, Reason
from ..kernel.arguments import BoundLaunch, flat_arguments, parameter_records
from ..kernel.backend import Backend
from ..kernel.intercept import LaunchRequest
from ..kernel.writes import written_in
from . import toolchain
from .contraction import contract
from .ir import Module
from .translate import ENTRY, translate
from .tuning import cpu_autotuner

_FLOAT_TYPES = {
    "fp16": torch.half,
    "bf16": torch.bfloat16,
    "fp32": torch.float,
    "fp64": torch.double,
}


@dataclasses.dataclass(frozen=True)
class CpuKernel:
    """One variant. A launch on the CPU returns it, where Triton's returns a CompiledKernel."""

    kernel: Any  # kept alive, because variants are found by its id
    name: str
    signature: dict[str, Any]
    written: frozenset[int]
    record: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"a kernel that was compiled for the CPU has no '{name}'. Read that only for CUDA "
            "tensors."
        )

    @functools.cached_property
    def launcher(self) -> Callable[..., None]:
        return _native.function("kernel.cpu_launcher")(self.record)  # type: ignore[no-any-return]


def _refusal(kernel: Any, what: str) -> KernelError:
    return KernelError.lacking(kernel.__name__, what, Reason.of_function("", kernel.fn))


def _build(kernel: Any, front_end: _compat.FrontEnd) -> CpuKernel:
    if kernel.is_gluon():
        raise _refusal(kernel, "Gluon")
    triton_module, signature, options = front_end.module()
    if options.launch_cooperative_grid:  # its programs wait for one another
        raise _refusal(kernel, "launch_cooperative_grid")
    if "tensordesc" in str(list(signature.values())):
        raise _refusal(kernel, "a tensor descriptor that is made on the host")
    written = written_in(triton_module, signature)
    entry = triton_module.get_entry_func_name()
    module = Module(_compat.print_generically(triton_module))
    if options.enable_fp_fusion:
        contract(module.root)
    translation = translate(module, entry, kernel.__name__)
    try:
        _native.bridge()
        function = toolchain.load(translation.source)[ENTRY]
    except (BuildError, OSError) as error:
        text = f"cannot build kernel {kernel.__name__} for the CPU: {error}"
        raise KernelError(RuntimeError, text) from None
    record = {
        "name": kernel.__name__,
        "cpu_entry": ctypes.cast(function, ctypes.c_void_p).value,
        "arena_bytes": translation.arena_bytes,
        "work": translation.work,
        "assertions": translation.assertions,
        "scratch_bytes": 0,
        "parameters": parameter_records(signature),
        "written": sorted(written),
    }
    return CpuKernel(kernel, kernel.__name__, signature, written, record)


def _cell(type_name: str, value: Any) -> int:
    """An argument as a signed 64-bit word, whose first bytes are the parameter."""
    if type_name in _FLOAT_TYPES:
        with _compat.without_dispatch_modes():
            number = torch.tensor([float(value)], dtype=_FLOAT_TYPES[type_name], device="cpu")
            return int.from_bytes(number.view(torch.uint8).tolist(), "little", signed=True)
    word = value.data_ptr() if hasattr(value, "data_ptr") else operator.index(value or 0)
    return ctypes.c_int64(word).value


class CpuBackend(Backend):
    def __init__(self) -> None:
        self._variants: dict[tuple[int, str], CpuKernel] = {}

    def compile(self, request: LaunchRequest, on_compile: Callable[[], None]) -> CpuKernel:
        front_end = _compat.FrontEnd(request.kernel, request.args, request.kwargs)
        key = (id(request.kernel), front_end.key)
        if key not in self._variants:
            self._variants[key] = _build(request.kernel, front_end)
            on_compile()
        return self._variants[key]

    def signature(self, compiled: CpuKernel) -> dict[str, Any]:
        return compiled.signature

    def written(self, compiled: CpuKernel) -> frozenset[int]:
        return compiled.written

    def describe(self, compiled: CpuKernel) -> dict[str, Any]:
        return compiled.record

    def run(self, request: LaunchRequest) -> CpuKernel:
        for hook in request.kernel.pre_run_hooks:
            hook(*request.args, **request.kwargs)
        with _compat.no_torch_function():
            compiled = self.compile(request, lambda: None)
            if request.warmup:
                return compiled
            bound = BoundLaunch.of(request, request.kernel)
            arguments = flat_arguments(compiled.signature, bound.parameters)
            cells = [_cell(type_, value) for type_, value in arguments if type_ != "constexpr"]
            grid = list(map(operator.index, bound.grid(request.grid)))
        if min(grid) > 0:
            launch, pool = compiled.launcher, _native.function("torch.thread_pool")()
            try:
                launch(pool, grid, cells)
            except RuntimeError as error:
                raise KernelError(RuntimeError, str(error)) from None
        return compiled

    def autotuner(self, autotuner: Any) -> Any:
        return cpu_autotuner(autotuner)


BACKEND = CpuBackend()
