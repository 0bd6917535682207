"""Matrix products of float16 or bfloat16 operands with a float32 result."""

import torch
from torch import Tensor


def has_wide_matmul(factors: torch.dtype, device: torch.device) -> bool:
    """Whether torch, under its current settings, can multiply this 16-bit dtype into float32.

    If it cannot, the operands must be converted to float32 first.
    """
    if device.type != "cuda":
        return False
    if factors == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return bool(torch.cuda.get_device_properties(device).major >= 8)


def multiply_into(out: Tensor, first: Tensor, second: Tensor, adds: bool) -> None:
    """Writes `first @ second` to `out`, or adds it if `adds`. `out` may have a wider dtype."""
    if first.dtype != out.dtype and has_wide_matmul(first.dtype, out.device):
        torch.addmm(out, first, second, out.dtype, beta=int(adds), out=out)
    else:
        out.addmm_(first.to(out.dtype), second.to(out.dtype), beta=int(adds))
