"""Argument checks that the built-in ops share.

They add no guards under dynamic shapes, so the ops' fake implementations can call them too.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._errors import TffNotImplementedError, TffRuntimeError

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def check_floats(op_name: str, **tensors: Tensor | None) -> None:
    """Requires strided floating-point tensors on one device. None is skipped."""
    for name, tensor in tensors.items():
        if tensor is None or (tensor.dtype in FLOAT_DTYPES and tensor.layout == torch.strided):
            continue
        raise TffNotImplementedError(
            f"{op_name}: expected '{name}' to be a strided float16, bfloat16, float32 or float64 "
            f"tensor, but got a {tensor.layout} tensor of {tensor.dtype}. Convert it with .float()."
        )
    check_one_device(op_name, **tensors)


def check_one_device(op_name: str, **tensors: Tensor | None) -> None:
    (first, device), *others = ((name, t.device) for name, t in tensors.items() if t is not None)
    for name, other in others:
        if other != device:
            raise TffRuntimeError(
                f"{op_name}: expected all tensors to be on the same device, but '{first}' is on "
                f"{device} and '{name}' is on {other}. Move them to one device."
            )


def check_rank(op_name: str, name: str, tensor: Tensor, *dims: str) -> None:
    """Requires at least one dimension for each name in `dims`, which name the last dimensions."""
    if tensor.dim() < len(dims):
        raise TffRuntimeError(
            f"{op_name}: expected '{name}' to have shape [..., {', '.join(dims)}], but got "
            f"{list(tensor.shape)}. Add what is missing with unsqueeze."
        )


def check_shape(
    op_name: str,
    name: str,
    tensor: Tensor | None,
    shape: Sequence[int],
    meaning: str,
    remedy: str = "Reshape or expand it.",
) -> None:
    """Requires `tensor` to have `shape`, unless it is None.

    `meaning` tells the user where that shape comes from, for example "that of 'x'".
    """
    from torch.fx.experimental.symbolic_shapes import expect_true

    if tensor is None:
        return
    sizes = zip(tensor.shape, shape, strict=False)
    if tensor.dim() != len(shape) or not all(expect_true(a == b) for a, b in sizes):
        raise TffRuntimeError(
            f"{op_name}: expected '{name}' to have shape {list(shape)}, {meaning}, but got "
            f"{list(tensor.shape)}. {remedy}"
        )
