"""What the built-in ops' rules for autograd, vmap, DTensor and autocast have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .rows import accumulator_dtype

Choices = list[tuple[list[Any], list[Any]]]


def differentiable_gradients(
    reference: Callable[..., Tensor],
    tensors: Sequence[Tensor | None],
    needs: Sequence[bool],
    grad: Tensor,
) -> list[Any]:
    """The gradient of each tensor that needs one, by way of torch's own ops.

    For a backward that runs with grad mode on, whose results may be differentiated again.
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
    else:  # torch.func refuses saved-tensor hooks
        inputs = [tensor.view_as(tensor) for tensor in inputs]  # one may depend on another
        gradients = torch.autograd.grad(of_needed(*inputs), inputs, grad, create_graph=True)
    found = dict(zip(needed, gradients, strict=True))
    return [found.get(i) for i in range(len(tensors))]


def save_inputs(ctx: Any, first: Tensor, *others: Tensor | None, may_copy: bool) -> None:
    """`may_copy` says that torch's own formula saves only what it has computed from `first`.

    Torch then accepts an inference tensor there, which autograd refuses to save. A plan cannot ask
    whether a tensor is one, so `first` is copied whenever it needs no gradient.
    """
    # Under torch.func, an outer transform may need a gradient that this one does not.
    ctx.saved_a_copy = may_copy and not ctx.needs_input_grad[0] and not _compat.is_transforming()
    ctx.save_for_backward(first.clone() if ctx.saved_a_copy else first, *others)


def saved_inputs(ctx: Any) -> tuple[Any, ...]:
    """What `save_inputs` saved. A copy is a constant to a second derivative."""
    first, *others = ctx.saved_tensors
    return first.detach() if ctx.saved_a_copy else first, *others


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(accumulator_dtype(tensor.dtype))


def is_autocast_on(device: torch.device) -> bool:
    return device.type in ("cuda", "cpu") and torch.is_autocast_enabled(device.type)


def autocast_dtype(like: torch.dtype, device: torch.device, aten_op: Any) -> torch.dtype:
    """float32 if autocast would run that op of torch's in it."""
    if is_autocast_on(device) and _compat.has_autocast_rule(aten_op, device.type):
        return accumulator_dtype(like)
    return like


def batch_first(info: Any, in_dims: Any, *tensors: Tensor) -> list[Tensor]:
    return [
        tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        for tensor, dim in zip(tensors, in_dims, strict=False)
    ]


def each_sample(op: Callable[..., Any], info: Any, in_dims: Any, args: Sequence[Any]) -> Any:
    """Calls `op` in a loop, as when each sample has weights of its own."""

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
    """What torch would do without a rule, less its warning."""
    return lambda info, in_dims, *args: each_sample(op, info, in_dims, args)


def vmap_as_more_rows(op: Callable[..., Any], row_count: int) -> Callable[..., Any]:
    """The rule of an op that treats alike each row of its first `row_count` arguments."""

    def rule(info: Any, in_dims: Any, *args: Any) -> Any:
        rows = batch_first(info, in_dims, *args[:row_count])
        if any(dim is not None for dim in in_dims[row_count:]) or rows[0].dim() == 1:
            return each_sample(op, info, in_dims, args)
        return op(*rows, *args[row_count:]), 0

    return rule


def sharding_by_rows(row_count: int, result_count: int = 1) -> Callable[..., Choices]:
    """The same for DTensor. Other tensors are replicated."""

    def rule(*args: Any) -> Choices:
        from torch.distributed.tensor import Replicate, Shard

        others = [Replicate() if hasattr(arg, "placements") else None for arg in args[row_count:]]
        return [
            ([placement] * result_count, [placement] * row_count + others)
            for placement in (Replicate(), *map(Shard, range(args[0].ndim - 1)))
        ]

    return rule
