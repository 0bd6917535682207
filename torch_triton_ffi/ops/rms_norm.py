"""`tff.rms_norm`, and a private form of it that matches the models of transformers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..library.define import op
from ..library.lowering import lower_to
from . import norms
from .rules import autocast_dtype, sharding_by_rows, vmap_as_more_rows


def reference(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def _empty_result(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    dtype = autocast_dtype(x.dtype, x.device, torch.ops.aten.rms_norm.default)
    return norms.empty_result("tff::rms_norm", x, weight, None, dtype)


@op("tff::rms_norm", mutates_args=())
def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, over the last dimension."""
    return norms.normalise(x, _empty_result(x, weight), eps, weight)


def _empty_model_result(x: Tensor, weight: Tensor, eps: float, gemma: bool) -> Tensor:
    dtype = x.dtype if gemma else torch.promote_types(x.dtype, weight.dtype)
    return norms.empty_result("tff::rms_norm", x, weight, None, dtype)


@op("tff::_model_rms_norm", mutates_args=())
def model_rms_norm(x: Tensor, weight: Tensor, eps: float, gemma: bool) -> Tensor:
    """The RMS norm of Llama, or of Gemma if `gemma` is set. Autocast affects neither.

    Llama's result has the promoted dtype of `x` and `weight`. Gemma's has the dtype of `x`, and is
    scaled by `1 + weight`.
    """
    out = _empty_model_result(x, weight, eps, gemma)
    return norms.normalise(x, out, eps, weight, adds_one=gemma)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, eps, *gemma = inputs
    # Only patched modules call `model_rms_norm`, and they never pass it an inference tensor.
    norms.save_context(ctx, x, weight, None, eps, adds_one=any(gemma), may_copy=not gemma)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(norms.gradients(ctx, (ctx.needs_input_grad[1], False), grad)[:2])


def _formula(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, gemma: bool = False
) -> Tensor:
    return norms.formula(x, weight, None, eps, adds_one=gemma)


for _op, _fake in ((rms_norm, _empty_result), (model_rms_norm, _empty_model_result)):
    _op.register_fake(_fake)
    _op.register_autograd(_backward, setup_context=_setup_context)
    _op.register_vmap(vmap_as_more_rows(_op, 1))
    _op.register_sharding(sharding_by_rows(1))
    lower_to(_op, _formula)
