"""A warm op must never run a kernel that was compiled for other arguments."""

import random

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import torch_triton_ffi as tff
from torch_triton_ffi import _native
from torch_triton_ffi.backends.variants import native_kernel
from torch_triton_ffi.kernel import dlpack
from torch_triton_ffi.kernel.arguments import Address, CallForm, encode
from torch_triton_ffi.kernel.parameters import parameter_records

from helpers import assert_identical, check, define, natively, randn, warm_call
from sample_kernels import affine, row_sum, stored
from stand_in import ptx_parameter_sizes

each_back_end = pytest.mark.usefixtures("each_back_end")


@each_back_end
def test_strides():
    op, x = define(row_sum), randn(64, 64)
    for view in (x, x.t(), x[:, ::2], x[::2], x[:1].expand(64, 64), x):
        torch.testing.assert_close(check(op, view), view.sum(1))
        assert_identical(warm_call(tff.add, view, view), view + view)


@each_back_end
def test_dtypes():
    op, half, bfloat, single = define(affine), torch.float16, torch.bfloat16, torch.float32
    for first, second in ((half, half), (bfloat, bfloat), (single, single), (single, half)):
        x, bias = randn(100, dtype=first), randn(100, dtype=second)
        torch.testing.assert_close(check(op, x, 2.0, bias), (x * 2 + bias).to(first))


@pytest.mark.parametrize("compiled", [False, True])
@each_back_end
def test_alignment_needs_a_variant_but_no_trace(compiled):
    op, buffer = define(affine), randn(4097, dtype=torch.float16)
    call = torch.compile(lambda x: op(x), fullgraph=True) if compiled else op
    for _ in range(2):
        assert_identical(call(buffer[:4096]), buffer[:4096] * 2)
    with natively(op):
        assert_identical(call(buffer[1:]), buffer[1:] * 2)


@each_back_end
def test_optional_tensor():
    op, x, bias = define(affine), randn(50), randn(50)
    for given in (bias, None, bias):
        assert_identical(check(op, x, 1.0, given), x if given is None else x + bias)


@each_back_end
def test_integer_classes():
    @define
    def echo(x: Tensor, value: int) -> Tensor:
        return stored(x, value)

    for value in (1, 16, 17, 2**31, 1, 0, -16, -(2**31), -(2**31) - 1, 2**31 - 1, 2**63 - 1):
        assert check(echo, randn(1), value).item() == value
    assert tff.stats(echo).traces == 2


