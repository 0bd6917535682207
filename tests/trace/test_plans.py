"""What plans can hold: allocations, views, ATen calls, launches and results."""

import math
import random

import pytest
import torch
import triton
import triton.language as tl
from expecttest import assert_expected_inline
from torch import Tensor

import torch_triton_ffi as tff

from helpers import DEVICE, assert_identical, check, define, natively, randn, undecorated, warm_call
from sample_kernels import affine, affine_kernel, launch_affine, row_sum, stored


def test_a_plan_reads_like_its_function():
    @define
    def halves(x: Tensor) -> Tensor:
        half = x.shape[0] // 2
        doubled = launch_affine(x[half:], x.new_empty(half), 2.0)
        return doubled.cumsum(0).unsqueeze(0)

    heading, text = tff.explain(halves, randn(8)).split("\n", 1)
    assert heading.endswith("runs natively, for every size that its guards admit")
    assert "x.stride(0) == 1" in text
    assert_expected_inline(
        text[text.index("steps:") : text.index("\nkernels:")],
        """\
steps:
  t0 = empty([x.size(0) // 2], strides=[1], float32)
  affine_kernel[(x.size(0) // 2 + 1023) // 1024, 1, 1](x=x + (4 * (x.size(0) // 2)) bytes, bias=None, out=t0, factor=2.0, count=x.size(0) // 2, BLOCK=1024)
  t1 = aten.cumsum.default(t0, 0)
  del t0
  t2 = view(t1, [1, x.size(0) // 2], strides=[x.size(0) // 2, 1], float32)
  del t1
  return t2""",  # noqa: E501
    )


BODIES = {
    "zeros and full": lambda x: torch.zeros_like(x) + x.new_full(x.shape[1:], x.shape[0]),
    "numbers as tensors": lambda x: (x.half() + 2) * 0.5 / x.shape[1] + (x > 0) * True,
    "casts": lambda x: affine(x.to(torch.float64).sum(1, dtype=torch.float32).half()),
    "cat and split": lambda x: torch.cat(affine(x).split(2, dim=1)[::-1], 1),
    "several results": lambda x: sum(torch.max(affine(x), 1)),
    "reshape that may copy": lambda x: affine(x.t().reshape(-1)[1::2]).view(1, -1),
    "assignment": lambda x: _assign(affine(x)),
    "indexing": lambda x: x[:, torch.arange(x.shape[1] - 1, 0, -1, device=x.device)],
    "linear": lambda x: torch.nn.functional.linear(x, affine(x), x[:, 0]),
    "strings": lambda x: torch.nn.functional.gelu(x, approximate="tanh").div(
        2, rounding_mode="floor"
    ),
    "padding": lambda x: torch.nn.functional.pad(x, (0, -x.shape[1] % 8), value=1.5),
    "reinterpreted": lambda x: affine(x).view(torch.int32)[1:],
    "as_strided": lambda x: affine(affine(x).as_strided((2, 2), (1, 2), 1)),
    "memory format": lambda x: (
        x[None, None].repeat(2, 3, 1, 1).to(memory_format=torch.channels_last)
    ),
    "out=": lambda x: torch.mul(x, x, out=x.new_empty(x.shape)),
    "literal": lambda x: x * torch.tensor(3.0, device=x.device),
    "built-in op": lambda x: tff.softmax(tff.add(x, x[0])),
    "several launches": lambda x: row_sum(affine(affine(x).t(), 3.0)),
}


def _assign(y):
    y[0] = 1.5
    y[1:, 1] = y[1:, 0]
    return y.mul_(2).clamp_(min=-1)


@pytest.mark.parametrize("name", BODIES)
def test_torch_calls(name):
    @define
    def body(x: Tensor) -> Tensor:
        return BODIES[name](x)

    for x in (randn(4, 6), randn(7, 5), randn(5, 9).t(), randn(9, 20)[1:, 3::2]):
        expected = check(body, x)
        assert warm_call(body, x).stride() == expected.stride()
        assert "for every size" in tff.explain(body, x)


def _random_view(rng, x):
    for _ in range(rng.randrange(3)):
        dim = rng.randrange(x.dim())
        x = rng.choice(
            [
                x.transpose(0, dim),
                x.narrow(dim, min(1, x.shape[dim]), max(x.shape[dim] - 1, 0)),
                x.transpose(0, dim)[::2].transpose(0, dim),
                x.narrow(dim, 0, min(1, x.shape[dim])).expand(x.shape),
            ]
        )
    return x


STEPS = [
    *("x.contiguous()", "x.transpose(0, -1)", "x[1:]", "x[..., ::2]", "x[-2:]", "x.clone()"),
    *("x.flatten()", "x.unsqueeze(1)", "x.squeeze(0)[None]", "affine(x)", "x + x", "x[:3]"),
    *(
        "x.sum(-1, keepdim=True)",
        "torch.empty_like(x).copy_(x)",
        "x.reshape(x.shape[0], 1, math.prod(x.shape[1:]))",
    ),
]


