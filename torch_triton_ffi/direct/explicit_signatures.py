"""`tff.build_kernel` and `tff.launch_kernel`: compiling a kernel for types that a user states."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _compat, _native
from .._errors import TffRuntimeError, TffTypeError, TffValueError
from ..backends.base import Backend
from ..backends.routing import backend_for
from ..kernel import dlpack
from ..kernel.arguments import extents_of, without_constexpr
from ..kernel.signature import Signature
from .arrays import as_plain_tensors, check_not_read_only, has_arrays, launch_on_arrays
from .function import NativeFunction

_TARGET = re.compile(r"sm_(\d{2,3})a?")
_CUDA = torch.device("cuda")


@dataclass(frozen=True, eq=False)
class Binary:
    """One compilation of a kernel, from `tff.build_kernel`. A CPU's has no `ptx` or `cubin`."""

    name: str
    target: str
    shared_bytes: int
    ptx: str | None = field(repr=False)
    cubin: bytes | None = field(repr=False)
    _signature: Signature = field(repr=False)
    _backend: Backend = field(repr=False)
    _compiled: Any = field(repr=False)
    _by_device: dict[torch.device, NativeFunction] = field(repr=False, default_factory=dict)


def _jit_function(caller: str, name: str, kernel: Any) -> Any:
    if not _compat.is_jit_callable(kernel):
        raise TffTypeError(
            f"{caller}: expected '{name}' to be a @triton.jit kernel, but got {kernel!r}. For an "
            "autotuned one, pass its .fn and give a config's values as constants."
        )
    return _compat.as_jit_function(kernel)


def _device_of(device: Any) -> torch.device:
    if device is None:
        return _CUDA if torch.cuda.is_available() else torch.device("cpu")
    chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    gpus = range(torch.cuda.device_count())
    if chosen.type != "cpu" and (chosen.type != "cuda" or (chosen.index or 0) not in gpus):
        raise TffValueError(
            f"tff.build_kernel: expected 'device' to be the CPU or one of {len(gpus)} GPUs, but "
            f"got {device!r}. To compile for a GPU that is not here, pass a target such as 'sm_90'."
        )
    return chosen


def build_kernel(
    kernel: Any,
    signature: str,
    constants: Mapping[str, Any] | None = None,
    num_warps: int = 4,
    num_stages: int = 3,
    device: int | str | torch.device | None = None,
    target: str | None = None,
) -> Binary:
    """Compiles a kernel for the types that you state.

    Args:
        kernel: A `@triton.jit` kernel.
        signature: The type of each parameter that is not a constant, such as "*fp32,i32". A
            type that ends in ":16" promises an address or a value that is a multiple of 16.
        constants: The constexprs' values, and those of any other parameters to compile in.
        device: Where it will run. By default the current GPU, or the CPU if there is none.
        target: A GPU architecture such as "sm_90", in place of a device. It needs no GPU.
    """
    kernel = _jit_function("tff.build_kernel", "kernel", kernel)
    if device is not None and target is not None:
        raise TffValueError(
            f"tff.build_kernel: expected 'device' or 'target', but got {device!r} and {target!r}. "
            "Leave one out."
        )
    if not isinstance(num_warps, int) or num_warps < 1 or num_warps & (num_warps - 1):
        raise TffValueError(
            f"tff.build_kernel: expected 'num_warps' to be a power of 2, but got {num_warps!r}. "
            "Try 4 or 8."
        )
    options = {"num_warps": num_warps, "num_stages": num_stages}
    parsed = Signature.parse(kernel, signature, constants or {}, options)
    if target is None:
        chosen = _device_of(device)
        backend = backend_for(chosen)
        target = backend.target_of(chosen)
    elif match := _TARGET.fullmatch(str(target)):
        backend, target = backend_for(_CUDA), f"sm_{match[1]}"
    else:
        raise TffValueError(
            f"tff.build_kernel: expected a 'target' such as 'sm_90', but got {target!r}. For the "
            "CPU, pass device='cpu'."
        )
    compiled = backend.build(parsed, target)
    if target == "cpu":
        return Binary(compiled.name, target, 0, None, None, parsed, backend, compiled)
    metadata, code = compiled.metadata, (compiled.asm.get("ptx"), compiled.asm["cubin"])
    return Binary(metadata.name, target, metadata.shared, *code, parsed, backend, compiled)


