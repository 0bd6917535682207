"""Shapes, reductions, scans and `dot` on the CPU."""

import threading

import pytest
import torch
import triton
import triton.language as tl

from torch_triton_ffi.backends.cpu.ir import Type
from torch_triton_ffi.backends.cpu.scalars import constant_bits

from helpers import assert_identical
from on_cpu import run


@triton.jit
def _flat(pointer, value):
    tl.store(pointer + tl.arange(0, value.numel), tl.reshape(value, value.numel))


@triton.jit
def _cube(x):
    return tl.load(x + tl.arange(0, 64)).reshape(2, 4, 8)


def test_rearrangements():
    @triton.jit
    def rearrange(x, out):
        cube = _cube(x)
        even, odd = tl.split(cube.reshape(32, 2))
        _flat(out, cube.permute(2, 0, 1))
        _flat(out + 64, tl.join(odd, even))
        _flat(out + 128, tl.trans(cube.reshape(8, 8)) - cube.reshape(8, 8))
        _flat(out + 192, tl.broadcast_to(even.reshape(4, 1, 8), 4, 2, 8))
        _flat(out + 256, tl.flip(cube, 1))
        _flat(out + 320, tl.sort(cube.reshape(4, 16), descending=True))
        _flat(out + 384, tl.gather(cube, cube & 3, 1))
        _flat(out + 448, tl.histogram(cube.reshape(64) & 63, 64, mask=cube.reshape(64) > 0))
        first, second = tl.split(tl.load(x + tl.arange(0, 2)))
        _flat(out + 512, tl.join(second, first)[None, :] + tl.zeros((32, 2), tl.int32))

    x = torch.randint(-99, 99, (2, 4, 8), dtype=torch.int32)
    pairs, square = x.view(32, 2), x.view(8, 8)
    expected = [
        *(x.permute(2, 0, 1), pairs.flip(1), square.T - square),
        *(pairs[:, 0].view(4, 1, 8).expand(4, 2, 8), x.flip(1)),
        *(x.view(4, 16).sort(descending=True).values, x.gather(1, x.long() & 3)),
        *((x[x > 0] & 63).bincount(minlength=64), pairs[0].flip(0).repeat(32)),
    ]
    out = run(rearrange, x, torch.zeros(9, 64, dtype=torch.int32))[1]
    assert out.tolist() == [row.flatten().tolist() for row in expected]


@pytest.mark.skipif(
    tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9),
    reason="this Triton's histogram takes only 32-bit integers",
)
def test_bytes_index_as_unsigned():
    @triton.jit
    def count(x, out):
        i = tl.arange(0, 256)
        tl.store(out + i, tl.histogram(tl.load(x + i), 256))

    x = torch.randint(0, 256, (256,), dtype=torch.uint8)
    out = run(count, x, torch.zeros(256, dtype=torch.int64), compare_with_gpu=False)[1]
    assert_identical(out, x.bincount(minlength=256))


@triton.jit
def along(x, out, AXIS: tl.constexpr):
    cube = _cube(x)
    _flat(out, tl.sum(cube, AXIS))
    _flat(out + 64, tl.max(cube, AXIS))
    _flat(out + 128, tl.argmin(cube, AXIS))
    _flat(out + 192, tl.cumsum(cube, AXIS))
    _flat(out + 256, tl.cumsum(cube, AXIS, reverse=True))
    tl.store(out + 320, tl.min(cube) + tl.sum(cube, AXIS, keep_dims=True).sum(AXIS).sum())


