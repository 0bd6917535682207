"""What reaches the CUDA driver, held against what Triton's own launcher sends."""

import ctypes
import dataclasses
import gc
import threading

import pytest
import triton
import triton.language as tl
import tvm_ffi
from torch import Tensor

from torch_triton_ffi.kernel import dlpack

from helpers import assert_identical, check, define, natively, randn, warm_call
from sample_kernels import affine, affine_kernel, store_kernel

pytestmark = pytest.mark.usefixtures("driver")


@triton.jit
def busy(x, out, count, scale, flag, unused, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    square = index[:, None] * BLOCK + index[None, :]
    tile = tl.load(x + square, mask=square < count)
    if BLOCK > 32:  # for the shared memory that this takes
        tile = tl.dot(tile, tile)
    tl.store(out + square, tile * scale + flag, mask=square < count)


def busy_op(block, **options):
    @define(mutates_args=["out"])
    def launch(x: Tensor, out: Tensor) -> None:
        busy[lambda meta: (meta["BLOCK"] // 8, 2, 3)](
            x[1:], out, 2**33, 0.1, True, 7, block, **options
        )

    return launch


LAUNCHES = [
    (32, {}),
    (32, {"num_warps": 8, "num_stages": 1}),
    (128, {"num_warps": 8}),  # over 48 KiB of shared memory
    (32, {"launch_cooperative_grid": True}),
    (32, {"launch_pdl": True}),
    (32, {"num_ctas": 2}),
]


@pytest.mark.stand_in
@pytest.mark.parametrize("block, options", LAUNCHES, ids=str)
def test_the_driver_gets_what_triton_sends(driver, block, options):
    driver.executes = False
    op, x, out = busy_op(block, **options), randn(9), randn(9)
    op.__wrapped__(x, out)
    warm_call(op, x, out)
    theirs, _, ours = (
        dataclasses.replace(sent, compiled=sent.compiled.hash) for sent in driver.launches
    )
    assert ours == theirs
    assert ours.grid == (block // 8 * options.get("num_ctas", 1), 2, 3)
    assert bool(ours.attributes) == any(name.startswith(("launch", "num_ctas")) for name in options)
    assert (ours.shared_bytes > 48 * 1024) == (block == 128)


@pytest.mark.gpu
@pytest.mark.parametrize("block, options", LAUNCHES, ids=str)
def test_launch_attributes_on_a_gpu(block, options):
    op, x = busy_op(block, **options), randn(block * block + 1)
    expected, out = randn(block * block), randn(block * block)
    op(x, expected)
    with natively(op):
        op(x, out)
    assert_identical(out, expected)


def test_a_new_thread_needs_no_context_of_its_own():
    op, x, results = define(affine), randn(40), []
    check(op, x)
    thread = threading.Thread(target=lambda: results.append(op(x)))
    with natively(op):
        thread.start()
        thread.join()
    assert_identical(results, [x * 2])


@pytest.mark.stand_in
def test_a_launch_uses_its_own_devices_context_and_restores_the_current_one(driver, monkeypatch):
    monkeypatch.setattr(
        dlpack, "to_device", lambda _: tvm_ffi.Device(tvm_ffi.DLDeviceType.kDLCPU, 1)
    )
    check(define(affine), randn(40))
    assert [sent.device for sent in driver.launches] == [0, 0, 1]
    current = ctypes.c_int(-1)
    driver.library.cuCtxGetDevice(ctypes.byref(current))
    assert current.value == 0


@pytest.mark.stand_in
def test_a_driver_error_names_the_op_and_the_kernel(driver):
    op, x = define(affine), randn(40)
    check(op, x)
    known, driver._kernels = driver._kernels, {}
    with pytest.raises(RuntimeError, match="test::affine.*cuLaunchKernelEx.*affine_kernel.*719"):
        op(x)
    driver._kernels, driver.errors = known, []
    check(op, x)


@pytest.mark.parametrize("axis", ["y", "z"])
def test_a_grid_over_the_limit_names_its_axis(axis):
    @define
    def tall(x: Tensor, programs: int) -> Tensor:
        out = x.new_zeros(1)
        store_kernel[(1, programs) if axis == "y" else (1, 1, programs)](out, 5)
        return out

    x = randn(1)
    assert [check(tall, x, programs).item() for programs in (2, 3, 0)] == [5, 5, 0]
    with pytest.raises(RuntimeError, match=f"65536 programs on grid axis {axis}.*at most 65535"):
        tall(x, 65536)
    check(tall, x, 4)


@pytest.mark.stand_in
def test_a_plan_outlives_tritons_caches():
    """The stand-in, like the driver, refuses a kernel whose module has been unloaded."""
    op, x = define(affine), randn(40)
    check(op, x)
    affine_kernel.device_caches.clear()
    gc.collect()
    with natively(op):
        assert_identical(op(x), x * 2)
