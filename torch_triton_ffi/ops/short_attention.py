"""The private op that launches the kernels of `tff.attention`, and the test of when to use it.

In decoding, every token has a new number of keys. Nothing here depends on that number's exact
value, so it costs no trace and no compile. The one exception is the switch to split keys.
"""

import math

import torch
from torch import Tensor

from .. import _compat
from .._errors import TffRuntimeError
from ..library.define import op
from . import flops, products
from .rows import WIDEST_LOAD, block_for, cdiv, clamp

_NAME = "tff::_short_attention"
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MOST_QUERIES = 16
WIDEST = 256
# Attention takes this many times as long as a plain matmul of its queries and keys. It has two
# such products, and our kernel does each at about half the rate.
_COST_BESIDE_A_MATMUL = 4

# The keys and values of one step. Shared memory holds two steps, and must stay under 96 KiB.
_STEP_BYTES = 32 * 1024
# The keys are split if there are more than this many, and too few programs to fill a GPU. These
# three were chosen by a sweep on an H200. Splitting fewer keys would save the GPU less time than
# the second launch costs the host.
LONGEST_UNSPLIT = 512
_ENOUGH_PROGRAMS = 256
_SHORTEST_SPLIT = 128
_MOST_SPLITS = 64
_COMBINED_COLUMNS = 64


def _fits_kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Whether the kernel can compute on these dtypes and shapes. None of them may be empty."""
    dtype, device = q.dtype, q.device
    if not (
        dtype in _DTYPES
        and k.dtype == dtype == v.dtype
        and k.device == device == v.device
        and q.dim() == k.dim() == v.dim() == 4
    ):
        return False
    batch, heads, queries, width = q.shape
    k_batch, kv_heads, keys, k_width = k.shape
    v_batch, v_heads, values, v_width = v.shape
    if not (
        batch > 0
        and queries > 0
        and keys > 0
        and 0 < kv_heads <= heads
        and 0 < width <= WIDEST
        and 0 < v_width <= WIDEST
        and heads % kv_heads == 0
        and k_batch == batch == v_batch
        and v_heads == kv_heads
        and values == keys
        and k_width == width
    ):
        return False
    if mask is None:
        return True
    rank = mask.dim()
    if not (2 <= rank <= 4 and mask.device == device):
        return False
    for size, full in zip(mask.shape, (batch, heads, queries, keys)[-rank:], strict=True):
        if size != 1 and size != full:
            return False
    return mask.dtype in (torch.bool, dtype, torch.float32)


@_compat.constant_when_compiled
def _has_user_chosen_back_end() -> bool:
    """Whether one of SDPA's back ends is off. A plan guards each flag that this reads."""
    for is_enabled in _compat.SDPA_FLAG_GETTERS:  # noqa: SIM110
        if not is_enabled():
            return True
    return False


def _is_short(q: Tensor, k: Tensor) -> bool:
    """Whether there are few queries, or so little work that SDPA would be bound by the host.

    The second case spares a short prompt of a new length the plan that cuDNN would build for it.
    """
    if _compat.is_exporting():
        return _always_has_few_queries(q)
    has_few_queries = q.shape[2] <= MOST_QUERIES
    if torch.compiler.is_compiling() or q.dtype == torch.float32 or q.shape[2] == 1:
        return has_few_queries
    work = q.numel() * k.shape[2] * _COST_BESIDE_A_MATMUL
    # Unlike `or`, this gives a trace one guard, so one plan serves both cases.
    return has_few_queries | (work <= products.small_product_limit(q.device))


def _always_has_few_queries(q: Tensor) -> bool:
    """An exported program must serve the whole range of a dynamic size, so it can have no guard.

    A plan's trace starts again when it enters a function that mentions `statically_known_true`, so
    this function is kept apart from its caller.
    """
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(q.shape[2] <= MOST_QUERIES)


