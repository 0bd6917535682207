"""Lets Inductor compile a formula in plain PyTorch in place of an op, and so fuse it.

The formula replaces the op only in the graph that Inductor gets, after autograd has run. So the
op's own backward formula still decides the gradients, and the ops that it calls have formulas too.
"""

from collections.abc import Callable
from typing import Any

import torch

from .. import _compat
from ..kernel.arguments import tensors_in, with_tensors

# Takes an op's arguments. It returns NotImplemented for a call that the op's kernels serve better.
Lowering = Callable[..., Any]


def register_lowering(op: _compat.OpOverload, fake: Callable[..., Any], formula: Lowering) -> None:
    """`fake` checks the arguments, and decides the dtypes and strides of the results."""

    def decomposition(*args: Any, **kwargs: Any) -> Any:
        expected = fake(*args, **kwargs)
        results = formula(*args, **kwargs)
        if results is NotImplemented:
            return NotImplemented
        pairs = zip(tensors_in(results), tensors_in(expected), strict=True)
        return with_tensors(expected, (_laid_out_like(*pair) for pair in pairs))

    _compat.decompose_under_inductor(op, decomposition)


def _laid_out_like(result: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The rest of the graph may rely on the fake's strides, as a `view` does."""
    result = result.to(expected.device, expected.dtype)
    if _compat.has_same_strides(result, expected):
        return result
    return torch.ops.aten.copy(expected, result)  # type: ignore[no-any-return]
