"""A native launch uses the caller's CUDA context, and the module that Triton loaded."""

import contextlib
import ctypes
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.language import core

import torch_triton_ffi as tff

from bundles import without_source
from helpers import CHECKOUT_PATH, define, natively, randn, run_python
from sample_kernels import store_kernel


@contextlib.contextmanager
def load_hook(hook):
    triton.knobs.runtime.kernel_load_end_hook.add(hook)
    try:
        yield
    finally:
        triton.knobs.runtime.kernel_load_end_hook.remove(hook)


@contextlib.contextmanager
def new_context(driver, device, is_green):
    """Makes a new context of the stand-in current, and gives its address."""
    library, outer = driver.library, ctypes.c_void_p()
    library.new_context.restype = ctypes.c_void_p
    context = library.new_context(device, is_green)
    library.cuCtxGetCurrent(ctypes.byref(outer))
    library.cuCtxSetCurrent(ctypes.c_void_p(context))
    try:
        yield context
        library.cuCtxGetCurrent(ctypes.byref(now := ctypes.c_void_p()))
        assert now.value == context
    finally:
        library.cuCtxSetCurrent(outer)


def last_context(driver):
    return ctypes.c_void_p.in_dll(driver.library, "last_launch_context").value


@pytest.mark.stand_in
def test_a_launch_stays_in_a_context_of_its_device_and_leaves_any_other(route, driver):
    run, counted = route(store_kernel, lambda kernel, out: kernel[(1,)](out, 5) and None)
    run(out := randn(1))
    primary = last_context(driver)
    with natively(counted):
        with new_context(driver, 0, is_green=True) as green:
            run(out)
            assert last_context(driver) == green
        with new_context(driver, 1, is_green=True):
            run(out)
            assert last_context(driver) == primary


@pytest.mark.stand_in
def test_a_cubin_that_we_load_is_loaded_in_each_context(driver, monkeypatch):
    """As a bundle's are. A context that is not green shares no module with the primary one."""
    monkeypatch.setattr("torch_triton_ffi._compat.triton_device_index", lambda: 1)
    kernel, out = tff.jit(triton.jit(store_kernel.fn)), randn(1)
    kernel[(1,)](out, 5)
    with natively(kernel), driver.silent():
        for is_green in (False, True, False):
            with new_context(driver, 0, is_green) as context:
                kernel[(1,)](out, 5), kernel[(1,)](out, 5)
                assert last_context(driver) == context


@pytest.mark.stand_in
@pytest.mark.parametrize("how", ["plan", "jit", "binary"])
def test_the_module_that_a_load_hook_saw_is_the_one_launched(driver, how):
    kernel, modules, out = triton.jit(store_kernel.fn), [], randn(1)
    if how == "binary":
        binary = tff.build_kernel(kernel, "*fp32,i32", target="sm_90")
        run = lambda: tff.launch_kernel(kernel, binary, (1,), out=out, value=5)  # noqa: E731
    elif how == "jit":
        jitted = tff.jit(kernel)
        run = lambda: jitted[(1,)](out, 5)  # noqa: E731
    else:
        planned = tff.launcher(lambda out: kernel[(1,)](out, 5) and None)
        run = lambda: planned(out)  # noqa: E731
    with load_hook(lambda module, *details: modules.append(module)):
        run(), run()
    (module,) = modules
    driver.library.cuModuleUnload(ctypes.c_void_p(module))
    with pytest.raises(RuntimeError, match="cuLaunchKernelEx failed for kernel store_kernel"):
        run()


@core.extern
def _read_setting(_semantic=None):
    types = {(core.int32,): ("read_setting", core.int32)}
    unused = [_semantic.to_tensor(0)]
    return core.extern_elementwise("", "", unused, types, is_pure=False, _semantic=_semantic)


@pytest.mark.gpu
def test_a_native_launch_sees_what_a_load_hook_set_in_the_module(route, tmp_path):
    @triton.jit
    def copy_setting(out):
        tl.store(out, _read_setting())

    (library := tmp_path / "setting.ll").write_text("""
        target triple = "nvptx64-nvidia-cuda"
        @setting = addrspace(1) externally_initialized global i32 0
        define i32 @read_setting(i32 %unused) {
          %value = load volatile i32, ptr addrspace(1) @setting
          ret i32 %value
        }""")
    libraries, cuda = (("setting", str(library)),), ctypes.CDLL("libcuda.so.1")

    def set_it(module, *details):
        address = ctypes.c_uint64()
        found = ctypes.byref(address), None, ctypes.c_void_p(module), b"setting"
        if cuda.cuModuleGetGlobal_v2(*found) == 0:
            cuda.cuMemsetD32_v2(address, 7, ctypes.c_size_t(1))

    def host(kernel, x):
        kernel[(1,)](out := torch.empty_like(x), extern_libs=libraries)
        return out

    (run, counted), x = route(copy_setting, host), randn(1, dtype=torch.int32)
    with load_hook(set_it):
        assert run(x).item() == 7
    with natively(counted):
        assert run(x).item() == 7


@triton.jit
def copy_and_note_sm(x, out, sms):
    index = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(out + index, tl.load(x + index))
    sm = tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r,r", [index], tl.int32, False, 1)
    tl.store(sms + index, sm)


def check_in_a_green_context(bundle):
    jitted = tff.jit(copy_and_note_sm)

    def copy(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return launch(copy_and_note_sm, x)

    def launch(kernel, x):
        out, sms = torch.empty_like(x), torch.empty_like(x, dtype=torch.int32)
        kernel[(x.numel() // 128,)](x, out, sms)
        return out, sms

    x = torch.zeros(2**20, device="cuda")
    planned, shipped = define(copy), define(copy)
    tff.precompile(shipped, x)
    shipped = without_source(bundle, shipped)
    calls = [(planned, planned), (lambda x: launch(jitted, x), jitted), (shipped, shipped)]
    green = torch.cuda.GreenContext.create(num_sms=16, device_id=0)
    for value, (call, counted) in enumerate(calls * 2, 1):
        # Loading a kernel or growing the allocator's cache would synchronise.
        torch.cuda._sleep(1), x.fill_(0), call(x), call(x)
        torch.cuda.synchronize()
        green.set_context()
        torch.cuda._sleep(100_000_000)
        x.fill_(value)
        with natively(counted):
            out, sms = call(x)
        green.pop_context()
        torch.cuda.synchronize()
        assert out.unique().tolist() == [value] and len(sms.unique()) <= 32, counted
        assert len(call(x)[1].unique()) > 32


@pytest.mark.gpu
@pytest.mark.skipif(not hasattr(torch.cuda, "GreenContext"), reason="needs green contexts")
def test_in_a_green_context_a_launch_keeps_its_order_and_its_sms(tmp_path):
    """In a process of its own, because a failure would leave the green context current."""
    code = "import sys, test_cuda_contexts as t; t.check_in_a_green_context(sys.argv[1])"
    here = Path(__file__).parent
    run_python("-c", code, tmp_path / "green.tff", cwd=here, PYTHONPATH=CHECKOUT_PATH)
