"""What libraries' host functions do besides allocating and launching, each in a plan."""

import math

import pytest
import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from torch.profiler import record_function

import torch_triton_ffi as tff

from helpers import (
    DEVICE,
    assert_identical,
    check,
    falls_back,
    natively,
    randn,
    undecorated,
    warm_call,
)
from sample_kernels import affine, affine_kernel, launch_affine, stored

NUMBER_FUNCTIONS = {
    **{
        name: lambda n, name=name: getattr(math, name)(n / 7)
        for name in ("sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tanh")
    },
    "tan": lambda n: math.tan(n),
    "log with a base": lambda n: math.log(n, 3) + math.log(5, n),
    "pow and fabs": lambda n: math.fabs(math.pow(-1.5, n)),
    "a power of two": lambda n: 2 ** math.ceil(math.log2(n)),
    "round": lambda n: round(n / 2) + round(-n / 4) + round(n),
    "int and float": lambda n: int(-n / 3) + float(n),
    "gcd and bit_length": lambda n: math.gcd(n, -12) + (-n).bit_length(),
    "adam": lambda n: math.sqrt(1 - 0.999**n) / (1 - 0.9**n),
}


@pytest.mark.parametrize("name", NUMBER_FUNCTIONS)
def test_one_plan_computes_math_on_a_size(name):
    compute = NUMBER_FUNCTIONS[name]
    fn = tff.launcher(lambda x: (compute(len(x)), compute(x.shape.numel())), strict=True)
    fn(randn(2))
    with natively(fn):
        for count in range(3, 40):
            assert repr(fn(randn(count))) == repr((compute(count),) * 2)


def test_math_raises_as_in_python():
    def fn(x, value):
        try:
            return math.sqrt(value)
        except ValueError:
            return -1.0

    launcher, x = tff.launcher(fn), randn(1)
    assert [launcher(x, value) for value in (4.0, 9.0, -1.0, 16.0, math.inf)] == [
        2,
        3,
        -1,
        4,
        math.inf,
    ]
    with natively(launcher):
        assert launcher(x, 25.0) == 5


def test_an_adam_step_is_native_by_its_third_step():
    def adam(parameters, moments, step):
        for parameter, moment in zip(parameters, moments, strict=True):
            launch_affine(moment, parameter, -1e-2 * math.sqrt(1 - 0.999**step), parameter)

    launcher, moments = tff.launcher(adam, strict=True), [randn(n) for n in range(2, 40)]
    ours, theirs = ([moment.clone() for moment in moments] for _ in range(2))
    for step in range(1, 8):
        launcher(ours, moments, step)
        undecorated(adam, theirs, moments, step)
    assert_identical(ours, theirs)
    assert tff.stats(launcher).native_calls == 5


@pytest.mark.parametrize("graphs", [None, True])
def test_random_numbers_are_those_that_eager_mode_draws(graphs):
    def fn(x):
        noise = torch.rand_like(x) + torch.randn(x.shape, device=x.device)
        return affine(F.dropout(x, 0.3), 2.0, noise.normal_()), torch.randperm(5, device=x.device)

    launcher, x = tff.launcher(fn, strict=True, graphs=graphs), randn(64)
    launcher(x)
    torch.manual_seed(3)
    expected = [undecorated(fn, x) for _ in range(12)], torch.rand(3, device=DEVICE)
    torch.manual_seed(3)
    with natively(launcher):
        assert_identical(([launcher(x) for _ in range(12)], torch.rand(3, device=DEVICE)), expected)


def test_attention_and_calls_that_return_numbers():
    def fn(q):
        flat = q.flatten(1)
        normed = torch.ops.aten._batch_norm_impl_index(flat, *[None] * 4, True, 0.1, 1e-5, False)
        return F.scaled_dot_product_attention(q, q, q, is_causal=True), normed[0], normed[4]

    launcher = tff.launcher(fn, strict=True)
    for length in (4, 9):
        check(launcher, randn(2, 3, length, 8))


def test_the_alignment_of_arguments_and_of_new_tensors():
    def fn(x):
        copy = x.clone()
        pointers = x.data_ptr(), copy.data_ptr(), copy[1:].data_ptr(), copy.data_ptr() + 8
        return [pointer % 16 == 0 for pointer in pointers], copy[2:].data_ptr() & 15

    launcher, memory = tff.launcher(fn, strict=True), randn(16)
    launcher(memory[:8])
    with natively(launcher):
        for start in range(6):
            assert launcher(memory[start:][:8]) == ([start % 4 == 0, True, False, False], 8)


