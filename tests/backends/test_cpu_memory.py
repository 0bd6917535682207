"""Loads, stores, atomics and control flow on the CPU."""

import ctypes
import mmap

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor

import torch_triton_ffi as tff

from helpers import assert_identical, define, warm_call
from on_cpu import run


def test_masked_off_lanes_are_never_touched():
    page = mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, 3 * page), dtype=torch.float32).view(3, -1)
    for guard in (0, 2):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory[guard].data_ptr()), page, 0) == 0

    @triton.jit
    def blur(x, count):
        i = tl.arange(0, 2 * count) - 8
        left = tl.load(x + i - 1, mask=(i >= 1) & (i <= count), other=0)
        tl.store(x + i, left + 1, mask=(i >= 0) & (count > i))

    @define(mutates_args=["x"])
    def op(x: Tensor) -> None:
        blur[(1,)](x, tl.constexpr(page // 4))

    x = memory[1]
    warm_call(op, x)
    assert x.tolist() == [1, *[2] * (len(x) - 1)]
    for count in (1, 7, 100):
        assert_identical(warm_call(tff.add, x[-count:], x[-count:]), x[-count:] * 2)


@triton.jit
def move(x, source, target, step: tl.constexpr, ROWS: tl.constexpr):
    i = tl.arange(0, ROWS)[:, None] * (64 // ROWS) + tl.arange(0, 64 // ROWS)[None, :]
    tl.store(x + target + i, tl.load(x + source + i * step) + 1000)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize(
    "source, target, step",
    [(2, 2, 1), (2, 3, 1), (3, 2, 1), (2, 65, 1), (2, 66, 1), (65, 2, -1), (5, 2, 0)],
)
def test_a_block_is_loaded_before_any_of_it_is_stored(source, target, step, rows):
    x = torch.arange(200)
    expected = x.clone()
    expected[target : target + 64] = x[source + torch.arange(64) * step] + 1000
    # On a GPU, threads race unless a barrier separates the load from the store.
    assert_identical(run(move, x, source, target, step, rows, compare_with_gpu=False), [expected])


def test_a_load_is_not_put_off_past_a_write():
    @triton.jit
    def swap(x, y, z, times):
        i = tl.arange(0, 32)
        a, b, c = tl.load(x + i), tl.load(y + i), tl.load(z + i)
        tl.store(x + i, b)
        tl.store(y + i, a)
        for _ in range(times):
            tl.atomic_add(z + i, 1)
        tl.store(z + 32 + i, c)

    x, y, z = torch.arange(32), -torch.arange(32), torch.zeros(64, dtype=torch.int64)
    assert_identical(run(swap, x, y, z, 3), [y, x, 3 * (torch.arange(64) < 32)])


@pytest.mark.parametrize("dtype", [tl.int8, tl.uint8])
def test_offsets_and_masks_that_wrap_are_not_taken_for_contiguous(dtype):
    @triton.jit
    def wrap(x, out, start, DTYPE: tl.constexpr):
        lane = tl.arange(0, 256)
        offset = (start + lane).to(DTYPE)
        tl.store(out + lane, tl.load(x + 128 + offset.to(tl.int32)))
        tl.store(out + 256 + lane, 1, mask=offset < 50)
        tl.store(out + 512 + lane, 1, mask=offset >= 50)
        tl.store(out + 768 + lane, 1, mask=start + 2147483500 + lane < 5)

    lane = torch.arange(256)
    offset = (100 + lane).to(torch.int8 if dtype == tl.int8 else torch.uint8).long()
    out = run(
        wrap,
        torch.arange(600),
        torch.zeros(4, 256, dtype=torch.int64),
        100,
        dtype,
        compare_with_gpu=False,
    )[1]
    assert_identical(out, torch.stack([128 + offset, offset < 50, offset >= 50, lane >= 48]))


def test_pointers_are_values():
    @triton.jit
    def choose(x, y, out, n):
        i = tl.arange(0, 8)
        pointers = tl.where(i % 2 == 0, x + i, y + i)
        round_trip = (pointers.to(tl.int64) + 4).to(tl.pointer_type(tl.int32))
        tl.store(out + i, tl.load(round_trip))
        tl.store(out + 8 + i, tl.load((x if n > 2 else y).to(tl.pointer_type(tl.int16)) + 2 * i))

    x = torch.arange(9, dtype=torch.int32)
    out = run(choose, x, -x, torch.zeros(16, dtype=torch.int32), 2)[2]
    assert out.tolist() == [1, -2, 3, -4, 5, -6, 7, -8, *range(0, -8, -1)]


@pytest.mark.filterwarnings("ignore:.*make_block_ptr")
def test_block_pointers():
    @triton.jit
    def transpose(x, out, rows, columns):
        top = tl.program_id(0) * 8
        source = tl.make_block_ptr(x, (rows, columns), (columns, 1), (top, -2), (8, 16), (1, 0))
        target = tl.make_block_ptr(out, (columns, rows), (rows, 1), (-2, top), (16, 8), (1, 0))
        for _ in range(tl.cdiv(columns + 2, 16)):
            tile = tl.load(source, boundary_check=(0, 1), padding_option="zero")
            tl.store(target, tile.T, boundary_check=(0, 1))
            source, target = tl.advance(source, (0, 16)), tl.advance(target, (16, 0))

    x = torch.randn(13, 37)
    try:
        out = run(transpose, x, torch.zeros(37, 13), 13, 37, grid=(2,))[1]
    except triton.CompilationError as error:
        if "removed" not in str(error.__cause__):
            raise
        pytest.skip("this Triton has no block pointers")
    assert_identical(out, x.T)


def test_tensor_descriptors_made_in_the_kernel():
    @triton.jit
    def pad(x, out):
        source = tl.make_tensor_descriptor(x, [5, 12], [12, 1], [8, 16])
        tl.make_tensor_descriptor(out, [8, 16], [16, 1], [8, 16]).store([0, 0], source.load([0, 0]))

    x = torch.randn(5, 12)
    out = run(pad, x, torch.ones(8, 16), compare_with_gpu=False)[1]
    assert_identical(out, torch.nn.functional.pad(x, (0, 4, 0, 3)))


def test_integer_atomics_from_many_threads():
    @triton.jit
    def gather_up(x, out, unsigned, tickets):
        i = tl.arange(0, 256)
        values = tl.load(x + tl.program_id(0) * 256 + i)
        tl.atomic_add(out + i % 2, values, mask=values > 0)
        tl.atomic_max(out + 2 + i * 0, values)
        tl.atomic_min(out + 3 + i * 0, values)
        tl.atomic_or(out + 4 + i * 0, values & 0x55)
        tl.atomic_xor(out + 5 + i * 0, values)
        tl.atomic_and(out + 6 + i * 0, values | 0x30)
        tl.atomic_max(unsigned + i * 0, values.to(tl.uint32))
        tl.atomic_min(unsigned + 1 + i * 0, values.to(tl.uint32))
        tl.atomic_xchg(tickets + tl.atomic_add(out + 7, 1), 7)

    x = torch.randint(-999, 999, (512, 256), dtype=torch.int32)
    start = torch.tensor([0, 0, 0, 0, 0, 0, -1, 0], dtype=torch.int32)
    bounds = torch.tensor([9, 9], dtype=torch.uint32)
    _, out, unsigned, tickets = run(gather_up, x, start, bounds, x[:, 0] * 0, grid=(512,))
    parity = 0
    for value in x.flatten().tolist():
        parity ^= value
    sums = x.clamp(min=0).view(-1, 2).sum(0).tolist()
    assert out.tolist() == [*sums, x.max(), x.min(), 0x55, parity, 0x30, 512]
    assert unsigned.tolist() == [2**32 - 1, 0] and tickets.tolist() == [7] * 512


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str
)
def test_float_atomics(dtype):
    @triton.jit
    def accumulate(x, total, peak):
        i = tl.arange(0, 1024)
        values = tl.load(x + tl.program_id(0) * 1024 + i)
        tl.atomic_add(total + i, values)
        tl.atomic_max(peak + i, values.to(tl.float32) - 2)

    x = torch.randint(-3, 4, (64, 1024)).to(dtype)
    _, total, peak = run(accumulate, x, x[0] * 0, torch.full((1024,), -9.0), grid=(64,))
    assert_identical([total, peak], [x.sum(0), x.amax(0).float() - 2])


def test_a_lock_guards_plain_loads_and_stores():
    @triton.jit
    def count(lock, total):
        i = tl.arange(0, 1024)
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        tl.store(total + i, tl.load(total + i) + 1)
        tl.debug_barrier()
        tl.atomic_xchg(lock, 0)

    lock = torch.zeros(1, dtype=torch.int32)
    assert run(count, lock, torch.zeros(1024), grid=(500,))[1].unique().tolist() == [500]


@pytest.mark.skipif(not hasattr(tl, "atomic_store"), reason="this Triton has no atomic_store")
def test_atomic_loads_and_stores():
    @triton.jit
    def relay(x, out):
        i = tl.arange(0, 4)
        tl.atomic_store(out + i, tl.atomic_load(x + i) + 1, mask=i < 3)

    assert run(relay, torch.arange(4), torch.zeros(4, dtype=torch.int64))[1].tolist() == [
        1,
        2,
        3,
        0,
    ]


def test_every_program_of_a_grid_runs_once():
    @triton.jit
    def mark(out):
        x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
        place = (z * tl.num_programs(1) + y) * tl.num_programs(0) + x
        tl.atomic_add(out + place, place + tl.num_programs(2))

    count = 31 * 47 * 53
    out = run(mark, torch.zeros(count, dtype=torch.int64), grid=(31, 47, 53))[0]
    assert_identical(out, torch.arange(count) + 53)


@triton.jit
def _collatz(n):
    if n % 2 == 0:
        return n // 2
    return 3 * n + 1


@triton.jit(noinline=True)
def _record(out, value):
    tl.store(out, value)


def test_loops_branches_and_calls():
    @triton.jit
    def walk(out, skipped):
        start = tl.program_id(0) + 1
        if start == skipped:
            return
        i = tl.arange(0, 4)
        a, b, n, steps = i, i * 0 + 1, start, 0
        while n != 1:
            n = _collatz(n)
            steps += 1
        for k in range(start, 0, -2):
            if k % 3 == 0:
                a, b = b, a
            else:
                a, b = b, a + b * k
        _record(out + start * 5, steps)
        tl.store(out + start * 5 + 1 + i, a)

    def expected(start):
        a, b, n, steps = torch.arange(4), torch.ones(4, dtype=torch.int64), start, 0
        while n != 1:
            n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
        for k in range(start, 0, -2):
            a, b = b, a if k % 3 == 0 else a + b * k
        return [0] * 5 if start == 4 else [steps, *a.tolist()]

    out = run(walk, torch.zeros(13, 5, dtype=torch.int32), 4, grid=(12,))[0]
    assert out[1:].tolist() == [expected(start) for start in range(1, 13)]


def test_a_long_unrolled_chain():
    @triton.jit
    def churn(x):
        i = tl.arange(0, 16)
        value = tl.load(x + i)
        for k in tl.static_range(400):
            value = (value * 3 + k) & 0xFFFF
        tl.store(x + i, value)

    expected = x = torch.arange(16)
    for k in range(400):
        expected = (expected * 3 + k) & 0xFFFF
    assert_identical(run(churn, x), [expected])


def test_masks_that_share_their_parts():
    @triton.jit
    def narrow(x, n):
        i = tl.arange(0, 64)
        a, b = i < n, i >= 1
        for k in tl.static_range(20):
            a, b = a & b & (i < n - k), b & a & (i >= k)
        tl.store(x + i, 1, mask=a & b)

    assert run(narrow, torch.zeros(64), 50)[0].nonzero().flatten().tolist() == [*range(19, 31)]
