"""`tff.softmax`, and the op that computes its gradient."""

import math
from typing import Any

import torch
from torch import Tensor

from .._errors import TffIndexError
from ..library.define import op
from ..library.lowering import lower_to
from .checks import check_floats, check_shape
from .rows import RESIDENT_BYTES, accumulator_dtype, block_for, cdiv, whole_rows
from .rules import (
    InDims,
    ShardingStrategies,
    VmapInfo,
    autocast_dtype,
    batch_first,
    empty_sample,
    widened,
)

# The looped forward computes each `exp` twice. On a CPU that costs more than holding a long row in
# the cache, up to this many bytes.
_CPU_RESIDENT_BYTES = 2**20
_LOOPED_TILE = 4096
_WIDEST_INNER_BLOCK = 64


def reference(x: Tensor, dim: int = -1) -> Tensor:
    return torch.softmax(x, dim)


def _empty_result(
    op_name: str, name: str, x: Tensor, dim: int, dtype: torch.dtype | None = None
) -> Tensor:
    check_floats(op_name, **{name: x})
    rank = max(x.dim(), 1)
    if not -rank <= dim < rank:
        raise TffIndexError(
            f"{op_name}: expected 'dim' to be in the range [{-rank}, {rank - 1}] for '{name}' of "
            f"shape {list(x.shape)}, but got {dim}. Pass one of its dimensions."
        )
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def _launch(resident: Any, looped: Any, limit: int, dim: int, *tensors: Tensor) -> None:
    """Launches the `resident` kernel if a whole row fits in `limit` bytes, or else `looped`.

    The tensors are contiguous, and are seen as [outer, width, inner], where `width` is the size of
    `dim`. The last tensor is the output.
    """
    out = tensors[-1]
    shape = list(out.shape) or [1]
    dim = int(dim) % len(shape)
    outer, width, inner = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
    held_bytes = width * accumulator_dtype(out.dtype).itemsize * (len(tensors) - 1)
    if inner == 1 and held_bytes <= limit:
        tiles = whole_rows(width, out.device, limit)
        resident[(cdiv(outer, tiles["ROWS"]),)](*tensors, outer, width, **tiles)
    elif inner == 1:
        looped[(outer,)](*tensors, width, 1, 2**15 // out.element_size(), 1, num_warps=32)
    else:
        inner_block = block_for(inner, _WIDEST_INNER_BLOCK)
        block = block_for(width, _LOOPED_TILE // inner_block)
        grid = (outer * cdiv(inner, inner_block),)
        looped[grid](*tensors, width, inner, block, inner_block, num_warps=8)


@op("tff::softmax", mutates_args=())
def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """The softmax of `x` along `dim`, as a contiguous tensor."""
    out = _softmax_fake(x, dim)
    if out.numel() != 0:
        from .kernels import softmax as kernels

        limit = _CPU_RESIDENT_BYTES if x.device.type == "cpu" else RESIDENT_BYTES
        _launch(kernels.forward_resident, kernels.forward_looped, limit, dim, x.contiguous(), out)
    return out


@op("tff::_softmax_backward", mutates_args=())
def _softmax_backward(grad: Tensor, probs: Tensor, dim: int) -> Tensor:
    out = _softmax_backward_fake(grad, probs, dim)
    if out.numel() != 0:
        from .kernels import softmax as kernels

        tensors = (grad.contiguous(), probs.contiguous(), out)
        _launch(kernels.backward_resident, kernels.backward_looped, RESIDENT_BYTES, dim, *tensors)
    return out


def _softmax_fake(x: Tensor, dim: int = -1) -> Tensor:
    dtype = autocast_dtype(x.dtype, x.device, torch.ops.aten.softmax.int)
    return _empty_result("tff::softmax", "x", x, dim, dtype)


def _softmax_backward_fake(grad: Tensor, probs: Tensor, dim: int) -> Tensor:
    check_shape("tff::_softmax_backward", "grad", grad, probs.shape, "that of 'probs'")
    return _empty_result("tff::_softmax_backward", "probs", probs, dim)


def _save_output(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output)
    ctx.dim = inputs[1]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    (probs,) = ctx.saved_tensors
    return _softmax_backward(grad, probs, ctx.dim), None


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.dim = inputs[2]


def _double_backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor, None]:
    """Differentiates `probs * (grad - sum(grad * probs))`."""
    grad, probs = ctx.saved_tensors
    grad_dot, outer_dot = ((t * probs).sum(ctx.dim, keepdim=True) for t in (grad, outer))
    by_probs = outer * (grad - grad_dot) - grad * outer_dot
    return _softmax_backward(outer, probs, ctx.dim), by_probs, None


def _over_batch(call: Any, tensors: list[Tensor], dim: int) -> tuple[Tensor, int]:
    """Calls an op on tensors whose batch is first. `dim` is a dimension of one sample."""
    shape = tensors[0].shape
    # This call only checks `dim` against the rank of one sample.
    _empty_result("tff::softmax", "x", empty_sample(tensors[0], 0), dim)
    if len(shape) == 1:
        return call(*(tensor[:, None] for tensor in tensors), 1)[:, 0], 0
    return call(*tensors, dim % (len(shape) - 1) + 1), 0


def _vmap(info: VmapInfo, in_dims: InDims, x: Tensor, dim: int = -1) -> tuple[Tensor, int]:
    return _over_batch(softmax, batch_first(info, in_dims, x), dim)


def _vmap_backward(info: VmapInfo, in_dims: InDims, *args: Any) -> tuple[Tensor, int]:
    return _over_batch(_softmax_backward, batch_first(info, in_dims, *args[:2]), args[2])


def _sharding(x: Any, dim: int = -1) -> ShardingStrategies:
    from torch.distributed.tensor import Replicate, Shard

    others = [Shard(other) for other in range(x.ndim) if other != dim % x.ndim]
    return [([placement], [placement, None]) for placement in (Replicate(), *others)]


def _backward_formula(grad: Tensor, probs: Tensor, dim: int) -> Tensor:
    grad, probs = widened(grad), widened(probs)
    return probs * (grad - (grad * probs).sum(dim, keepdim=True))


softmax.register_fake(_softmax_fake)
softmax.register_vmap(_vmap)
softmax.register_sharding(_sharding)
_softmax_backward.register_vmap(_vmap_backward)
softmax.register_autograd(_backward, setup_context=_save_output)
_softmax_backward.register_fake(_softmax_backward_fake)
_softmax_backward.register_autograd(_double_backward, setup_context=_save_inputs)
lower_to(softmax, lambda x, dim=-1: reference(widened(x), dim))
lower_to(_softmax_backward, _backward_formula)