def test_whether_two_tensors_are_the_same_memory():
    def fn(x, out):
        packed = x.contiguous()
        is_in_place = x.data_ptr() == out.data_ptr()
        return x * (2 if is_in_place else 3), packed.data_ptr() != x.data_ptr()

    launcher, x = tff.launcher(fn, strict=True), randn(4, 4)
    for args in ((x, x.view(4, 4)), (x, randn(4, 4)), (x.t(), x), (x.t(), randn(4, 4))):
        check(launcher, *args)


def test_an_address_as_a_kernels_argument():
    def fn(x):
        copy = x.clone()
        return stored(x, x.data_ptr() + 4), stored(x, copy[1:].data_ptr()), copy

    launcher = tff.launcher(fn, strict=True)
    launcher(randn(8))
    with natively(launcher):
        for x in [randn(8) for _ in range(3)]:
            first, second, copy = launcher(x)
            assert (first.item(), second.item()) == (x.data_ptr() + 4, copy.data_ptr() + 4)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: f"{x.data_ptr()}",
        lambda x: x.clone().data_ptr() % 1000 * 0,
        lambda x: [0][(x + 1).data_ptr() < 0],
    ],
)
def test_the_exact_value_of_an_address_keeps_a_call_in_python(use):
    launcher = tff.launcher(use)
    with falls_back(launcher, "exact value of a tensor's data_ptr"):
        for x in (randn(4), randn(4)):
            assert launcher(x) == use(x)


def test_is_inference():
    launcher = tff.launcher(lambda x: (x[1:].is_inference(), (x + 1).is_inference()), strict=True)
    with torch.inference_mode():
        made_inside = randn(4)
    for x in (randn(4), made_inside):
        for mode in (False, True):
            with torch.inference_mode(mode):
                assert check(launcher, x) == (x is made_inside, mode)


def test_a_profiler_sees_the_ranges():
    def fn(x):
        with record_function("outer"):
            y = affine(x)
            with record_function("inner"):
                return y.sin()

    launcher, x = tff.launcher(fn, strict=True), randn(8)
    check(launcher, x)
    with torch.profiler.profile() as profile, natively(launcher):
        launcher(x)
    (sine,) = (event for event in profile.events() if event.name == "aten::sin")
    assert (sine.cpu_parent.name, sine.cpu_parent.cpu_parent.name) == ("inner", "outer")


@torch.library.custom_op("test_host_code::accumulate", mutates_args=("total",))
def accumulate(x: Tensor, total: Tensor, factor: float = 2.0) -> None:
    launch_affine(x, total, factor, total)


@torch.library.triton_op("test_host_code::doubled", mutates_args=())
def doubled(x: Tensor) -> Tensor:
    out, count = torch.empty_like(x), x.numel()
    launch = torch.library.wrap_triton(affine_kernel)[(triton.cdiv(count, 64),)]
    launch(x, None, out, 2.0, count, BLOCK=64)
    return out


def test_the_bodies_of_torchs_custom_ops_are_inlined():
    def fn(x, total):
        accumulate(doubled(x), total, 3)
        return total.clone()

    launcher = tff.launcher(fn, strict=True)
    launcher(randn(8), randn(8))
    x, total = torch.ones(100, device=DEVICE), torch.ones(100, device=DEVICE)
    with natively(launcher):
        assert launcher(x, total).tolist() == [7] * 100
    assert total._version == 1
    assert "test_host_code" not in tff.explain(launcher, x, total).partition("steps:")[2]


def test_a_kernel_that_is_registered_later_replaces_an_inlined_body():
    @torch.library.custom_op("test_host_code::replaced", mutates_args=())
    def replaced(x: Tensor) -> Tensor:
        return affine(x)

    replaced.register_fake(torch.empty_like)
    launcher, x = tff.launcher(lambda x: replaced(x), strict=True), randn(8)
    assert_identical(check(launcher, x), x * 2)
    replaced.register_kernel(DEVICE, lambda x: x * 5)
    assert_identical(check(launcher, x), x * 5)


@pytest.mark.parametrize("make", [torch.tensor, torch.as_tensor, torch.asarray])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_a_tensor_of_a_changing_number_has_all_its_bits(make, dtype):
    run = tff.launcher(lambda x, n: make([n, len(x)], dtype=dtype, device="cpu"))
    one = tff.launcher(lambda x, n: make(n, dtype=dtype, device="cpu"))
    for number in (5, 2**40 + 3):
        assert warm_call(run, torch.ones(4), number).tolist() == [number, 4]
        assert warm_call(one, torch.ones(4), number).item() == number


def test_tensors_that_are_made_on_the_cpu_and_then_moved():
    def host(x):
        return x * torch.tensor([1.0, 2.0]).to(x.device) + torch.arange(len(x))[:, None].to(
            x.device
        )

    run = tff.launcher(host)
    for rows in (3, 5):
        check(run, randn(rows, 2))
    assert tff.stats(run).traces == 1
