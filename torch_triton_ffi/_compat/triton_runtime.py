"""Triton's kernels, autotuners and launches, and which releases of Triton we support."""

import copy
import functools
import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._library import triton as library_triton

from .. import _interrupts


@functools.cache
def has_triton() -> bool:
    try:
        with _interrupts.held():
            importlib.import_module("triton.runtime")
    except ImportError:
        return False
    return True


# The releases for which the tests have compared Triton's variants, parameters and launches with
# ours. Under any other release, Triton makes every launch itself.
CHECKED_TRITONS = ("3.6", "3.7", "3.8", "3.9")


def _foreign_platform() -> str | None:
    """The platform that Triton launches on, or None for CUDA. This starts no driver."""
    from triton.runtime import driver

    if torch.version.hip:
        return "ROCm"
    active = driver._active
    if active is None or any(cls.__name__ == "CudaDriver" for cls in type(active).__mro__):
        return None
    backend = active.get_current_target().backend
    return None if backend == "cuda" else "ROCm" if backend == "hip" else str(backend)


def why_triton_is_unchecked() -> str | None:
    """Why only Triton itself may launch its kernels, or None if native launches match its own."""
    import triton

    if platform := _foreign_platform():
        return (
            f"Triton launches kernels on {platform} here, and native launches need NVIDIA's CUDA; "
            "use an NVIDIA GPU, or ignore this"
        )
    if ".".join(triton.__version__.split(".")[:2]) in CHECKED_TRITONS:
        return None
    return (
        f"Triton {triton.__version__} may launch kernels otherwise than the releases that "
        f"torch_triton_ffi knows, {CHECKED_TRITONS[0]} to {CHECKED_TRITONS[-1]}; use one of those, "
        "or upgrade torch_triton_ffi"
    )


def swap_wrap_triton(enabled: bool) -> bool:
    """Sets whether `wrap_triton` sends this thread's launches to torch. Returns the old value."""
    # Every fall-back comes here twice, so this avoids a call of torch's `is_wrap_triton_enabled`.
    settings = library_triton.wrap_triton_enabled.__dict__
    previous: bool = settings.get("value", library_triton.wrap_triton_enabled_default)
    settings["value"] = enabled
    return previous


def triton_interprets() -> bool:
    from triton import knobs

    return bool(knobs.runtime.interpret)


def launchable_classes() -> list[type]:
    """The classes whose `run` method performs one launch."""
    import triton

    if triton_interprets():
        import triton.runtime.interpreter
    interpreter = sys.modules.get("triton.runtime.interpreter")
    return [triton.JITFunction, *([interpreter.InterpretedFunction] if interpreter else [])]


def as_jit_function(kernel: Any) -> Any:
    """`kernel`, or what it would have been without TRITON_INTERPRET."""
    import triton

    return triton.JITFunction(kernel.fn, **kernel.kwargs) if is_interpreted(kernel) else kernel


@functools.cache
def _jit_module() -> Any:
    return importlib.import_module("triton.runtime.jit")


def is_interpreted(kernel: Any) -> bool:
    return not isinstance(kernel, _jit_module().JITFunction)


def is_jit_callable(value: object) -> bool:
    if isinstance(value, _jit_module().JITCallable):
        return True
    return isinstance(value, tuple(launchable_classes()))


def globals_of_kernel(kernel: Any) -> list[tuple[dict[str, Any], str]]:
    """The namespace and name of each global that Triton checks before it launches `kernel`."""
    return [(scope, name) for (name, _), (_, scope) in kernel.used_global_vals.items()]


def innermost_kernel(kernel: Any) -> Any:
    """The `@triton.jit` function beneath any autotuners and heuristics."""
    while not is_jit_callable(kernel):
        kernel = kernel.fn
    return kernel


def reporting_compiles(
    notify: Callable[[str, dict[str, str], list[dict[str, str]]], None],
    compile_: Callable[..., Any],
) -> Callable[..., Any]:
    """Wraps `JITFunction._do_compile`, so that it first calls `notify`.

    `notify` gets the kernel's name, the specialisation of the new variant, and those of the
    variants that the kernel already has.
    """

    def choices(types: Any, constants: Any, attributes: Any, options: Any) -> Any:
        found = {name: str(getattr(options, name)) for name in ("num_warps", "num_stages")}
        for i, (name, type_) in enumerate(types.items()):
            found[name] = variant_choice(type_, constants.get((i,)), bool(attributes.get((i,))))
        return found

    def notifying(
        kernel: Any, key: Any, types: Any, device: Any, constants: Any, options: Any, *rest: Any
    ) -> Any:
        known = [k for k in kernel.device_caches[device][0].values() if hasattr(k, "src")]
        notify(
            kernel.__name__,
            choices(types, constants, rest[0], options),
            [choices(k.src.signature, k.src.constants, k.src.attrs, k.metadata) for k in known],
        )
        return compile_(kernel, key, types, device, constants, options, *rest)

    return notifying


def variant_choice(type_: Any, value: Any, is_aligned: bool) -> str:
    """Describes how a variant is specialised for one parameter, such as "*fp32:16" or "128"."""
    return str(value) if type_ == "constexpr" else f"{type_}{':16' * is_aligned}"


