"""Arithmetic, casts and math functions on the CPU, with a GPU's rounding and wrap-around."""

import itertools
import math
import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as declared

from torch_triton_ffi.backends.cpu import ir, toolchain, translate
from torch_triton_ffi.backends.cpu import libdevice as listed

from helpers import assert_identical
from on_cpu import run

f16, bf16, f32, f64 = FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
LANES = 256


@triton.jit
def apply(x, y, out, function: tl.constexpr, N: tl.constexpr):
    """One row of `out` for each result of `function`."""
    i = tl.arange(0, N)
    results = function(tl.load(x + i), tl.load(y + i))
    for row in tl.static_range(len(results)):
        tl.store(out + row * N + i, results[row])


def applied(function, x, y, rows, dtype=None, **options):
    out = torch.zeros(rows, len(x), dtype=dtype or x.dtype)
    return run(apply, x, y, out, function, len(x), **options)[2]


def pairs_of(values):
    assert len(values) ** 2 == LANES
    return zip(*itertools.product(values, values), strict=True)


@triton.jit
def integer_operations(a, b):
    count = b & (a.dtype.primitive_bitwidth - 1)
    # Dividing by 0, and the lowest value by -1, have no defined result.
    divisor = tl.where((b == 0) | (b + 1 == 0), 3, b).to(a.dtype)
    return (
        a + b, a - b, a * b, a & b, a | b, a ^ b, ~a, a << count, a >> count,
        tl.minimum(a, b), tl.maximum(a, b), tl.abs(a), a // divisor, a % divisor,
        a < b, a <= b, a > b, a >= b, a == b, a != b,
    )  # fmt: skip


@pytest.mark.parametrize("name", INTEGERS)
def test_integers_wrap(name):
    low, high, width = np.iinfo(name).min, np.iinfo(name).max, np.iinfo(name).bits

    def wrapped(value):
        return (int(value) - low) % 2**width + low

    def expected(a, b):
        count, divisor = b % width, 3 if b in (0, wrapped(-1)) else b
        quotient = abs(a) // abs(divisor) * (-1 if (a < 0) != (divisor < 0) else 1)
        return (
            *(a + b, a - b, a * b, a & b, a | b, a ^ b, ~a, a << count, a >> count),
            *(min(a, b), max(a, b), abs(a), quotient, a - quotient * divisor),
            *(a < b, a <= b, a > b, a >= b, a == b, a != b),
        )

    edges = [
        low,
        low + 1,
        high,
        high - 1,
        high // 2,
        high // 3,
        0,
        1,
        2,
        3,
        7,
        100,
        -1,
        -2,
        -7,
        -99,
    ]
    a, b = pairs_of([wrapped(value) for value in edges])
    x, y = (torch.from_numpy(np.array(values, name)) for values in (a, b))
    out = applied(integer_operations, x, y, 20)
    assert out.T.tolist() == [
        list(map(wrapped, expected(*pair))) for pair in zip(a, b, strict=True)
    ]


@triton.jit
def undefined_operations(a, b):
    return a // b, a % b, a << (b + 40), a >> (b + 40)


def test_division_by_zero_and_wide_shifts_do_not_trap():
    x, y = torch.tensor([5, -(2**31)], dtype=torch.int32), torch.tensor([0, -1], dtype=torch.int32)
    out = applied(undefined_operations, x, y, 4, compare_with_gpu=False)
    assert out.tolist() == [[-1, -(2**31)], [5, 0], [0, 0], [0, -1]]


@triton.jit
def bool_operations(a, b):
    a, b = a != 0, b != 0
    return a & b, a | b, a ^ b, ~a, a + b, a < b, a == b, tl.where(a, b, ~b)


def test_bools():
    a, b = torch.tensor([False, False, True, True]), torch.tensor([False, True, False, True])
    expected = [a & b, a | b, a ^ b, ~a, a ^ b, a < b, a == b, a == b]
    assert_identical(applied(bool_operations, a, b, 8), torch.stack(expected))


@triton.jit
def float_operations(a, b):
    return (
        a + b, a - b, a * b, a / b, tl.abs(a), tl.minimum(a, b), tl.maximum(a, b),
        tl.minimum(a, b, tl.PropagateNan.ALL), tl.maximum(a, b, tl.PropagateNan.ALL),
        a < b, a <= b, a > b, a >= b, a == b, a != b,
    )  # fmt: skip


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats_round_and_keep_special_values(dtype):
    info = torch.finfo(dtype)
    edges = [0.0, -0.0, math.inf, -math.inf, math.nan, info.max / 8, info.tiny * 8, 1 + info.eps]
    edges += [1, -1, 3, 0.1, -0.7, 2049, 1e-3, 257]
    a, b = (torch.tensor(values, dtype=f64).to(dtype) for values in pairs_of(edges))
    expected = (
        *(a + b, a - b, a * b, a / b, a.abs(), a.fmin(b), a.fmax(b), a.minimum(b), a.maximum(b)),
        *(a < b, a <= b, a > b, a >= b, a == b, a != b),
    )
    assert_identical(applied(float_operations, a, b, 15), torch.stack(expected))


