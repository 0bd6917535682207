"""Inputs, checks and fixtures for the tests of `tff.attention`.

On the CPU each kernel variant costs a C++ compile, so most tests keep the defaults of `inputs`.
"""

import pytest
import torch
import torch.nn.functional as F

import torch_triton_ffi as tff
from torch_triton_ffi.ops.short_attention import (
    LONGEST_UNSPLIT,
)

from helpers import (
    randn,
    warm_call,
)
from op_cases import f32

SPLIT = LONGEST_UNSPLIT + 90


@pytest.fixture(scope="module")
def _no_earlier_plans():
    tff.reset()


@pytest.fixture(autouse=True)
def _fresh_start(_no_earlier_plans):
    """Unlike conftest.py's, this keeps plans from test to test, because traces take the time."""
    torch.manual_seed(0)
    torch.compiler.reset()


def inputs(keys=70, queries=3, dtype=f32, batch=2, heads=(4, 2), widths=(24, 40)):
    """`q` as an attention layer has it, and `k` and `v` as a cache has them."""
    q = randn(batch, queries, heads[0], widths[0], dtype=dtype).transpose(1, 2)
    return q, *(randn(batch, heads[1], keys, width, dtype=dtype) for width in widths)


def some_keys(*shape):
    return randn(*shape) > -0.5


def sdpa(q, k, v, mask=None, is_causal=False, scale=None):
    return F.scaled_dot_product_attention(
        q, k, v, attn_mask=mask, is_causal=is_causal, scale=scale, enable_gqa=True
    )


def assert_exact(out, *args, **options):
    """`out` is SDPA's result in float64, to within the rounding of its own dtype."""
    wide = (a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in args)
    tolerance = torch.finfo(out.dtype).eps * (30 if out.dtype == f32 else 2)
    torch.testing.assert_close(out.double(), sdpa(*wide, **options), atol=tolerance, rtol=tolerance)


def uses_kernel(*args, **options):
    return "attend[" in str(tff.explain(tff.attention, *args, **options))


def check(*args, **options):
    """A warm call is native, launches our kernel and is right."""
    out = warm_call(tff.attention, *args, **options)
    assert uses_kernel(*args, **options) and out.dtype == args[0].dtype
    assert_exact(out, *args, **options)
    return out
