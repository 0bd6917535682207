"""Triton's kernels, autotuners, hooks and settings."""

import contextlib
import copy
import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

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


# The releases whose choice of variant, parameters and launch the tests have held against ours.
CHECKED_TRITONS = ("3.6", "3.7", "3.8", "3.9")


def why_triton_is_unchecked() -> str | None:
    import triton

    if ".".join(triton.__version__.split(".")[:2]) in CHECKED_TRITONS:
        return None
    return (
        f"Triton {triton.__version__} may launch kernels otherwise than the releases that "
        f"torch_triton_ffi knows, {CHECKED_TRITONS[0]} to {CHECKED_TRITONS[-1]}. Use one of those, "
        "or upgrade torch_triton_ffi"
    )


def swap_wrap_triton(enabled: bool) -> bool:
    """Sets whether `wrap_triton` sends this thread's launches to torch. Gives the old value."""
    previous = library_triton.is_wrap_triton_enabled()
    library_triton.wrap_triton_enabled.value = enabled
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


def wrap_autotuner_benchmark(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wraps the method that times one config."""
    from triton.runtime import Autotuner

    Autotuner._bench = wrap(Autotuner._bench)


def before_compiles(notify: Callable[[str, dict[str, str], list[dict[str, str]]], None]) -> None:
    """Tells the kernel's name, the choices of the new variant and those of the ones that it has."""
    import triton

    compile_ = triton.JITFunction._do_compile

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

    triton.JITFunction._do_compile = notifying


def variant_choice(type_: Any, value: Any, is_aligned: bool) -> str:
    return str(value) if type_ == "constexpr" else f"{type_}{':16' * is_aligned}"


def active_driver_point() -> tuple[Any, str]:
    """The property through which Triton and host functions ask about the GPU."""
    from triton.runtime import driver

    return type(driver), "active"


def gpu_target(architecture: int) -> Any:
    from triton.backends.compiler import GPUTarget

    return GPUTarget("cuda", architecture, 32)


def copy_autotuner(autotuner: Any, results: dict[Any, Any], timer: Callable[..., Any]) -> Any:
    """An autotuner with other results and another timer, which leaves the disk cache alone."""
    twin = copy.copy(autotuner)
    twin.cache, twin.do_bench, twin.cache_results = results, timer, False
    return twin


_LAUNCH_HOOKS = ("launch_enter_hook", "launch_exit_hook")


def has_launch_hooks() -> bool:
    from triton import knobs

    hooks = (getattr(knobs.runtime, name) for name in _LAUNCH_HOOKS)
    return bool(knobs.compilation.instrumentation_mode) or any(
        getattr(hook, "calls", hook) for hook in hooks
    )


def _notifying(instance: Any, methods: Sequence[str], notify: Callable[[], object]) -> None:
    """Has `instance` call `notify` after each of these methods."""
    cls = type(instance)
    if hasattr(cls, "_notifies"):
        return

    def wrapped(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (method(*args, **kwargs), notify())[0]

    members: dict[str, Any] = {name: wrapped(getattr(cls, name)) for name in methods}
    instance.__class__ = type(cls.__name__, (cls,), members | {"_notifies": True})


def on_new_launch_hook(notify: Callable[[], object]) -> None:
    from triton import knobs

    _notifying(knobs.runtime, ["__setattr__"], notify)
    for chain in (getattr(knobs.runtime, name) for name in _LAUNCH_HOOKS):
        if isinstance(chain, knobs.HookChain):
            _notifying(chain, ["add", "remove"], notify)


def on_new_pre_run_hook(notify: Callable[[], None]) -> None:
    import triton

    add = triton.JITFunction.add_pre_run_hook

    def add_and_notify(kernel: Any, hook: Callable[..., Any]) -> None:
        add(kernel, hook)
        notify()

    triton.JITFunction.add_pre_run_hook = add_and_notify


def users_allocator() -> Any:
    """What `triton.set_allocator` has given this thread, or None."""
    from triton.runtime import _allocation

    allocator = _allocation._allocator.get()
    return None if isinstance(allocator, _allocation.NullAllocator) else allocator


@contextlib.contextmanager
def using_allocator(allocator: Callable[..., Any]) -> Iterator[None]:
    from triton.runtime import _allocation

    token = _allocation._allocator.set(allocator)
    try:
        yield
    finally:
        _allocation._allocator.reset(token)


@functools.cache
def descriptor_classes() -> tuple[Any, ...]:
    """The tensor descriptors that are made on the host."""
    from triton.experimental.gluon.nvidia import hopper
    from triton.tools import tensor_descriptor

    names = ("TensorDescriptor", "TensorDescriptorIm2Col")
    found = (
        getattr(module, name, None) for module in (tensor_descriptor, hopper) for name in names
    )
    return tuple(filter(None, found))


def launch_option_names() -> list[str]:
    from triton.backends.nvidia.compiler import CUDAOptions

    return list(CUDAOptions.__dataclass_fields__)


def takes_varargs(kernel: Any) -> bool:
    return any(p.kind is p.VAR_POSITIONAL for p in kernel.signature.parameters.values())


def triton_debugs() -> bool:
    from triton import knobs

    return bool(knobs.runtime.debug)


def compiled_launch_point() -> tuple[Any, str]:
    """The attribute that a launch of a compiled kernel goes through, whatever its route."""
    from triton.backends.nvidia.driver import CudaLauncher

    return CudaLauncher, "__call__"


def triton_device_index() -> int:
    from triton.runtime import driver

    return int(driver.active.get_current_device())


def compiled_count(kernel: Any) -> int:
    return len(kernel.device_caches[triton_device_index()][0])


def check_resources(compiled: Any) -> None:
    """Raises Triton's OutOfResources if the current device cannot run `compiled`."""
    compiled._init_handles()
    if getattr(compiled._run, "args", None):  # a failed load leaves a function that raises again
        compiled._run()
