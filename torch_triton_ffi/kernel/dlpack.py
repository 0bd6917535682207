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


def to_dtype(dtype: torch.dtype) -> int:
    """The bits of a DLDataType, because TVM-FFI's own dtype cannot be complex."""
    import tvm_ffi

    code = _COMPLEX_CODE if dtype.is_complex else tvm_ffi.dtype(dtype_name(dtype)).type_code
    return int(code) | 8 * dtype.itemsize << 8 | 1 << 16


def to_device(device: torch.device) -> Any:
    import tvm_ffi

    return tvm_ffi.device(device.type, device.index or 0)
