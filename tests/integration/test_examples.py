"""The matmul and attention examples, against float64 references.

Every kernel variant takes a C++ compile on the CPU, so tests share them where they can: float16
with gelu, or with causal attention over 16 features, in sizes that are no multiple of 16.
"""

import importlib
import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import torch_triton_ffi as tff

from helpers import (
    DEVICE,
    HAS_GPU,
    ROOT,
    assert_identical,
    gradients,
    leaf,
    natively,
    randn,
    warm_call,
)

sys.path.insert(0, str(ROOT / "examples"))
plain, tma, flash = map(importlib.import_module, ["matmul", "matmul_tma", "attention"])

f16, bf16, f32 = torch.float16, torch.bfloat16, torch.float32
# TF32 would miss the float32 figure by a factor of ten or more.
TOLERANCES = {f16: 4e-3, bf16: 3e-2, f32: 2e-5}


def assert_near(actual, expected, dtype):
    assert actual.dtype == dtype
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "example, launch",
    [(plain, "matmul_kernel["), (tma, "matmul_tma_kernel["), (flash, "query_gradient_kernel[")],
    ids=["matmul", "matmul_tma", "attention"],
)
def test_main_prints_a_plan(example, launch, capsys):
    example.main()
    output = capsys.readouterr().out
    assert "matches PyTorch" in output and launch in output
    assert "runs as Python" not in output


def operands(m, n, k, dtype=f16):
    """Row-major, and scaled so that the product is of order one."""
    return randn(m, k, dtype=dtype), randn(k, n, dtype=dtype) / max(k, 1) ** 0.5


def column_major(x):
    return x.t().contiguous().t()


def inside_nans(x, margin):
    """`x` as a view, so that a read beyond its edges spoils the result."""
    return torch.nn.functional.pad(x, [margin] * 4, value=torch.nan)[margin:-margin, margin:-margin]


def check_matmul(op, a, b, activation):
    assert_near(warm_call(op, a, b, activation), plain.reference(a, b, activation), a.dtype)


# Which config wins depends on the clock, so each is forced in turn.
FORCED = [(0, f32, "none"), (1, bf16, "relu"), (2, f16, "gelu")]
if HAS_GPU:
    FORCED += [(2, f32, "gelu"), (0, bf16, "none"), (1, f16, "relu")]


@pytest.mark.parametrize("config, dtype, activation", FORCED, ids=str)
def test_matmul_configs(config, dtype, activation, monkeypatch):
    monkeypatch.setattr(plain.matmul_kernel, "configs", [plain.matmul_kernel.configs[config]])
    a, b = operands(1100, 270, 75, dtype)  # more than one band of tiles, with the last one short
    check_matmul(plain.matmul, inside_nans(a, 3), inside_nans(b.t(), 3).t(), activation)


@pytest.mark.parametrize("config, dtype, activation", FORCED, ids=str)
def test_matmul_tma_configs(config, dtype, activation, monkeypatch):
    monkeypatch.setattr(tma.matmul_tma_kernel, "configs", [tma.matmul_tma_kernel.configs[config]])
    a, b = operands(1100, 264, 72, dtype)
    check_matmul(tma.matmul_tma, inside_nans(a, 8), inside_nans(b, 8), activation)


def test_matmul_takes_any_strides(monkeypatch):
    monkeypatch.setattr(plain.matmul_kernel, "configs", plain.matmul_kernel.configs[:1])
    a, b = operands(70, 90, 100, f32)
    check_matmul(plain.matmul, a[::2, ::2], b[::2, :1].expand(50, 90), "relu")


def test_matmul_offsets_pass_32_bits():
    a, b = operands(3, 5, 7)
    # Only three rows of these 4 GiB are touched.
    spread = torch.empty_strided(a.shape, (2**30 + 1, 1), dtype=f16, device=DEVICE).copy_(a)
    check_matmul(plain.matmul, spread, column_major(b), "gelu")


def test_matmuls_are_tuned_for_each_size():
    sizes = [(5, 8, 8), (130, 72, 200), (5, 264, 8)]
    problems = [
        (op, a, layout(b))
        for a, b in (operands(*size) for size in sizes)
        for op, layout in [(plain.matmul, column_major), (tma.matmul_tma, torch.clone)]
    ]
    for op, a, b in problems:
        check_matmul(op, a, b, "gelu")
    for op, a, b in problems:
        with natively(op):
            assert_near(op(a, b, "gelu"), plain.reference(a, b, "gelu"), f16)


@pytest.mark.parametrize("sizes", [(0, 8, 8), (8, 0, 8), (8, 8, 0)], ids=str)
def test_empty_matmuls(sizes, monkeypatch):
    monkeypatch.setattr(plain.matmul_kernel, "configs", plain.matmul_kernel.configs[:1])
    for op in (plain.matmul, tma.matmul_tma):
        check_matmul(op, *operands(*sizes), "none")


@pytest.mark.parametrize("op", [plain.matmul, tma.matmul_tma], ids=["matmul", "matmul_tma"])
def test_matmuls_refuse_bad_arguments(op):
    a, b = operands(8, 16, 24)
    with pytest.raises(ValueError, match=r"expected shapes .* got \[8, 24\] and \[8, 24\]"):
        op(a, a)
    with pytest.raises(TypeError, match="got torch.float16 and torch.float32"):
        op(a, b.float())
    with pytest.raises(ValueError, match="'activation' .* got 'tanh'"):
        op(a, b, "tanh")


