"""Which matrix products are small on a device, and products with a float32 result."""

import torch
from torch import Tensor

# `tl.dot` needs at least this many rows and columns.
SMALLEST_TILE = 16
# On an H200 our matmul does this many multiply-adds for each multiprocessor in about 13
# microseconds, which is what a call of cuBLAS costs the host.
_LIMIT_PER_MULTIPROCESSOR = 2**24


def small_product_limit(device: torch.device) -> int:
    """The number of 16-bit multiply-adds up to which a matrix product counts as small.

    A small product ends on the GPU before the host could have called cuBLAS or cuDNN for it. So our
    own kernels are the quicker way, although the libraries' are better. The limit is 0 on the CPU,
    and on GPUs before Ampere, whose Tensor Cores Triton does not use.
    """
    if device.type != "cuda":
        return 0
    properties = torch.cuda.get_device_properties(device)
    # `tff.precompile` does not know this count for every GPU that it can compile for.
    multiprocessors: int = getattr(properties, "multi_processor_count", 0)
    return multiprocessors * _LIMIT_PER_MULTIPROCESSOR if properties.major >= 8 else 0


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
