"""`tff.jit`, which makes a Triton kernel launch from C++ with no change to its callers."""

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .. import _compat
from .._errors import TffTypeError
from ..backends.routing import launching_on_cpu
from ..kernel.arguments import tensors_in
from ..kernel.intercept import current_handler
from ..kernel.interpreted import undoing_writes
from ..kernel.tuning import uses_tritons_run
from .arrays import ReadOnlyView, check_not_read_only, has_arrays, launch_on_arrays
from .launch import DirectKernel, Diversion, GridOfOptions

Kernel = TypeVar("Kernel")


def jit(kernel: Kernel) -> Kernel:
    """Makes `kernel[grid](...)` bind, specialise and launch in C++.

    Args:
        kernel: A `@triton.jit` or Gluon kernel, with or without `autotune` and `heuristics` on it.

    Returns:
        A kernel of the same class, for use wherever `kernel` was. `kernel` itself is unchanged.
    """
    from triton.runtime import KernelInterface

    if not isinstance(kernel, KernelInterface):
        raise TffTypeError(
            f"tff.jit: expected a Triton kernel, but got {kernel!r}. Put @tff.jit above "
            "@triton.jit."
        )
    return _jit(kernel)  # type: ignore[no-any-return]


def direct_kernel_of(kernel: object) -> DirectKernel | None:
    """The DirectKernel that launches `kernel`, or None if `kernel` is not from `tff.jit`."""
    return getattr(type(kernel), "_tff_direct", None)


def jit_in_place(kernel: Any) -> Any:
    """Makes `kernel` itself launch from C++, by giving it or a kernel beneath it another class.

    Returns the object that was changed, whose class is a subclass of its old one, or else None.
    """
    from triton.runtime import KernelInterface

    while isinstance(kernel, KernelInterface) and not direct_kernel_of(kernel):
        if _can_launch_directly(kernel):
            # The misses go to an object of the old class, which shares the kernel's attributes.
            original = object.__new__(type(kernel))
            original.__dict__ = vars(kernel)
            kernel.__class__ = type(_launched_directly(original))
            return kernel
        kernel = getattr(kernel, "fn", None)
    return None


def _can_launch_directly(kernel: Any) -> bool:
    from triton.runtime import Autotuner, JITFunction

    inner = getattr(kernel, "fn", None)
    is_plain_tuner = (
        isinstance(kernel, Autotuner)
        and uses_tritons_run(kernel)
        and isinstance(inner, JITFunction)
        and not direct_kernel_of(inner)
        and not any(config.pre_hook for config in kernel.configs)
    )
    return is_plain_tuner or isinstance(kernel, JITFunction)


def _jit(kernel: Any) -> Any:
    from triton.runtime import KernelInterface

    if direct_kernel_of(kernel):
        return kernel
    if _compat.triton_interprets():
        return _interpreted(kernel)
    if _can_launch_directly(kernel):
        return _launched_directly(kernel)
    inner = getattr(kernel, "fn", None)
    if isinstance(inner, KernelInterface):
        return _over_native_kernel(kernel, _jit(inner))
    return kernel


def _twin_of(kernel: Any, members: dict[str, Any]) -> Any:
    """Makes an object with `members` as its attributes, in a new subclass of the kernel's class.

    Torch and Triton recognise a kernel by its class. Each twin has a subclass of its own because
    Python looks `__getitem__` up on the class.
    """
    cls = type(kernel)
    twin: Any = object.__new__(type(cls.__name__, (cls,), {"_tff_direct": None}))
    twin.__dict__ = members
    return twin


def _launched_directly(kernel: Any) -> Any:
    """A twin that shares the kernel's attributes, and whose launches go straight to C++."""
    twin = _twin_of(kernel, vars(kernel))
    cls = type(twin)

    def use_entry(entry: Any) -> None:
        # The grid becomes the entry's first argument, with no Python frame.
        cls.__getitem__ = staticmethod(functools.partial(types.MethodType, entry))

    def run(self: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup:
            return kernel.run(*args, grid=grid, warmup=True, **kwargs)
        if type(grid) is Diversion:
            return grid.launch(args, kwargs)
        if type(grid) is GridOfOptions:
            grid.note_options(kernel, kwargs)
        return direct.entry(grid, *args, **kwargs)

    cls._tff_direct = direct = DirectKernel(kernel, use_entry)
    cls.run = run
    return twin


def _over_native_kernel(wrapper: Any, inner: Any) -> Any:
    """A twin of a wrapper that must run as Python, around the kernel `inner` from `tff.jit`.

    Heuristics are such a wrapper, and so is an autotuner whose configs have a `pre_hook`.
    """
    twin = _twin_of(wrapper, vars(wrapper) | {"fn": inner})
    type(twin)._tff_direct = direct_kernel_of(inner)

    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The twin's `__getitem__` hides the hook by which a trace guards heuristics and configs.
        if handler := current_handler():
            handler.enters(self)
        return self.run(*args, **kwargs)

    return _taking_arrays(twin, launching_on_cpu(run))


def _interpreted(kernel: Any) -> Any:
    """A twin for TRITON_INTERPRET=1, where no launch is native but arrays must become tensors."""

    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(self.arg_names, args, strict=False)) | kwargs
        names = {id(tensor): name for name, value in named.items() for tensor in tensors_in(value)}

        def refuse(view: torch.Tensor) -> None:
            check_not_read_only(_compat.innermost_kernel(self).__name__, {names[id(view)]: view})

        with undoing_writes((t for t in tensors_in(named) if isinstance(t, ReadOnlyView)), refuse):
            return self.run(*args, **kwargs)

    return _taking_arrays(_twin_of(kernel, vars(kernel)), run)


def _taking_arrays(twin: Any, run: Callable[..., Any]) -> Any:
    """Makes `twin[grid](...)` convert arrays to tensors, and call `run` in place of `twin.run`."""

    def launch(self: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not has_arrays(args, kwargs):
            return run(self, *args, grid=grid, warmup=False, **kwargs)
        name = f"kernel {_compat.innermost_kernel(self).__name__}"
        again = functools.partial(launch, self)
        return launch_on_arrays(name, self.arg_names, again, grid, args, kwargs)

    def with_grid(self: Any, grid: Any) -> Any:
        if torch.compiler.is_compiling():
            return lambda *args, **kwargs: self.run(*args, grid=grid, warmup=False, **kwargs)
        return functools.partial(launch, self, grid)

    type(twin).__getitem__ = with_grid
    return twin
