"""Matmuls whose result is float32 although their factors have 16 bits."""

import torch
from torch import Tensor


def has_wide_matmul(factors: torch.dtype, device: torch.device) -> bool:
    """Whether torch now has such a matmul. Without it, the factors must be converted first."""
    if device.type != "cuda":
        return False
    if factors == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return bool(torch.cuda.get_device_properties(device).major >= 8)


def multiply_into(out: Tensor, first: Tensor, second: Tensor, adds: bool) -> None:
    """Writes or adds `first @ second` to `out`, which may be float32 for 16-bit factors."""
    if first.dtype != out.dtype and has_wide_matmul(first.dtype, out.device):
        torch.addmm(out, first, second, out.dtype, beta=int(adds), out=out)
    else:
        out.addmm_(first.to(out.dtype), second.to(out.dtype), beta=int(adds))
