"""Differentiates a call on DTensors as a call on each rank's shards.

The public op's sharding rule is then enough. Whatever its forward saves and its backward launches
is local, and needs no rule.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch

from ... import _compat
from ...kernel.arguments import leaves, tensors_in, with_tensors


class _ScaleGradient(torch.autograd.Function):
    """Copies a tensor, and multiplies its gradient by `factor`."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, factor: float) -> torch.Tensor:
        ctx.factor = factor
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad * ctx.factor, None


def call_on_shards(op: _compat.OpOverload, args: Any, kwargs: Any) -> Any:
    """Makes the call, or returns NotImplemented if it has no DTensor or a non-linear reduction."""
    module = sys.modules.get(_compat.DTENSOR_MODULE)
    if not any(isinstance(tensor, getattr(module, "DTensor", ())) for tensor in tensors_in(args)):
        return NotImplemented
    from torch.distributed.tensor import DTensor, Partial, Replicate

    inputs, outputs = _compat.choose_sharding(op, args, kwargs)
    outputs = [spec for spec in leaves(outputs) if spec is not None]
    if not _all_reduce_by(inputs, ("sum",)) or not _all_reduce_by(outputs, ("sum", "avg")):
        return NotImplemented
    mesh = inputs[0].mesh
    # Along these mesh dimensions the ranks do different work.
    split = [
        dim
        for dim in range(mesh.ndim)
        if not all(spec.placements[dim].is_replicate() for spec in (*inputs, *outputs))
    ]

    def to_shard(tensor: torch.Tensor, spec: Any) -> torch.Tensor:
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
        if tensor.placements != spec.placements:
            tensor = tensor.redistribute(mesh, spec.placements)
        # Each rank finds only its own share of a replicated input's gradient.
        gradient = [
            Partial() if p.is_replicate() and dim in split else Replicate() if p.is_partial() else p
            for dim, p in enumerate(spec.placements)
        ]
        return tensor.to_local(grad_placements=gradient)

    def from_shard(shard: torch.Tensor, spec: Any) -> torch.Tensor:
        # Every rank gets the whole gradient of a mean or a copy, and those shares are then summed.
        shares = math.prod(
            mesh.size(dim)
            for dim in split
            if spec.placements[dim].is_replicate() or spec.placements[dim].is_partial("avg")
        )
        if shares > 1 and shard.requires_grad:
            shard = _ScaleGradient.apply(shard, 1 / shares)
        return DTensor.from_local(
            shard, mesh, spec.placements, shape=spec.shape, stride=spec.stride
        )

    results = op(*with_tensors(args, map(to_shard, tensors_in(args), inputs)), **kwargs)
    return with_tensors(results, map(from_shard, tensors_in(results), outputs))


def _all_reduce_by(specs: Sequence[Any], reductions: tuple[str, ...]) -> bool:
    """Whether every partial placement in `specs` uses one of these reductions."""
    partial = [p for spec in specs for p in spec.placements if p.is_partial()]
    return all(type(p).__name__ == "Partial" and p.reduce_op in reductions for p in partial)
