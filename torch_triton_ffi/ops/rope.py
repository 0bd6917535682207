"""`tff.rope`: rotary position embedding.

The rotation is linear in `q` and `k`, so its backward is the transposed rotation. That is a private
op, whose own backward is `tff.rope` again.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .._errors import TffRuntimeError
from ..library.define import op
from ..library.lowering import lower_to
from ..library.op import Op
from . import rules
from .checks import check_floats, check_rank, check_shape
from .rows import block_for, cdiv
from .rules import InDims, ShardingStrategies, VmapInfo

_NAME = "tff::rope"
# The number of pairs of elements that one program rotates at a time.
_TILE = 1024


def _rotate_half(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), -1)


def _formula(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, transposed: bool
) -> tuple[Tensor, Tensor]:
    cos, sin = cos.unsqueeze(-3), sin.unsqueeze(-3)
    if transposed:  # The transposed rotation negates the sines, and swaps their two halves.
        half = sin.shape[-1] // 2
        sin = -torch.cat((sin[..., half:], sin[..., :half]), -1)

    def rotated(x: Tensor) -> Tensor:
        part, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        part = part * cos + _rotate_half(part) * sin
        return torch.cat((part, rest), -1) if rest.shape[-1] else part

    return rotated(q), rotated(k)


def reference(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _formula(q, k, cos, sin, transposed=False)


def _check_angles(q: Tensor, cos: Tensor, sin: Tensor) -> None:
    from torch.fx.experimental.symbolic_shapes import expect_true, guard_or_false

    check_rank(_NAME, "cos", cos, "tokens", "rotated width")
    check_shape(_NAME, "sin", sin, cos.shape, "that of 'cos'")
    positions = (*q.shape[:-3], q.shape[-2])
    sizes = zip(cos.shape[-2::-1], positions[::-1], strict=False)
    if not (
        cos.dim() < q.dim()
        and all(guard_or_false(size == 1) or expect_true(size == wanted) for size, wanted in sizes)
        and expect_true(cos.shape[-1] % 2 == 0)
        and expect_true(cos.shape[-1] <= q.shape[-1])
    ):
        raise TffRuntimeError(
            f"{_NAME}: expected 'cos' to broadcast to {list(positions)} followed by an even width "
            f"of at most {q.shape[-1]}, for 'q' of shape {list(q.shape)}, but got "
            f"{list(cos.shape)}. Pass 'q' as [batch, heads, tokens, width] and 'cos' as "
            "[batch, tokens, rotated width]."
        )


def _empty_results(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    check_floats(_NAME, q=q, k=k, cos=cos, sin=sin)
    for name, tensor in (("q", q), ("k", k)):
        check_rank(_NAME, name, tensor, "heads", "tokens", "width")
    like_q = (*q.shape[:-3], k.shape[-3], *q.shape[-2:])
    check_shape(_NAME, "k", k, like_q, "that of 'q' but for its heads")
    _check_angles(q, cos, sin)
    angles = torch.promote_types(cos.dtype, sin.dtype)
    # Attention layers pass transposed views, and expect results with the same strides.
    order = torch.preserve_format if q.dim() <= 4 else torch.contiguous_format
    q_out, k_out = (
        torch.empty_like(x, dtype=torch.promote_types(x.dtype, angles), memory_format=order)
        for x in (q, k)
    )
    return q_out, k_out


def _rotate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, transposed: bool
) -> tuple[Tensor, Tensor]:
    """Rotates `q` and `k` in one launch. `rope_rotate` explains how the work is divided."""
    results = _empty_results(q, k, cos, sin)
    if q.numel() + k.numel() == 0:
        return results
    from .kernels import rope as kernels

    *leading, q_heads, tokens, width = q.shape
    k_heads, half = k.shape[-3], cos.shape[-1] // 2
    angles = [t.unsqueeze(-3).expand(*leading, 1, tokens, -1) for t in (cos, sin)]
    tensors = [t.flatten(0, -4) if leading else t[None] for t in (q, k, *results, *angles)]
    rest = None if width == 2 * half else width - 2 * half
    block = block_for(half if rest is None else torch.sym_max(half, rest), _TILE)  # type: ignore[arg-type]
    groups = cdiv(torch.sym_max(q_heads, k_heads), _TILE // block)  # type: ignore[arg-type]
    q_group, k_group = (block_for(cdiv(heads, groups), _TILE) for heads in (q_heads, k_heads))
    positions = math.prod(leading) * tokens
    per_program = _TILE // block // torch.sym_max(q_group, k_group)
    kernels.rope_rotate[(cdiv(positions, per_program) * groups,)](  # type: ignore[arg-type]
        *tensors, tuple(tensor.stride() for tensor in tensors), (positions, tokens, groups, half),
        q_heads, k_heads, rest, transposed, per_program, q_group, k_group, block, num_warps=4,
    )  # fmt: skip
    return results


@op(_NAME, mutates_args=())
def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotates `q` and `k`, of shape [batch, heads, tokens, width], as transformers does.

    `cos` and `sin` have shape [batch or 1, tokens, rotated width]. Columns past the rotated width
    are copied unchanged.
    """
    return _rotate(q, k, cos, sin, transposed=False)


