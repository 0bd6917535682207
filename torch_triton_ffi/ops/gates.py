"""The launches, the backward and the rules that `tff.swiglu` and `tff.geglu` share."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..library.define import op
from ..library.lowering import lower_to
from ..library.op import Op
from . import rules
from .checks import check_floats, check_shape
from .rows import as_rows, row_strides, tile_count, tiling


def empty_result(op_name: str, gate: Tensor, up: Tensor) -> Tensor:
    check_floats(op_name, gate=gate, up=up)
    check_shape(op_name, "up", up, gate.shape, "that of 'gate'")
    return gate.new_empty(gate.shape, dtype=torch.promote_types(gate.dtype, up.dtype))


def _launch(kernel: Any, inputs: tuple[Tensor, ...], outputs: list[Any], gelu: bool) -> None:
    """Launches an elementwise kernel, treating contiguous inputs as one long row."""
    if all(tensor.is_contiguous() for tensor in inputs):
        count, width, strides = 1, inputs[0].numel(), (0,) * len(inputs)
        # A fixed tile lets one kernel variant serve every size.
        tiles = tiling(1024, 1024, 1024, 256)
    else:
        inputs = tuple(map(as_rows, inputs))
        (count, width), strides = inputs[0].shape, row_strides(*inputs)
        tiles = tiling(width, 1024, 1024, 256)
    grid = (tile_count(count, width, tiles),)
    kernel[grid](*inputs, *outputs, strides, count, width, gelu, **tiles)


def activate(op_name: str, gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    out = empty_result(op_name, gate, up)
    if out.numel() != 0:
        from .kernels import gate as kernels

        _launch(kernels.gate_forward, (gate, up), [out], gelu)
    return out


def _empty_gradients(
    grad: Tensor, gate: Tensor, up: Tensor, gelu: bool, recomputes: bool
) -> list[Tensor]:
    for name, tensor in (("grad", grad), ("up", up)):
        check_shape("tff::_gate_backward", name, tensor, gate.shape, "that of 'gate'")
    return [like.new_empty(gate.shape) for like in (gate, up, *[grad] * recomputes)]


@op("tff::_gate_backward", mutates_args=())
def gate_backward(
    grad: Tensor, gate: Tensor, up: Tensor, gelu: bool, recomputes: bool
) -> list[Tensor]:
    """Returns the gradients of `gate` and `up`, and the forward's result too if `recomputes`."""
    results = _empty_gradients(grad, gate, up, gelu, recomputes)
    if grad.numel() != 0:
        from .kernels import gate as kernels

        outputs = rules.with_gaps(results, (True, True, recomputes))
        _launch(kernels.gate_backward, (grad, gate, up), outputs, gelu)
    return results


def _gradients_formula(
    grad: Tensor, gate: Tensor, up: Tensor, gelu: bool, recomputes: bool
) -> list[Tensor]:
    grad, gate, up = map(rules.widened, (grad, gate, up))
    if gelu:
        activated = F.gelu(gate, approximate="tanh")
        by_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate="tanh")
    else:
        activated, by_gate = F.silu(gate), torch.ops.aten.silu_backward(grad * up, gate)
    return [by_gate, grad * activated, *[activated * up] * recomputes]


gate_backward.register_fake(_empty_gradients)
lower_to(gate_backward, _gradients_formula)


def _sharding(gate: Any, up: Any) -> rules.ShardingStrategies:
    from torch.distributed.tensor import Replicate, Shard

    return [([p], [p, p]) for p in (Replicate(), *map(Shard, range(gate.ndim)))]


def register_rules(gated: Op, name: str, reference: Callable[..., Tensor], gelu: bool) -> None:
    """Registers the op's fake, its autograd, vmap and DTensor rules, and its lowering."""

    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        rules.save_inputs(ctx, *inputs, may_copy=True)

    def backward(ctx: Any, grad: Tensor) -> list[Tensor | None]:
        inputs = rules.saved_inputs(ctx)
        if torch.is_grad_enabled():
            return rules.differentiable_gradients(reference, inputs, ctx.needs_input_grad, grad)
        return list(gate_backward(grad, inputs[0], inputs[1], gelu, False))

    gated.register_fake(functools.partial(empty_result, name))
    gated.register_autograd(backward, setup_context=setup_context)
    gated.register_vmap(lambda *args: (gated(*rules.batch_first(*args)), 0))
    gated.register_sharding(_sharding)
    lower_to(gated, reference)