@pytest.mark.parametrize("dtype", [torch.int32, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_reductions_and_scans(axis, dtype):
    x = torch.randint(-5, 5, (2, 4, 8)).to(dtype)
    expected = [x.sum(axis), x.amax(axis), x.argmin(axis), x.cumsum(axis)]
    expected += [x.flip(axis).cumsum(axis).flip(axis), x.min() + x.sum()]
    out = run(along, x, torch.zeros(6, 64, dtype=dtype), axis)[1]
    for row, values in zip(out, expected, strict=True):
        assert row[: values.numel()].tolist() == values.flatten().tolist()


@triton.jit
def _then(a, b, c, d):
    """Composes x → a x + b and x → c x + d, which is associative and does not commute."""
    return a * c, b * c + d


@triton.jit
def _larger_magnitude(a, b):
    if tl.abs(a) >= tl.abs(b):
        return a
    return b


def test_any_combine_function():
    @triton.jit
    def recur(a, b, out):
        i = tl.arange(0, 32)
        maps = (tl.load(a + i), tl.load(b + i))
        tl.store(out + i, tl.associative_scan(maps, 0, _then)[1])
        tl.store(out + 32 + i, tl.associative_scan(maps, 0, _then, reverse=True)[1])
        tl.store(out + 64, tl.reduce(maps[1], 0, _larger_magnitude))

    def states(pairs):
        state = 0
        return [state := state * a + b for a, b in pairs]

    a, b = torch.randint(1, 4, (32,)), (torch.randperm(32) + 1) * (torch.arange(32) % 2 * 2 - 1)
    pairs = list(zip(a.tolist(), b.tolist(), strict=True))
    expected = [*states(pairs), *states(pairs[::-1])[::-1], b[b.abs().argmax()].item()]
    assert run(recur, a, b, torch.zeros(65, dtype=torch.int64))[2].tolist() == expected


def test_long_sums_of_halves_do_not_stall():
    @triton.jit
    def add_up(x, total):
        i = tl.arange(0, 8192)
        tl.store(total, tl.sum(tl.load(x + i)))
        tl.store(x + i, tl.cumsum(tl.load(x + i)))

    ones = torch.ones(8192, dtype=torch.half)
    scanned, total = run(add_up, ones, ones[:1], compare_with_gpu=False)
    assert total.item() == 8192
    torch.testing.assert_close(scanned, torch.arange(1, 8193).half())


@triton.jit
def matmul(a, b, out, M, N, K, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    depth = tl.arange(0, BLOCK)
    left = a + (rows % M)[:, None] * K + depth[None, :]
    right = b + depth[:, None] * N + (columns % N)[None, :]
    total = tl.zeros((BLOCK, BLOCK), out.dtype.element_ty)
    for start in range(0, K, BLOCK):
        p = tl.load(left, mask=depth[None, :] < K - start, other=0)
        q = tl.load(right, mask=depth[:, None] < K - start, other=0)
        total = tl.dot(p, q, total, input_precision="ieee", out_dtype=total.dtype)
        left += BLOCK
        right += BLOCK * N
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(out + rows[:, None] * N + columns[None, :], total, mask=inside)


@pytest.mark.parametrize(
    "dtype, out_dtype",
    [
        *((dtype, torch.float32) for dtype in (torch.float32, torch.float16, torch.bfloat16)),
        *((torch.float64,) * 2, (torch.float16,) * 2, (torch.int8, torch.int32)),
    ],
    ids=str,
)
def test_dot(dtype, out_dtype):
    a, b = (torch.randn(shape) / 2 for shape in ((50, 70), (70, 37)))
    if out_dtype in (torch.int32, torch.float16):
        a, b = ((t * (40 if dtype == torch.int8 else 4)).round() for t in (a, b))
    a, b = a.to(dtype), b.to(dtype)
    out = run(matmul, a, b, torch.zeros(50, 37, dtype=out_dtype), 50, 37, 70, 32, grid=(2, 2))[2]
    torch.testing.assert_close(out, (a.double() @ b.double()).to(out_dtype))


def test_batched_dot_leaves_its_operands_alone():
    @triton.jit
    def twice(x, out):
        tiles = tl.load(x + tl.arange(0, 512)).reshape(2, 16, 16)
        _flat(out, tl.dot(tiles, tiles, tiles) - tiles)

    x = torch.randint(-9, 9, (2, 16, 16)).float()
    assert_identical(run(twice, x, torch.zeros_like(x))[1], x @ x)


def test_constant_tensors():
    def bits(element, size, text):
        return constant_bits(Type(element, (size,)), f"dense<{text}> : tensor<{size}x{element}>")

    assert bits("i8", 4, "[[1, -1], [2, 3]]") == [1, 255, 2, 3]
    assert bits("i16", 2, "0x01000201") == [1, 258]
    assert bits("f32", 8, "0xFF800000") == [0xFF800000]
    assert bits("bf16", 2, "[1.000980e-01, -2.0]") == [0x3DCD, 0xC000]
    assert bits("i1", 16, "0x0380") == [1, 1, *[0] * 13, 1]


def test_the_largest_blocks_fit_a_small_stack():
    @triton.jit
    def centre(x):
        i = tl.program_id(0) * 2**20 + tl.arange(0, 2**20)
        values = tl.load(x + i)
        tl.store(x + i, values - tl.max(values))

    x, results = torch.randn(2, 2**20), []
    thread = threading.Thread(
        target=lambda: results.extend(run(centre, x, grid=(2,), compare_with_gpu=False))
    )
    previous = threading.stack_size(2**21)
    thread.start()
    threading.stack_size(previous)
    thread.join()
    assert_identical(results, [x - x.amax(1, keepdim=True)])
