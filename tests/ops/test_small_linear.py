"""The private linear op for small products, beside `F.linear` in float64."""

import pytest
import torch
import torch.nn.functional as F

import torch_triton_ffi as tff
from torch_triton_ffi.ops.small_linear import most_rows, small_linear, suits_kernel

from helpers import DEVICE, check_gradients, gradients, leaf, natively, randn, warm_call
from op_cases import bf16, f16, f32, f64

pytestmark = pytest.mark.usefixtures("quick_compiles", "small_linears_in_float32")


def check(x, weight, bias=None):
    """A warm call is native, and is exact apart from one rounding and float32 sums."""
    out = warm_call(small_linear, x, weight, bias)
    exact = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    assert out.dtype == x.dtype and out.is_contiguous()
    tolerances = {"atol": 1e-6 * x.shape[-1], "rtol": torch.finfo(x.dtype).eps}
    torch.testing.assert_close(out.double(), exact, **tolerances)


@pytest.mark.parametrize("dtype, rows", [(bf16, 1), (bf16, 70), (f16, 3), (f32, 17)])
def test_sizes_that_end_inside_a_tile(dtype, rows):
    check(randn(1, rows, 300, dtype=dtype), randn(70, 300, dtype=dtype), randn(70, dtype=dtype))


def test_operands_with_any_strides_and_nothing_read_around_them():
    def amid_nans(*shape):
        memory = torch.full([2 * size + 1 for size in shape], torch.nan, device=DEVICE)
        return memory[(slice(1, None, 2),) * len(shape)].copy_(randn(*shape))

    check(amid_nans(2, 3, 20), amid_nans(20, 9).t(), amid_nans(9))
    check(randn(1, 20).expand(5, 20), randn(9, 1).expand(9, 20))


def test_every_number_of_rows_shares_one_trace_and_three_kernels():
    weight = randn(32, 48)
    small_linear(randn(1, 20, 48), weight, None)
    for rows in (2, 16, 17, 32, 33, 64, 129):
        with natively(small_linear):
            check(randn(1, rows, 48), weight)
    assert tff.stats(small_linear).compiles <= 3


def test_gradients_and_second_derivatives():
    args = leaf(2, 5, 20), leaf(9, 20), leaf(9)
    check_gradients(small_linear, F.linear, *args)

    def penalty(linear):
        def of_gradient(*args):
            return torch.autograd.grad(linear(*args).square().sum(), args[1], create_graph=True)[0]

        return gradients(of_gradient, *args)

    torch.testing.assert_close(penalty(small_linear), penalty(F.linear), atol=1e-3, rtol=1e-4)


def test_a_frozen_weight_does_not_save_the_input():
    x, weight, saved = leaf(5, 20), randn(9, 20), []
    for _ in range(2):
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            small_linear(x, weight, None)
    assert [tensor.shape for tensor in saved] == [weight.shape] * 2


@pytest.mark.usefixtures("small_products")
def test_which_products_are_small():
    def weight(*shape, dtype=bf16):
        return torch.empty(1, dtype=dtype, device=DEVICE).expand(shape)

    assert most_rows(weight(4096, 1024)) == 1024
    assert most_rows(weight(16, 16)) == 4096
    assert most_rows(weight(32768, 8192)) == 0
    assert not suits_kernel(weight(2, 8, dtype=f64), weight(4, 8, dtype=f64), None)
    assert suits_kernel(weight(2, 512, 1024), weight(4096, 1024), None)
    assert not suits_kernel(weight(2, 513, 1024), weight(4096, 1024), None)
    with torch.autocast(DEVICE, bf16):
        assert suits_kernel(weight(2, 8), weight(4, 8), None)
        assert not suits_kernel(weight(2, 8, dtype=f16), weight(4, 8, dtype=f16), None)


@pytest.mark.parametrize(
    "shapes", [[(2, 8), (4, 7), (4,)], [(2, 8), (4, 8), (5,)], [(0, 8), (4, 8), (4,)]], ids=str
)
def test_operands_that_the_kernel_cannot_take_are_refused(shapes):
    with pytest.raises(RuntimeError, match="_small_linear: expected 'x', 'weight' and 'bias'"):
        small_linear(*(randn(*shape) for shape in shapes))


@pytest.mark.stand_in
@pytest.mark.parametrize("rows", [1, 70])
def test_the_gpu_kernels_of_a_step_load_wide_and_fit_in_shared_memory(driver, rows):
    driver.executes = False
    gradients(small_linear, leaf(rows, 64, dtype=bf16), leaf(32, 64, dtype=bf16), None)
    assert len(driver.launches) == 3
    for launch in driver.launches[: 3 if rows > 1 else 2]:
        ptx = launch.compiled.asm["ptx"]
        assert launch.shared_bytes <= 96 * 1024 and "cp.async.cg" in ptx and "ld.global" not in ptx


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16, 200, 1024])
def test_the_shapes_of_models(rows):
    for width, depth in ((192, 576), (576, 1536), (3072, 1024)):
        x, weight = randn(rows, depth, dtype=bf16), randn(width, depth, dtype=bf16)
        grad = randn(rows, width, dtype=bf16)
        check(x, weight)
        check(grad, weight.t())
        check(grad.t(), x.t())


@pytest.mark.gpu
def test_offsets_past_32_bits():
    memory = torch.empty(2**31 + 2**20, dtype=bf16, device=DEVICE)
    spread = memory.as_strided((3, 64), (2**30, 1)).copy_(randn(3, 64))
    check(spread, spread)
    check(spread.t(), spread.t())
