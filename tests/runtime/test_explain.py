"""`tff.explain` looks a plan up, and runs the function only if it finds none."""

import collections
import dataclasses

import pytest
import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

import torch_triton_ffi as tff
from torch_triton_ffi.runtime import trace_policy

from helpers import assert_identical, define, randn
from sample_kernels import affine


def assert_explains_without_running(fn, *args, **kwargs):
    before = tff.stats(fn)
    text = tff.explain(fn, *args, **kwargs)
    assert tff.stats(fn) == before
    return text


@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_op_with_a_plan_is_not_run(requires_grad):
    @define
    def scaled(
        xs: list[Tensor], factor: float = 2.0, *, dtype: torch.dtype | None = None
    ) -> Tensor:
        return affine(xs[0], factor).to(dtype)

    scaled.register_autograd(lambda ctx, grad: ([grad * 3], None))
    xs = [randn(5).requires_grad_(requires_grad)]
    first = tff.explain(scaled, xs, 3, dtype=torch.float64)
    assert "runs natively" in first and tff.stats(scaled).traces == 1
    assert assert_explains_without_running(scaled, xs, 3, dtype=torch.float64) == first


def test_a_launcher_with_a_plan_is_not_run():
    launcher, x = tff.launcher(lambda x, factor: affine(x, factor)), randn(5)
    launcher(x, factor=2.0)
    assert "runs natively" in assert_explains_without_running(launcher, x, factor=2.0)


def test_a_cached_fallback_is_not_run_and_neither_warns_nor_raises():
    strict = tff.launcher(lambda x: affine(x, x.max().item()), strict=True)
    x = randn(5)
    first = tff.explain(strict, x)
    assert "runs as Python: it reads a tensor's data" in first
    assert assert_explains_without_running(strict, x) == first
    with pytest.raises(RuntimeError, match="strict=True"):
        strict(x)


def test_a_tensor_inside_an_unsupported_argument_is_not_written():
    launcher, x = tff.launcher(lambda queue: queue[0].zero_()), randn(5)
    queue = collections.deque([x.clone()])
    assert "it gets a deque" in assert_explains_without_running(launcher, queue)
    assert_identical(queue[0], x)


def test_a_tensor_inside_a_dataclass_is_not_written():
    @dataclasses.dataclass
    class Holder:
        tensor: Tensor

    launcher, x = tff.launcher(lambda holder: holder.tensor.zero_()), randn(5)
    holder = Holder(x.clone())
    assert "runs natively" in tff.explain(launcher, holder)
    assert_identical(holder.tensor, x)


def test_a_tensor_inside_another_object_is_not_written():
    class Holder:
        def __init__(self, tensor):
            self.tensor = tensor

    launcher, x = tff.launcher(lambda holder: holder.tensor.zero_()), randn(5)
    holder = Holder(x.clone())
    tff.explain(launcher, holder)
    assert_identical(holder.tensor, x)


def test_arguments_that_an_autocast_rule_converts_get_the_plan_of_the_converted_call():
    @define
    def doubled(x: Tensor) -> Tensor:
        return affine(x, 2.0)

    x = randn(5)
    doubled.register_autocast(x.device.type, torch.bfloat16)
    doubled(x)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert "bfloat16" in tff.explain(doubled, x)
        assert "bfloat16" in assert_explains_without_running(doubled, x)
    assert "float32" in tff.explain(doubled, x)


def test_an_argument_that_no_plan_takes_is_explained_without_a_run():
    @define
    def first_sorted(x: Tensor, y: Tensor) -> Tensor:
        return x.sort()[0] + y  # This raises for a sparse tensor.

    text = assert_explains_without_running(first_sorted, randn(5).to_sparse(), randn(5))
    assert "plans take only strided tensors" in text


def test_a_negated_view_and_a_default_device_find_the_plan():
    x = randn(5)
    tff.softmax(x)
    negated = torch.complex(x, x).conj().imag
    tff.softmax(negated)
    assert "runs natively" in assert_explains_without_running(tff.softmax, negated)
    with torch.device(x.device):
        assert "runs natively" in assert_explains_without_running(tff.softmax, x)


def test_a_launcher_past_its_limit_is_not_run(monkeypatch):
    monkeypatch.setattr(trace_policy, "MAX_PLANS", 1)
    launcher, x = tff.launcher(lambda x, label: affine(x, 2.0)), randn(5)
    launcher(x, "first")
    assert "limit of plans" in assert_explains_without_running(launcher, x, "second")


def test_a_fake_mode_is_not_told_of_the_real_plan():
    tff.softmax(x := randn(5))
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert "does not run its host function" in tff.explain(tff.softmax, x)


def test_wrong_arguments_raise_as_the_call_would():
    with pytest.raises(RuntimeError, match="tff::softmax.* expected at most 2"):
        tff.explain(tff.softmax, randn(5), -1, 7)
