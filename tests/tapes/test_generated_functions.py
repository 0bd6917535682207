"""Random differentiable functions have eager mode's results and gradients, at every size."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

import torch_triton_ffi as tff

from eager import eager, step
from functions import Exp, Norm
from helpers import leaf

SEEDS = int(os.environ.get("TFF_TEST_SEEDS", "120")) // 4
# Each makes a tensor of the arguments' shape, from earlier ones `a` and `b` and the vector `w`.
STATEMENTS = [
    "{new} = {a} * {b}",
    "{new} = {a} + {b} * rate",
    "{new} = {a}.sin() - w",
    "{new} = {a}.detach() * {b}",
    "{new} = ({a} @ {b}.t()).softmax(-1) @ {a}",
    "{new} = Norm.apply({a}, w)",
    "{new} = Exp.apply({a}.tanh())",
    "{new} = Norm.apply({a}.reshape(1, -1, len(w)), w).view({a}.shape)",
    "{new} = {a}.t().contiguous().t()",
    "{new} = {a}.view({a}.shape)",
    "{new} = {a}.sum(0).expand({b}.shape)",
    "{new} = torch.cat([{a}[1:], {b}[:1]])",
    "{new} = torch.cat({a}.split([1, len({a}) - 1])[::-1])",
    "{new} = F.dropout({a}, 0.25)",
    "{new} = F.layer_norm({a}, w.shape, w)",
    "{new} = ({a} + 1).add_({b}).relu_()",
    "{new} = {a}.clone(); {new}[:, 1] = {b}[:, 0]",
    "{new} = {a} * 2; {new}[1:].mul_(3)",
    "{new} = torch.zeros_like({a}); {new}[0] += w",
    "{new} = torch.where({a} > 0, {a}, {b})",
    "{new} = {a}.float().double()",
    "with torch.no_grad(): {new} = {a} * {b}",
]


def source_of(seed):
    choose, names, lines = random.Random(seed), ["x", "y"], []
    for number in range(choose.randint(2, 7)):
        operands = {"a": choose.choice(names[-2:]), "b": choose.choice(names)}
        lines.append(choose.choice(STATEMENTS).format(new=f"t{number}", **operands))
        names.append(f"t{number}")
    others = choose.sample(names, choose.randint(0, 2))
    lines.append(f"return {names[-1]} * w, {', '.join(others)}")
    return "def host(x, y, w, rate):\n" + "".join(f"    {line}\n" for line in lines)


def each_result_alone(fn, args):
    """The gradients from each result. Exp's backward gives zeros if it is reached without one."""
    leaves = [arg for arg in args if torch.is_tensor(arg) and arg.requires_grad]
    torch.manual_seed(1)
    results = fn(*(eager(Exp.apply)(arg) if torch.is_tensor(arg) else arg for arg in args))
    return [
        torch.autograd.grad(result.sum(), leaves, retain_graph=True, allow_unused=True)
        for result in results
        if result.requires_grad
    ]


def is_native_and_right(seed):
    scope = {"torch": torch, "F": F, "Norm": Norm, "Exp": Exp}
    exec(source := source_of(seed), scope)
    host, fast = scope["host"], tff.launcher(scope["host"])
    for rows, width, rate in [(3, 4, 0.5)] * 3 + [(5, 6, 0.25), (6, 5, 2.0), (7, 9, -1.5)]:
        x, y, w = (leaf(*shape, dtype=torch.float64) for shape in [(rows, width)] * 2 + [(width,)])
        args = x, y.requires_grad_(seed % 3 > 0), w, rate
        before = tff.stats(fast).python_calls
        expected = step(eager(host), args)
        # A tensor's gradient is a sum, whose order may differ where a result is also an argument.
        torch.testing.assert_close(step(fast, args), expected, rtol=1e-6, atol=1e-9, msg=source)
    is_native = tff.stats(fast).python_calls == before
    actual, expected = (each_result_alone(fn, args) for fn in (fast, eager(host)))
    torch.testing.assert_close(actual, expected, msg=source)
    return is_native


@pytest.mark.filterwarnings("ignore::torch_triton_ffi.FallbackWarning")
@pytest.mark.parametrize("part", range(3))
def test_generated_functions(part):
    seeds = range(SEEDS)[part::3]
    assert sum(map(is_native_and_right, seeds)) >= 0.7 * len(seeds)
