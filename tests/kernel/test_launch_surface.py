"""Every kind of argument and hook that a Triton launch takes, by each route."""

import collections
import contextvars
import dataclasses
import math

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia import hopper
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_ffi as tff

from helpers import (
    HAS_GPU,
    assert_identical,
    check,
    define,
    falls_back,
    natively,
    randn,
    undecorated,
    warm_call,
)
from sample_kernels import affine_kernel


def check_route(route, kernel, host, calls):
    run, counted = route(kernel, host)
    for args in calls:
        expected = undecorated(host, kernel, *args)
        assert_identical(run(*args), expected)
        with natively(counted):
            assert_identical(run(*args), expected)
    return counted


Place = collections.namedtuple("Place", "pointer stride")


@triton.jit
def negate(value):
    return -value


@triton.jit(do_not_specialize=["rest"])
def nested_kernel(out, place, rest, SHAPE: tl.constexpr, scale=3):
    value = tl.load(place.pointer + place.stride) * rest[0][0] + rest[0][1] + SHAPE[0] * scale
    if rest[1] is not None:
        value += tl.load(rest[1])
    tl.store(out, rest[2](value))


def test_tuples(route):
    def host(kernel, x, stride, bias):
        out = x.new_empty(1)
        rest = ((0.5, x.numel()), bias, negate)
        kernel[(1,)](out, Place(x, stride), rest, (x.dim(), "name"))
        return out

    x = randn(40)
    calls = [(x, 1, None), (x, 16, None), (x[1:], 17, x), (x[:1], 0, None), (x, 1, x[3:])]
    check_route(route, nested_kernel, host, calls)


def test_a_write_through_a_tuple_is_found():
    @triton.jit
    def copy(skipped, pair):
        tl.store(pair[1][0], tl.load(pair[0]))

    @define
    def writes(x: Tensor, y: Tensor) -> Tensor:
        copy[(1,)]((None, 1), (x, (y, 5)))
        return x.clone()

    with pytest.raises(RuntimeError, match="writes to argument 'y'"):
        writes(randn(1), randn(1))


@triton.jit
def narrow_kernel(out, half: tl.float16, brain: tl.bfloat16, byte: tl.int8):
    tl.store(out, half.to(tl.float32))
    tl.store(out + 1, brain.to(tl.float32))
    tl.store(out + 2, byte.to(tl.float32))


def narrow(kernel, x, number, byte=1):
    out = x.new_empty(3)
    kernel[(1,)](out, number, number, byte)
    return out


def test_sixteen_bit_floats_round_as_triton_rounds_them(route, each_back_end):
    # Among them a tie, one that rounding through float32 would get wrong, and subnormals.
    numbers = [0.1, -1 / 3, 1 + 2**-11, 1 + 2**-11 + 2**-30, 2047.9, 65504.0, 3e-8, 6e-5, 0.0, 7]
    x = randn(1)
    check_route(route, narrow_kernel, narrow, [(x, number) for number in numbers])
    run, _ = route(narrow_kernel, narrow)
    assert run(x, 1.0 + 2**-7 - 2**-20)[1] == 1.0
    assert run(x, math.inf)[0] == math.inf


@triton.jit
def tile_kernel(source, target):
    place = [tl.program_id(0) * source.block_shape[0], 0]
    target.store(place, source.load(place) + 1)


