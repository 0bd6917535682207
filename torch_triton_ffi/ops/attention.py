"""`tff.attention`: scaled dot-product attention (SDPA), with a kernel of our own for decoding.

Unlike the other built-ins, this is a launcher of a plain function, which picks either the private
op in short_attention.py or torch's SDPA. An op would need a backward formula of its own, and so
would lose SDPA's fused backward. A launcher derives its backward from whatever it has called. For
the same reason, vmap and DTensor need no rules here: such calls go to SDPA, and use its rules.
"""

from collections.abc import Callable
from typing import TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _compat
from .._errors import TffRuntimeError
from ..launchers.define import launcher
from . import rules
from .checks import check_floats, check_one_device, check_rank
from .short_attention import short_attention, suits_kernel

_Function = TypeVar("_Function", bound=Callable[..., Tensor])

_NAME = "tff::attention"
_LAYOUT = "Pass each of 'q', 'k' and 'v' as [batch, heads, tokens, width]."


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    return F.scaled_dot_product_attention(
        q, k, v, attn_mask=mask, is_causal=is_causal, scale=scale, enable_gqa=True
    )


def _as_autocast_would(tensor: Tensor) -> Tensor:
    if not rules.is_autocast_on(tensor.device):
        return tensor
    is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(tensor.device.type)) if is_eligible else tensor


def _check_mask(q: Tensor, k: Tensor, mask: Tensor) -> None:
    check_one_device(_NAME, q=q, mask=mask)
    if mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise TffRuntimeError(
            f"{_NAME}: expected 'mask' to be bool, float32 or of the dtype of 'q', {q.dtype}, but "
            f"got {mask.dtype}. Convert it with .bool() if it says which keys are seen."
        )
    scores = (q.shape[-3], q.shape[-2], k.shape[-2])
    if mask.dim() > max(q.dim(), k.dim()) or any(
        size != 1 and size != full
        for size, full in zip(mask.shape[::-1], scores[::-1], strict=False)
    ):
        raise TffRuntimeError(
            f"{_NAME}: expected 'mask' to broadcast to [..., heads, queries, keys], which ends in "
            f"{list(scores)}, but got {list(mask.shape)}. Slice it, or add dimensions of size 1."
        )


def _check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    """Reports the usual mistakes under our arguments' names. SDPA reports the rest."""
    check_floats(_NAME, q=q, k=k, v=v)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_rank(_NAME, name, tensor, "heads", "tokens", "width")
    for name, tensor in (("k", k), ("v", v)):
        if tensor.dtype != q.dtype:
            raise TffRuntimeError(
                f"{_NAME}: expected '{name}' to have the dtype of 'q', {q.dtype}, but got "
                f"{tensor.dtype}. Convert it with .to(q.dtype)."
            )
        if tensor.shape[-3] == 0 or q.shape[-3] % tensor.shape[-3] != 0:
            raise TffRuntimeError(
                f"{_NAME}: expected the number of heads of '{name}' to divide that of 'q', "
                f"{q.shape[-3]}, but got {tensor.shape[-3]}. {_LAYOUT}"
            )
    if k.shape[-1] != q.shape[-1]:
        raise TffRuntimeError(
            f"{_NAME}: expected 'k' to have the width of 'q', {q.shape[-1]}, but got "
            f"{k.shape[-1]}. {_LAYOUT}"
        )
    if v.shape[-2] != k.shape[-2]:
        raise TffRuntimeError(
            f"{_NAME}: expected 'v' to have as many tokens as 'k', {k.shape[-2]}, but got "
            f"{v.shape[-2]}. {_LAYOUT}"
        )
    if mask is not None:
        _check_mask(q, k, mask)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    kernel: Callable[..., Tensor],
) -> Tensor:
    """Calls `kernel` if the arguments suit ours, and otherwise SDPA."""
    tensors = (q, k, v) if mask is None else (q, k, v, mask)
    if not all(_compat.is_ordinary_or_traced(tensor) for tensor in tensors):
        return reference(q, k, v, mask, is_causal, scale)
    q, k, v = _as_autocast_would(q), _as_autocast_would(k), _as_autocast_would(v)
    mask = None if mask is None else _as_autocast_would(mask)
    # Some of SDPA's back ends refuse a mask together with `is_causal`, so SDPA decides that case.
    if (mask is None or not is_causal) and suits_kernel(q, k, v, mask):
        return kernel(q, k, v, mask, is_causal, scale)
    _check(q, k, v, mask)
    return reference(q, k, v, mask, is_causal, scale)


def _with_qualified_name(fn: _Function) -> _Function:
    """A launcher whose name in `tff.stats` and in bundles cannot be that of a user's function."""
    short_name, fn.__name__ = fn.__name__, _NAME
    named = launcher(fn)
    fn.__name__ = vars(named)["__name__"] = short_name
    return cast(_Function, named)


@_with_qualified_name
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """`F.scaled_dot_product_attention` with `enable_gqa=True`, for [batch, heads, tokens, width].

    With no gradient, a few queries or a short prompt run in a Triton kernel, for which a new length
    costs nothing. Every other call runs SDPA, as does any call while one of its back ends is off.
    """
    # An exported program may later get inputs that need a gradient, which the kernel lacks. So it
    # holds the public op, which chooses again on each call.
    kernel = torch.ops.tff.attention.default if _compat.is_exporting() else short_attention
    return _attend(q, k, v, mask, is_causal, scale, kernel)


def _composite(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """`torch.ops.tff.attention`. Autograd and the other features see only the calls it makes."""
    if _compat.is_exporting():
        return _attend(q, k, v, mask, is_causal, scale, short_attention)
    return attention(q, k, v, mask, is_causal, scale)


_library = torch.library.Library("tff", "FRAGMENT")
_library.define(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? mask=None, bool is_causal=False, "
    "float? scale=None) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
# Without the second key, vmap would loop over the batch instead of looking inside the op.
for _key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
    _library.impl("attention", _composite, _key)
