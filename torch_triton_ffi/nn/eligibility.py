"""Whether a module's call can go to our ops. These run on every call, and under Dynamo."""

from typing import Any

import torch

from .. import _compat
from ..ops.checks import FLOAT_DTYPES
from .recomputation import as_in_forward

_LINEAR_FORWARD = torch.nn.Linear.forward


def are_ordinary(*tensors: Any) -> bool:
    """Dense floats on a device that has our kernels, or None.

    A subclass may know torch's ops and not ours, as may whatever loads a TorchScript trace, and
    ours have no forward-mode derivatives. Ours also save their inputs for the backward, which an
    inference tensor forbids, where torch's may save only what they have computed from them.
    """
    may_save = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    for tensor in tensors:
        if tensor is not None and not (
            (type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter)
            and (tensor.is_cuda or tensor.is_cpu)
            and tensor.dtype in FLOAT_DTYPES
            and tensor.layout == torch.strided
            and not tensor.is_nested
            and not (may_save and tensor.is_inference())
        ):
            return False
    needs_torchs_ops = _compat.is_forward_mode_on() or torch.jit.is_tracing()
    return not as_in_forward("needs torch's ops", needs_torchs_ops)


def can_be_skipped(module: torch.nn.Module) -> bool:
    """Whether nobody would miss the call, if we did the module's work ourselves."""
    return not _compat.has_hooks(module) and "forward" not in module.__dict__


def is_bare_linear(module: Any) -> bool:
    """One that only multiplies by a weight, which is there to be read."""
    return (
        type(module) is torch.nn.Linear
        and torch.nn.Linear.forward is _LINEAR_FORWARD
        and module.bias is None
        and type(module.weight) is torch.nn.Parameter
        and can_be_skipped(module)
    )