def gpu_target(architecture: int) -> Any:
    from triton.backends.compiler import GPUTarget

    return GPUTarget("cuda", architecture, 32)


def copy_autotuner(autotuner: Any, results: dict[Any, Any], timer: Callable[..., Any]) -> Any:
    """An autotuner with other results and another timer, which leaves the disk cache alone."""
    twin = copy.copy(autotuner)
    twin.cache, twin.do_bench, twin.cache_results = results, timer, False
    return twin


def rebind_restore_hooks(members: dict[str, Any], autotuner: Any) -> None:
    """Points the `restore_value` hooks among an autotuner's `members` at `autotuner`.

    Triton's hooks are closures over the autotuner that made them, so a copy would use the
    original's.
    """
    from triton.runtime import Autotuner

    if not members.get("restore_value"):
        return
    for name in ("pre_hook", "post_hook"):
        hook = members[name]
        if getattr(hook, "__module__", None) == Autotuner.__module__ and hook.__closure__:
            cells = tuple(
                types.CellType(autotuner) if isinstance(cell.cell_contents, Autotuner) else cell
                for cell in hook.__closure__
            )
            members[name] = types.FunctionType(
                hook.__code__, hook.__globals__, None, hook.__defaults__, cells
            )


def without_pre_run_hooks(kernel: Any) -> Any:
    """A kernel that compiles into the same caches as `kernel`, but has no pre-run hooks."""
    if not kernel.pre_run_hooks:
        return kernel
    kernel.cache_key  # noqa: B018  (Its first use records which globals the kernel reads.)
    twin = object.__new__(type(kernel))
    vars(twin).update(vars(kernel), pre_run_hooks=[])
    return twin


@functools.cache
def descriptor_classes() -> tuple[Any, ...]:
    """The tensor descriptors that are made on the host."""
    from triton.experimental.gluon.nvidia import hopper
    from triton.tools import tensor_descriptor

    names = ("TensorDescriptor", "TensorDescriptorIm2Col")
    modules = (tensor_descriptor, hopper)
    return tuple(getattr(m, name) for m in modules for name in names if hasattr(m, name))


def launch_option_names() -> list[str]:
    from triton.backends.nvidia.compiler import CUDAOptions

    return list(CUDAOptions.__dataclass_fields__)


def takes_varargs(kernel: Any) -> bool:
    return any(p.kind is p.VAR_POSITIONAL for p in kernel.signature.parameters.values())


def compiled_launch_code() -> types.CodeType:
    """The code that every launch of a compiled kernel from Python runs, whatever its route."""
    from triton.backends.nvidia.driver import CudaLauncher

    return CudaLauncher.__call__.__code__  # type: ignore[no-any-return]


def triton_device_index() -> int:
    from triton.runtime import driver

    return int(driver.active.get_current_device())


def compiled_count(kernel: Any) -> int:
    """How many variants Triton has compiled of `kernel` for the current device."""
    return len(kernel.device_caches[triton_device_index()][0])


def loaded_function(compiled: Any) -> int:
    """Makes Triton load `compiled`, if it has not yet, and returns the CUfunction.

    Raises Triton's OutOfResources if the current device cannot run the kernel.
    """
    compiled._init_handles()
    if getattr(compiled._run, "args", None):  # a failed load leaves a function that raises again
        compiled._run()
    return int(compiled.function)


def unloaded_copy(compiled: Any) -> Any:
    """A copy of a compiled kernel for another device, since each can be loaded on only one."""
    twin = copy.copy(compiled)
    twin.module = twin.function = twin._run = None
    return twin


# The options that a compiled kernel's metadata keeps as a launch gave them.
_OPTIONS_IN_METADATA = (
    *("num_warps", "num_ctas", "num_stages", "maxnreg"),
    *("enable_fp_fusion", "launch_cooperative_grid", "launch_pdl"),
)


def source_of_compiled(compiled: Any, args: Any) -> tuple[Any, dict[str, Any]] | None:
    """The kernel and the arguments, by name, that `compiled[grid](*args)` in effect launches.

    A compiled kernel ignores what it is passed for a value that was compiled in. The result is None
    if it was not made from a `@triton.jit` function, or if `args` do not fit that.
    """
    kernel = getattr(compiled.src, "fn", None)
    if not isinstance(kernel, _jit_module().JITFunction) or len(args) != len(kernel.params):
        return None
    constants = compiled.src.constants
    if any(len(path) > 1 for path in constants):
        return None
    named = enumerate(zip(kernel.arg_names, args, strict=True))
    return kernel, {name: constants.get((i,), value) for i, (name, value) in named}


def options_of_compiled(compiled: Any) -> dict[str, Any]:
    return {name: getattr(compiled.metadata, name) for name in _OPTIONS_IN_METADATA}


def kernel_interface() -> type:
    from triton.runtime import KernelInterface

    return KernelInterface  # type: ignore[no-any-return]


def function_of_kernel(kernel: Any) -> types.FunctionType | None:
    """The Python function beneath a kernel and its wrappers, if they show it as Triton's do."""
    while isinstance(kernel, kernel_interface()):
        kernel = getattr(kernel, "fn", None)
    return kernel if isinstance(kernel, types.FunctionType) else None
