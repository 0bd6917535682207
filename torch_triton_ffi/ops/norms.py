"""The launches and the backward that `rms_norm`, `add_rms_norm` and `layer_norm` share."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..library.define import op
from ..library.lowering import lower_to
from .checks import check_floats, check_rank, check_shape
from .rows import (
    RESIDENT_BYTES,
    accumulator_dtype,
    as_rows,
    block_for,
    cdiv,
    clamp,
    contiguous,
    row_strides,
    tiling,
    whole_rows,
)
from .rules import differentiable_gradients, save_inputs, saved_inputs, widened, with_gaps

# The widest row, in bytes, that the backward can hold in registers while it prefetches more rows.
_PIPELINED_BYTES = 16 * 1024


def empty_result(
    op_name: str, x: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    check_floats(op_name, x=x, weight=weight, bias=bias)
    check_rank(op_name, "x", x, "width")
    for name, parameter in (("weight", weight), ("bias", bias)):
        check_shape(op_name, name, parameter, x.shape[-1:], "the last size of 'x'")
    return x.new_empty(x.shape, dtype=dtype)


def normalise(
    x: Tensor,
    out: Tensor,
    eps: float,
    weight: Tensor | None,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    total: Tensor | None = None,
    centered: bool = False,
    adds_one: bool = False,
) -> Tensor:
    """Writes the norm of `x` to `out`, and returns `out`. kernels/norm.py explains the options."""
    if out.numel() == 0:
        return out
    from .kernels import norm as kernels

    x, residual = as_rows(x), None if residual is None else as_rows(residual)
    count, width = x.shape
    tensors = (x, residual, contiguous(weight), contiguous(bias), out, total)
    strides = row_strides(x, residual)
    options = (eps, centered, adds_one)
    if width * accumulator_dtype(out.dtype).itemsize <= RESIDENT_BYTES:
        tiles = whole_rows(width, out.device)
        grid = (cdiv(count, tiles["ROWS"]),)
        kernels.norm_resident[grid](*tensors, strides, count, width, *options, **tiles)
    else:
        block = (2**14 if residual is None else 2**15) // out.element_size()
        kernels.norm_looped[(count,)](*tensors, strides, width, *options, block, num_warps=32)
    return out


def _standardised(x: Tensor, eps: float, centered: bool) -> tuple[Tensor, Tensor]:
    """`x` divided by its root mean square, and the inverse of that, in at least float32."""
    x = widened(x)
    if centered:
        x = x - x.mean(-1, keepdim=True)
    inverse = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return x * inverse, inverse


def _scaled(x: Tensor, weight: Tensor | None, adds_one: bool) -> Tensor:
    if weight is None:
        return x
    return x * (widened(weight) + 1 if adds_one else widened(weight))


def formula(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool = False,
    adds_one: bool = False,
) -> Tensor:
    """What `normalise` computes, in plain PyTorch, before it is rounded to the result's dtype."""
    out = _scaled(_standardised(x, eps, centered)[0], weight, adds_one)
    return out if bias is None else out + bias


def _empty_gradients(
    grad: Tensor, x: Tensor, extra: Tensor | None, weight: Tensor | None, *rest: Any
) -> list[Tensor]:
    *_, weight_dtype, bias_dtype = rest
    by_x = empty_result("tff::_norm_backward", x, weight, None, x.dtype)
    for name, tensor in (("grad", grad), ("extra", extra)):
        check_shape("tff::_norm_backward", name, tensor, x.shape, "that of 'x'")
    dtypes = [dtype for dtype in (weight_dtype, bias_dtype) if dtype is not None]
    return [by_x, *(x.new_empty(x.shape[-1], dtype=dtype) for dtype in dtypes)]


def _multiprocessors(device: torch.device) -> tuple[int, int]:
    """The number of multiprocessors on `device`, and the bytes of shared memory that each has.

    The number decides the order in which gradients are summed. It is fixed on the CPU, so that
    results do not depend on the number of threads.
    """
    if device.type != "cuda":
        return 8, 0
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count, properties.shared_memory_per_block_optin


