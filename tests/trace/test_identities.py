"""A function that asks whether an argument is some other object gets eager mode's answer."""

import dataclasses
import types

import pytest
import torch
from torch import Tensor

import torch_triton_ffi as tff

from helpers import assert_identical, check, define, randn

pytestmark = pytest.mark.filterwarnings("ignore::torch_triton_ffi.FallbackWarning")
QUESTIONS = {
    "is": lambda x, known: x is known.tensor,
    "id": lambda x, known: id(x) == id(known.tensor),
    "any": lambda x, known: any(x is each for each in known.listed),
    "dict": lambda x, known: known.by_tensor.get(x, False),
    "in dict": lambda x, known: x in known.by_tensor,
    "in set": lambda x, known: x in known.in_set,
    "dict of ids": lambda x, known: known.by_id.get(id(x), False),
}


@pytest.mark.parametrize("wrap", [define, tff.launcher], ids=["op", "launcher"])
@pytest.mark.parametrize("question", QUESTIONS)
def test_whether_an_argument_is_a_known_tensor(question, wrap):
    special, ask = randn(3), QUESTIONS[question]
    known = types.SimpleNamespace(
        tensor=special,
        listed=[randn(3), special],
        by_tensor={special: True},
        in_set={special},
        by_id={id(special): True},
    )

    def scale(x: Tensor) -> Tensor:
        return x * (5 if ask(x, known) else 2)

    run = wrap(scale)
    for x in [randn(3), randn(3), randn(3), special, special, randn(3), special[:]]:
        assert_identical(run(x), scale(x))
    if question != "dict of ids":
        check(run, randn(3))


@dataclasses.dataclass
class Options:
    factor: float


DEFAULT = Options(1.5)


def test_whether_a_record_is_a_global_or_another_argument():
    is_default = tff.launcher(lambda x, options: x * (5 if options is DEFAULT else 2))
    is_same = tff.launcher(lambda x, first, second: x * (5 if first is second else 2))
    x = randn(3)
    with pytest.warns(tff.FallbackWarning, match="a certain object"):
        for options in [Options(1.5)] * 3 + [DEFAULT]:
            expected = x * (5 if options is DEFAULT else 2)
            assert_identical(is_default(x, options), expected)
            assert_identical(is_same(x, options, DEFAULT), expected)


def test_a_module_s_own_weight_is_found_by_identity():
    module = torch.nn.Linear(3, 3).to(randn(1).device)
    scales = {module.weight: 2.0, module.bias: 3.0}
    run = tff.launcher(lambda x: sum(x * p * scales[p] for p in module.parameters()))
    with torch.no_grad():
        check(run, randn(3))


def test_a_record_that_is_returned_stays_the_same_object():
    def twice(x, options):
        made = Options(2.0)
        return made, made

    x, options = randn(3), Options(3.0)
    hosts = twice, lambda x, options: (DEFAULT, x * 2), lambda x, options: (options, x * 2)
    same_twice, a_global, an_argument = map(tff.launcher, hosts)
    for _ in range(3):
        first, second = same_twice(x, options)
        assert first is second
        assert a_global(x, options)[0] is DEFAULT and an_argument(x, options)[0] is options
