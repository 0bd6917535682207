"""Gives an op's call an autograd node from Python, where the C++ node cannot serve.

The node covers one level of torch.func's transforms, so a call gets a node for each level.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._errors import TffRuntimeError
from ..kernel.arguments import tensors_in, with_tensors
from .backward import differentiate, intermediate_error
from .context import tensor_flags
from .layout import PackedContext
from .opaque import run_with_node

Results = tuple[Any, ...]


def _metadata(tensors: Sequence[torch.Tensor]) -> list[tuple[Any, torch.dtype, torch.device]]:
    return [(None if t.is_nested else t.shape, t.dtype, t.device) for t in tensors]


def _materialized(ctx: Any, tensors: Sequence[Any], metadata: list[Any]) -> list[Any]:
    """Replaces each None by zeros, unless the formula has called `set_materialize_grads(False)`."""
    return [
        torch.zeros(shape, dtype=dtype, device=device)
        if tensor is None and ctx.layout.materializes_grads
        else tensor
        for tensor, (shape, dtype, device) in zip(tensors, metadata, strict=True)
    ]


class _WithFormula:
    """The methods of a Function that runs a formula on a packed context.

    Its outputs include the intermediates, so that a gradient which reaches one is noticed.
    """

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], *inputs: torch.Tensor) -> Any:
        results, packed = run()
        outputs = tensors_in(results)
        ctx.layout = layout = packed.layout
        ctx.numbers = packed.numbers
        intermediates = list(packed.intermediates)
        ctx.object_holder = [intermediates.pop()] if layout.has_objects else []
        ctx.inputs, ctx.outputs = _metadata(inputs), _metadata(outputs)
        ctx.intermediate_count = len(intermediates)
        tensors = [*inputs, *outputs, *intermediates]
        saved = [tensors[source] for source in layout.sources]
        ctx.save_for_backward(*saved)
        if layout.has_tangents:
            ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)
        flagged = zip(outputs, tensor_flags(layout.outputs), strict=True)
        ctx.mark_non_differentiable(*(output for output, flag in flagged if not flag))
        return *outputs, *intermediates

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        if tensors_in(grads[len(ctx.outputs) :]):
            raise TffRuntimeError(intermediate_error(ctx.layout.op_name))
        given = _materialized(ctx, grads[: len(ctx.outputs)], ctx.outputs)
        saved = [*ctx.saved_tensors, *ctx.object_holder]
        return None, *differentiate(ctx.layout, given, saved, ctx.numbers)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> Any:
        given = _materialized(ctx, tangents, ctx.inputs)
        saved = [*ctx.saved_tensors, *ctx.object_holder]
        results = differentiate(ctx.layout.for_jvp(), given, saved, ctx.numbers)
        return *results, *[None] * ctx.intermediate_count


def with_formula(
    op_name: str, inputs: list[torch.Tensor], run: Callable[[], tuple[Results, PackedContext]]
) -> tuple[Results, PackedContext]:
    """Returns `run()`, with its tensors attached to a node whose inputs are `inputs`."""
    (results, packed), tensors = run_with_node(op_name, _WithFormula, inputs, run)
    results = with_tensors(results, tensors)
    intermediates = list(tensors)
    intermediates += packed.intermediates[len(intermediates) :]
    return results, PackedContext(packed.layout, intermediates, packed.numbers)
