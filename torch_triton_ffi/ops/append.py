"""A private op that grows a key-value cache, which the plans of patched layers use for `torch.cat`.

No CUDA graph can hold a `torch.cat` whose sizes are new for every token. A Triton launch is a node
whose sizes the graph updates, so with this op a layer's graph is not cut in two.
"""

import torch
from torch import Tensor

from .._errors import TffRuntimeError
from ..library.define import op
from .rows import cdiv, tiling

_NAME = "tff::_append"
_WIDEST = 1024


def _fits_kernel(old: Tensor, new: Tensor) -> bool:
    return (
        (old.dtype, old.device) == (new.dtype, new.device)
        and old.dim() == new.dim() == 4
        and all(old.shape[dim] == new.shape[dim] for dim in (0, 1, 3))
        and old.stride(3) == 1 == new.stride(3)
        and old.shape[3] <= _WIDEST
        and old.numel() > 0
        and new.numel() > 0
    )


def suits_kernel(old: Tensor, new: Tensor) -> bool:
    """Whether `append` can serve this call. It has no gradient."""
    needs_gradient = torch.is_grad_enabled() and (old.requires_grad or new.requires_grad)
    return not needs_gradient and _fits_kernel(old, new)


def _empty_result(old: Tensor, new: Tensor) -> Tensor:
    if not _fits_kernel(old, new):
        given = (f"{t.dtype} {list(t.shape)} on {t.device}" for t in (old, new))
        raise TffRuntimeError(
            f"{_NAME}: expected 'old' and 'new' that suit its kernel, but got "
            f"{' and '.join(given)}. Call torch.cat."
        )
    batch, heads, old_count, width = old.shape
    return old.new_empty(batch, heads, old_count + new.shape[2], width)


@op(_NAME, mutates_args=())
def append(old: Tensor, new: Tensor) -> Tensor:
    """`torch.cat([old, new], dim=-2)`, for [batch, heads, tokens, width]."""
    out = _empty_result(old, new)
    from .kernels import append as kernels

    batch, heads, count, width = out.shape
    tiles = tiling(width, _WIDEST, 4096, 1024)
    kernels.append_tokens[(batch * heads * cdiv(count, tiles["ROWS"]),)](
        old,
        new,
        out,
        heads,
        old.shape[2],
        count,
        width,
        old.stride()[:3],
        new.stride()[:3],
        **tiles,
    )
    return out


append.register_fake(_empty_result)