def add_one(kernel, x, rows=8, padding="zero"):
    out = x.new_zeros(triton.cdiv(x.shape[0], rows) * rows, 32)
    source = TensorDescriptor.from_tensor(x, [rows, 32], padding)
    kernel[(out.shape[0] // rows,)](source, TensorDescriptor.from_tensor(out, [rows, 32]))
    return out


def _tiles():
    return [
        (randn(16, 32),),
        (randn(21, 24),),
        (randn(30, 64)[2:, 4:20],),
        (randn(21, 24), 16, "nan"),
        (randn(2000, 32, dtype=torch.bfloat16),),
    ]


def test_host_descriptors(route):
    check_route(route, tile_kernel, add_one, _tiles())
    x = randn(21, 24)
    assert_identical(route(tile_kernel, add_one)[0](x)[:21, :24], x + 1)


@pytest.mark.stand_in
@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=str)
def test_a_descriptor_reaches_the_driver_as_triton_sends_it(route, driver, capability, monkeypatch):
    monkeypatch.setattr(driver, "capability", capability)
    driver.executes = False
    out = randn(8, 32)

    def host(kernel, x, out, rows, padding):
        source = TensorDescriptor.from_tensor(x, [rows, 32], padding)
        kernel[(1,)](source, TensorDescriptor.from_tensor(out, [rows, 32]))

    run, counted = route(triton.jit(tile_kernel.fn), host)
    for x, *options in [(randn(9, 64)[1:, 4:20], 8, "zero"), (randn(4000, 32), 16, "nan")]:
        run(x, out, *options)
        with natively(counted):
            run(x, out, *options)
        theirs, ours = (dataclasses.replace(sent, compiled=None) for sent in driver.launches[-2:])
        assert ours == theirs
        assert any(len(bytes_) == 128 for bytes_ in ours.parameters) == (capability == (9, 0))


def test_a_write_through_a_descriptor_is_found(each_back_end):
    @define
    def writes(x: Tensor, y: Tensor) -> Tensor:
        tile_kernel[(1,)](*(TensorDescriptor.from_tensor(t, [8, 32]) for t in (x, y)))
        return x.clone()

    with pytest.raises(RuntimeError, match="writes to argument 'y'"):
        writes(randn(8, 32), randn(8, 32))


def test_a_misaligned_descriptor_raises_after_a_warm_call(driver):
    if driver:
        driver.executes = False
    run, x = tff.launcher(lambda x: add_one(tile_kernel, x)), randn(8, 64)
    warm_call(run, x[:, 4:36])
    with pytest.raises((RuntimeError, AssertionError), match="cuTensorMapEncodeTiled|aligned"):
        run(x[:, 5:37])


@pytest.mark.stand_in
@pytest.mark.filterwarnings("ignore:.*runs as Python")
def test_a_descriptor_size_beyond_32_bits_is_left_to_triton(route, driver):
    @triton.jit
    def first_block(source, out):
        tl.store(out + tl.arange(0, 32), source.load([0]))

    def host(kernel, x, size):
        kernel[(1,)](TensorDescriptor(x, [size], [1], [32]), x)

    def outcome(call, size):
        try:
            call(x, size)
        except OverflowError as error:
            return str(error)
        return driver.launches[-1].parameters

    driver.executes = False
    (run, counted), x = route(first_block, host), randn(32)
    run(x, 32), run(x, 64), run(x, 2**31 - 16)
    with natively(counted):
        run(x, 2**31 - 32)
    expected = outcome(lambda *args: host(first_block, *args), 2**31)
    native_calls = tff.stats(counted).native_calls
    assert outcome(run, 2**31) == expected
    assert tff.stats(counted).native_calls == native_calls


@pytest.mark.parametrize("option", ["num_ctas", "num_warps", "num_stages", "maxnreg"])
def test_an_option_may_be_none(route, each_back_end, option):
    def host(kernel, x):
        out = torch.empty_like(x)
        kernel[(1,)](x, None, out, 2.0, x.numel(), BLOCK=64, **{option: None})
        return out

    check_route(route, affine_kernel, host, [(randn(5),)])


@triton.jit
def device_descriptor_kernel(x, out):
    source = tl.make_tensor_descriptor(x, [16, 16], [16, 1], [16, 16])
    tl.make_tensor_descriptor(out, [16, 16], [16, 1], [16, 16]).store([0, 0], source.load([0, 0]))


@pytest.mark.parametrize("users", [False, True])
def test_scratch_memory_comes_from_the_user_s_allocator_or_from_torch(route, driver, users):
    def host(kernel, x):
        out = torch.empty_like(x)
        kernel[(2,)](x, out)
        return out

    x, sizes = randn(16, 16), []
    run, counted = route(device_descriptor_kernel, host)

    def allocate(size, alignment, stream):
        sizes.append((size, alignment))
        return torch.empty(size, dtype=torch.int8, device=x.device)

    def twice():
        if users:
            triton.set_allocator(allocate)
        run(x)
        with natively(counted):
            return run(x)

    if driver:
        driver.executes = False
    result = contextvars.Context().run(twice)
    assert sizes == [(512, 128)] * 2 * users
    if HAS_GPU:
        assert_identical(result, x)
    else:
        assert all(any(sent.parameters[-2]) for sent in driver.launches)


@gluon.jit
def gluon_kernel(x, out, count, BLOCK: gl.constexpr, LAYOUT: gl.constexpr):
    index = gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, layout=LAYOUT)
    gl.store(out + index, gl.load(x + index, mask=index < count) * 2, mask=index < count)


