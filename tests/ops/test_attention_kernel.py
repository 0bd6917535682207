"""The kernel of `tff.attention`: its results beside SDPA in float64, and its variants."""

import copy
import itertools

import pytest
import torch

import torch_triton_ffi as tff
from torch_triton_ffi.ops.short_attention import (
    LONGEST_UNSPLIT,
    suits_kernel,
)

from attention_cases import (
    SPLIT,
    _fresh_start,  # noqa: F401
    _no_earlier_plans,  # noqa: F401
    assert_exact,
    check,
    inputs,
    sdpa,
    some_keys,
)
from helpers import (
    DEVICE,
    assert_identical,
    natively,
    randn,
    warm_call,
)
from op_cases import bf16, f16, f32

pytestmark = pytest.mark.usefixtures("quick_compiles")
SINGLE_AND_SPLIT = pytest.mark.parametrize("keys", [70, SPLIT])


@pytest.fixture
def recorder(driver):
    """The stand-in driver, which here runs no kernel. Its plans must not serve other tests."""
    tff.reset()
    driver.executes = False
    yield driver
    tff.reset()


@SINGLE_AND_SPLIT
def test_grouped_heads_with_unequal_widths(keys):
    args = inputs(keys)
    before = copy.deepcopy(args)
    assert check(*args).transpose(1, 2).is_contiguous()
    assert_identical(args, before)


@pytest.mark.parametrize("scale", [0.7, -0.1, 0.0])
def test_a_scale(scale):
    check(*inputs(), scale=scale)


@pytest.mark.parametrize("keys, queries", [(70, 3), (SPLIT, 13), (2, 5)])
def test_causal_attention_is_aligned_to_the_first_key(keys, queries):
    check(*inputs(keys, queries), is_causal=True)


@pytest.mark.usefixtures("small_products")
def test_a_short_prompt_in_16_bits_uses_the_kernel_at_any_length():
    def prompt(tokens, dtype=f16):
        return inputs(tokens, tokens, dtype, batch=1, widths=(16, 16))

    check(*prompt(40), is_causal=True)
    for tokens in (9, 17, 64, 101):
        args = prompt(tokens)
        with tff.frozen(), natively(tff.attention):
            assert_exact(tff.attention(*args, is_causal=True), *args, is_causal=True)
    check(*prompt(40), some_keys(40, 40))
    assert not suits_kernel(*prompt(40, f32), None)
    assert suits_kernel(*prompt(4096), None) and not suits_kernel(*prompt(4097), None)


def test_a_group_with_more_rows_than_one_tile():
    check(*inputs(SPLIT, 11, heads=(10, 2)))


def test_many_programs_do_not_split_their_keys():
    args = inputs(SPLIT, batch=128)
    check(*args)
    assert "combine_splits" not in str(tff.explain(tff.attention, *args))


def test_more_splits_than_blocks_of_keys_to_fill_them():
    check(*inputs(64 * 128 + 1, batch=1))


@pytest.mark.parametrize("dtype", [bf16, f16], ids=str)
def test_decoding_in_16_bits(dtype):
    args = inputs(70 if dtype == bf16 else SPLIT, 1, dtype, batch=1, widths=(16, 16))
    check(*args, randn(1, 1, 1, args[1].shape[2], dtype=dtype))


@pytest.mark.parametrize("shape", [(2, 4, 3, 70), (2, 1, 1, 70), (4, 1, 70), (3, 70), (3, 1)])
def test_a_mask_broadcasts(shape):
    check(*inputs(), some_keys(*shape) if len(shape) == 4 else randn(*shape))


@SINGLE_AND_SPLIT
@pytest.mark.parametrize("hidden", [False, -torch.inf, torch.finfo(f32).min])
def test_hidden_rows_and_hidden_blocks_of_keys(keys, hidden):
    mask = torch.full((3, keys), hidden, device=DEVICE)
    mask[1, -2:] = mask[2, :2] = True if hidden is False else 0.0
    out = check(*inputs(keys), mask)
    # The lowest finite number absorbs every score, so that row is a plain average of the values.
    assert (out[:, :, 0] == 0).all() == (hidden != torch.finfo(f32).min)


