"""Makes the aliases and copies of tensors that a formula gets in place of the originals."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .. import _compat
from ..kernel.arguments import tensors_in, with_tensors


def presented(tensors: Iterable[torch.Tensor], needs: Iterable[bool]) -> list[torch.Tensor]:
    """The tensors with `requires_grad` set as in `needs`, because compiled code loses that flag."""
    aliases: dict[tuple[int, bool], torch.Tensor] = {}
    with _compat.no_torch_function():
        return [
            tensor
            if tensor.requires_grad == need
            else aliases.setdefault((id(tensor), need), tensor.detach().requires_grad_(need))
            for tensor, need in zip(tensors, needs, strict=True)
        ]


def told_apart(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Stand-ins for tensors that share memory, so that a view shows which one it was made from."""
    stand_ins: dict[int, torch.Tensor] = {}
    with _compat.no_torch_function():
        for tensor in tensors:
            if any(t is not tensor and _compat.shares_memory(t, tensor) for t in tensors):
                is_fake = isinstance(tensor, _compat.FakeTensor)
                layout = tensor.shape, tensor.stride()
                new = tensor.new_empty_strided(*layout) if is_fake else tensor.detach()
                stand_ins.setdefault(id(tensor), new)
    return [stand_ins.get(id(tensor), tensor) for tensor in tensors]


def detached(results: Any) -> Any:
    """Replaces each tensor by an alias that autograd does not take for a view."""
    with _compat.no_torch_function(), _compat.below_autograd():
        aliases: dict[int, torch.Tensor] = {}
        tensors = (aliases.setdefault(id(t), t.detach()) for t in tensors_in(results))
        return with_tensors(results, tensors)


def aliases_of(tensors: Iterable[torch.Tensor | None]) -> list[Any]:
    """Aliases whose shapes a formula may change in place, as `grad.t_()` does.

    Neither a compiled graph nor an op in one may do that to its own input.
    """
    return [None if tensor is None else torch.ops.aten.alias(tensor) for tensor in tensors]


def copy_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, because a kernel may be passed those of the original."""
    if _compat.is_dense(tensor):
        return tensor.clone()
    distinct = tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())]
    copy = tensor.new_empty_strided(distinct.shape, distinct.stride()).copy_(distinct)
    return copy.expand(tensor.shape)
