"""`tff.jit`."""

import contextlib

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor

import torch_triton_ffi as tff

from helpers import assert_identical, check, define, natively, python_frames, randn
from sample_kernels import affine_kernel, store_kernel


def scaled(kernel, x, factor=2.0, bias=None, **options):
    out, count = torch.empty_like(x), x.numel()
    grid = lambda meta: (triton.cdiv(meta["count"], meta["BLOCK"]),)  # noqa: E731
    kernel[grid](x, bias, out, count=count, factor=factor, **{"BLOCK": 16} | options)
    return out


def test_each_launch_gets_its_own_variant(each_back_end):
    kernel, memory = tff.jit(affine_kernel), randn(64)
    calls = [
        (memory[:32], 2.0, None, {}),
        (memory[1:33], 2.0, None, {}),
        (memory[:1], 1, None, {}),
        (memory[:17], 3, memory, {"BLOCK": 32, "num_warps": 2}),
        (memory.half(), True, None, {}),
        (memory[:0], 2.0, None, {}),
    ]
    for warm in (False, True):
        with natively(kernel) if warm else contextlib.nullcontext():
            for x, factor, bias, options in calls:
                expected = x * factor + (0 if bias is None else bias[: len(x)])
                torch.testing.assert_close(scaled(kernel, x, factor, bias, **options), expected)
    assert tff.stats(kernel).native_calls >= len(calls)


def test_integers_of_every_width():
    kernel, out = tff.jit(store_kernel), randn(1).long()
    for value in (1, 16, 17, 2**31, -(2**31), 1, -(2**63), 2**63 - 1, 2**31 + 16, 0):
        kernel[(1,)](out, value)
        assert out.item() == value
    assert tff.stats(kernel).native_calls >= 3


def test_a_warm_launch_runs_no_python_and_returns_the_compiled_kernel(each_back_end):
    kernel, out = tff.jit(store_kernel), randn(1)
    compiled = kernel[(1,)](out, 5)
    assert kernel[(1,)](out, 6) is compiled and compiled.name == "store_kernel"
    with each_back_end.silent() if each_back_end else contextlib.nullcontext():
        assert python_frames(lambda: kernel[(1,)](out, 7)) == []


def test_a_launch_that_is_kept_goes_native():
    kernel, out = tff.jit(store_kernel), randn(1)
    launch = kernel[(1,)]
    for value in range(2, 7):
        launch(out, value)
    assert (out.item(), tff.stats(kernel).native_calls) == (6, 4)


def test_a_launch_with_no_tensor_is_triton_s(driver):
    @triton.jit
    def at_address(address):
        tl.store(address.to(tl.pointer_type(tl.float32)), 5.0)

    kernel, out = tff.jit(at_address), randn(1)
    for _ in range(2):
        assert "cubin" in kernel[(1,)](out.data_ptr()).asm
    assert out.item() == 5
    if out.is_cuda:
        tff.jit(store_kernel)[(1,)](triton.reinterpret(out, tl.int32), 0)
        assert out.item() == 0


def test_triton_s_debug_switch_takes_effect(driver, monkeypatch):
    kernel, out = tff.jit(store_kernel), randn(1)
    assert not kernel[(1,)](out, 5).metadata.debug
    monkeypatch.setattr(triton.knobs.runtime, "debug", True)
    assert kernel[(1,)](out, 5).metadata.debug


def test_bad_launches_raise_what_triton_raises(driver):
    kernel, out = tff.jit(store_kernel), randn(1)
    kernel[(1,)](out, 5)
    bad = [
        lambda k: k[(1,)](out),
        lambda k: k[(1,)](out, 5, 6),
        lambda k: k[(1,)](out, 5, value=6),
        lambda k: k[(1,)](out, "five"),
        lambda k: k[(1,)](out, 5, no_such_option=1),
        lambda k: k[(1.5,)](out, 5),
        lambda k: k[1](out, 5),
        lambda k: k[(1,)](out, 2**64),
    ]
    for launch in bad:
        with pytest.raises(Exception) as theirs:
            launch(store_kernel)
        with pytest.raises(theirs.type):
            launch(kernel)
    with natively(kernel):
        kernel[(1,)](out, 9)
    assert out.item() == 9
    with pytest.raises(TypeError, match="tff.jit.*above @triton.jit"):
        tff.jit(store_kernel.fn)


@tff.jit
@triton.jit
def twice(value):
    return value * 2


@tff.jit
@triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["count"])})
@triton.jit
def calls_twice(x, out, count, FUNCTION: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(out + index, FUNCTION(twice(tl.load(x + index, mask=index < count))), index < count)


def quadruple(x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    calls_twice[(1,)](x, out, x.numel(), twice)
    return out


def test_it_stays_a_triton_kernel():
    assert isinstance(twice, triton.JITFunction) and tff.jit(twice) is twice
    x = randn(20)
    quadruple(x)
    with natively(calls_twice):
        assert_identical(quadruple(x), x * 4)
    assert_identical([check(define(quadruple), x), check(tff.launcher(quadruple), x)], [x * 4] * 2)
    assert define(quadruple)(x.to("meta")).shape == x.shape


def test_warmup_and_wrap_triton(driver):
    kernel, out = tff.jit(store_kernel), randn(1)
    assert kernel.warmup(out, 5, grid=(1,)) is store_kernel.warmup(out, 5, grid=(1,))

    @define
    def wrapped(x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        torch.library.wrap_triton(kernel)[(1,)](out, 5)
        return out

    assert check(wrapped, out).item() == 5


def test_an_op_s_undeclared_write_is_stopped_in_a_warm_kernel():
    kernel, x = tff.jit(store_kernel), torch.ones_like(randn(1))

    @define
    def by_data(x: Tensor) -> Tensor:
        out = x if x.item() < 0 else x.clone()
        kernel[(1,)](out, 5)
        return out + 0

    with pytest.warns(RuntimeWarning, match="runs as Python"):
        assert [by_data(x).item() for _ in range(3)] == [5] * 3
    with pytest.raises(RuntimeError, match="writes to argument 'x'"):
        by_data(-x)


@pytest.mark.gpu
def test_streams_graphs_and_compile():
    kernel, x = tff.jit(affine_kernel), randn(100)
    scaled(kernel, x)
    graph = torch.cuda.CUDAGraph()
    with natively(kernel), torch.cuda.graph(graph):
        out = scaled(kernel, x)
    x.add_(1)
    graph.replay()
    assert_identical(out, x * 2)
    for backend in ("eager", "inductor"):
        torch.compiler.reset()
        compiled = torch.compile(lambda x: scaled(kernel, x), fullgraph=True, backend=backend)
        assert_identical(compiled(x), x * 2)
        assert_identical(torch.compile(quadruple, backend=backend)(x), x * 4)


def test_a_launcher_notices_that_a_heuristic_was_replaced():
    kernel = tff.jit(triton.heuristics({"factor": lambda args: 2.0})(affine_kernel))

    @tff.launcher
    def scale(x):
        kernel[(1,)](x, None, out := torch.empty_like(x), count=16, BLOCK=16)
        return out

    x = randn(16)
    assert_identical(check(scale, x), x * 2)
    kernel.values["factor"] = lambda args: 3.0
    assert_identical(check(scale, x), x * 3)
