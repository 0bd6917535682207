"""Logits that are computed only if some code reads them.

The fused loss does not read them, so a training step never holds them in memory. Yet
`output.logits` is still a tensor with the right values and gradients. The values are computed below
autograd, to which the logits look like the result of a linear layer.
"""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _compat
from .._errors import TffNotImplementedError
from ..kernel.arguments import tensors_in, with_tensors
from ..ops.linear_cross_entropy import logits_dtype_of

aten = torch.ops.aten
_REMEDY = "Patch the model with tff.patch(model, defer_logits=False)."


class _Value:
    """The values that one tensor of logits shares with its aliases.

    The first read computes `dense` as `F.linear(*factors)`, converted to each dtype of
    `conversions` in turn.
    """

    def __init__(self, factors: tuple[Tensor, ...], conversions: tuple[torch.dtype, ...]) -> None:
        self.factors, self.conversions = factors, conversions
        self.dense: Tensor | None = None

    def read(self) -> Tensor:
        if self.dense is None:
            # Later reads reuse the result, so the first reader's modes must not affect it.
            kind = self.factors[0].device.type
            with torch.inference_mode(False), torch.autocast(kind, enabled=False):
                self.dense = functools.reduce(Tensor.to, self.conversions, F.linear(*self.factors))
            self.factors = ()
        return self.dense


class DeferredLogits(Tensor):
    """A tensor with no storage, which computes its values when an op first needs them."""

    _value: _Value
    # The hidden states and the weight, for the one loss that follows in the model's forward.
    _operands: tuple[Tensor, Tensor] | None = None

    __torch_function__ = _compat.NO_TORCH_FUNCTION

    def __new__(cls, value: _Value, shape: Any, dtype: torch.dtype, device: Any) -> Any:
        self = _compat.new_wrapper_tensor(cls, shape, dtype, device)
        self._value = value
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if func is aten.detach.default:
            return cls(first._value, first.shape, first.dtype, first.device)
        # accelerate converts every output and DDP may clone it, whether it is read or not.
        is_copy = func in (_compat.TO_COPY, aten.clone.default) and set(kwargs) <= {"dtype"}
        if is_copy and first._value.dense is None:
            value, dtype = first._value, kwargs.get("dtype", first.dtype)
            copy = _Value(value.factors, (*value.conversions, dtype))
            return cls(copy, first.shape, dtype, first.device)
        if torch.Tag.inplace_view in func.tags and type(first) is cls:
            raise TffNotImplementedError(
                "tff.patch: expected the logits of a large training batch to keep their shape, "
                f"but {func} changes it in place. {_REMEDY}"
            )
        dense = (t._value.read() if isinstance(t, cls) else t for t in tensors_in((args, kwargs)))
        args, kwargs = with_tensors((args, kwargs), dense)
        return func(*args, **kwargs)


def _on_dense(name: str) -> Callable[..., Any]:
    """Overrides a method that reads memory without a dispatcher op, such as `numpy`."""

    def method(self: DeferredLogits, *args: Any, **kwargs: Any) -> Any:
        dense = self._value.read().detach().requires_grad_(self.requires_grad)
        return getattr(dense, name)(*args, **kwargs)

    return method


def _with_warning(name: str) -> Callable[..., Any]:
    """Overrides a method that observes the gradient, such as `register_hook`, to warn first.

    FSDP gets no warning, because it uses its hook only to find out when the backward starts.
    """

    def method(self: DeferredLogits, *args: Any, **kwargs: Any) -> Any:
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("torch.distributed"):
            warnings.warn(
                f"tff.patch: {name} on the logits of a large training batch will not see the "
                f"gradient of the model's own loss, which is computed without them. {_REMEDY}",
                RuntimeWarning,
                stacklevel=2,
            )
        return getattr(Tensor, name)(self, *args, **kwargs)

    return method


for _name in (
    *("data_ptr", "untyped_storage", "numpy", "tolist", "__array__", "__dlpack__"),
    *("__repr__", "__reduce_ex__", "__deepcopy__"),
):
    setattr(DeferredLogits, _name, _on_dense(_name))
for _name in ("register_hook", "retain_grad"):
    setattr(DeferredLogits, _name, _with_warning(_name))


class _DeferredLinear(torch.autograd.Function):
    """Connects deferred logits to the hidden states and the weight in the autograd graph."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Any:
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)
        dtype, shape = logits_dtype_of(hidden, weight), (*hidden.shape[:-1], weight.shape[0])
        # Copies, since an optimiser may step, or FSDP free the weight, before the logits are read.
        factors = tuple(tensor.to(dtype, copy=True) for tensor in (hidden, weight))
        return DeferredLogits(_Value(factors, ()), shape, dtype, hidden.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        if grad is None:
            return None, None
        hidden, weight = (tensor.to(grad.dtype) for tensor in ctx.saved_tensors)
        by_hidden = grad @ weight if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return by_hidden, None
        return by_hidden, grad.flatten(0, -2).t() @ hidden.flatten(0, -2)


def defer(hidden: Tensor, weight: Tensor) -> Any:
    """Returns `F.linear(hidden, weight)` as `DeferredLogits`."""
    logits = _DeferredLinear.apply(hidden, weight)
    logits._operands = (hidden, weight)
    return logits


def take_operands(logits: Tensor) -> tuple[Tensor, Tensor] | None:
    """The hidden states and the weight, if `logits` come straight from `defer` and are unread.

    Only the first call gets them, so that the logits do not keep them alive afterwards.
    """
    if type(logits) is not DeferredLogits:
        return None
    operands, logits._operands = logits._operands, None
    return operands if logits._value.dense is None else None
