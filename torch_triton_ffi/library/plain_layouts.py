"""Serves a built-in op's call from a plan for contiguous tensors, if no other plan can.

A compiler chooses the strides in its graph, so they cannot be known when a bundle is made. A
built-in op's values do not depend on its arguments' strides, whereas a user's op's may.
"""

import operator
from typing import Any

import torch

from .. import _compat, _frozen
from ..autograd.hidden_backward import with_plain_strides
from ..kernel.arguments import tensors_in, with_tensors


def is_built_in(op: _compat.OpOverload) -> bool:
    return bool(op.namespace == "tff")


def retry_with_plain_layouts(op: _compat.OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `op` on contiguous copies, or returns NotImplemented if that could not help."""
    # Under `tff.frozen(warn=True)` the call goes on to get a plan for its own layout.
    may_trace = _compat.has_triton() and all(_frozen.open_blocks)
    if may_trace or not is_built_in(op) or _compat.schema_of(op).is_mutable:
        return NotImplemented
    tensors = tensors_in(args)
    plain = list(map(with_plain_strides, tensors))
    if all(map(operator.is_, plain, tensors)):
        return NotImplemented
    results = op(*with_tensors(args, iter(plain)), **kwargs)
    # The caller may rely on the strides that the op's fake gives for the original arguments.
    expected = op(*with_tensors(args, map(_meta_of, tensors)), **kwargs)
    return with_tensors(results, map(_with_strides_of, tensors_in(results), tensors_in(expected)))


def _meta_of(tensor: torch.Tensor) -> torch.Tensor:
    """Floats all get one dtype, because autocast does not reconcile those of meta tensors."""
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.new_empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")


def _with_strides_of(result: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    if result.stride() == expected.stride():
        return result
    return result.new_empty_strided(result.shape, expected.stride()).copy_(result)
