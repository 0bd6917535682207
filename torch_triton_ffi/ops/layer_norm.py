"""`tff.layer_norm`. norms.py has the launches and the backward."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..library.define import op
from ..library.lowering import lower_to
from . import norms
from .rules import autocast_dtype, sharding_by_rows, vmap_as_more_rows


def reference(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def _empty_result(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    dtype = autocast_dtype(x.dtype, x.device, torch.ops.aten.layer_norm.default)
    return norms.empty_result("tff::layer_norm", x, weight, bias, dtype)


@op("tff::layer_norm", mutates_args=())
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, over the last dimension."""
    return norms.normalise(x, _empty_result(x, weight, bias), eps, weight, bias=bias, centered=True)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # Torch's layer norm saves `x` itself, unless autocast has converted it.
    norms.save_context(ctx, *inputs, centered=True, may_copy=output.dtype != inputs[0].dtype)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *norms.gradients(ctx, ctx.needs_input_grad[1:3], grad), None


def _formula(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    return norms.formula(x, weight, bias, eps, centered=True)


layer_norm.register_fake(_empty_result)
layer_norm.register_autograd(_backward, setup_context=_setup_context)
layer_norm.register_vmap(vmap_as_more_rows(layer_norm, 1))
layer_norm.register_sharding(sharding_by_rows(1))
lower_to(layer_norm, _formula)
