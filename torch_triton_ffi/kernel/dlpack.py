"""Converts dtypes, devices and enums between torch, DLPack and Triton."""

import functools
from typing import Any

import torch

from .._errors import TffTypeError

# The dtypes that the runtime supports. A dtype's position here identifies it in a variant's key.
# csrc/torch/framework/torch_framework.cc has the same list.
DTYPES = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.int64,
    torch.int32,
    torch.bool,
    torch.float64,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.uint16,
    torch.uint32,
    torch.uint64,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.complex64,
    torch.complex128,
)
_COMPLEX_CODE = 5
# Torch's name for each type in a Triton signature.
TRITON_NAMES = {
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{"i1": "bool", "u1": "bool", "bf16": "bfloat16"},
    **{"fp8e4nv": "float8_e4m3fn", "fp8e5": "float8_e5m2"},
}
TRITON_FLOATS = ("fp16", "bf16", "fp32", "fp64")
# The classes whose instances are singletons, with the same names in every process.
TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
# The integer that stands for each layout and memory format in a call of the dispatcher.
ENUMS = {
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_dtype(dtype: torch.dtype) -> int:
    """Packs `dtype` into the bits of a DLDataType. TVM-FFI's own dtype class cannot be complex."""
    import tvm_ffi

    code = _COMPLEX_CODE if dtype.is_complex else tvm_ffi.dtype(dtype_name(dtype)).type_code
    return int(code) | 8 * dtype.itemsize << 8 | 1 << 16


def dtype_named(dtype: object) -> torch.dtype | None:
    """The torch dtype for a dtype of NumPy, Triton or the like, or for the name of one."""
    name = str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]
    name = TRITON_NAMES.get("i1" if name == "int1" else name, name)
    return next((known for known in DTYPES if dtype_name(known) == name), None)


@functools.cache
def dtype_with_bits(bits: int) -> torch.dtype | None:
    return next((known for known in DTYPES if to_dtype(known) == bits), None)


def triton_dtype(dtype: torch.dtype) -> Any:
    import triton.language as tl

    names = {ours: theirs for theirs, ours in TRITON_NAMES.items()}
    if dtype_name(dtype) not in names:
        raise TffTypeError(f"expected a dtype that Triton has, but got {dtype}. Use a real dtype.")
    return tl.str_to_ty(names[dtype_name(dtype)], None)


def to_device(device: torch.device) -> Any:
    import tvm_ffi

    return tvm_ffi.device(device.type, device.index or 0)