# Triton 3.9 has only the first.
tma_store = (
    getattr(gl.nvidia.hopper.tma, "async_store", None)
    or gl.nvidia.hopper.tma.async_copy_shared_to_global
)


@gluon.jit
def gluon_fill_kernel(target):
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])
    ones = gl.full([8, 32], 1, gl.float32, layout)
    shared = gl.allocate_shared_memory(gl.float32, [8, 32], target.layout, ones)
    gl.nvidia.hopper.fence_async_shared()
    tma_store(target, [0, 0], shared)
    gl.nvidia.hopper.tma.store_wait(0)


def test_gluon(driver):
    def fill(out):
        layout = gl.NVMMASharedLayout.get_default_for([8, 32], gl.float32)
        gluon_fill_kernel[(1,)](hopper.TensorDescriptor.from_tensor(out, [8, 32], layout))

    @define
    def doubles(x: Tensor) -> tuple[Tensor, Tensor]:
        out, ones = torch.empty_like(x), x.new_zeros(8, 32)
        layout = gl.BlockedLayout([1], [32], [4], [0])
        gluon_kernel[(triton.cdiv(x.numel(), 128),)](x, out, x.numel(), 128, layout)
        fill(ones)
        return out, ones

    if driver:
        driver.executes = False
    x = randn(300)
    results = warm_call(doubles, x)
    if HAS_GPU:
        assert_identical(results, (x * 2, x.new_ones(8, 32)))
    else:
        assert driver.launches[0].parameters[2:] == driver.launches[2].parameters[2:]
    with pytest.raises(RuntimeError, match="writes to argument 'out'"):
        define(fill, schema="(Tensor out) -> ()")(randn(8, 32))


def _affine(kernel, x):
    out = torch.empty_like(x)
    kernel[(1,)](x, None, out, 2.0, x.numel(), BLOCK=64)
    return out


@pytest.mark.filterwarnings("ignore:.*launch hook is set")
@pytest.mark.parametrize("assigned", [False, True])
def test_a_launch_hook_sees_every_launch_while_it_is_set(route, driver, assigned):
    run, counted = route(affine_kernel, _affine)
    x, seen, knobs = randn(4), [], triton.knobs.runtime
    for _ in ("cold", "warm"):
        chain = knobs.launch_enter_hook
        if assigned:
            knobs.launch_enter_hook = seen.append
        else:
            chain.add(seen.append)
        try:
            assert_identical([run(x), run(x), tff.add(x, x)], [x * 2] * 3)
        finally:
            knobs.launch_enter_hook = chain
            chain.remove(seen.append)
        assert len(seen) == 3
        run(x), tff.add(x, x)
        with natively(counted, tff.add):
            run(x), tff.add(x, x)
        seen.clear()


def test_a_pre_run_hook_that_is_added_later_fires(driver):
    kernel, seen, x = triton.jit(affine_kernel.fn), [], randn(4)
    run, jitted = tff.launcher(lambda x: _affine(kernel, x)), tff.jit(kernel)
    check(run, x)
    _affine(jitted, x)
    kernel.add_pre_run_hook(lambda *args, **kwargs: seen.append(args))
    with falls_back(run, "pre-run hook"):
        run(x), run(x), _affine(jitted, x), _affine(jitted, x)
    assert len(seen) == 4
