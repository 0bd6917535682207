"""Lets a launch take other libraries' arrays, by viewing their memory as torch tensors.

An array is a NumPy array, an object with `__dlpack__`, or a "bare pointer": an object that has only
`data_ptr()` and `dtype`, which is all that Triton asks for.
"""

import contextlib
import ctypes
import functools
import gc
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy
import torch

from .. import _compat, _native
from .._errors import TffRuntimeError, TffTypeError, TffValueError
from ..kernel import dlpack
from ..kernel.arguments import leaves, sequence_of, tensors_in, with_tensors

_DLPACK_GPUS = (2, 13)  # CUDA, and its managed memory
_DLPACK_CPUS = (1, 3)  # the CPU, and CUDA's pinned memory
# DLPack's number for CUDA's legacy default stream, which torch numbers 0.
_LEGACY_STREAM = 1
_NUMPY_SCALARS = (numpy.integer, numpy.floating, numpy.bool_)
# Two attributes of cuPointerGetAttribute, and the memory type of a GPU's memory.
_MEMORY_TYPE, _DEVICE_ORDINAL, _DEVICE_MEMORY = 2, 9, 2
# The CUDA errors which mean that the driver does not know an address: an invalid value, no
# initialisation, a stub library, no device and no context.
_UNKNOWN_TO_DRIVER = (1, 3, 34, 100, 201)


class ArrayView(torch.Tensor):
    """A tensor over an array's memory.

    An autotuner calls `zero_` and `clone` for `reset_to_zero` and `restore_value`, so those check
    that the view covers the whole array.
    """

    __torch_function__ = _compat.NO_TORCH_FUNCTION
    # False if the view covers only the first element, as for a bare pointer or negative strides.
    is_whole = True

    def _check_whole(self) -> None:
        if not self.is_whole:
            raise TffTypeError(
                "expected an array of known extent in reset_to_zero and restore_value, but got a "
                "bare pointer, or strides that torch cannot hold. Pass a contiguous array."
            )

    def zero_(self) -> Any:
        self._check_whole()
        return super().zero_()

    def clone(self, **options: Any) -> Any:  # type: ignore[override]
        self._check_whole()
        return super().clone(**options)


class ReadOnlyView(ArrayView):
    """A view of memory that no kernel or autotuner may write."""

    # Completes an error message that ends in "writes to".
    description = "a read-only array. Pass a writable copy of it."

    def zero_(self, *others: Any) -> NoReturn:
        raise TffValueError(
            f"an autotuner's reset_to_zero or restore_value writes to {self.description}"
        )

    copy_ = zero_  # type: ignore[assignment]


def check_not_read_only(kernel: str, written: dict[str, Any]) -> None:
    """Raises if any of `written`, the arguments that a kernel writes, is a ReadOnlyView."""
    for name, value in written.items():
        if isinstance(value, ReadOnlyView):
            raise TffValueError(f"kernel {kernel} writes through '{name}' to {value.description}")


def as_plain_tensors(values: Sequence[Any]) -> Any:
    plain = (
        t.as_subclass(torch.Tensor) if isinstance(t, ArrayView) else t for t in tensors_in(values)
    )
    return with_tensors(values, plain)


def _is_array(value: Any) -> bool:
    if isinstance(value, torch.Tensor | int | str | type | None) or type(value) is float:
        return False
    if hasattr(value, "__dlpack__") or isinstance(value, _NUMPY_SCALARS):
        return True
    # The result of `triton.reinterpret` looks like a bare pointer, but is left for Triton to read.
    wraps_tensor = isinstance(getattr(value, "base", None), torch.Tensor)
    return hasattr(value, "data_ptr") and hasattr(value, "dtype") and not wraps_tensor


def has_arrays(args: Any, kwargs: Any) -> bool:
    return any(map(_is_array, leaves((args, kwargs))))


