"""Makes hidden ops work under `torch.vmap`, by calling them once for each sample.

Torch has such a loop of its own, but it does not take ops with lists in their schemas.
"""

from typing import Any

import torch

from .. import _compat
from .._errors import TffRuntimeError
from ..kernel.arguments import tensors_in, with_tensors


def loop_over_batch(library: torch.library.Library, op: _compat.OpOverload) -> None:
    """Registers a vmap rule that calls `op` on each sample and stacks the results."""
    name = _compat.schema_of(op).name

    def rule(info: Any, in_dims: Any, /, *args: Any, **kwargs: Any) -> Any:
        # An empty batch still needs one call, for the shapes of its results.
        indices = range(info.batch_size) or [None]
        samples = [op(*_sample(args, in_dims, index), **kwargs) for index in indices]
        return _stacked(name, samples, info.batch_size)

    torch.library.register_vmap(name, rule, lib=library)


def call_under_legacy_vmap(op: _compat.OpOverload, *args: Any) -> list[Any]:
    """Loops over a batch of torch's legacy vmap, which takes no rules from Python.

    `op` must return one list.
    """
    tensors = tensors_in(args)
    batches = {id(t): _compat.legacy_batch_of(t) for t in tensors if _compat.is_legacy_batched(t)}
    first, level = next(iter(batches.values()))
    samples = [
        op(*with_tensors(args, (batches[id(t)][0][i] if id(t) in batches else t for t in tensors)))
        for i in range(len(first))
    ]
    results, _ = _stacked(_compat.schema_of(op).name, samples, len(first))
    return [None if t is None else _compat.as_legacy_batch(t, level) for t in results]


def _sample(value: Any, dim: Any, index: int | None) -> Any:
    """Selects one sample of an argument. For an empty batch, `index` is None and it is zeros."""
    if dim is None:
        return value
    if isinstance(value, list | tuple):
        return [_sample(*pair, index) for pair in zip(value, dim, strict=True)]
    return value.sum(dim, dtype=value.dtype) if index is None else value.select(dim, index)


def _stacked(name: str, samples: list[Any], count: int) -> tuple[Any, Any]:
    """Stacks the samples' results, and returns them with their batch dimensions."""
    first = samples[0]
    if isinstance(first, torch.Tensor) and not _holds_objects(first):
        return torch.stack(samples)[:count], 0
    if isinstance(first, list | tuple) and all(len(other) == len(first) for other in samples):
        pairs = [_stacked(name, list(items), count) for items in zip(*samples, strict=True)]
        return type(first)(pair[0] for pair in pairs), type(first)(pair[1] for pair in pairs)
    if isinstance(first, torch.Tensor | list | tuple) or any(other != first for other in samples):
        raise TffRuntimeError(
            f"{name}: under vmap, expected ctx to hold the same numbers for every sample and no "
            "Python object, but it does not. Keep what varies in a tensor."
        )
    return first, None


def _holds_objects(tensor: torch.Tensor) -> bool:
    """Whether the tensor only carries Python objects from a `ctx`, and so cannot be stacked."""
    return _compat.is_plain(tensor) and "objects" in vars(tensor.untyped_storage())
