"""Kernels and host functions that several test files share."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from helpers import define


@triton.jit
def affine_kernel(x, bias, out, factor, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    value = tl.load(x + index, mask=inside).to(tl.float32) * factor
    if bias is not None:
        value += tl.load(bias + index, mask=inside).to(tl.float32)
    tl.store(out + index, value, mask=inside)


@triton.jit
def row_sum_kernel(x, out, row_stride, column_stride, width, BLOCK: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * row_stride + column * column_stride, mask=column < width, other=0)
    tl.store(out + row, tl.sum(values))


@triton.jit
def store_kernel(out, value):
    tl.store(out, value)


def launch_affine(x, out, factor=1.0, bias=None):
    count = out.numel()
    affine_kernel[(triton.cdiv(count, 1024),)](x, bias, out, factor, count, BLOCK=1024)
    return out


def affine(x: Tensor, factor: float = 2.0, bias: Tensor | None = None) -> Tensor:
    x = x.contiguous()
    return launch_affine(
        x, torch.empty_like(x), factor, None if bias is None else bias.contiguous()
    )


def row_sum(x: Tensor) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(rows)
    row_sum_kernel[(rows,)](x, out, *x.stride(), width, BLOCK=triton.next_power_of_2(width))
    return out


def stored(like, value, dtype=torch.int64):
    """`value` as a kernel receives it."""
    out = torch.empty(1, dtype=dtype, device=like.device)
    store_kernel[(1,)](out, value)
    return out


def differentiable_affine():
    op = define(affine)

    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]

    def backward(ctx, grad):
        return op(grad, ctx.factor), None, None

    op.register_autograd(backward, setup_context=setup_context)
    return op