@pytest.mark.parametrize("seed", range(12))
def test_generated_functions_on_generated_layouts(seed):
    rng = random.Random(seed)
    steps = rng.choices(STEPS, k=4)

    @define
    def generated(x: Tensor) -> Tensor:
        for step in steps:
            x = eval(step, {"x": x, "math": math, "torch": torch, "affine": affine})
        return affine(x)

    kinds = [(rng.random(), [rng.choice([0, 1, 3, 3, 3]) for _ in range(3)]) for _ in range(6)]
    for _ in range(30):
        view_seed, sizes = rng.choice(kinds)
        base = randn(*(size if size < 2 else rng.randint(2, 7) for size in sizes))
        x = _random_view(random.Random(view_seed), base)
        assert_identical(generated(x), undecorated(generated, x))
    assert tff.stats(generated).native_calls >= 5, steps


def test_strides_of_size_1_dimensions_reach_kernels_unchanged():
    @define
    def strides(x: Tensor) -> Tensor:
        likes = (torch.empty_like(x), x.clone(), torch.zeros_like(x), x + 1)
        return torch.cat([stored(x, stride) for like in likes for stride in like.stride()])

    for x in (randn(4, 9)[:1], randn(3, 1, 8)[:, :, ::2], randn(5, 3, 4)[:, :1].permute(2, 1, 0)):
        check(strides, x)


def test_a_result_with_other_strides_than_predicted_is_conformed():
    @torch.library.custom_op("test::transposes_when_tall", mutates_args=())
    def inner(x: Tensor) -> Tensor:
        return x.t().contiguous().t() if x.shape[0] > 4 else x.clone()

    inner.register_fake(lambda x: x.new_empty(x.shape))

    @define
    def sums(x: Tensor) -> Tensor:
        return row_sum(inner(x))

    check(sums, randn(3, 6))
    x = randn(5, 6)
    with natively(sums):
        torch.testing.assert_close(sums(x), x.sum(1))


def test_lists_keywords_and_several_results():
    @define
    def mixed(
        xs: list[Tensor], sizes: list[int], *, scale: float = 1.0, dtype: torch.dtype | None = None
    ) -> tuple[list[Tensor], Tensor, int, float, bool]:
        scaled = [affine(x, scale).to(dtype or x.dtype) for x in xs]
        return scaled, xs[0].new_ones(sizes), len(xs), xs[0].numel(), sizes[0] > 2

    a, b = randn(3), randn(4, 2)
    for call in (
        lambda f: f([a, b], [2, 3]),
        lambda f: f([b], (3,), scale=3),
        lambda f: f(sizes=[4, 5], xs=[b, a], dtype=torch.float16),
        lambda f: f([b, a], [4, 5], dtype=torch.float64, scale=0.5),
    ):
        expected = call(mixed)
        with natively(mixed):
            actual = call(mixed)
        assert_identical(actual, expected)
        assert_identical(actual[:2], undecorated(call, mixed.__wrapped__)[:2])
        assert [type(value) for value in actual] == [list, Tensor, int, float, bool]


def test_an_op_with_no_tensor_argument():
    @define
    def filled(value: int, device: torch.device) -> Tensor:
        return stored(torch.empty(0, device=device), value)

    assert [check(filled, value, torch.device(DEVICE)).item() for value in (3, 4, 5)] == [3, 4, 5]


def test_callable_grids_heuristics_and_wrap_triton():
    sized = triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["count"])})(
        affine_kernel
    )

    @define
    def twice(x: Tensor) -> Tensor:
        middle, out, n = torch.empty_like(x), torch.empty_like(x), x.numel()
        grid = lambda meta: (triton.cdiv(meta["count"], meta["BLOCK"]),)  # noqa: E731
        torch.library.wrap_triton(affine_kernel)[grid](x, None, middle, 2.0, n, BLOCK=64)
        sized[grid](middle, None, out, 4.0, count=n)
        return out

    for n in (100, 300):
        x = randn(n)
        assert_identical(check(twice, x), x * 8)
    assert tff.stats(twice).traces == 1


def test_a_variant_compiled_in_mid_plan_repeats_no_write():
    @triton.jit
    def bump(counter, AMOUNT: tl.constexpr):
        tl.static_assert(AMOUNT != 13, "unlucky")
        tl.store(counter, tl.load(counter) + AMOUNT)

    @define(mutates_args=["counter"])
    def count(counter: Tensor, x: Tensor) -> None:
        bump[(1,)](counter, 100)
        bump[(1,)](counter, x.numel())

    counter = randn(1).zero_()
    count(counter, randn(2))
    with natively(count):
        count(counter, randn(3))
    assert counter.item() == 205
    for _ in ("warm", "cold"):
        with pytest.raises(triton.compiler.errors.CompileTimeAssertionFailure, match="unlucky"):
            count(counter, randn(13))
        tff.reset()
    warm_call(count, counter.zero_(), randn(4))
    assert counter.item() == 208
