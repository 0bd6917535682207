"""The source of version_1.tff. Both stay as they are: the file holds digests of this text."""

import torch
import triton
import triton.language as tl
from torch import Tensor

import torch_triton_ffi as tff


@triton.jit
def affine_kernel(x, out, factor, count, BLOCK: tl.constexpr, SHIFTS: tl.constexpr = False):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < count) * factor + BLOCK * SHIFTS, mask=i < count)


@triton.jit
def sum_kernel(x, out, width, BLOCK: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    tl.store(out + row, tl.sum(tl.load(x + row * width + i, mask=i < width, other=0)))


CONFIGS = [triton.Config({"BLOCK": block}) for block in (16, 64)]
tuned_kernel = triton.autotune(CONFIGS, key=["count"])(affine_kernel)


@tff.op("stored::affine", mutates_args=())
def affine(x: Tensor, factor: float = 2.0) -> Tensor:
    out = x.new_empty(x.shape)
    affine_kernel[(triton.cdiv(x.numel(), 64),)](x.contiguous(), out, factor, x.numel(), 64)
    return out


def _keep_factor(ctx, inputs, output):
    ctx.factor = inputs[1]


def _backward(ctx, grad):
    return affine(grad, ctx.factor), None


affine.register_autograd(_backward, setup_context=_keep_factor)


@tff.op("stored::tuned", mutates_args=())
def tuned(x: Tensor) -> Tensor:
    out, count = torch.empty_like(x), x.numel()
    tuned_kernel[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](x, out, 1.0, count, SHIFTS=True)
    return out


@tff.launcher
def row_sum(x):
    out = x.new_empty(x.shape[0])
    sum_kernel[(x.shape[0],)](x, out, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out


def write(path):
    for target in ("x86-64", "sm_90"):
        tff.precompile(affine, torch.empty(33, device="meta", requires_grad=True), target=target)
        for count, config in zip((32, 1024), CONFIGS, strict=True):
            tff.precompile(tuned, torch.empty(count, device="meta"), target=target, config=config)
        rows = torch.empty(4, 15, device="meta", requires_grad=True)
        tff.precompile(row_sum, rows.detach(), target=target)
        tff.precompile(tff.softmax, rows, target=target)
    tff.save(path, [affine, tuned, row_sum, tff.softmax])
