"""Subclasses of torch.nn's modules that call the built-in ops, and torch's where ours do not apply.

`tff.patch` puts the forwards of the two norms into other classes. Those forwards therefore must not
call any method that only the classes here have.
"""

# TorchScript skips a branch only if `is_scripting` is its whole condition.
# ruff: noqa: SIM102

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.cross_entropy import cross_entropy
from ..ops.layer_norm import layer_norm
from ..ops.rms_norm import rms_norm
from ..ops.rows import accumulator_dtype
from ..ops.softmax import softmax
from .eligibility import are_ordinary, is_of_no_subclass


def _is_last_dimension(shape: tuple[int, ...], x: Tensor) -> bool:
    return len(shape) == 1 and x.dim() > 0 and x.size(-1) == shape[0]


class RMSNorm(torch.nn.RMSNorm):
    """A `torch.nn.RMSNorm` that calls `tff.rms_norm` if it normalizes over one dimension."""

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if not torch.jit.is_scripting():
            if are_ordinary(x, weight) and _is_last_dimension(self.normalized_shape, x):
                eps = torch.finfo(accumulator_dtype(x.dtype)).eps if self.eps is None else self.eps
                return rms_norm(x, weight, eps)
        return F.rms_norm(x, self.normalized_shape, weight, self.eps)  # type: ignore[arg-type]


class LayerNorm(torch.nn.LayerNorm):
    """A `torch.nn.LayerNorm` that calls `tff.layer_norm` if it normalizes over one dimension."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not torch.jit.is_scripting():
            if are_ordinary(input, weight, bias) and _is_last_dimension(
                self.normalized_shape, input
            ):
                return layer_norm(input, weight, bias, self.eps)
        return F.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


class Softmax(torch.nn.Softmax):
    """A `torch.nn.Softmax` that calls `tff.softmax` if `dim` is given."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if self.dim is not None and are_ordinary(input):
                return softmax(input, self.dim)
        return F.softmax(input, self.dim)


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """A `torch.nn.CrossEntropyLoss` that calls `tff.cross_entropy` where that op applies.

    The op needs 2-D logits, class indices as the target, and no class weights.
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if self._is_covered(input, target):
                options = (self.ignore_index, self.reduction, self.label_smoothing)
                return cross_entropy(input, target, *options)
        return F.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )

    def _is_covered(self, input: Tensor, target: Tensor) -> bool:
        return (
            self.weight is None
            and are_ordinary(input)
            and is_of_no_subclass(target)
            and target.dtype == torch.int64
            and input.dim() == 2
            and target.shape == input.shape[:1]
            and self.reduction in ("mean", "sum", "none")
            and 0 <= self.label_smoothing <= 1
        )