@op("tff::_rope_transposed", mutates_args=())
def _rope_transposed(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _rotate(q, k, cos, sin, transposed=True)


def _setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    q, k, cos, sin = inputs
    ctx.save_for_backward(cos, sin, *((q, k) if any(ctx.needs_input_grad[2:]) else ()))


def _backward(ctx: Any, *grads: Tensor, transposed: bool) -> tuple[Tensor | None, ...]:
    cos, sin, *inputs = ctx.saved_tensors
    by_cos = by_sin = None
    if inputs:
        # Autograd sums these gradients over the dimensions that were broadcast.
        rotated = (torch.cat(pair, -3)[..., : cos.shape[-1]] for pair in (inputs, grads))
        x, grad = map(rules.widened, rotated)
        by_cos = (grad * x).sum(-3)
        by_sin = (x * _rotate_half(grad) if transposed else grad * _rotate_half(x)).sum(-3)
    rotate_back = rope if transposed else _rope_transposed
    return *rotate_back(grads[0], grads[1], cos, sin), by_cos, by_sin


def _vmap(rotation: Op, info: VmapInfo, in_dims: InDims, *args: Tensor) -> Any:
    for name, tensor, dim in zip(("q", "k"), args, in_dims, strict=False):
        check_rank(_NAME, name, rules.empty_sample(tensor, dim), "heads", "tokens", "width")
    q, k, cos, sin = rules.batch_first(info, in_dims, *args)
    return rotation(q, k, rules.with_rank(cos, q.dim() - 1), rules.with_rank(sin, q.dim() - 1)), 0


def _sharding(q: Any, k: Any, cos: Any, sin: Any) -> ShardingStrategies:
    from torch.distributed.tensor import Replicate, Shard

    def angle_placement(dim: int) -> Any:
        """The placement of `cos` and `sin`, which have no heads, if `q` is sharded on `dim` < 0."""
        own = dim if dim == -2 else dim + 1
        is_broadcast = dim == -3 or -own > cos.ndim or cos.shape[own] == 1
        return Replicate() if is_broadcast else Shard(cos.ndim + own)

    pairs = [(Shard(q.ndim + dim), angle_placement(dim)) for dim in range(-q.ndim, -1)]
    return [([p, p], [p, p, a, a]) for p, a in ((Replicate(), Replicate()), *pairs)]


for _op in (rope, _rope_transposed):
    _op.register_fake(_empty_results)
    _op.register_autograd(
        functools.partial(_backward, transposed=_op is not rope), setup_context=_setup_context
    )
    _op.register_vmap(functools.partial(_vmap, _op))
    _op.register_sharding(_sharding)
    lower_to(_op, functools.partial(_formula, transposed=_op is not rope))
