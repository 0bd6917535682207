"""Launches of tff.jit kernels on arrays that are not torch's."""

import ctypes

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import torch_triton_ffi as tff
from torch_triton_ffi.direct.arrays import gpu_of

from helpers import natively, python_frames


@triton.jit
def accumulate(x, total, step, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    tl.store(
        total + index, tl.load(total + index, inside) + tl.load(x + index * step, inside), inside
    )


kernel = tff.jit(accumulate)


def tuned(pre_hook=None, **options):
    configs = [triton.Config({"BLOCK": block}, pre_hook=pre_hook) for block in (16, 64)]
    return tff.jit(triton.autotune(configs, key=["count"], **options)(accumulate))


def grid(meta):
    return (triton.cdiv(meta["count"], meta["BLOCK"]),)


class Pointer:
    __slots__ = ("array", "dtype")

    def __init__(self, array, dtype=None):
        self.array, self.dtype = array, dtype or array.dtype

    def data_ptr(self):
        return (
            self.array.ctypes.data if isinstance(self.array, np.ndarray) else self.array.data_ptr()
        )


class DlPackOnly:
    def __init__(self, array):
        self._array = array
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


class OldDlPack(DlPackOnly):
    def __dlpack__(self, stream=None):
        return self._array.__dlpack__()


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("wrap", [np.asarray, Pointer, DlPackOnly, OldDlPack])
def test_each_kind_of_array_in_each_dtype_and_alignment(wrap):
    for dtype in (np.float32, np.float64, np.float16, np.int64, np.uint8):
        for start in (0, 1):
            x, total = np.arange(41, dtype=dtype)[start:][:40], np.zeros(40, dtype)
            kernel[grid](wrap(x), wrap(total), 1, 40, BLOCK=16)
            with natively(kernel):
                kernel[grid](wrap(x), wrap(total), 1, 40, BLOCK=16)
            np.testing.assert_array_equal(total, x * 2)


def test_a_warm_launch_on_numpy_runs_no_python():
    x, total = np.ones(8, np.float32), np.zeros(8, np.float32)
    kernel[(1,)](x, total, 1, 8, 16)
    assert python_frames(lambda: kernel[(1,)](x, total, 1, 8, 16)) == []
    assert total.tolist() == [2] * 8


@pytest.mark.parametrize("dtype", [torch.float32, tl.float32, "float32", np.float32, "fp32"])
def test_a_pointers_dtype_may_be_any_librarys(dtype):
    x, total = np.ones(8, np.float32), np.zeros(8, np.float32)
    kernel[(1,)](Pointer(x, dtype), torch.from_numpy(total), 1, 8, 16)
    assert total.tolist() == [1] * 8


def test_reversed_empty_and_scalar_arguments():
    x, total = np.arange(8, dtype=np.float32)[::-2], np.zeros(4, np.float32)
    for _ in range(2):
        kernel[lambda meta: (meta["x"].size // 4,)](x, total, -2, np.int64(4), 16)
        kernel[(1,)](x[:0], total[1:1], 1, 0, 16)
    assert total.tolist() == [14, 10, 6, 2]


@pytest.mark.parametrize("pre_hook", [None, lambda arguments: None], ids=["plain", "pre_hook"])
@pytest.mark.parametrize("wrap", [np.asarray, DlPackOnly])
def test_an_autotuner_restores_an_array(wrap, pre_hook):
    tuner = tuned(pre_hook, restore_value=["total"])
    x, total = read_only(np.arange(100.0)), np.ones(100)
    tuner[grid](wrap(x), wrap(total), 1, 100)
    with natively(tuner):
        tuner[grid](wrap(x), wrap(total), 1, 100)
    np.testing.assert_array_equal(total, 1 + 2 * x)


@pytest.mark.parametrize("option", ["restore_value", "reset_to_zero"])
def test_an_autotuner_cannot_reset_what_has_no_extent_or_is_read_only(option):
    x, total = np.ones(100), np.ones(100)
    with pytest.raises(TypeError, match="bare pointer"):
        tuned(**{option: ["total"]})[grid](x, Pointer(total), 1, 100)
    with pytest.raises(ValueError, match="read-only"):
        tuned(**{option: ["total"]})[grid](x, read_only(total), 1, 100)
    assert total.tolist() == [1] * 100


@pytest.mark.parametrize("wrap", [np.asarray, Pointer, DlPackOnly])
def test_a_read_only_array_is_an_input_and_never_an_output(wrap):
    fixed, total = read_only(np.ones(8)), np.zeros(8)
    for _ in range(2):  # cold and warm
        with pytest.raises(ValueError, match="accumulate writes through 'total' to a read-only"):
            kernel[(1,)](wrap(total), wrap(fixed), 1, 8, 16)
        kernel[(1,)](wrap(fixed), wrap(total), 1, 8, 16)
    assert (fixed.tolist(), total.tolist()) == ([1] * 8, [2] * 8)


@pytest.mark.parametrize(
    "x, error",
    [
        (np.ones(8, ">f4"), TypeError),
        (np.array(["a"]), TypeError),
        (np.array([None]), TypeError),
        (np.zeros(33, np.uint8)[1:].view(np.float32), ValueError),
        (Pointer(np.ones(8), "quaternion"), TypeError),
    ],
)
def test_an_array_that_no_kernel_can_read_is_refused(x, error):
    kernel[(1,)](np.ones(9, np.float32)[1:], np.zeros(8, np.float32), 1, 8, 16)
    with pytest.raises(error, match="kernel accumulate, argument 'x': expected"):
        kernel[(1,)](x, np.zeros(8, np.float32), 1, 8, 16)


@pytest.mark.stand_in
def test_the_driver_says_where_a_pointer_is(driver):
    ctypes.c_uint64.in_dll(driver.library, "on_second_device").value = 2**40
    assert (gpu_of(2**40), gpu_of(np.ones(4).ctypes.data)) == (1, -1)


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [Pointer, DlPackOnly])
def test_other_arrays_on_a_gpu(wrap):
    x, total = torch.randn(100, device="cuda"), torch.zeros(100, device="cuda")
    tuner = tuned()
    tuner[grid](wrap(x), wrap(total), 1, 100)
    with natively(tuner):
        tuner[grid](wrap(x), wrap(total.zero_()), 1, 100)
    assert torch.equal(total, x)


@pytest.mark.gpu
def test_cupy_arrays_run_on_cupys_stream():
    cupy = pytest.importorskip("cupy")
    x, total = cupy.zeros(100, cupy.float32), cupy.zeros(100, cupy.float32)
    tuner, stream = tuned(restore_value=["total"]), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    for value in (1, 2):  # it tunes, and then is native
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(200_000_000)
        with stream:
            x.fill(value)
            tuner[grid](x, total, 1, 100)
        cupy.cuda.Device().synchronize()
    assert total.tolist() == [3] * 100 and tff.stats(tuner).native_calls == 1