@triton.jit
def multiply_add(a, b):
    return a * a + b, b + (a + 0.0) * a, -b - a * (a + a - a)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("fused", [True, False])
def test_a_product_and_a_sum_round_once_unless_told_otherwise(dtype, fused):
    eps = torch.finfo(dtype).eps
    a, b = (
        torch.full((4,), value, dtype=dtype) for value in (64 + 64 * eps, -4096 * (1 + 2 * eps))
    )
    lost = 4096 * eps * eps * fused
    out = applied(multiply_add, a, b, 3, enable_fp_fusion=fused)
    assert out[:, 0].tolist() == [lost, lost, -lost]


@triton.jit
def convert(x, out, ROUNDING: tl.constexpr = None):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + i, tl.load(x + i).to(out.dtype.element_ty, ROUNDING))


def converted(x, dtype, *rounding):
    return run(convert, x, torch.zeros_like(x, dtype=dtype), *rounding, grid=(len(x) // 1024,))[1]


@pytest.mark.parametrize("dtype", [f16, bf16], ids=str)
def test_every_16_bit_float_and_every_tie_between_two(dtype):
    every = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype)
    assert_identical(converted(every, f32), every.float())
    ties = ((every.double() + every.roll(-1).double()) / 2).float()
    around = [ties.nextafter(torch.tensor(side)) for side in (-math.inf, math.inf)]
    x = torch.cat([every.float(), ties, *around, torch.logspace(-45, 38, 1024)])
    nearest = x.to(dtype)
    assert_identical(converted(x, dtype), nearest)
    inward = torch.where(
        nearest.abs() > x.abs(), nearest.view(torch.int16) - 1, nearest.view(torch.int16)
    )
    assert_identical(converted(x, dtype, "rtz"), inward.view(dtype))


def test_a_double_is_rounded_to_16_bits_once():
    x = torch.full((1024,), 1 + 2**-11 + 2**-40, dtype=f64)
    assert converted(x, f16)[0].item() == 1 + 2**-10


@triton.jit
def convert_to_each(x, o0, o1, o2, o3, o4, o5, o6, o7, o8, o9, o10, o11, o12):
    i = tl.arange(0, 16)
    outs = (o0, o1, o2, o3, o4, o5, o6, o7, o8, o9, o10, o11, o12)
    for k in tl.static_range(13):
        tl.store(outs[k] + i, tl.load(x + i).to(outs[k].dtype.element_ty))


DTYPES = [*(getattr(torch, name) for name in INTEGERS), *FLOATS, torch.bool]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_casts(dtype):
    if dtype.is_floating_point:
        x = torch.linspace(0, 127.9, 16).to(dtype).clamp(max=127)
    else:
        x = ((-7) ** torch.arange(16) * (torch.arange(16) != 3)).to(dtype)
    outs = run(convert_to_each, x, *(torch.zeros(16, dtype=other) for other in DTYPES))[1:]
    assert_identical(outs, [x.to(other) for other in DTYPES])


def test_floats_saturate_to_integers():
    x = torch.tensor([-1.9, 1.9, 3e9, -3e9, math.inf, -math.inf, math.nan, 2.0**31]).repeat(128)
    high, low = 2**31 - 1, -(2**31)
    assert converted(x, torch.int32)[:8].tolist() == [-1, 1, high, low, high, low, 0, high]


@pytest.mark.parametrize(
    "source, target", [(f32, torch.int64), (f64, torch.int32), (f64, torch.int64)]
)
def test_nan_becomes_the_lowest_integer_where_a_type_has_64_bits(source, target):
    x = torch.full((1024,), math.nan, dtype=source)
    assert converted(x, target)[0] == torch.iinfo(target).min


@triton.jit
def far_out(a, b):
    return libdevice.llrint(a) == 2**63 - 1, libdevice.erfinv(b)


def test_libdevice_at_the_ends_of_its_ranges():
    x = torch.tensor([math.inf, 1e30, 1e18, -math.inf, 0, 1, 2, 3], dtype=f64)
    y = torch.tensor([0, 1e-200, 0.3, -0.9, 1 - 1e-12, 1, -1, 1.5], dtype=f64)
    expected = torch.stack([(x > 2**63).double(), y.erfinv()])
    expected[1, 4] = -torch.special.ndtri((1 - y[4]) / 2) / math.sqrt(2)
    torch.testing.assert_close(
        applied(far_out, x, y, 2), expected, rtol=1e-13, atol=0, equal_nan=True
    )


@triton.jit
def math_functions(a, b):
    return (
        tl.exp(a), tl.exp2(a), tl.log(b), tl.log2(b), tl.sin(a), tl.cos(a), tl.erf(a),
        tl.sqrt(b), tl.rsqrt(b), tl.floor(a), tl.ceil(a), tl.sigmoid(a), tl.fma(a, b, a),
        tl.clamp(a, -b, b + 1), a % 0.5,
    )  # fmt: skip


@triton.jit
def libdevice_functions(a, b):
    return (
        libdevice.tanh(a), libdevice.pow(b, a), libdevice.log1p(b), libdevice.expm1(a),
        libdevice.atan2(a, b), libdevice.asinh(a), libdevice.erfc(a), libdevice.lgamma(b),
        libdevice.rsqrt(b), libdevice.rint(a), libdevice.trunc(a), libdevice.llrint(a),
        libdevice.fmod(a, b), libdevice.copysign(b, a), libdevice.normcdf(a),
        libdevice.sinpi(a), libdevice.cospi(a), libdevice.exp10(a), libdevice.div_rn(a, b),
        libdevice.isnan(tl.log(a)), libdevice.isinf(b / tl.floor(b)), libdevice.signbit(a) != 0,
    )  # fmt: skip


@pytest.mark.parametrize("dtype", [f32, f64], ids=str)
def test_math_functions(dtype):
    x, y = torch.randn(LANES, dtype=dtype), torch.rand(LANES, dtype=dtype) + 0.5
    a, b = x.double(), y.double()
    expected = (
        *(a.exp(), a.exp2(), b.log(), b.log2(), a.sin(), a.cos(), a.erf()),
        *(b.sqrt(), b.rsqrt(), a.floor(), a.ceil(), a.sigmoid(), a * b + a),
        *(a.clamp(-b, b + 1), a.fmod(0.5)),
    )
    torch.testing.assert_close(applied(math_functions, x, y, 15), torch.stack(expected).to(dtype))
    expected = (
        *(a.tanh(), b**a, b.log1p(), a.expm1(), a.atan2(b), a.asinh(), a.erfc(), b.lgamma()),
        *(b.rsqrt(), a.round(), a.trunc(), a.round(), a.fmod(b), b.copysign(a)),
        *(torch.special.ndtr(a), (a * math.pi).sin(), (a * math.pi).cos(), 10**a, a / b),
        *(a < 0, b < 1, a < 0),
    )
    out = applied(libdevice_functions, x, y, 22)
    torch.testing.assert_close(out, torch.stack(expected).to(dtype))


@triton.jit
def bit_functions(a, b):
    high = tl.umulhi(a.to(tl.uint32), b.to(tl.uint32))
    return libdevice.popc(a), libdevice.clz(a), libdevice.ffs(a), libdevice.brev(a), high


def test_bit_functions():
    x = torch.tensor([0, 1, 12, -1], dtype=torch.int32)
    expected = [
        [0, 1, 2, 32],
        [32, 31, 28, 0],
        [0, 1, 3, 1],
        [0, -(2**31), 3 << 28, -1],
        [0, 0, 0, -2],
    ]
    assert applied(bit_functions, x, x, 5).tolist() == expected


def test_every_libdevice_function_that_is_listed_compiles():

    with open(declared.__file__) as source:
        text = re.sub(r'core\.dtype\("(?:u?(i)nt|(f)p)(\d+)"\)|\s', r"\1\2\3", source.read())
    lines = []
    for types, symbol, result in re.findall(r'\(([\w,]+)\):\("(\w+)",(\w+)\)', text):
        if listed.expression(symbol):
            operands = ", ".join(f"%{name}" for name in types.split(",") if name)
            call = f'"tt.extern_elementwise"({operands}) <{{symbol = "{symbol}"}}>'
            lines.append(f"%r{len(lines)} = {call} : () -> {result} loc(unknown)")
    assert len(lines) > 180
    arguments = ", ".join(f"%{name}: {name} loc(unknown)" for name in ("i32", "i64", "f32", "f64"))
    header = ['"builtin.module"() ({', '"tt.func"() <{sym_name = "f"}> ({', f"^bb0({arguments}):"]
    footer = ['"tt.return"() : () -> () loc(unknown)', *["}) : () -> () loc(unknown)"] * 2]
    module = ir.Module("\n".join(header + lines + footer))
    assert toolchain.load(translate.translate(module, "f", "f").source)[translate.ENTRY]


@triton.jit
def draw(words, uniform, normal, seed):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(words + i, tl.randint(seed, i))
    tl.store(uniform + i, tl.rand(seed, i))
    tl.store(normal + i, tl.randn(seed, i))


def _philox(seed, counter):
    """The first word of Philox-4x32-10, by Salmon et al. (2011)."""
    words, keys = [counter, 0, 0, 0], [seed % 2**32, seed >> 32]
    for _ in range(10):
        first, second = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        words = [second >> 32 ^ words[1] ^ keys[0], second, first >> 32 ^ words[3] ^ keys[1], first]
        words = [word % 2**32 for word in words]
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    return words[0]


def test_random_numbers():
    seed, count = 2**40 + 12345, 16 * 1024
    outs = torch.zeros(count, dtype=torch.uint32), torch.zeros(count), torch.zeros(count)
    words, uniform, normal = run(draw, *outs, seed, grid=(16,))
    assert words[::97].tolist() == [_philox(seed, i) for i in range(0, count, 97)]
    assert uniform.min() >= 0 and uniform.max() < 1 and abs(uniform.mean() - 0.5) < 0.01
    assert abs(normal.mean()) < 0.03 and abs(normal.std() - 1) < 0.03
