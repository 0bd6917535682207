"""A plan serves a call only if the Python function would have done the same."""

import math
import operator
import struct

import pytest
import torch
import triton
from torch import Tensor

import torch_triton_ffi as tff

from helpers import (
    DEVICE,
    assert_identical,
    check,
    define,
    falls_back,
    natively,
    randn,
    undecorated,
    warm_call,
)
from sample_kernels import affine, launch_affine, stored


def test_branches_on_sizes_and_strides():
    @define
    def branchy(x: Tensor) -> Tensor:
        kind = (x.shape[0] > 4) + 2 * (1 if x.shape[0] == x.shape[1] else 0)
        return stored(x, kind + (10 if x.is_contiguous() else 0) + (100 if x.numel() == 0 else 0))

    for shape in ((3, 3), (3, 4), (5, 5), (6, 5), (1, 1), (0, 3), (4, 4), (3, 0), (1, 7)):
        check(branchy, randn(*shape))
        check(branchy, randn(*shape).t())


def test_equal_sizes_are_not_assumed_to_stay_equal():
    @define
    def area(x: Tensor, y: Tensor) -> int:
        return x.shape[0] * 10_000 + x.shape[1] * 100 + y.shape[0]

    assert area(randn(8, 8), randn(8)) == 80808
    with natively(area):
        assert area(randn(3, 5), randn(7)) == 30507


def test_storage_offsets():
    @define
    def shifted(x: Tensor) -> tuple[Tensor, int]:
        return launch_affine(x[2:], x.new_empty(x.numel() - 2)), x.storage_offset()

    buffer = randn(40)
    for start in (0, 1, 5):
        assert_identical(
            check(shifted, buffer[start : start + 20]), (buffer[start + 2 : start + 20], start)
        )
    assert tff.stats(shifted).traces == 1


def test_identical_arguments():
    @define
    def total(x: Tensor, y: Tensor) -> Tensor:
        return launch_affine(x, torch.empty_like(x), 3.0 if x is y else 1.0, y)

    x, y = randn(30), randn(30)
    torch.testing.assert_close(check(total, x, x), x * 4)
    assert_identical(check(total, x, y), x + y)
    assert_identical(check(total, x, x.view(30)), x + x)


def test_asserts_and_raises_fire_on_a_warm_op():
    @define
    def picky(x: Tensor, limit: int) -> Tensor:
        assert x.shape[0] % 4 == 0, "a multiple of four"
        if x.shape[0] > limit:
            raise ValueError(f"{x.shape[0]} is over {limit}")
        return affine(x)

    for limit in (50, 60):
        check(picky, randn(8), limit)
    with pytest.raises(AssertionError, match="a multiple of four"):
        picky(randn(9), 60)
    with pytest.raises(ValueError, match="64 is over 60"):
        picky(randn(64), 60)
    with natively(picky):
        picky(randn(64), 70)


@pytest.mark.parametrize("divide", [operator.floordiv, operator.mod, operator.truediv])
def test_dividing_by_zero_raises_even_if_the_quotient_is_unused(divide):
    @define
    def divides(x: Tensor) -> Tensor:
        divide(x.shape[1], x.shape[0])
        divide(x.shape[1] - 3, x.shape[1] - 3)
        return affine(x)

    check(divides, randn(4, 8))
    for shape in ((0, 8), (4, 3)):
        with pytest.raises(ZeroDivisionError):
            divides(randn(*shape))
    with natively(divides):
        divides(randn(5, 9))


def test_empty_tensors():
    op = define(affine)
    for shape in ((2, 8), (0, 8), (4, 0), (0,)):
        assert check(op, randn(*shape)).shape == shape


def test_overflow_is_left_to_python():
    @define
    def cube(x: Tensor, n: int) -> int:
        return n * n * n % 1009

    x = randn(1)
    for n in (2, 3, 1000):
        check(cube, x, n)
    assert cube(x, 2**40) == 2**120 % 1009