def test_matmul_tma_refuses_what_tma_cannot_take_even_when_warm():
    a, b = operands(24, 24, 24)
    check_matmul(tma.matmul_tma, a, b, "gelu")
    for x, y, message in [
        (a, b.t(), "'b' to have contiguous rows"),
        (randn(24, 28, dtype=f16)[:, :24], b, "row stride of 'a' .* multiple of 8 .* got 28"),
        (randn(24, 32, dtype=f16)[:, 1:25], b, "storage offset of 'a' .* multiple of 8 .* got 1"),
        (a, b[:, :20], "row stride of the result .* got 20"),
    ]:
        with pytest.raises(ValueError, match=message):
            tma.matmul_tma(x, y, "gelu")


def attention_inputs(queries, keys, dim=16, dtype=f16, batch=2):
    return [leaf(batch, 3, length, dim, dtype=dtype) for length in (queries, keys, keys)]


def check_attention(q, k, v, causal):
    grad = randn(*q.shape, dtype=q.dtype)
    exact = [x.detach().double().requires_grad_() for x in (q, k, v)]
    expected, expected_grads = gradients(flash.reference, *exact, causal, grad=grad.double())
    first = gradients(flash.Attention, q, k, v, causal, grad=grad)
    before = tff.stats(flash.Attention).native_calls
    with natively(flash.Attention):
        out, grads = gradients(flash.Attention, q, k, v, causal, grad=grad)
    assert tff.stats(flash.Attention).native_calls == before + 2
    assert_identical((out, grads), first)
    for ours, theirs in zip((out, *grads), (expected, *expected_grads), strict=True):
        assert_near(ours, theirs, q.dtype)


@pytest.mark.parametrize(
    "queries, keys, dim, dtype, causal",
    [
        (150, 150, 16, f16, True),
        (5, 150, 16, f16, True),
        (150, 5, 16, f16, True),
        (70, 100, 40, f32, False),
        (128, 128, 128, bf16, False),
        *[
            pytest.param(*case, marks=pytest.mark.gpu)
            for case in [
                (1, 1, 32, f16, True),
                (1, 300, 64, f16, False),
                (1000, 1000, 64, bf16, True),
                (200, 200, 128, f32, True),
            ]
        ],
    ],
    ids=str,
)
def test_attention(queries, keys, dim, dtype, causal):
    check_attention(*attention_inputs(queries, keys, dim, dtype), causal)


def test_attention_takes_any_strides():
    q, k, v = leaf(2, 70, 3, 4, 16, dtype=f16).permute(2, 0, 3, 1, 4)  # one packed projection
    check_attention(q, k, v, True)


def test_attention_survives_scores_that_overflow_exp():
    q, k, v = (randn(2, 3, 70, 16, dtype=f16) * scale for scale in (8, 8, 1))
    assert_near(warm_call(flash.Attention, q, k, v, True), flash.reference(q, k, v, True), f16)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("masked_keys", [slice(None), slice(0, 70), slice(40, None)], ids=str)
def test_attention_with_scores_that_overflow_to_minus_infinity(masked_keys, causal):
    """Every third query has such scores: for all keys, for two whole blocks, or for the last."""
    q, k, v = (x.detach() for x in attention_inputs(70, 100, 40, f32))
    q[..., 0], k[..., 0] = 0, 0
    q[:, :, ::3, 0], k[:, :, masked_keys, 0] = 1e30, -1e30
    grad = randn(*q.shape)

    def without_first_feature(fn):
        """That feature's gradients are huge, and would decide any comparison."""
        out, grads = gradients(fn, *(x.requires_grad_() for x in (q, k, v)), causal, grad=grad)
        assert all(x.isfinite().all() for x in grads)
        return out, grads[0][..., 1:], grads[1][..., 1:], grads[2]

    with sdpa_kernel(SDPBackend.MATH):
        expected = without_first_feature(lambda q, k, v, c: sdpa(q, k, v, is_causal=c))
    without_first_feature(flash.Attention)
    with natively(flash.Attention):
        actual = without_first_feature(flash.Attention)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    if masked_keys == slice(None):
        assert not actual[0][:, :, ::3].any()


def test_attention_gives_no_weight_to_an_infinite_key():
    """The queries that pad the last block are zero, so their score with it would be NaN."""
    q, k, v = (x.detach() for x in attention_inputs(70, 100, 40, f32))
    q[..., 0], k[:, :, 5, 0] = 1, -torch.inf
    inputs = [x.requires_grad_() for x in (q, k, v)]
    with sdpa_kernel(SDPBackend.MATH):
        expected = gradients(sdpa, *inputs)
    actual = gradients(warm_call, flash.Attention, *inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.stand_in
def test_attention_compiles_for_a_gpu(driver):
    driver.executes = False
    gradients(flash.Attention, *attention_inputs(70, 70), True)
    assert len(driver.launches) == 3


@pytest.mark.parametrize("batch, queries, keys", [(0, 128, 128), (2, 0, 128), (2, 128, 0)])
def test_empty_attention_gives_zeros(batch, queries, keys):
    q, k, v = attention_inputs(queries, keys, 128, bf16, batch)
    gradients(flash.Attention, q, k, v)
    with natively(flash.Attention):
        out, grads = gradients(flash.Attention, q, k, v)
    assert_identical([out, *grads], [torch.zeros_like(x) for x in (q, q, k, v)])


def test_attention_refuses_bad_arguments():
    q, k, v = attention_inputs(5, 7)
    with pytest.raises(ValueError, match=r"expected 'q' of shape .* \[2, 3, 5, 16\]\]"):
        flash.Attention(q, k, q)
    with pytest.raises(TypeError, match="got torch.float16, torch.float32 and torch.float16"):
        flash.Attention(q, k.float(), v)
    for dim in (8, 129):
        with pytest.raises(ValueError, match=f"from 16 to 128, but got {dim}"):
            flash.Attention(*attention_inputs(5, 7, dim))
