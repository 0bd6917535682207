"""A gated activation fused with the linear layer that follows it, for training.

As a separate op, the linear layer would save the activation to compute its weight's gradient. Here
the activation's backward kernel recomputes it from the inputs that it reads anyway, which saves a
third of an MLP's activation memory.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _compat
from ..library.define import op
from . import flops, gates, geglu, swiglu
from .rules import differentiable_gradients, vmap_as_more_rows


def reference(gate: Tensor, up: Tensor, weight: Tensor, gelu: bool) -> Tensor:
    return F.linear((geglu if gelu else swiglu).reference(gate, up), weight)


@op("tff::_gated_linear", mutates_args=())
def gated_linear(gate: Tensor, up: Tensor, weight: Tensor, gelu: bool) -> Tensor:
    """`linear(activation(gate) * up, weight)`. The caller ensures one dtype, and no autocast."""
    return F.linear((geglu.geglu if gelu else swiglu.swiglu)(gate, up), weight)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.gelu = inputs[3]


def _backward(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    gate, up, weight = ctx.saved_tensors
    if torch.is_grad_enabled():
        formula = functools.partial(reference, gelu=ctx.gelu)
        return differentiable_gradients(formula, ctx.saved_tensors, ctx.needs_input_grad, grad)
    by_gate, by_up, activated = gates.gate_backward(grad @ weight, gate, up, ctx.gelu, True)
    grad, activated = (torch.atleast_2d(tensor).flatten(0, -2) for tensor in (grad, activated))
    return [by_gate, by_up, grad.t() @ activated]


gated_linear.register_autograd(_backward, setup_context=_setup_context)
gated_linear.register_vmap(vmap_as_more_rows(gated_linear, 2))
_compat.count_flops_with("tff::_gated_linear", flops.gated_linear)