def test_a_slice_whose_step_may_overflow_is_left_to_python():
    launcher = tff.launcher(lambda x, step: x[:, ::step].shape[0])
    with falls_back(launcher, "slices with a step"):
        assert [launcher(randn(3, 4), 2**40) for _ in range(2)] == [3, 3]
    assert check(launcher, randn(3, 4), 2) == 3


def test_float_arithmetic_keeps_its_written_order():
    @define
    def cancels(x: Tensor, f: float) -> float:
        return (f + 1e30) - 1e30 + f * 0.1 * 10.0 + x.numel() ** -0.5 / 3

    for f in (1.5, 2.5):
        cancels(randn(5), f)
    with natively(cancels):
        for f, n in ((0.7, 9), (1e31, 77), (-3.3, 2), (0.0, 3), (math.inf, 3)):
            assert cancels(randn(n), f) == undecorated(cancels, randn(n), f)


def test_signed_zero_and_nan_take_their_own_branches():
    @define
    def classify(x: Tensor, f: float) -> tuple[float, int]:
        return f * 2, 1 if f > 0 else 2 if f <= 0 else 3

    for f in (0.0, -0.0, 1.0, math.nan, -1.0, 2.0, -0.0, math.nan):
        (ours, branch), (theirs, expected) = (
            g(randn(1), f) for g in (classify, classify.__wrapped__)
        )
        assert (struct.pack("d", ours), branch) == (struct.pack("d", theirs), expected)


def _is_large(n):
    return isinstance(n, int) and n > 100