@SINGLE_AND_SPLIT
def test_huge_scores_do_not_overflow_and_nan_spreads(keys):
    q, k, v = inputs(keys)
    check(q * 1e15, k, v)
    k[0, 1, 5, 0] = torch.nan
    assert_identical(warm_call(tff.attention, q, k, v).isnan(), sdpa(q, k, v).isnan())


def test_a_slice_of_a_cache_reads_nothing_around_it():
    q, k, v = inputs()
    caches = [torch.full((2, 90, 2, t.shape[3] + 8), torch.nan, device=DEVICE) for t in (k, v)]
    views = [cache.transpose(1, 2)[:, :, 9:79, :-8] for cache in caches]
    check(q, views[0].copy_(k), views[1].copy_(v), some_keys(70, 6).t()[::2])


def test_strided_expanded_and_misaligned_inputs():
    q, k, v = inputs()
    check(randn(2, 4, 3, 48)[..., ::2], k.mT.contiguous().mT, v[:1, :1].expand_as(v))
    check(*(randn(*t.shape[:3], t.shape[3] + 1)[..., 1:] for t in (q, k, v)))


def test_a_new_key_length_costs_no_trace_and_no_compile():
    tff.reset()
    for first, lengths in ((5, [*range(2, 50), LONGEST_UNSPLIT]), (SPLIT, [513, 1024, 4096, 4111])):
        tff.attention(*inputs(first), some_keys(2, 1, 3, first))
        for keys in lengths:
            args = (*inputs(keys), some_keys(2, 1, 3, keys))
            with tff.frozen(), natively(tff.attention):
                assert_exact(tff.attention(*args), *args)


@pytest.mark.stand_in
def test_one_gpu_variant_serves_every_key_length(recorder):
    """The strides of a cache that is 24 wide are multiples of 16 only at even lengths."""
    for keys in (7, 8, 16, 33):
        mask = some_keys(1, 40)[:, -keys:]  # Its alignment changes too.
        warm_call(tff.attention, *inputs(keys, 1, f16, batch=1), mask)
    (variant,) = {launch.compiled for launch in recorder.launches}
    assert "cp.async.cg" in variant.asm["ptx"]  # Keys are still loaded 16 bytes at a time.


@pytest.mark.stand_in
@pytest.mark.parametrize("dtype, width", [(bf16, 128), (f32, 256)], ids=str)
def test_the_largest_tiles_fit_in_shared_memory(recorder, dtype, width):
    args = inputs(SPLIT, 16, dtype, widths=(width, width))
    warm_call(tff.attention, *args, randn(16, SPLIT))
    assert len(recorder.launches) == 4
    for launch in recorder.launches:
        assert launch.shared_bytes <= 96 * 1024 and "tf32" not in launch.compiled.asm["ptx"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [bf16, f16, f32], ids=str)
@pytest.mark.parametrize(
    "heads, queries, widths",
    [
        ((32, 8), 1, (128, 128)),
        ((9, 3), 1, (64, 64)),
        ((8, 8), 5, (80, 80)),
        ((71, 1), 2, (96, 96)),
        ((16, 2), 16, (192, 128)),
        ((8, 1), 4, (256, 256)),
        ((4, 2), 3, (5, 20)),
    ],
    ids=str,
)
def test_the_shapes_of_models(heads, queries, widths, dtype):
    tff.reset()
    for keys, kind in itertools.product((1, 77, 513, 20_001), ("none", "bool", "additive")):
        shape = (2, 1, queries, keys)
        masks = {"none": None, "bool": some_keys(*shape), "additive": randn(*shape, dtype=dtype)}
        check(*inputs(keys, queries, dtype, 2, heads, widths), masks[kind])


@pytest.mark.gpu
@pytest.mark.parametrize("heads, width", [((9, 3), 64), ((4, 2), 128)], ids=str)
def test_the_prompts_of_models(heads, width):
    tff.reset()
    for tokens in (33, 300, LONGEST_UNSPLIT + 9):
        args = inputs(tokens, tokens, bf16, 1, heads, (width, width))
        check(*args, is_causal=True)
        check(*args, some_keys(1, 1, tokens, tokens))


@pytest.mark.gpu
def test_offsets_past_32_bits():
    q, k, v = inputs(SPLIT, 1, bf16, batch=3, widths=(64, 64))
    memory = torch.empty(2**31 + 2**20, dtype=bf16, device=DEVICE)
    check(q, memory.as_strided(k.shape, (2**30, *k.stride()[1:])).copy_(k), v)
