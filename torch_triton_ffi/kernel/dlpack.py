"""Torch's dtypes and devices in the runtime's terms."""

from typing import Any

import torch

# Mirrored by csrc/torch/torch_host.cc. A dtype's position is its number in a variant's key.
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


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_dtype(dtype: torch.dtype) -> Any:
    import tvm_ffi

    if dtype.is_complex:
        return tvm_ffi.dtype.from_dlpack_data_type((_COMPLEX_CODE, 8 * dtype.itemsize, 1))
    return tvm_ffi.dtype(dtype_name(dtype))


def to_device(device: torch.device) -> Any:
    import tvm_ffi

    return tvm_ffi.device(device.type, device.index or 0)