def gpu_of(address: int) -> int:
    """The GPU that holds `address`, or -1. This neither loads nor initialises the CUDA driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return -1

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        failed = driver.cuPointerGetAttribute(ctypes.byref(value), number, ctypes.c_uint64(address))
        if failed not in (0, *_UNKNOWN_TO_DRIVER):
            raise TffRuntimeError(f"cannot ask the driver where a pointer is: CUDA error {failed}")
        return -1 if failed else value.value

    return attribute(_DEVICE_ORDINAL) if attribute(_MEMORY_TYPE) == _DEVICE_MEMORY else -1


def on_stream(gpu: int, stream: int) -> contextlib.ExitStack:
    """Makes a GPU and a raw stream current for torch, and so for Triton, until the result exits."""
    stack = contextlib.ExitStack()
    stream = 0 if stream == _LEGACY_STREAM else stream
    if gpu != torch.cuda.current_device():
        stack.enter_context(torch.cuda.device(gpu))
    if stream != torch.cuda.current_stream().cuda_stream:
        other = torch.cuda.ExternalStream(stream, gpu) if stream else torch.cuda.default_stream()
        stack.enter_context(torch.cuda.stream(other))
    return stack


def _view(
    owner: Any,
    address: int,
    dtype: torch.dtype,
    gpu: int,
    layout: tuple[Sequence[int], Sequence[int]] | None,
    is_read_only: bool = False,
) -> ArrayView:
    """Views memory that `owner` keeps alive. `layout` is the sizes and strides, if known."""
    is_whole = layout is not None and min(layout[1], default=0) >= 0
    sizes, strides = layout if layout and is_whole else ((int(address != 0),), (1,))
    if gpu >= 0:
        torch.cuda.init()
    tensor = _native.bridge().tensor_at(owner, address, dtype, gpu, tuple(sizes), tuple(strides))
    view: ArrayView = tensor.as_subclass(ReadOnlyView if is_read_only else ArrayView)
    view.is_whole = is_whole
    return view


def _torch_dtype(what: str, dtype: Any) -> torch.dtype:
    found = dlpack.dtype_named(dtype) if getattr(dtype, "isnative", True) else None
    if found is None:
        raise TffTypeError(
            f"{what}: expected a numeric dtype in this machine's byte order, but got {dtype}. "
            "Convert the array."
        )
    return found


def _from_numpy(what: str, array: Any) -> torch.Tensor:
    flags = array.flags
    if flags.behaved:
        with contextlib.suppress(TypeError, ValueError):
            return torch.from_numpy(array)
    dtype = _torch_dtype(what, array.dtype)
    if not flags.aligned:
        raise TffValueError(f"{what}: expected aligned elements, but got a packed array. Copy it.")
    layout = array.shape, [stride // array.itemsize for stride in array.strides]
    return _view(array, array.ctypes.data, dtype, -1, layout, not flags.writeable)


def _from_dlpack(what: str, array: Any) -> torch.Tensor:
    kind, index = array.__dlpack_device__()
    if kind not in _DLPACK_GPUS + _DLPACK_CPUS:
        raise TffValueError(
            f"{what}: expected an array on the CPU or a CUDA device. Move it to one."
        )
    gpu = index if kind in _DLPACK_GPUS else -1
    # Given our stream, the array's library makes that stream wait until the data is ready.
    options = {}
    if gpu >= 0:
        options["stream"] = torch.cuda.current_stream(gpu).cuda_stream or _LEGACY_STREAM
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # before DLPack 1
        capsule = array.__dlpack__(**options)
    address, bits, sizes, strides, is_read_only = _native.bridge().read_dlpack(capsule)
    dtype = _torch_dtype(what, dlpack.dtype_with_bits(bits) or getattr(array, "dtype", bits))
    return _view((array, capsule), address, dtype, gpu, (sizes, strides), is_read_only)


def _converted(what: str, value: Any) -> Any:
    if isinstance(value, tuple | list) and has_arrays(value, {}):
        return sequence_of(type(value), (_converted(what, item) for item in value))
    if not _is_array(value):
        return value
    if isinstance(value, numpy.generic):
        return value.item()
    if isinstance(value, numpy.ndarray):
        return _from_numpy(what, value)
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(what, value)
    address = int(value.data_ptr())
    # A bare pointer does not say whether it is writable, but a NumPy array that it holds does.
    held = leaves(gc.get_referents(value))
    arrays = [a for a in held if isinstance(a, numpy.ndarray) and a.ctypes.data == address]
    is_read_only = bool(arrays) and not any(array.flags.writeable for array in arrays)
    dtype = _torch_dtype(what, value.dtype)
    return _view(value, address, dtype, gpu_of(address), None, is_read_only)


def _cupy_stream(args: Any, kwargs: Any) -> contextlib.AbstractContextManager[Any]:
    if cupy := sys.modules.get("cupy"):
        for value in leaves((args, kwargs)):
            if isinstance(value, cupy.ndarray):
                return on_stream(value.device.id, cupy.cuda.get_current_stream(value.device.id).ptr)
    return contextlib.nullcontext()


def call_with_tensors(
    caller: str, names: Sequence[str], fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Calls `fn` with a tensor in place of each array, and on CuPy's stream for CuPy's arrays.

    `caller` and the parameters' `names` are for error messages.
    """

    def converted(name: str | int, value: Any) -> Any:
        name = names[name] if isinstance(name, int) and name < len(names) else name
        return _converted(f"{caller}, argument {name!r}", value)

    with _cupy_stream(args, kwargs):
        args = [converted(*pair) for pair in enumerate(args)]
        kwargs = {name: converted(name, value) for name, value in kwargs.items()}
        gpu = next((t.device.index for t in tensors_in((args, kwargs)) if t.is_cuda), None)
        with contextlib.nullcontext() if gpu is None else torch.cuda.device(gpu):
            return fn(*args, **kwargs)


def launch_on_arrays(
    caller: str, names: Sequence[str], launch: Callable[..., Any], grid: Any, args: Any, kwargs: Any
) -> Any:
    """Calls `launch(grid, ...)` with tensors for arrays. A grid function still sees the arrays."""
    given = dict(zip(names, args, strict=False)) | kwargs
    arrays = {name: value for name, value in given.items() if has_arrays(value, {})}
    extents = (lambda meta: grid(meta | arrays)) if callable(grid) else grid
    return call_with_tensors(caller, names, functools.partial(launch, extents), args, kwargs)
