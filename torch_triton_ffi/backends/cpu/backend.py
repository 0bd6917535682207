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
from ...kernel.intercept import LaunchRequest
from ...kernel.parameters import Record, descriptors_of, flatten, parameter_records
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
    """One compiled variant of a kernel: the CPU's counterpart of Triton's CompiledKernel."""

    kernel: Any  # kept alive, because the variant cache is keyed by the kernel's id()
    name: str
    signature: dict[str, Any]
    written: frozenset[int]
    record: Record
    launch: Callable[..., None]

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"a kernel that was compiled for the CPU has no '{name}'. Read that attribute only "
            "after a launch on CUDA tensors."
        )


def _unsupported(kernel: Any, what: str) -> KernelError:
    return KernelError.lacking(kernel.__name__, what, Reason.of_function("", kernel.fn))


def _translated(
    kernel: Any, lower: Callable[[], Any], request: LaunchRequest | None
) -> tuple[str, dict[str, Any], Record]:
    """Returns a kernel's C++ source, its signature, and the record that describes it to C++.

    `lower` runs Triton's front end. The caller adds the compiled code and the parameters to the
    record.
    """
    if kernel.is_gluon():
        raise _unsupported(kernel, "Gluon")
    triton_module, signature, options = lower()
    if options.launch_cooperative_grid:  # such programs wait for one another, and could deadlock
        raise _unsupported(kernel, "launch_cooperative_grid")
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
def _reporting_build_errors(kernel: Any) -> Iterator[None]:
    try:
        yield
    except (BuildError, OSError) as error:
        text = f"cannot build kernel {kernel.__name__} for the CPU: {error}"
        raise KernelError(RuntimeError, text) from None


def _build(kernel: Any, lower: Callable[[], Any], request: LaunchRequest | None) -> CpuKernel:
    source, signature, record = _translated(kernel, lower, request)
    with _reporting_build_errors(kernel):
        _native.bridge()
        function = toolchain.load(source)[ENTRY]
    record["cpu_entry"] = ctypes.cast(function, ctypes.c_void_p).value
    launch = _native.kernel.cpu_launch_function(record)
    written = frozenset(record["written"])
    return CpuKernel(kernel, kernel.__name__, signature, written, record, launch)


def _argument_word(parameter: Record, values: list[Any]) -> int:
    """Packs one argument into the first bytes of a signed 64-bit word, as the kernel reads it."""
    if "constant" in parameter:
        return int(parameter["constant"][-1])
    type_name, value = parameter["type"], values[parameter["argument"]]
    if type_name in _FLOAT_FORMATS:
        format_ = _FLOAT_FORMATS[type_name]
        packed = struct.pack(format_, ctypes.c_float(value).value if format_ == "f" else value)
        # Triton's own launch truncates a float to bfloat16, and does not round it.
        return int.from_bytes(packed[2:] if type_name == "bf16" else packed, "little", signed=True)
    if isinstance(value, _compat.FakeTensor):
        raise KernelError(RuntimeError, "a kernel cannot run on a fake tensor. Use tff.op.")
    word = value.data_ptr() if hasattr(value, "data_ptr") else operator.index(value or 0)
    return ctypes.c_int64(word).value


def _parameters(signature: dict[str, Any], request: LaunchRequest | None) -> list[Record]:
    return parameter_records(signature, descriptors_of(request))


class CpuBackend(Backend):
    """The `Backend` for CPU tensors. It keeps every variant that it has compiled."""

    def __init__(self) -> None:
        self._variants: dict[tuple[int, str], CpuKernel] = {}
        # For each kernel, what its variants were specialised on. `tff.frozen` uses this to say why
        # a call needs a new variant.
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

    def describe(self, compiled: CpuKernel, request: LaunchRequest | None) -> Record:
        return compiled.record | {"parameters": _parameters(compiled.signature, request)}

    def summary(self, compiled: CpuKernel) -> str:
        return "compiled for the CPU"

    def export(self, request: LaunchRequest, target: str) -> Portable:
        front_end = _compat.FrontEnd(request.kernel, request.args, request.kwargs)
        source, signature, record = _translated(request.kernel, front_end.module, request)
        with _reporting_build_errors(request.kernel):
            code = toolchain.portable_library(source, target)
        return Portable(record | {"parameters": _parameters(signature, request)}, code)

    def run(self, request: LaunchRequest) -> CpuKernel:
        for hook in request.kernel.pre_run_hooks:
            hook(*request.args, **request.kwargs)
        with _compat.no_torch_function():
            compiled = self.compile(request, lambda: None)
            if request.warmup:
                return compiled
            bound = request.bind()
            values = list(flatten(bound).arguments.values())
            words = [
                _argument_word(record, values)
                for record in _parameters(compiled.signature, request)
            ]
            grid = list(map(operator.index, bound.grid(request.grid)))
        if min(grid) > 0:
            pool = _native.torch.thread_pool()
            try:
                compiled.launch(pool, grid, words)
            except RuntimeError as error:
                raise KernelError(RuntimeError, str(error)) from None
        return compiled

    def autotuner(self, autotuner: Any) -> Any:
        return cpu_autotuner(autotuner)


BACKEND = CpuBackend()
