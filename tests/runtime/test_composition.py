"""Ops that call other ops."""

import pytest
import torch
from torch import Tensor

import torch_triton_ffi as tff

from functions import Norm, norm_reference
from helpers import (
    DEVICE,
    assert_identical,
    check,
    check_gradients,
    define,
    leaf,
    natively,
    packet,
    randn,
)
from sample_kernels import affine, launch_affine, row_sum


def is_inlined(outer, inner, *args):
    """Whether a native call of `outer` never enters `inner`."""
    before = dict(tff.stats(inner))
    with natively(outer):
        outer(*args)
    return dict(tff.stats(inner)) == before


def test_a_block_of_ops_is_one_plan_for_every_size(each_back_end):
    norm, scale = define(Norm), define(affine)

    @define
    def block(x: Tensor, gain: Tensor, weight: Tensor, factor: float) -> Tensor:
        hidden = torch.nn.functional.linear(norm(x, gain), weight)
        return torch.ops.tff.softmax(tff.add(packet(scale).default(hidden, factor=factor), hidden))

    def arguments(rows, width, factor):
        return randn(2, rows, width), randn(width), randn(7, width), factor

    for case in ((3, 8, 2.5), (4, 9, 0.5)):
        check(block, *arguments(*case))
    x, gain, weight, factor = args = arguments(11, 30, -3.0)
    assert all(is_inlined(block, inner, *args) for inner in (norm, scale, tff.add, tff.softmax))
    expected = (norm_reference(x, gain) @ weight.t() * (factor + 1)).softmax(-1)
    torch.testing.assert_close(block(*args), expected, atol=1e-4, rtol=1e-4)
    plan = tff.explain(block, *args)
    assert all(name in plan for name in ("norm_kernel", "aten.linear", "add_flat", "resident"))


def test_a_chain_reuses_memory_only_where_nothing_can_tell():
    @define
    def chain(x: Tensor) -> tuple[Tensor, Tensor]:
        kept = affine(x)[1:]
        for _ in range(5):
            x = tff.add(affine(x), x)
        affine(x)
        return kept, affine(x.sin().t()) + torch.empty_like(x).t().zero_()

    for size in (4, 5):
        check(chain, randn(size, size))


def test_the_inner_op_s_guards_hold_for_the_outer():
    @define
    def clipped(x: Tensor) -> tuple[Tensor, int]:
        out = affine(x)[2:] if x.shape[0] > 8 else affine(x, 3.0)
        return out, out.shape[0] // 2

    @define
    def outer(x: Tensor) -> Tensor:
        out, half = clipped(x[1:])
        return affine(out[half:], out.storage_offset() + 1.0)

    for size in (20, 30, 9, 10, 5, 2, 1, 40):
        check(outer, randn(size))
    assert is_inlined(outer, clipped, randn(77))


def test_views_lists_and_repeated_tensors_as_arguments():
    @define
    def combine(xs: list[Tensor], widths: list[int], flip: bool) -> list[Tensor]:
        parts = [x[:, :width] for x, width in zip(xs, widths, strict=True)]
        return [row_sum(part) + part.amax(1) for part in (parts[::-1] if flip else parts)]

    @define
    def outer(x: Tensor, y: Tensor) -> Tensor:
        return torch.cat(combine((x[1:].t(), y, y), (2, y.shape[1] - 1, 3), x.shape[0] > 5))

    for rows in (4, 5, 9):
        x = randn(rows, 6)
        check(outer, x, x)
        check(outer, x, randn(rows, rows + 2))
    assert is_inlined(outer, combine, x, x)


def test_an_inner_op_may_write_only_what_the_outer_may():
    @define(mutates_args=["x"])
    def double_(x: Tensor) -> None:
        launch_affine(x, x, 2.0)

    @define
    def on_a_copy(x: Tensor) -> Tensor:
        x = x.clone()
        double_(x[1:])
        return x

    @define
    def on_the_argument(x: Tensor) -> Tensor:
        double_(x)
        return x.clone()

    x = randn(5)
    before = x.clone()
    assert_identical(check(on_a_copy, x)[1:], x[1:] * 2)
    assert is_inlined(on_a_copy, double_, x)
    with pytest.raises(RuntimeError, match="on_the_argument.*double_.*writes to argument 'x'"):
        on_the_argument(x)
    assert_identical(x, before)


@pytest.mark.filterwarnings("ignore:.*by_data.*runs as Python")
def test_an_inner_op_that_runs_as_python_is_called_from_the_plan():
    @define
    def by_data(x: Tensor) -> Tensor:
        return affine(x, x[0].item())

    by_data.register_fake(torch.empty_like)

    @define
    def outer(x: Tensor) -> Tensor:
        return affine(by_data(x))

    for _ in range(2):
        check(outer, randn(4))
    assert not is_inlined(outer, by_data, randn(4))


def test_changing_an_inner_op_changes_every_op_above_it():
    inner, x = tff.op("test::inner", affine, mutates_args=()), randn(4)

    @define
    def middle(x: Tensor) -> Tensor:
        return torch.ops.test.inner(x)

    @define
    def outer(x: Tensor) -> Tensor:
        return middle(x) + 1

    assert_identical(check(outer, x), x * 2 + 1)
    assert is_inlined(outer, inner, x)
    inner.register_kernel(DEVICE, lambda x: x * 3)
    assert_identical(check(outer, x), x * 3 + 1)
    tff.op("test::inner", lambda x: x * 4, mutates_args=(), schema="(Tensor x) -> Tensor")
    assert_identical(check(outer, x), x * 4 + 1)


@pytest.mark.parametrize("has_rule", [False, True])
def test_under_autocast(has_rule):
    @define
    def project(x: Tensor, weight: Tensor) -> Tensor:
        return affine(x @ weight)

    if has_rule:
        project.register_autocast(DEVICE, torch.float16)

    @define
    def outer(x: Tensor, weight: Tensor) -> Tensor:
        return affine(project(x, weight))

    x, weight = randn(3, 4), randn(4, 5)
    assert check(outer, x, weight).dtype == torch.float32
    with torch.autocast(DEVICE, torch.bfloat16):
        assert check(outer, x, weight).dtype == (torch.float16 if has_rule else torch.bfloat16)


def test_a_backward_inlines_the_ops_that_it_calls():
    inner, outer, x = define(affine), define(affine), leaf(5)
    outer.register_autograd(lambda ctx, grad: (inner(grad), None, None))
    check_gradients(outer, lambda x: x * 2, x)
    assert tff.stats(inner).native_calls == 0
