"""A private linear op for small products, which the plans of patched layers use instead of cuBLAS.

A call of cuBLAS costs the host more than a small product costs the GPU, and it can join a CUDA
graph only by stream capture. A Triton launch is a node of the graph that a plan builds by default.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._errors import TffRuntimeError
from ..library.define import op
from . import flops, products
from .rows import WIDEST_LOAD, block_for, cdiv, clamp, contiguous, row_count
from .rules import is_autocast_on

_NAME = "tff::_small_linear"
# Without Tensor Cores the kernel is several times slower than cuBLAS, so float32 is left out.
_DTYPES = (torch.bfloat16, torch.float16)
# Reading a weight takes about as long as multiplying it by this many rows does. So a weight for
# which that product is not small has no small product, however few the rows.
_ROWS_PER_READ = 128
# The gradient of a weight sums over the rows, and the kernel does not split a long sum.
_MOST_ROWS = 4096
# A tile of the result is a square of at most this side. Each step of the kernel's loop loads
# _TILE_BYTES of each factor.
_LARGEST_SIDE = 64
_TILE_BYTES = 8 * 1024


def is_supported(weight: Tensor) -> bool:
    return weight.dtype in _DTYPES and weight.dim() == 2 and weight.numel() > 0


def most_rows(weight: Tensor) -> int:
    """Up to how many rows a product with a supported `weight` is small. This is 0 if none is."""
    rows = products.small_product_limit(weight.device) // int(weight.numel())
    return min(rows, _MOST_ROWS) if rows >= _ROWS_PER_READ else 0


def _fits_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        is_supported(weight)
        and all(t is None or (t.dtype, t.device) == (x.dtype, x.device) for t in (weight, bias))
        and x.dim() >= 2
        and x.shape[-1] == weight.shape[1]
        and (bias is None or bias.shape == weight.shape[:1])
        and x.numel() > 0
    )


def suits_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether `small_linear` can and should serve this call in `F.linear`'s place."""
    if is_autocast_on(x.device) and x.dtype != torch.get_autocast_dtype(x.device.type):
        return False
    return _fits_kernel(x, weight, bias) and row_count(x) <= most_rows(weight)


def _tiles(count: int, element_size: int) -> dict[str, int]:
    """The launch options for `count` rows. They were chosen by a sweep on an H200.

    With few rows, narrow and deep tiles make enough programs to keep the GPU's memory busy.
    """
    side = clamp(block_for(count, _LARGEST_SIDE), products.SMALLEST_TILE, _LARGEST_SIDE)
    depth = _TILE_BYTES // element_size // side
    return {"ROWS": side, "BLOCK": side, "DEPTH": depth, "num_stages": 4}


def _empty_result(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _fits_kernel(x, weight, bias):
        given = (
            f"{t.dtype} {list(t.shape)} on {t.device}" for t in (x, weight, bias) if t is not None
        )
        raise TffRuntimeError(
            f"{_NAME}: expected 'x', 'weight' and 'bias' that suit its kernel, but got "
            f"{', '.join(given)}. Call torch.nn.functional.linear."
        )
    return x.new_empty(*x.shape[:-1], weight.shape[0])


@op(_NAME, mutates_args=())
def small_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, for operands of one dtype with any strides. None of them may be empty."""
    out = _empty_result(x, weight, bias)
    from .kernels import linear as kernels

    x = x.flatten(0, -2)
    count, (width, depth) = x.shape[0], weight.shape
    tiles = _tiles(count, x.element_size())
    grid = (cdiv(width, tiles["BLOCK"]) * cdiv(count, tiles["ROWS"]),)
    # A transposed `x` is loaded in wide vectors only if the compiler knows a divisor of `count`.
    unit = math.gcd(count, WIDEST_LOAD) if x.stride(0) == 1 else 1
    kernels.multiply[grid](
        x, weight, contiguous(bias), out, count, width, depth, *x.stride(), *weight.stride(),
        UNIT=unit, **tiles,
    )  # fmt: skip
    return out


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # As in torch, each factor is saved only for the gradient of the other.
    (x, weight, _), (x_needs, weight_needs, _) = inputs, ctx.needs_input_grad
    ctx.save_for_backward(x if weight_needs else None, weight if x_needs else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), (x_needs, weight_needs, bias_needs) = ctx.saved_tensors, ctx.needs_input_grad
    rows = grad.flatten(0, -2)
    return (
        small_linear(grad, weight.t(), None) if x_needs else None,
        small_linear(rows.t(), x.flatten(0, -2).t(), None) if weight_needs else None,
        rows.sum(0) if bias_needs else None,
    )


small_linear.register_fake(_empty_result)
small_linear.register_autograd(_backward, setup_context=_setup_context)
_compat.count_flops_with(_NAME, flops.linear)
