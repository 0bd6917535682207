"""A function that asks what its arguments are gets Python's answer, and not a trace's."""

import copy
import functools
import json
import numbers
import operator

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.nn import Parameter

import torch_triton_ffi as tff

from helpers import assert_identical, define, falls_back, natively, randn, warm_call
from sample_kernels import affine


@functools.singledispatch
def is_int(value):
    return False


is_int.register(int, lambda value: True)


def matches_int(value):
    match value:
        case int():
            return True
    return False


def has_type_int(value):
    return type(value) is int


class Checker:
    def has_type_int(self, value):
        return type(value) is int and type(self).__name__ == "Checker"

    def is_symbolic(self, value):
        return isinstance(value, torch.SymInt)


TRUE = True
WHOLE = (int,)
# Each is true of a plain int. With it comes whether one plan can serve every even size.
SIZE_TESTS = {
    "type is": (lambda n: type(n) is int, True),
    "type in a global": (lambda n: type(n // 2) in WHOLE, True),
    "type of both": (lambda n: type(n) is int, True),
    "type's name": (lambda n: type(n).__name__ == "int", True),
    "type as a key": (lambda n: {int: True}.get(type(n), False), True),
    "in a helper": (lambda n: has_type_int(n), True),
    "__class__": (lambda n: n.__class__ is int, True),
    "abstract class": (lambda n: isinstance(n, numbers.Integral), True),
    "match": (matches_int, True),
    "singledispatch": (lambda n: is_int(n), True),
    "float": (lambda n: isinstance(n / 2, float) and type(n * 0.5) is float, True),
    "bool": (lambda n: isinstance(n > 1, bool) and type(n > 1) is bool, True),
    "is a variable": (lambda n, true=True: (n % 2 == 0) is true, True),
    "is a global": (lambda n: (n % 2 == 0) is TRUE, True),
    "SymInt": (lambda n: not isinstance(n, torch.SymInt), True),
    "copied": (lambda n: isinstance(copy.deepcopy(n), int), True),
    "in a method": (lambda n: Checker().has_type_int(n), True),
    "SymInt in a method": (lambda n: not Checker().is_symbolic(n), True),
    "type itself": (lambda n: type(type(n)) is type and isinstance(type(n), type), True),
    "operator.is_": (lambda n: operator.is_(n > 1, True), True),
    "hasattr": (lambda n: hasattr(n, "denominator"), False),
    "index": (lambda n: type(operator.index(n)) is int, False),
    "text": (lambda n: "%s" % [n] == json.dumps([int(n)]), False),
}


@pytest.mark.parametrize("name", SIZE_TESTS)
def test_a_size_is_an_int(name):
    test, is_general = SIZE_TESTS[name]
    # At the first size the test decides nothing, so comparing with that call cannot expose it.
    launcher = tff.launcher(lambda x: 1 if test(n := x.shape[0]) and n % 2 == 0 else 0)
    assert [warm_call(launcher, randn(n)) for n in (3, 4, 5, 6, 8)] == [0, 1, 0, 1, 1]
    assert (tff.stats(launcher).traces == 2) == is_general


class Inspector:
    def is_parameter(self, x):
        return type(x) is Parameter


def matches_parameter(x):
    match x:
        case Parameter():
            return True
    return False


TENSOR_TESTS = {
    "match": matches_parameter,
    "type": lambda x: type(x) is Parameter,
    "type is not Tensor": lambda x: type(x) is not Tensor,
    "type's name": lambda x: type(x).__name__ == "Parameter",
    "type after a no-op": lambda x: type(x.contiguous()) is Parameter,
    "type in a method": lambda x: Inspector().is_parameter(x),
    "isinstance": lambda x: isinstance(x, Parameter | str),
    "isinstance beside type": lambda x: type(x.dim()) is int and isinstance(x, Parameter),
    "__class__": lambda x: x.__class__ is Parameter,
    "getattr": lambda x: getattr(x, "__class__") is Parameter,  # noqa: B009
    "as a key": lambda x: {Parameter: True}.get(type(x), False),
    "vars": lambda x: "marked" in vars(x),
    "__dict__": lambda x: x.__dict__.get("marked", False),
    "dir": lambda x: "marked" in dir(x),
    "hasattr": lambda x: hasattr(x, "marked"),
    "a fake's own attribute": lambda x: getattr(x, "constant", False),
}


@pytest.mark.parametrize("wrap", [define, tff.launcher], ids=["op", "launcher"])
@pytest.mark.parametrize("name", TENSOR_TESTS)
def test_a_question_about_a_tensors_python_object_is_asked_on_every_call(name, wrap):
    test = TENSOR_TESTS[name]

    @wrap
    def host(x: Tensor) -> Tensor:
        return x * (2 if test(x) else 3)

    plain, marked = randn(2), Parameter(randn(2), requires_grad=False)
    marked.marked = marked.constant = True
    with falls_back(host, "a tensor"):
        assert_identical([host(plain), host(plain), host(marked)], [plain * 3] * 2 + [marked * 2])


def test_questions_that_every_tensor_answers_alike_stay_native():
    @tff.launcher
    def host(x):
        if type(x) in (list, torch.Size) or not isinstance(x, Parameter | Tensor):
            raise TypeError(f"expected a tensor, but got {type(x)}")
        out = affine(x, float(np.finfo(np.float32).bits // 16))
        return out if type(out) is Tensor else None

    x = randn(3)
    assert_identical(warm_call(host, x), x * 2)


@pytest.mark.parametrize("wrap", [define, tff.launcher], ids=["op", "launcher"])
@pytest.mark.parametrize("inside", [True, False])
def test_a_result_belongs_to_the_inference_mode_that_it_was_made_in(inside, wrap):
    @wrap
    def host(x: Tensor) -> Tensor:
        with torch.inference_mode(inside):
            return x * 2

    x = randn(3)
    with torch.inference_mode(not inside), falls_back(host, "inference mode"):
        assert [host(x).is_inference() for _ in range(3)] == [inside] * 3
    with torch.inference_mode(inside):
        assert warm_call(host, x).is_inference() == inside


def test_a_number_that_a_function_keeps_from_its_trace_acts_as_its_value():
    kept = []
    launcher = tff.launcher(lambda x: kept.append(x.shape[0] // 2) or affine(x))
    launcher(randn(6))
    with natively(launcher):
        launcher(randn(8))
    assert [(n + 1, -n, hash(n), f"{n}") for n in kept] == [(4, -3, 3, "3")] * 2
    assert_identical([torch.ones(n) * n for n in kept], [torch.full((3,), 3.0)] * 2)


def test_a_device_that_does_not_exist_may_be_passed_if_it_is_not_used():
    def host(x: Tensor, device: torch.device) -> Tensor:
        return x + 1

    x = torch.ones(2)
    for function in (tff.launcher(host), define(host)):
        assert_identical(warm_call(function, x, torch.device("cuda", 99)), x + 1)
        if not torch.cuda.is_available():
            assert_identical(warm_call(function, x, torch.device("cuda")), x + 1)
