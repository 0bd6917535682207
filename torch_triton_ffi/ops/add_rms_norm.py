"""`tff.add_rms_norm`: a residual connection and the RMS norm after it, in one pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..library.define import op
from ..library.lowering import lower_to
from . import norms
from .checks import check_floats, check_shape
from .rules import autocast_dtype, sharding_by_rows, vmap_as_more_rows

_NAME = "tff::add_rms_norm"


def reference(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return F.rms_norm(total, total.shape[-1:], weight, eps), total


def _empty_results(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    check_floats(_NAME, x=x, residual=residual)
    check_shape(_NAME, "residual", residual, x.shape, "that of 'x'")
    sum_dtype = torch.promote_types(x.dtype, residual.dtype)
    dtype = autocast_dtype(sum_dtype, x.device, torch.ops.aten.rms_norm.default)
    return norms.empty_result(_NAME, x, weight, None, dtype), x.new_empty(x.shape, dtype=sum_dtype)


@op(_NAME, mutates_args=())
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Returns the RMS norm of `x + residual` over the last dimension, and the sum itself."""
    out, total = _empty_results(x, residual, weight)
    return norms.normalise(x, out, eps, weight, residual=residual, total=total), total


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    norms.save_context(ctx, output[1], inputs[2], None, inputs[3])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, by_normed: Tensor | None, by_total: Tensor | None) -> tuple[Any, ...]:
    by_weight = None
    if by_normed is not None:
        needs = (ctx.needs_input_grad[2], False)
        by_total, by_weight, _ = norms.gradients(ctx, needs, by_normed, by_total)
    return by_total, by_total, by_weight, None


def _formula(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return norms.formula(total, weight, None, eps), total


add_rms_norm.register_fake(_empty_results)
add_rms_norm.register_autograd(_backward, setup_context=_setup_context)
add_rms_norm.register_vmap(vmap_as_more_rows(add_rms_norm, 2))
add_rms_norm.register_sharding(sharding_by_rows(2, result_count=2))
lower_to(add_rms_norm, _formula)
