"""Decides whether a module's call can use the built-in ops, or must use torch's.

These checks run on every call, and Dynamo must be able to trace them.
"""

from typing import Any

import torch

from .. import _compat, _switches
from ..ops.checks import FLOAT_DTYPES
from ..trace.tensors import TracedTensor
from .recomputation import as_in_forward, is_in_planned_layer

_LINEAR_FORWARD = torch.nn.Linear.forward


def _is_traced(tensor: Any) -> bool:
    """Whether `tensor` stands for a plain one in the trace of a layer's plan.

    In any other trace the modules call torch's ops. A plan would not guard their checks for hooks,
    which a patched layer repeats before each call of its plan.
    """
    return is_in_planned_layer() and isinstance(tensor, TracedTensor)


def is_of_no_subclass(tensor: Any) -> bool:
    """Whether `tensor` is of no subclass, or stands for such a tensor in `torch.export`.

    An export for ONNX gets torch's ops, because ONNX has none of ours.
    """
    if type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter or _is_traced(tensor):
        return True
    return (
        _compat.is_exporting()
        and _compat.is_traced_class(type(tensor))
        and not torch.onnx.is_in_onnx_export()
    )


def are_ordinary(*tensors: Any) -> bool:
    """Whether each of `tensors` is None, or a plain dense float tensor on the CPU or a CUDA GPU.

    These cases are left to torch's ops:

    - A tensor subclass, which may know torch's ops and not ours.
    - A TorchScript trace, because the program that loads the trace may not have our ops.
    - `tff.disabled()`.
    - Forward-mode AD, for which our ops have no derivatives.
    - An inference tensor in grad mode. Our ops save their inputs for the backward, which such a
      tensor forbids. Torch's ops may save only what they have computed from their inputs.
    """
    may_save = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    for tensor in tensors:
        if tensor is not None and not (
            is_of_no_subclass(tensor)
            and (tensor.is_cuda or tensor.is_cpu)
            and tensor.dtype in FLOAT_DTYPES
            and tensor.layout == torch.strided
            and not tensor.is_nested
            and not (may_save and tensor.is_inference())
        ):
            return False
    needs_torchs_ops = (
        _switches.is_disabled or _compat.is_forward_mode_on() or torch.jit.is_tracing()
    )
    return is_in_planned_layer() or not as_in_forward("needs torch's ops", needs_torchs_ops)


def can_be_skipped(module: torch.nn.Module) -> bool:
    """Whether a fused op may replace the call of `module`: no hook or patched forward would run."""
    if is_in_planned_layer():
        return True
    return not (_switches.is_disabled or _compat.has_hooks(module) or "forward" in module.__dict__)


def is_linear_intact() -> bool:
    """Whether `torch.nn.Linear` still has the forward that it had when we were imported."""
    return torch.nn.Linear.forward is _LINEAR_FORWARD


def is_bare_linear(module: Any) -> bool:
    """Whether `module` is an unmodified Linear with no bias, whose weight a fused op may read."""
    return (
        type(module) is torch.nn.Linear
        and is_linear_intact()
        and module.bias is None
        and (type(module.weight) is torch.nn.Parameter or is_in_planned_layer())
        and can_be_skipped(module)
    )
