"""The recipes for norms: torch's own, and each of transformers' ways to write an RMS norm."""

import dataclasses
import functools
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..nn import LayerNorm, RMSNorm
from ..nn.eligibility import are_ordinary
from ..ops.add_rms_norm import add_rms_norm
from ..ops.rms_norm import model_rms_norm, rms_norm
from ..ops.rules import is_autocast_on
from .bundles import are_missing_from_bundle, if_served
from .expressions import expression_of
from .recipe import Recipe

# The method by which a patched norm offers to do the residual add that precedes it.
NORM_OF_SUM = "_tff_norm_of_sum"
_RMS_NORM = "tff::rms_norm"


# Patched classes borrow these two forwards. TorchScript can compile them, because it skips a branch
# whose whole condition is `is_scripting`.
class _RMSNorm(torch.nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            out: Tensor | None = if_served(_RMS_NORM, RMSNorm.forward, self, x)
            if out is not None:
                return out
        return F.rms_norm(x, list(self.normalized_shape), self.weight, self.eps)


class _LayerNorm(torch.nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            out: Tensor | None = if_served("tff::layer_norm", LayerNorm.forward, self, input)
            if out is not None:
                return out
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


@dataclasses.dataclass(frozen=True)
class TorchNorm(Recipe):
    ours: Any
    op_name: str

    def ops(self, module: Any) -> str:
        return self.op_name

    def objection(self, module: Any) -> str | None:
        return None if len(module.normalized_shape) == 1 else "it is over several dimensions"

    def members(self, original: Any) -> dict[str, Any]:
        return {"forward": self.ours.forward}


TORCH_NORMS: dict[type, Recipe] = {
    torch.nn.RMSNorm: TorchNorm(_RMSNorm, "rms_norm"),
    torch.nn.LayerNorm: TorchNorm(_LayerNorm, "layer_norm"),
}


@dataclasses.dataclass(frozen=True)
class ModelNorm(Recipe):
    """An RMS norm that computes in float32. The defaults describe Llama's."""

    # The attribute that holds epsilon.
    eps: str = ""
    # Whether the norm has a weight, or the name of the attribute that says so.
    has_weight: bool | str = True
    # Whether it scales by `1 + weight`, as Gemma's does.
    adds_one: bool = False
    # Whether the result has the input's dtype, and not the dtype promoted with the weight's.
    keeps_dtype: bool = False

    def ops(self, module: Any) -> str:
        return "rms_norm"

    def members(self, original: Any) -> dict[str, Any]:
        eps, has_weight, adds_one, keeps_dtype = dataclasses.astuple(self)

        def weight_of(norm: Any) -> Any:
            is_present = getattr(norm, has_weight) if isinstance(has_weight, str) else has_weight
            return norm.weight if is_present else None

        @functools.wraps(original.forward)
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            # Classes name their argument differently, so a call by keyword is left to them.
            x, weight = args[0] if len(args) == 1 and not kwargs else None, weight_of(self)
            if x is None or not (are_ordinary(x, weight) and _is_over_last_dimension(x, weight)):
                return original.forward(self, *args, **kwargs)
            if are_missing_from_bundle(rms_norm if weight is None else model_rms_norm):
                return original.forward(self, x)
            if weight is None:
                out = if_served(_RMS_NORM, rms_norm, x, None, getattr(self, eps))
            else:
                out = if_served(_RMS_NORM, model_rms_norm, x, weight, getattr(self, eps), adds_one)
            if out is None:
                return original.forward(self, x)
            return out.to(x.dtype) if keeps_dtype and out.dtype != x.dtype else out

        def of_sum(self: Any, x: Any, residual: Any) -> Any:
            """The norm of `x + residual` and that sum, or None if `add_rms_norm` would differ."""
            weight = weight_of(self)
            is_same = (
                weight is not None
                and not adds_one
                and are_ordinary(x, residual, weight)
                and x.shape == residual.shape
                and _is_over_last_dimension(x, weight)
                and torch.promote_types(x.dtype, residual.dtype) == weight.dtype
                and (weight.dtype == torch.float32 or not is_autocast_on(x.device))
            )
            return add_rms_norm(x, residual, weight, getattr(self, eps)) if is_same else None

        return {"forward": forward, NORM_OF_SUM: of_sum}


def _is_over_last_dimension(x: Tensor, weight: Tensor | None) -> bool:
    """A model's own code would also broadcast a weight of another shape."""
    return x.dim() > 0 and (weight is None or weight.shape == x.shape[-1:])


# Both of the ways to write `x * rsqrt(mean(x ** 2) + eps)`, for an `x` in float32.
_MEAN_SQUARE = r"add\(mean\(pow\(X, 2\), -1, keepdim=True\), self\.(\w+)\)"
_NORMALIZED = re.compile(rf"mul\(X, (?:rsqrt\({_MEAN_SQUARE}\)|pow\({_MEAN_SQUARE}, -0\.5\))\)")
# A key is an expression in which N stands for that normalized input, and W for the weight.
_VARIANTS = {
    "mul(W, to(N, x.dtype))": ModelNorm(),
    "mul(type_as(N, x), W)": ModelNorm(),
    "to(mul(W, N), x.dtype)": ModelNorm(keeps_dtype=True),
    "type_as(mul(N, W), x)": ModelNorm(keeps_dtype=True),
    "type_as(mul(N, add(1.0, float(W))), x)": ModelNorm(adds_one=True, keeps_dtype=True),
    "type_as(mul(N, float(W)), x)": ModelNorm(keeps_dtype=True),
    "to(mul(to(W, torch.float32), N), x.dtype)": ModelNorm(keeps_dtype=True),
    "type_as(N, x)": ModelNorm(has_weight=False, keeps_dtype=True),
}


def _variant(expression: str) -> ModelNorm | None:
    expression = re.sub(r"\b(float\(x\)|to\(x, torch\.float32\))", "X", expression)
    if not (normalized := _NORMALIZED.search(expression)):
        return None
    variant = _VARIANTS.get(expression.replace(normalized[0], "N").replace("self.weight", "W"))
    return variant and dataclasses.replace(variant, eps=normalized[1] or normalized[2])


def recognize(cls: type) -> ModelNorm | None:
    if variant := _variant(expression_of(cls, "forward")):
        return variant
    # Gemma 4's norm has a weight only if its `with_scale` is set.
    scaled, plain = (_variant(expression_of(cls, "forward", with_scale=on)) for on in (True, False))
    if scaled and plain == dataclasses.replace(scaled, has_weight=False):
        return dataclasses.replace(scaled, has_weight="with_scale")
    return None
