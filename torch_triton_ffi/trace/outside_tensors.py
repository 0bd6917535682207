"""The tensors that a traced function uses although they are not its arguments.

Such an outside tensor is a module's weight, a global, a cached table or workspace, or the constant
behind `torch.tensor([1, 2])`. The plan refers to the tensor itself, so it sees what is written to
it later. Two guards keep that right. One is on the tensor's metadata, which the plan takes as
constant. The other is on the place where the function found the tensor, and a tensor that was found
in no guarded place keeps the call in Python.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from .. import _compat
from .._errors import Untraceable
from ..kernel import dlpack
from ..kernel.arguments import leaves
from ..plan.state import Read
from ..plan.steps import Layout, Slot

NOT_STORABLE = "it uses a tensor that is not one of its arguments; pass it as an argument"


class OutsideTensor(NamedTuple):
    """A real tensor, with the fake that stands for it in the trace."""

    real: torch.Tensor
    fake: torch.Tensor
    slot: Slot
    layout: Layout


def can_stand_in_for(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a real one that a plan can hold."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and tensor.dtype in dlpack.DTYPES
        and tensor.device.type in ("cpu", "cuda")
        and _compat.is_plain(tensor)
        and not (tensor.is_nested or _compat.is_lazy(tensor) or _compat.has_tangent(tensor))
    )


def check_found_in_state(
    tensors: Iterable[torch.Tensor], reads: Iterable[Read], fixed: Iterable[object]
) -> None:
    """Raises Untraceable unless each tensor is guarded by one of `reads`, or is among `fixed`."""
    found = set(map(id, leaves([*(read.value for read in reads), *fixed])))
    if not all(id(tensor) in found for tensor in tensors):
        raise Untraceable(
            "it uses a tensor that is neither an argument nor in a place that can be guarded; "
            "pass it as an argument"
        )
