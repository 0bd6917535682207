"""Host functions that handle Triton's compiled kernels themselves, as some libraries do."""

import threading

import pytest
import torch
import triton
import triton.language as tl

import torch_triton_ffi as tff

from helpers import DEVICE, assert_identical, falls_back, natively, randn, warm_call

pytestmark = pytest.mark.usefixtures("driver")


@triton.jit
def scale_kernel(x, out, factor, count, BLOCK: tl.constexpr):
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        index = start + tl.arange(0, BLOCK)
        tl.store(out + index, tl.load(x + index, index < count) * factor, index < count)


class Cached(triton.KernelInterface):
    """Skips Triton's own lookup once it has seen a kind of call."""

    def __init__(self, kernel):
        self.fn, self.compiled, self.lock = kernel, {}, threading.Lock()

    def run(self, *args, grid, warmup):
        key = tuple(
            (arg.dtype, arg.data_ptr() % 16 == 0) if hasattr(arg, "data_ptr") else arg
            for arg in args
            if arg.__class__.__name__ != "float"
        )
        if key not in self.compiled:
            with self.lock:
                self.compiled[key] = self.fn.run(*args, grid=grid, warmup=False, num_warps=2)
        else:
            self.compiled[key][(*grid, 1, 1)](*args)


def test_a_librarys_own_cache_of_kernels():
    cached = Cached(scale_kernel)

    def scale(x, factor):
        out = torch.empty_like(x)
        cached[(2,)](x, out, factor, x.numel(), 32)
        return out

    launcher, memory = tff.launcher(scale, strict=True), randn(256)
    calls = [(memory[:64], 2.0), (memory[1:65], 3.0), (memory[:100], 4.0)]
    for x, factor in [*calls, *((x, -factor) for x, factor in calls)]:
        assert_identical(launcher(x, factor), x * factor)
    with natively(launcher):
        for x, factor in calls:
            assert_identical(launcher(x, factor + 1), x * (factor + 1))


class Pointer:
    """Triton takes any object with these two members for a tensor."""

    def __init__(self, tensor, start):
        self.dtype, self._address = tensor.dtype, tensor.data_ptr() + start * tensor.itemsize

    def data_ptr(self):
        return self._address


def test_pointers_that_are_no_tensors():
    table = randn(64)

    def scale(x, start):
        out, count = torch.zeros_like(x), x.numel() - start
        scale_kernel[(1,)](Pointer(x, start), Pointer(out, 1), 2.0, count, BLOCK=32)
        scale_kernel[(1,)](
            Pointer(table, start), triton.reinterpret(out, out.dtype), 3.0, 1, BLOCK=32
        )
        return out[: count + 1]

    launcher = tff.launcher(scale, strict=True)
    launcher(randn(20), 2), launcher(randn(20), 3)
    for start in (4, 5):
        x = randn(40)[start:]
        with natively(launcher):
            assert_identical(launcher(x, start), torch.cat([table[start:][:1] * 3, x[start:] * 2]))


def test_an_op_that_launches_from_a_kernel_of_its_own_is_called_by_the_plan():
    def kernel(x):
        out = torch.empty_like(x)
        scale_kernel[(1,)](x, out, 2.0, x.numel(), BLOCK=32)
        return out

    library = torch.library.Library("test_compiled_kernels", "FRAGMENT")
    library.define("doubled(Tensor x) -> Tensor")
    library.impl("doubled", kernel, DEVICE.upper())
    library.impl("doubled", torch.empty_like, "Meta")
    launcher = tff.launcher(lambda x: torch.ops.test_compiled_kernels.doubled(x + 1), strict=True)
    x = randn(8)
    assert_identical(warm_call(launcher, x), (x + 1) * 2)


def test_warmup_and_the_resources_of_its_kernel():
    def scale(x, block):
        out, count = torch.empty_like(x), x.numel()
        kernel = scale_kernel.warmup(
            x, out, 2.0, count, BLOCK=block, num_warps=block // 32, grid=(1,)
        )
        kernel._init_handles()
        programs = kernel.metadata.num_warps + kernel.n_regs % 2
        kernel[(programs, 1, 1)](x, out, 2.0, count, block)
        return out, programs - kernel.n_regs % 2

    launcher = tff.launcher(scale, strict=True)
    for block, counts in ((32, (96, 160)), (64, (96, 160)), (64, (97, 35))):
        launcher(randn(counts[0]), block)
        x = randn(counts[1])
        with natively(launcher):
            assert_identical(launcher(x, block), (x * 2, block // 32))


def test_a_value_that_was_compiled_in_is_not_taken_from_the_call():
    first = randn(1)
    only_one = scale_kernel.warmup(first, first, 2.0, 1, BLOCK=32, grid=(1,))

    def scale(x):
        out = x.clone()
        only_one[(1, 1, 1)](x, out, 2.0, x.numel(), 64)
        return out

    launcher, x = tff.launcher(scale, strict=True), randn(8)
    expected = launcher(x)
    assert_identical(expected, torch.cat([x[:1] * 2, x[1:]]))
    with natively(launcher):
        assert_identical(launcher(x), expected)


def test_other_arguments_than_it_was_compiled_for_run_as_python():
    x = randn(32)
    general = scale_kernel.warmup(x[1:], x[1:], 2.0, 31, BLOCK=32, grid=(1,))

    def scale(x):
        out = torch.empty_like(x)
        general[(1, 1, 1)](x, out, 2.0, x.numel(), 32)
        return out

    launcher = tff.launcher(scale)
    with falls_back(launcher, "other arguments than it was compiled for"):
        for _ in range(2):
            assert_identical(launcher(x), x * 2)