def suits_kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Whether `short_attention` can and should serve this call in SDPA's place.

    It is False for invalid arguments. A patched model asks in every layer, so this must be cheap,
    and Dynamo must be able to trace it.
    """
    may_need_gradient = torch.is_grad_enabled()
    for tensor in (q, k, v) if mask is None else (q, k, v, mask):
        if not _compat.is_ordinary_or_traced(tensor):
            return False
        if may_need_gradient and tensor.requires_grad:
            return False
    # Under a transform or in forward mode, `requires_grad` does not show every derivative.
    if _compat.is_transforming() or _compat.is_forward_mode_on() or torch.jit.is_tracing():
        return False
    if not (q.dim() == k.dim() == 4 and _is_short(q, k) and _fits_kernel(q, k, v, mask)):
        return False
    if not (q.is_cuda or q.is_cpu):
        return False
    device_type = "cuda" if q.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        if q.dtype != dtype or not (mask is None or mask.dtype in (torch.bool, dtype)):
            return False
    return not _has_user_chosen_back_end()


def _empty_result(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    if not _fits_kernel(q, k, v, mask):
        given = (
            f"{t.dtype} {list(t.shape)} on {t.device}" for t in (q, k, v, mask) if t is not None
        )
        raise TffRuntimeError(
            f"{_NAME}: expected 'q', 'k', 'v' and 'mask' that suit its kernel, but got "
            f"{', '.join(given)}. Call tff.attention, which takes all that SDPA does."
        )
    batch, heads, queries, _ = q.shape
    # An attention layer goes on to merge the heads of each token, which this order makes free.
    return q.new_empty(batch, queries, heads, v.shape[3]).transpose(1, 2)


def _tile_for(size: int, largest: int) -> int:
    return clamp(block_for(size, largest), products.SMALLEST_TILE, largest)


def _unit_of(strides: tuple[int, ...]) -> int:
    """The largest divisor of all `strides`, up to the elements that fill a GPU's widest load.

    A growing cache's strides are multiples of its width, so this is the same for every token.
    """
    unit = WIDEST_LOAD
    for stride in strides:  # A plan can compute the `gcd` of two numbers, but not of more.
        unit = math.gcd(unit, stride)
    return unit


@op(_NAME, mutates_args=())
def short_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    """Attention with no gradient, for calls that `suits_kernel` accepts.

    With both `mask` and `is_causal`, a query sees the keys that both allow.
    """
    out = _empty_result(q, k, v, mask, is_causal, scale)
    from .kernels import attention as kernels

    q, k, v = (t if t.stride(3) == 1 else t.contiguous() for t in (q, k, v))
    batch, heads, queries, width = q.shape
    _, kv_heads, keys, v_width = v.shape
    group = heads // kv_heads
    mask_strides = (0,) * 4 if mask is None else mask.expand(batch, heads, queries, keys).stride()
    if is_causal:  # The first query sees only the first key, so later keys are never read.
        keys = clamp(keys, 1, queries)
    kv_strides = (*k.stride()[:3], *v.stride()[:3])
    block, v_block = _tile_for(width, WIDEST), _tile_for(v_width, WIDEST)
    step_keys = clamp(_STEP_BYTES // (2 * q.element_size()) // clamp(block, v_block, WIDEST), 1, 64)
    # A float32 product runs without Tensor Cores, and needs more registers for each row.
    rows = _tile_for(group * queries, 16 if q.dtype == torch.float32 else 32)
    programs = batch * kv_heads * cdiv(group * queries, rows)

    splits, parts, sums = 1, out, None
    if programs < _ENOUGH_PROGRAMS and keys > LONGEST_UNSPLIT:
        wanted = clamp(cdiv(_ENOUGH_PROGRAMS, programs), 2, _MOST_SPLITS)
        splits = clamp(cdiv(keys, _SHORTEST_SPLIT), 2, wanted)
        count = batch * queries * heads * splits
        parts, sums = (q.new_empty(count * size, dtype=torch.float32) for size in (v_width, 2))
    kernels.attend[(programs, splits)](
        q, k, v, mask, parts, sums, 1 / math.sqrt(width) if scale is None else scale,
        kv_heads, group, queries, keys, 0 if is_causal else keys,
        *q.stride()[:3], *kv_strides, *mask_strides,
        _unit_of(kv_strides), width, v_width, rows, step_keys, block, v_block,
        num_warps=4, num_stages=3,
    )  # fmt: skip
    if sums is not None:
        kernels.combine_splits[(batch * queries * heads, cdiv(v_width, _COMBINED_COLUMNS))](
            parts, sums, out, splits, v_width, _MOST_SPLITS, _COMBINED_COLUMNS, num_warps=4
        )
    return out


short_attention.register_fake(_empty_result)
_compat.count_flops_with(_NAME, flops.attention)
