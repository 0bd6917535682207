"""Compiles and launches Triton kernels for CPU tensors."""

import contextlib
import ctypes
import dataclasses
import functools
import operator
import struct
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ... import _compat, _native
from ..._errors import KernelError, Reason
from ..._native.build import BuildError
from ...kernel import frozen
from ...kernel.arguments import BoundLaunch
from ...kernel.intercept import LaunchRequest
from ...kernel.parameters import Record, descriptors_of, flat_values, parameter_records
from ...kernel.signature import Signature
from ...kernel.writes import written_in
from ..base import Backend, Portable
from . import toolchain
from .contraction import contract
from .ir import Module
from .translate import ENTRY, translate
from .tuning import cpu_autotuner

_FLOAT_FORMATS = {"fp16": "e", "bf16": "f", "fp32": "f", "fp64": "d"}


@dataclasses.dataclass(frozen=True)
class CpuKernel:
    """One variant. A launch on the CPU returns it, where Triton's returns a CompiledKernel."""

    kernel: Any  # kept alive, because variants are found by its id
    name: str
    signature: dict[str, Any]
    written: frozenset[int]
    record: dict[str, Any]
    launcher: Callable[..., None]

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"a kernel that was compiled for the CPU has no '{name}'. Read that only for CUDA "
            "tensors."
        )


def _refusal(kernel: Any, what: str) -> KernelError:
    return KernelError.lacking(kernel.__name__, what, Reason.of_function("", kernel.fn))


def _translated(
    kernel: Any, lower: Callable[[], Any], request: LaunchRequest | None
) -> tuple[str, dict[str, Any], Record]:
    """Its C++, its signature and its record, less its code and its parameters."""
    if kernel.is_gluon():
        raise _refusal(kernel, "Gluon")
    triton_module, signature, options = lower()
    if options.launch_cooperative_grid:  # its programs wait for one another
        raise _refusal(kernel, "launch_cooperative_grid")
    written = written_in(triton_module, _parameters(signature, request))
    entry = triton_module.get_entry_func_name()
    module = Module(_compat.print_generically(triton_module))
    if options.enable_fp_fusion:
        contract(module.root)
    translation = translate(module, entry, kernel.__name__)
    record = {
        "name": kernel.__name__,
        "arena_bytes": translation.arena_bytes,
        "work": translation.work,
        "assertions": translation.assertions,
        "scratch_bytes": 0,
        "written": sorted(written),
    }
    return translation.source, signature, record


@contextlib.contextmanager
def _building(kernel: Any) -> Iterator[None]:
    try:
        yield
    except (BuildError, OSError) as error:
        text = f"cannot build kernel {kernel.__name__} for the CPU: {error}"
        raise KernelError(RuntimeError, text) from None


def _build(kernel: Any, lower: Callable[[], Any], request: LaunchRequest | None) -> CpuKernel:
    source, signature, record = _translated(kernel, lower, request)
    with _building(kernel):
        _native.bridge()
        function = toolchain.load(source)[ENTRY]
    record["cpu_entry"] = ctypes.cast(function, ctypes.c_void_p).value
    launcher = _native.function("kernel.cpu_launcher")(record)
    written = frozenset(record["written"])
    return CpuKernel(kernel, kernel.__name__, signature, written, record, launcher)


def _cell(parameter: Record, values: list[Any]) -> int:
    """A signed 64-bit word, whose first bytes are the parameter."""
    if "constant" in parameter:
        return int(parameter["constant"][-1])
    type_name, value = parameter["type"], values[parameter["argument"]]
    if type_name in _FLOAT_FORMATS:
        format_ = _FLOAT_FORMATS[type_name]
        packed = struct.pack(format_, ctypes.c_float(value).value if format_ == "f" else value)
        # Triton truncates to bfloat16.
        return int.from_bytes(packed[2:] if type_name == "bf16" else packed, "little", signed=True)
    if isinstance(value, _compat.FakeTensor):
        raise KernelError(RuntimeError, "a kernel cannot run on a fake tensor. Use tff.op.")
    word = value.data_ptr() if hasattr(value, "data_ptr") else operator.index(value or 0)
    return ctypes.c_int64(word).value


def _parameters(signature: dict[str, Any], request: LaunchRequest | None) -> list[Record]:
    return parameter_records(signature, descriptors_of(request))


class CpuBackend(Backend):
    def __init__(self) -> None:
        self._variants: dict[tuple[int, str], CpuKernel] = {}
        self._choices: dict[int, list[dict[str, str]]] = {}

    def compile(self, request: LaunchRequest, on_compile: Callable[[], None]) -> CpuKernel:
        front_end = _compat.FrontEnd(request.kernel, request.args, request.kwargs)
        key = (id(request.kernel), front_end.key)
        if key not in self._variants:
            earlier = self._choices.setdefault(id(request.kernel), [])
            frozen.check_variant(request.kernel.__name__, front_end.choices, earlier)
            self._variants[key] = _build(request.kernel, front_end.module, request)
            earlier.append(front_end.choices)
            on_compile()
        return self._variants[key]

    def target_of(self, device: torch.device) -> str:
        return "cpu"

    def build(self, signature: Signature, target: str) -> CpuKernel:
        frozen.check_compile(signature.kernel.__name__, "tff.build_kernel was called")
        stated = signature.kernel, signature.types, signature.constants, signature.options
        return _build(signature.kernel, functools.partial(_compat.triton_module, *stated), None)

    def written(self, compiled: CpuKernel, request: LaunchRequest | None) -> frozenset[int]:
        return compiled.written

    def describe(self, compiled: CpuKernel, request: LaunchRequest | None) -> dict[str, Any]:
        return compiled.record | {"parameters": _parameters(compiled.signature, request)}

    def export(self, request: LaunchRequest, target: str) -> Portable:
        front_end = _compat.FrontEnd(request.kernel, request.args, request.kwargs)
        source, signature, record = _translated(request.kernel, front_end.module, request)
        with _building(request.kernel):
            code = toolchain.portable_library(source, target)
        return Portable(record | {"parameters": _parameters(signature, request)}, code)

    def run(self, request: LaunchRequest) -> CpuKernel:
        for hook in request.kernel.pre_run_hooks:
            hook(*request.args, **request.kwargs)
        with _compat.no_torch_function():
            compiled = self.compile(request, lambda: None)
            if request.warmup:
                return compiled
            bound = BoundLaunch.of(request, request.kernel)
            values = flat_values(request.kernel, bound)
            cells = [_cell(record, values) for record in _parameters(compiled.signature, request)]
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
