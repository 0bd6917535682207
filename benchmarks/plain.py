"""An add in plain Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024
# Of the tensors whose add is timed on a GPU.
ADD_LENGTH = 98_432


@triton.jit
def add_kernel(
    x: tl.tensor, y: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    total = tl.load(x + index, mask=inside) + tl.load(y + index, mask=inside)
    tl.store(out + index, total, mask=inside)


def plain_add(x: Tensor, y: Tensor) -> Tensor:
    out = torch.empty_like(x)
    count = out.numel()
    add_kernel[(triton.cdiv(count, BLOCK),)](x, y, out, count, BLOCK=BLOCK)
    return out