@each_back_end
def test_block_size_and_warps_from_sizes_need_no_trace():
    @triton.jit
    def report(out, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        tl.store(out, BLOCK * 10 + EVEN)

    @define
    def sizes(x: Tensor) -> Tensor:
        out, n = x.new_empty(1), x.numel()
        report[(1,)](out, triton.next_power_of_2(n), n % 2 == 0, num_warps=1 + n // 100)
        return out

    assert sizes(randn(3)).item() == 40
    with natively(sizes):
        assert [sizes(randn(n)).item() for n in (4, 5, 130, 3)] == [41, 80, 2561, 40]
    assert tff.stats(sizes).compiles == 4


@triton.jit(do_not_specialize=["d"], do_not_specialize_on_alignment=["e"])
def every_rule(
    a, b, c, d, e, narrow: tl.int16, wide: tl.int64, double: tl.float64, K: tl.constexpr
):
    pass


def _generated_arguments(rng):
    def anything():
        integers = [0, 1, 2, 15, 16, 32, -16, -1, 2**31 - 1, 2**31, -(2**31), -(2**31) - 16, 2**40]
        dtype = rng.choice([torch.float32, torch.float16, torch.int8, torch.bool])
        pointer = Address(dtype, rng.choice([0, 4096, 4100, 4104]))
        return rng.choice([rng.choice(integers), pointer, rng.random(), rng.random() < 0.5, None])

    small = [rng.choice([0, 1, 7, 48]) for _ in range(2)]
    return [
        *(anything() for _ in range(5)),
        *small,
        rng.random(),
        rng.choice([2, 3, 0.5, "s", tl.int8]),
    ]


def _bind(backend, values):
    binder = create_function_from_signature(every_rule.signature, every_rule.params, backend)
    return binder(*values)


def test_variant_choice_is_that_of_tritons_binder():
    rng, backend = random.Random(0), make_backend(GPUTarget("cuda", 90, 32))
    handle, device = (
        native_kernel(every_rule, CallForm(9, ()), torch.device("cuda")).handle,
        dlpack.to_device(torch.device("cuda", 0)),
    )
    ours_of, theirs_of, shared = {}, {}, 0
    values = _generated_arguments(rng)
    for _ in range(4000):
        # One argument changes at a time, so that neighbours often share a variant.
        position = rng.randrange(len(values))
        values[position] = _generated_arguments(rng)[position]
        theirs = repr(_bind(backend, values)[1])
        ours = tuple(_native.kernel.variant_key(handle, device, [*map(encode, values)]))
        shared += ours in theirs_of
        assert theirs_of.setdefault(ours, theirs) == theirs, values
        assert ours_of.setdefault(theirs, ours) == ours, values
    assert shared > 500 and len(theirs_of) > 500


@pytest.mark.parametrize("architecture", [80, 90])
def test_parameter_layout_is_that_of_the_ptx(architecture):
    sizes = {"u1": 1, "i16": 2, "i32": 4, "i64": 8, "fp32": 4, "fp64": 8}
    rng, target = random.Random(architecture), GPUTarget("cuda", architecture, 32)
    backend = make_backend(target)
    for _ in range(12):
        bound, specialization, options = _bind(backend, _generated_arguments(rng))
        options, *source = every_rule._pack_args(backend, {}, bound, specialization, options)
        compiled = triton.compile(ASTSource(every_rule, *source), target, options.__dict__)
        types = [parameter["type"] for parameter in parameter_records(compiled.src.signature)]
        ours = [8 if name.startswith("*") else sizes[name] for name in types]
        assert [*ours, 8, 8] == ptx_parameter_sizes(compiled)


@each_back_end
def test_annotated_scalars_arrive_whole():
    @triton.jit
    def widths(out, a: tl.int16, b: tl.uint8, c: tl.int64, d: tl.float64, e: tl.float32, flag):
        tl.store(out, a)
        tl.store(out + 1, b)
        tl.store(out + 2, c)
        tl.store(out + 3, d)
        tl.store(out + 4, e)
        tl.store(out + 5, flag)

    @define
    def annotated(x: Tensor, n: int, f: float, flag: bool) -> Tensor:
        out = x.new_empty(6, dtype=torch.float64)
        widths[(1,)](out, -n, n * 2, n, f, n, flag)
        return out

    for n, f, flag in ((1, 0.1, True), (100, 1e300, True), (16, -0.3, False)):
        assert check(annotated, randn(1), n, f, flag).tolist() == [-n, n * 2, n, f, n, flag]


@each_back_end
def test_dtype_string_and_function_constexprs():
    @triton.jit
    def negate(value):
        return -value

    @triton.jit
    def apply(x, out, function: tl.constexpr, MODE: tl.constexpr, DTYPE: tl.constexpr = tl.int32):
        value = tl.load(x).to(DTYPE)
        tl.store(out, function(value) if MODE == "on" else value)

    @define
    def constants(x: Tensor, mode: str) -> Tensor:
        out = torch.empty_like(x)
        apply[(1,)](x, out, negate, MODE=mode)
        return out

    x = randn(1).fill_(2.5)
    assert [check(constants, x, mode).item() for mode in ("on", "no", "on")] == [-2, 2, -2]


def test_parameters_named_like_launch_options_stay_parameters(driver):
    @triton.jit
    def report(grid, num_warps: tl.constexpr, num_stages: tl.constexpr = 7):
        tl.store(grid, num_warps)

    @define
    def op(x: Tensor) -> Tensor:
        out = x.new_empty(1)
        report[(1,)](out, x.numel())
        return out

    op(randn(2))
    with natively(op):
        assert op(randn(16)).item() == 16
    options = [kernel.metadata for kernel in report.device_caches[0][0].values()]
    assert [(used.num_warps, used.num_stages) for used in options] == [(4, 3)] * 2
