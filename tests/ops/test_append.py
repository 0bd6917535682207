"""The private op that grows a key-value cache, beside `torch.cat`."""

import pytest
import torch

import torch_triton_ffi as tff
from torch_triton_ffi.ops.append import append, suits_kernel

from helpers import DEVICE, assert_identical, leaf, natively, randn, warm_call
from op_cases import bf16, f32

pytestmark = pytest.mark.usefixtures("quick_compiles")


def check(old, new):
    assert_identical(warm_call(append, old, new), torch.cat([old, new], dim=-2))


@pytest.mark.parametrize("dtype, width", [(bf16, 64), (f32, 24)], ids=str)
def test_a_window_of_a_cache_and_transposed_new_tokens(dtype, width):
    old = randn(2, 3, 200, width, dtype=dtype)[:, :, 70:]
    check(old, randn(2, 5, 3, width, dtype=dtype).transpose(1, 2))


def test_a_growing_cache_costs_no_trace_and_no_compile():
    cache, token = randn(1, 3, 9, 64), randn(1, 3, 1, 64)
    append(cache, token)
    for _ in range(70):
        expected = torch.cat([cache, token], dim=-2)
        with tff.frozen(), natively(append):
            cache = append(cache, token)
        assert_identical(cache, expected)


def test_what_the_kernel_cannot_take():
    old = randn(1, 2, 3, 8)
    assert suits_kernel(old, old) and not suits_kernel(old, leaf(1, 2, 3, 8))
    for new in (old.to(bf16), old[:, :1], old[0], old[:, :, :0], randn(1, 2, 8, 3).mT):
        assert not suits_kernel(old, new)
        with pytest.raises(RuntimeError, match="tff::_append: expected 'old' and 'new'"):
            append(old, new)


@pytest.mark.stand_in
def test_the_gpu_kernel_copies_16_bytes_at_a_time(driver):
    check(randn(1, 3, 9, 64), randn(1, 3, 1, 64))
    assert all("st.global.v4" in launch.compiled.asm["ptx"] for launch in driver.launches)
    assert len(driver.launches) == 2


@pytest.mark.gpu
def test_offsets_past_32_bits():
    old = torch.ones(3, 1, 2**23, 128, dtype=bf16, device=DEVICE)
    old[2, 0, -1] = 2
    new = randn(3, 1, 1, 128, dtype=bf16)
    assert_identical(warm_call(append, old, new)[:, :, -2:], torch.cat([old[:, :, -1:], new], -2))
