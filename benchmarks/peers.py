"""One Triton add, reached by every route that we compare."""

from typing import Any

import torch
import triton
from torch import Tensor

import torch_triton_ffi as tff

from plain import BLOCK, add_kernel, plain_add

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


custom_add.register_fake(lambda x, y: torch.empty_like(x))
for _op in (user_add, custom_add, triton_add):
    _op.register_autograd(lambda ctx, grad: (grad, grad))


class AddFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor) -> Tensor:
        return plain_add(x, y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad


class_add = tff.op("bench::class_add", AddFunction, mutates_args=(), strict=True)