def launch_kernel(fn: Any, binary: Binary, grid: Any, **arguments: Any) -> None:
    """Launches a binary from `build_kernel`, on the current stream.

    Args:
        fn: The kernel that `binary` was built from.
        grid: Up to three extents, or a function that returns them for a dict of the arguments.
        arguments: The kernel's arguments, by name. Constants, `num_warps` and `num_stages` may be
            left out.
    """
    if not isinstance(binary, Binary):
        raise TffTypeError(
            f"tff.launch_kernel: expected 'binary' to come from tff.build_kernel, but got "
            f"{binary!r}."
        )
    signature = binary._signature
    if _jit_function("tff.launch_kernel", "fn", fn).fn is not signature.kernel.fn:
        raise TffValueError(
            f"tff.launch_kernel: expected 'fn' to be the kernel {binary.name} that 'binary' was "
            f"built from, but got another, {fn.__name__}. Build a binary for that kernel."
        )
    if has_arrays((), arguments):
        launch = functools.partial(launch_kernel, fn, binary)
        launch_on_arrays(f"kernel {binary.name}", (), launch, grid, (), arguments)
        return
    values = signature.bind(arguments)
    written = binary._backend.written(binary._compiled, None)
    names = list(signature.types)
    check_not_read_only(binary.name, {names[i]: values[names[i]] for i in written})
    extents = extents_of(grid, values)
    passed = as_plain_tensors([values[name] for name in signature.passed])
    _function_for(binary, values)(*map(without_constexpr, extents), *passed)


def _function_for(binary: Binary, values: dict[str, Any]) -> NativeFunction:
    """The function that launches `binary` on the device of the tensors among `values`."""
    devices = {v.device: name for name, v in values.items() if isinstance(v, torch.Tensor)}
    if len(devices) > 1:
        places = " and ".join(f"'{name}' on {device}" for device, name in devices.items())
        raise TffValueError(
            f"kernel {binary.name}: expected tensors on one device, but got {places}. Move them."
        )
    device = next(iter(devices), None) or torch.device("cpu")
    if not devices and binary.target != "cpu":
        device = torch.device("cuda", torch.cuda.current_device())
    if device not in binary._by_device:
        load = functools.partial(_load, binary, device)
        binary._by_device[device] = NativeFunction(f"kernel {binary.name}", None, load)
    return binary._by_device[device]


def _load(binary: Binary, device: torch.device, on_compile: Callable[[], None]) -> Any:
    backend, signature = backend_for(device), binary._signature
    if why := _compat.why_triton_is_unchecked():
        raise TffRuntimeError(f"kernel {binary.name}: {why}.")
    if backend is not binary._backend or backend.target_of(device) != binary.target:
        raise TffValueError(
            f"kernel {binary.name}: expected tensors on a device of its target, {binary.target}, "
            f"but got them on {device}. Move them, or build it with device='{device}'."
        )
    with torch.cuda.device(device if device.type == "cuda" else -1):
        record = backend.describe(binary._compiled, None)
    # C++ is passed only the arguments that are not constants, so their positions change.
    positions = {list(signature.types).index(n): i for i, n in enumerate(signature.passed)}
    parameters = [p | {"argument": positions[p["argument"]]} for p in record["parameters"]]
    place = dlpack.to_device(device)
    return _native.torch.binary_launch_function(
        _native.kernel.variant_launch_function(record | {"parameters": parameters}, place),
        binary.name,
        place,
        [positions[index] for index in record["written"]],
        [name if name in signature.aligned else "" for name in signature.passed],
    )
