"""Building blocks for the built-in ops' autograd, vmap, DTensor and autocast rules."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import _compat
from .rows import accumulator_dtype

# What a DTensor rule returns: each way to run the op, as (output placements, input placements).
ShardingStrategies = list[tuple[list[Any], list[Any]]]
# The batch dimension of each argument under vmap, or None for an argument that is not batched.
InDims = Sequence[int | None]


class VmapInfo(Protocol):
    """The first argument that torch passes to a vmap rule."""

    @property
    def batch_size(self) -> int: ...


def with_gaps(tensors: Iterable[Tensor], present: Iterable[bool]) -> list[Any]:
    """Gives each true flag of `present` the next of `tensors`, and each false flag None.

    An op cannot return None in a list, so it leaves out what nobody needs. This restores the
    positions: `with_gaps([a, b], [True, False, True])` is `[a, None, b]`.
    """
    remaining = iter(tensors)
    return [next(remaining) if flag else None for flag in present]


def differentiable_gradients(
    reference: Callable[..., Tensor],
    tensors: Sequence[Tensor | None],
    needs: Sequence[bool],
    grad: Tensor,
) -> list[Any]:
    """Differentiates the PyTorch function `reference`, for each tensor whose `needs` flag is set.

    A backward uses this instead of its kernels when grad mode is on (`create_graph=True`), because
    its results may then be differentiated again.
    """
    needed = [i for i in range(len(tensors)) if needs[i]]

    def of_needed(*values: Tensor) -> Tensor:
        given = dict(zip(needed, values, strict=True))
        return reference(*(given.get(i, t) for i, t in enumerate(tensors))).to(grad.dtype)

    inputs: list[Any] = [tensors[i] for i in needed]
    if _compat.is_transforming() or not all(
        _compat.is_plain(t) and t.requires_grad for t in inputs
    ):
        gradients = torch.func.vjp(of_needed, *inputs)[1](grad)
    else:
        # Plain autograd is preferred, because torch.func refuses saved-tensor hooks. The views
        # keep the gradients separate when one input was computed from another.
        inputs = [tensor.view_as(tensor) for tensor in inputs]
        gradients = torch.autograd.grad(of_needed(*inputs), inputs, grad, create_graph=True)
    return with_gaps(gradients, needs[: len(tensors)])


def save_inputs(ctx: Any, first: Tensor, *others: Tensor | None, may_copy: bool) -> None:
    """Saves a forward's inputs, accepting an inference tensor wherever torch would.

    Set `may_copy` if torch's own formula saves only tensors computed from `first`. Torch then
    accepts an inference tensor as `first`, although autograd refuses to save such a tensor. A plan
    cannot test for an inference tensor, so `first` is copied whenever it needs no gradient.
    """
    # Under torch.func, an outer transform may need a gradient that this one does not.
    ctx.saved_a_copy = may_copy and not ctx.needs_input_grad[0] and not _compat.is_transforming()
    ctx.save_for_backward(first.clone() if ctx.saved_a_copy else first, *others)


def saved_inputs(ctx: Any) -> tuple[Any, ...]:
    """The tensors from `save_inputs`. A copy is detached, as a constant for second derivatives."""
    first, *others = ctx.saved_tensors
    return first.detach() if ctx.saved_a_copy else first, *others


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(accumulator_dtype(tensor.dtype))


def is_autocast_on(device: torch.device) -> bool:
    return device.type in ("cuda", "cpu") and torch.is_autocast_enabled(device.type)


def autocast_dtype(
    like: torch.dtype, device: torch.device, aten_op: _compat.OpOverload
) -> torch.dtype:
    """The dtype `like`, raised to at least float32 if autocast now runs `aten_op` in float32."""
    if is_autocast_on(device) and _compat.has_autocast_rule(aten_op, device.type):
        return accumulator_dtype(like)
    return like


def batch_first(info: VmapInfo, in_dims: InDims, *tensors: Tensor) -> list[Tensor]:
    """Moves each tensor's batch dimension to the front. Unbatched tensors are expanded."""
    return [
        tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        for tensor, dim in zip(tensors, in_dims, strict=False)
    ]


def empty_sample(tensor: Tensor, batch_dim: int | None) -> Tensor:
    """A tensor with the rank and dtype of one sample of `tensor`, for checks and type promotion."""
    return tensor.new_empty((0,) * (tensor.dim() - (batch_dim is not None)))


def with_rank(batch: Tensor, rank: int) -> Tensor:
    """Inserts dimensions of size 1 after the batch's, which is the first, to reach `rank`."""
    return batch[(slice(None),) + (None,) * (rank - batch.dim())]


def call_per_sample(
    op: Callable[..., Any], info: VmapInfo, in_dims: InDims, args: Sequence[Any]
) -> Any:
    """Does vmap by calling `op` in a loop, for example when each sample has its own weights."""

    def sample(arg: Any, dim: int | None, index: int) -> Any:
        if dim is None:
            return arg
        # An empty batch still needs one call, for the shapes of its results.
        return arg.select(dim, index) if info.batch_size else arg.sum(dim, dtype=arg.dtype)

    results = [
        op(*(sample(arg, dim, index) for arg, dim in zip(args, in_dims, strict=True)))
        for index in range(max(info.batch_size, 1))
    ]
    if isinstance(results[0], Tensor):
        return torch.stack(results)[: info.batch_size], 0
    return tuple(torch.stack(each)[: info.batch_size] for each in zip(*results, strict=True)), 0


def vmap_by_loop(op: Callable[..., Any]) -> Callable[..., Any]:
    """A vmap rule that loops over the batch, as torch's fallback does, but with no warning."""
    return lambda info, in_dims, *args: call_per_sample(op, info, in_dims, args)


def vmap_as_more_rows(op: Callable[..., Any], row_args: int) -> Callable[..., Any]:
    """The vmap rule for an op that works row by row on its first `row_args` arguments.

    The batch simply becomes more rows. The rule loops over the samples instead if another argument
    is batched, or if a sample has no dimensions.
    """

    def rule(info: VmapInfo, in_dims: InDims, *args: Any) -> Any:
        rows = batch_first(info, in_dims, *args[:row_args])
        if any(dim is not None for dim in in_dims[row_args:]) or rows[0].dim() == 1:
            return call_per_sample(op, info, in_dims, args)
        return op(*rows, *args[row_args:]), 0

    return rule


def sharding_by_rows(row_args: int, result_count: int = 1) -> Callable[..., ShardingStrategies]:
    """The DTensor rule for an op that works row by row on its first `row_args` arguments.

    These arguments may be sharded on any dimension but the last. Other tensors are replicated.
    """

    def rule(*args: Any) -> ShardingStrategies:
        from torch.distributed.tensor import Replicate, Shard

        others = [Replicate() if hasattr(arg, "placements") else None for arg in args[row_args:]]
        return [
            ([placement] * result_count, [placement] * row_args + others)
            for placement in (Replicate(), *map(Shard, range(args[0].ndim - 1)))
        ]

    return rule
