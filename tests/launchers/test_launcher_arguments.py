"""Dataclasses, modules, other objects, slices and NumPy scalars, as a launcher's arguments."""

import dataclasses
import functools
import gc
import json
import types
import weakref

import numpy
import pytest
import torch

import torch_triton_ffi as tff

from eager import step
from helpers import DEVICE, assert_identical, check, falls_back, natively, randn, undecorated
from sample_kernels import affine


@dataclasses.dataclass
class Options:
    factor: float
    bias: torch.Tensor | None = None
    rows: slice = dataclasses.field(default_factory=lambda: slice(None))


@dataclasses.dataclass(frozen=True, slots=True)
class Result:
    scaled: torch.Tensor
    count: int


def with_options(x, options):
    x = x[options.rows]
    return Result(affine(x, options.factor, options.bias), len(x))


@pytest.mark.parametrize("cls", [Options, types.SimpleNamespace])
def test_a_record_is_read_by_value_and_may_be_made_for_each_call(cls):
    launcher, x = tff.launcher(with_options, strict=True), randn(16)
    for factor, start in ((2.0, 2), (3.0, 3)):
        launcher(x, cls(factor=factor, bias=randn(16), rows=slice(start, 12)))
    with natively(launcher):
        for factor, start in ((4.0, 4), (0.5, 7)):
            result = launcher(
                x, cls(factor=factor, bias=(bias := randn(16)), rows=slice(start, 12))
            )
            assert type(result) is Result
            assert result.count == 12 - start
            assert_identical(result.scaled, x[start:12] * factor + bias[: result.count])


def test_an_attribute_that_is_no_field_counts_too():
    launcher = tff.launcher(lambda x, options: x * getattr(options, "extra", 1), strict=True)
    options, x = Options(2.0), randn(4)
    check(launcher, x, options)
    options.extra = 5
    assert_identical(check(launcher, x, options), x * 5)


def test_changing_a_record_runs_as_python():
    def fn(x, options):
        options.factor += 1
        return x * options.factor

    launcher, options = tff.launcher(fn), Options(1.0)
    with falls_back(launcher, "changes a list or dict that it is given, or a dataclass"):
        for _ in range(3):
            launcher(randn(4), options)
    assert options.factor == 4


class Layer(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.linear = factor, torch.nn.Linear(4, 4, device=DEVICE)

    @tff.launcher(strict=True)
    def forward(self, x):
        return self.linear(x).tanh() * self.factor


def test_each_module_gets_its_own_weights_and_attributes():
    layers, x = [Layer(2.0), Layer(3.0)], randn(5, 4)
    for change in (lambda layer: None, lambda layer: setattr(layer, "factor", layer.factor + 1)):
        for layer in layers:
            change(layer)
            for _ in range(2):
                step(layer, (x,), list(layer.parameters()))
        for layer in layers:
            parameters = list(layer.parameters())
            expected = step(Layer.forward.__wrapped__, (layer, x), parameters)
            with natively(Layer.forward):
                assert_identical(step(layer, (x,), parameters), expected)


def test_a_module_and_its_weights_are_freed_and_its_address_is_forgotten():
    x = randn(5, 4)
    for factor in range(4):
        layer = Layer(float(factor))
        with torch.no_grad():
            layer(x)
            with natively(Layer.forward):
                assert_identical(layer(x), layer.linear(x).tanh() * factor)
        references = weakref.ref(layer), weakref.ref(layer.linear.weight)
        del layer
        gc.collect()
        assert [reference() for reference in references] == [None, None]


def test_objects_that_are_made_for_each_call_stop_being_traced():
    class Config:
        def __init__(self, factor):
            self.factor = factor

    launcher, x = tff.launcher(lambda x, config: x * config.factor), randn(4)
    with falls_back(launcher, "gets a Config that plans cannot take"):
        for factor in range(30):
            assert_identical(launcher(x, Config(factor)), x * factor)
            gc.collect(0)
    assert tff.stats(launcher).traces < 20


@pytest.mark.parametrize("kind", [numpy.float64, numpy.int64])
def test_one_plan_serves_every_value_of_a_wide_numpy_scalar(kind):
    launcher, x = tff.launcher(lambda x, n: affine(x, float(n / 3)) * n, strict=True), randn(4)
    launcher(x, kind(2)), launcher(x, kind(3))
    for value in map(kind, (4, 7)):
        with natively(launcher):
            assert_identical(launcher(x, value), undecorated(launcher, x, value))


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_narrow_numpy_scalar_keeps_its_own_arithmetic():
    launcher, x = tff.launcher(lambda x, n: x * float(n * n), strict=True), randn(4)
    for value in (numpy.float32(0.1), numpy.float16(0.1), numpy.int8(3), numpy.int8(100)):
        check(launcher, x, value)


class Scaled(torch.Tensor):
    """A subclass that wraps a plain tensor, as those of quantisation libraries do."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, factor):
        wrapper = cls._make_wrapper_subclass(cls, values.shape, device=values.device)
        wrapper.values_, wrapper.factor = values, factor
        return wrapper

    def __tensor_flatten__(self):
        return ["values_"], self.factor

    @staticmethod
    def __tensor_unflatten__(inner, factor, size, stride):
        return Scaled(inner["values_"], factor)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        plain = [arg.values_ * arg.factor if isinstance(arg, cls) else arg for arg in args]
        return func(*plain, **(kwargs or {}))


def test_a_subclass_that_wraps_plain_tensors_may_be_made_used_and_returned():
    def fn(x):
        scaled = Scaled(affine(x), 0.25)
        return scaled, scaled + x

    launcher = tff.launcher(fn, strict=True)
    launcher(randn(9))
    with natively(launcher):
        scaled, total = launcher(x := randn(9))
    assert (type(scaled), scaled.shape, scaled.factor) == (Scaled, x.shape, 0.25)
    assert_identical((scaled.values_, total), (x * 2, x * 2 * 0.25 + x))


def test_a_numpy_scalar_that_is_returned_keeps_its_type():
    run = tff.launcher(lambda x, number: (x * 2, number * 2))
    with falls_back(run, "returns a NumPy scalar"):
        for value in (1.5, 2.5, 3.5, 4.5):
            assert repr(run(randn(3), numpy.float64(value))[1]) == repr(numpy.float64(value * 2))


class Remembers(torch.nn.Module):
    def keep_shape(self, x):
        self.shape = x.shape
        return x * 2

    def mark(self, x):
        self.was_called = True
        return x * 2


def test_an_attribute_that_a_method_assigns_is_never_left_stale():
    module, keep_shape = Remembers(), tff.launcher(Remembers.keep_shape)
    with falls_back(keep_shape, "Remembers.shape"):
        for size in (4, 4, 4, 6, 7):
            keep_shape(module, randn(size))
            assert json.dumps(module.shape) == f"[{size}]"

    for mark in (
        functools.partial(tff.launcher(Remembers.mark), module),
        tff.launcher(module.mark),
    ):
        for _ in range(3):
            mark(randn(4))
        module.was_called = False
        mark(randn(4))
        assert module.was_called
