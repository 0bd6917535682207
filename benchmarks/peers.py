"""One Triton add, reached by every route that we compare."""

import torch
import triton
import triton.language as tl
from torch import Tensor

import torch_triton_ffi as tff

BLOCK = 1024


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


user_add = tff.op("bench::user_add", plain_add, mutates_args=(), strict=True)
custom_add = torch.library.custom_op("bench::custom_add", plain_add, mutates_args=())

_library = torch.library.Library("bench", "FRAGMENT")
_library.define("library_add(Tensor x, Tensor y) -> Tensor")
_library.impl("library_add", plain_add, "CUDA")


@torch.library.triton_op("bench::triton_add", mutates_args=())
def triton_add(x: Tensor, y: Tensor) -> Tensor:
    out = torch.empty_like(x)
    count = out.numel()
    kernel = torch.library.wrap_triton(add_kernel)
    kernel[(triton.cdiv(count, BLOCK),)](x, y, out, count, BLOCK=BLOCK)
    return out