@op("tff::_norm_backward", mutates_args=())
def _norm_backward(
    grad: Tensor,
    x: Tensor,
    extra: Tensor | None,
    weight: Tensor | None,
    eps: float,
    centered: bool,
    adds_one: bool,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
) -> list[Tensor]:
    """Returns the gradient of `x`, and then that of each parameter whose dtype is given.

    `extra` is added to the gradient of `x`. `add_rms_norm` passes the gradient of its sum there.
    """
    options = (eps, centered, adds_one)
    by_x, *by_parameters = _empty_gradients(grad, x, extra, weight, weight_dtype, bias_dtype)
    if x.numel() == 0:
        return [by_x, *(gradient.zero_() for gradient in by_parameters)]
    from .kernels import norm_backward as kernels

    grad, x, extra = as_rows(grad), as_rows(x), None if extra is None else as_rows(extra)
    weight, strides = contiguous(weight), row_strides(grad, x, extra)
    count, width = x.shape
    wide = accumulator_dtype(grad.dtype)
    processors, shared_bytes = _multiprocessors(x.device)
    stages = 3 if shared_bytes > 10 * _PIPELINED_BYTES else 1
    row_bytes = width * grad.element_size()
    # An RMS norm handles rows of up to twice _PIPELINED_BYTES in one kernel, by loading them twice.
    # Any other row over the limit needs a first kernel to compute its statistics.
    reloads = not centered and bool(_PIPELINED_BYTES < row_bytes <= 2 * _PIPELINED_BYTES)
    if reloads or row_bytes <= _PIPELINED_BYTES:
        statistics, blocks, tiles = None, 1, tiling(width, 2 * _PIPELINED_BYTES, 2048, 512)
        if reloads:
            stages, tiles["num_warps"] = 1, 16
    else:
        statistics, tiles = x.new_empty((count, 4), dtype=wide), tiling(width, 2048, 2048, 512)
        blocks = cdiv(width, tiles["BLOCK"])
        kernels.norm_statistics[(count,)](
            grad, x, weight, statistics, strides, width, *options, 2048, num_warps=8
        )
    programs = processors * clamp(8192 // tiles["BLOCK"], 1, 3)
    groups = clamp(programs // blocks, 1, cdiv(count, tiles["ROWS"]))
    results = with_gaps(by_parameters, (weight_dtype is not None, bias_dtype is not None))
    parts = [None if r is None else x.new_empty((groups, width), dtype=wide) for r in results]
    kernels.norm_gradients[(groups * blocks,)](
        grad, x, extra, weight, statistics, by_x, *parts, strides, count, width, *options,
        STAGES=stages, RELOADS=reloads, **tiles,
    )  # fmt: skip
    if by_parameters:
        # The tile does not depend on `groups`, so that one kernel variant serves any number of
        # rows.
        rows = block_for(programs // blocks, 128)
        block = 2048 // rows
        kernels.norm_sum_parts[(cdiv(width, block), len(by_parameters))](
            *parts, *results, groups, width, rows, block
        )
    return [by_x, *by_parameters]


def _gradients_formula(
    grad: Tensor,
    x: Tensor,
    extra: Tensor | None,
    weight: Tensor | None,
    eps: float,
    centered: bool,
    adds_one: bool,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
) -> list[Tensor]:
    grad, (standard, inverse) = widened(grad), _standardised(x, eps, centered)
    by_standard = _scaled(grad, weight, adds_one)
    by_x = by_standard - standard * (by_standard * standard).mean(-1, keepdim=True)
    if centered:
        by_x = by_x - by_standard.mean(-1, keepdim=True)
    by_x = by_x * inverse if extra is None else by_x * inverse + extra
    rows = list(range(x.dim()))  # The sum is over a new dimension too, because `x` may be one row.
    terms = ((grad * standard, weight_dtype), (grad, bias_dtype))
    return [by_x, *(term[None].sum(rows) for term, dtype in terms if dtype is not None)]


_norm_backward.register_fake(_empty_gradients)
lower_to(_norm_backward, _gradients_formula)


def save_context(
    ctx: Any,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *,
    centered: bool = False,
    adds_one: bool = False,
    may_copy: bool = False,
) -> None:
    """Saves what `gradients` needs. `rules.save_inputs` explains `may_copy`."""
    save_inputs(ctx, x, weight, bias, may_copy=may_copy)
    ctx.options = (eps, centered, adds_one)


def gradients(
    ctx: Any, needs: tuple[bool, bool], grad: Tensor, extra: Tensor | None = None
) -> list[Tensor | None]:
    """The gradients of `x`, the weight and the bias. `needs` has a flag for the last two."""
    x, weight, bias = saved_inputs(ctx)
    eps, centered, adds_one = ctx.options
    if torch.is_grad_enabled():
        forward = functools.partial(formula, eps=eps, centered=centered, adds_one=adds_one)
        by_x, *rest = differentiable_gradients(forward, (x, weight, bias), (True, *needs), grad)
        return [by_x if extra is None else extra + by_x, *rest]
    dtypes = [p.dtype if need else None for p, need in zip((weight, bias), needs, strict=True)]
    computed = _norm_backward(grad, x, extra, weight, eps, centered, adds_one, *dtypes)
    return with_gaps(computed, (True, *needs))