@pytest.mark.parametrize(
    "compute",
    [
        lambda n: 1 if _is_large(n) else 2,
        lambda n: len(f"{n}") + len(str(n)) + len(f"{n:x}"),
        lambda n: round(n, -1) + round(n / 4),
        lambda n: int(math.log2(n)) + n.bit_length() + int(math.sqrt(n)),
        lambda n: math.ceil(n / 7) + math.floor(-n * 0.3) + int(n // 2.5),
        lambda n: {12: 5}.get(n, 6) + sum(range(n)) + divmod(n, 5)[1],
        lambda n: (n << 2) + (n >> 1) + (n & 6) + (n | 9) + abs(20 - n) + 2 ** (n % 5),
        lambda n: triton.next_power_of_2(n - 13) + triton.cdiv(-n, 5),
        lambda n: -(n // 2 // -8) * 1000 - triton.cdiv(n, 4) // -2 + n // 3 % -4,
    ],
)
def test_python_builtins_see_a_size_as_an_int(compute):
    @define
    def computes(x: Tensor) -> int:
        return compute(x.shape[0])

    for n in (12, 13, 33, 99, 256, 1000):
        assert check(computes, randn(n)) == compute(n)


def test_default_dtype():
    @define
    def widen(x: Tensor) -> Tensor:
        return launch_affine(x, torch.empty(x.shape, device=x.device))

    x = randn(5)
    assert check(widen, x).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert check(widen, x).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_default_device():
    @define
    def placed(x: Tensor) -> Tensor:
        return torch.zeros(3)

    x, op = randn(5), define(affine)
    assert warm_call(placed, x).device.type == "cpu"
    with falls_back(placed, "default device"):
        for device in ("cpu", "meta", DEVICE):
            with torch.device(device):
                assert placed(x).device.type == device
    assert placed(x).device.type == "cpu"
    with torch.device("meta"):
        check(op, x)


def test_autocast():
    @define
    def project(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with torch.autocast(DEVICE, enabled=False):
            exact = x @ w
        # `matrix_power` has no autocast rule, but what it decomposes into has.
        return affine(x @ w), exact, torch.linalg.matrix_power(w, 2)

    x, w = randn(4, 8), randn(8, 8)
    assert check(project, x, w)[0].dtype == torch.float32
    for dtype in (torch.float16, torch.bfloat16):
        with torch.autocast(DEVICE, dtype):
            assert [t.dtype for t in check(project, x, w)] == [dtype, torch.float32, dtype]
    assert check(project, x, w)[0].dtype == torch.float32


def test_grad_mode_inference_mode_and_requires_grad():
    @define
    def modes(x: Tensor) -> Tensor:
        flags = (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), x.requires_grad)
        return stored(x, sum(2**bit * flag for bit, flag in enumerate(flags)))

    x, leaf = randn(2), randn(2, requires_grad=True)
    assert check(modes, x).item() == 1
    with torch.no_grad():
        assert [check(modes, x).item(), check(modes, leaf).item()] == [0, 4]
    with torch.inference_mode():
        assert check(modes, x).item() == 2
        assert modes(x).is_inference()


def test_deterministic_mode_fills_empty():
    @define
    def blank(x: Tensor) -> tuple[Tensor, bool]:
        return torch.empty_like(x), torch.are_deterministic_algorithms_enabled()

    x = randn(7)
    assert [blank(x)[1], blank(x)[1]] == [False, False]
    torch.use_deterministic_algorithms(True)
    try:
        filled, flag = check(blank, x)
        assert flag and filled.isnan().all()
    finally:
        torch.use_deterministic_algorithms(False)


def test_tf32_flag():
    @define
    def precision(x: Tensor) -> bool:
        return torch.backends.cuda.matmul.fp32_precision == "tf32"

    original = torch.backends.cuda.matmul.fp32_precision
    try:
        for setting in ("ieee", "tf32", "ieee"):
            torch.backends.cuda.matmul.fp32_precision = setting
            assert check(precision, randn(1)) == (setting == "tf32")
    finally:
        torch.backends.cuda.matmul.fp32_precision = original


def test_negated_views_are_resolved():
    op, x = define(affine), randn(6)
    check(op, x)
    assert_identical(op(x._neg_view()), x * -2)


@pytest.mark.gpu
def test_mixed_devices_name_both_arguments():
    op, x = define(affine), randn(6)
    check(op, x, 1.0, x + 1)
    with pytest.raises(
        RuntimeError, match="argument 'bias' on cpu while argument 'x' is on cuda:0"
    ):
        op(x, 1.0, x.cpu())
    check(op, x, 1.0, x + 1)


@pytest.mark.parametrize(
    "compute",
    [
        lambda x, f: f * 2 if f else 1.0,
        lambda x, f: sum(divmod(x.shape[0], 3)) + sum(divmod(100, x.shape[0])),
        lambda x, f: 1 if (x.shape[0] > 4) == (x.shape[1] > 4) else 2,
        lambda x, f: x.nbytes,
        lambda x, f: x.shape[0] if x.shape[1] in {8, 16} else 0,
        lambda x, f: {16: 1, 32: 2}[triton.next_power_of_2(x.shape[0])],
    ],
)
def test_common_idioms_need_no_trace_for_each_value(compute):
    @define
    def computes(x: Tensor, f: float) -> float:
        return compute(x, f) + 0.0

    for rows in range(9, 17):
        check(computes, randn(rows, 8), rows / 4)
    assert tff.stats(computes).traces <= 2


def test_identity_and_type_tests_that_the_first_call_cannot_tell_apart():
    @define
    def identity(x: Tensor) -> int:
        return 1 if (x.numel() % 2 == 0) is True else 0

    @define
    def types(x: Tensor) -> int:
        return 1 if type(x.numel()) in (int, str) and x.numel() % 2 == 0 else 0

    for op in (identity, types):
        assert [check(op, randn(n)) for n in (3, 4, 5, 6)] == [0, 1, 0, 1]
    assert tff.stats(identity).traces == tff.stats(types).traces == 2


def test_a_plan_traced_with_a_default_left_out_serves_only_that_value():
    op, x = define(affine), randn(8)
    for factor in (3.0, 4.0):  # from here on it is symbolic
        op(x, factor)
    op(x.double())
    assert_identical(check(op, x.double(), 8.0), (x * 8).double())
