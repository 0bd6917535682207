"""Generated backward passes that write their saved tensors and gradients, on aliased arguments.

An op must give the gradients that its plain Function gives for arguments that share no memory,
and leave its caller's tensors alone. A launcher must do exactly what its plain Function does.
"""

import contextlib
import os
import random

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import torch_triton_ffi as tff

from helpers import DEVICE, assert_identical, define, natively, undecorated
from sample_kernels import launch_affine

SEEDS = range(int(os.environ.get("TFF_TEST_SEEDS", "6")))
CALLS_PER_SEED = 24

# In these, t and u are tensors. Every tensor is square, and all values stay exact in float32.
SAVED = ["{t}", "{t}", "{t}", "{t}.t()", "{t}.view_as({t})", "{t}.detach()", "{t} + 1"]
STATEMENTS = [
    "{t}.mul_({u}.sign() + 2)",
    "{t}.add_({u}.t().clone())",
    "{t}[1:] -= 1",
    "scale_in_place({t})",
    "torch.neg({u}.clone(), out={t})",
    "{t} = {t} + {u}",
]


def scale_in_place(x):
    """With a kernel, whose writes no version counter shows."""
    if x.is_contiguous() or x.t().is_contiguous():
        launch_affine(x, x, 2.0)
    else:
        x.mul_(2)


def generate(rng):
    """Each argument is saved once, since the aliases that a forward itself makes are kept."""
    saved = [rng.choice(SAVED).format(t=name) for name in "abc"]
    names = ["p", "q", "r", "g", "h"]
    statements = [
        rng.choice(STATEMENTS).format(t=rng.choice(names), u=rng.choice(names))
        for _ in range(rng.randrange(1, 6))
    ]
    results = ", ".join(rng.choice([name, f"{name} + g", f"{name} * h.sign()"]) for name in "pqr")
    return f"""
class Generated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        Generated.save(ctx, (a, b, c), None)
        return Generated.compute(a, b, c)

    @staticmethod
    def compute(a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        return a * b, b + c

    @staticmethod
    def save(ctx, inputs, output):
        a, b, c = inputs
        ctx.save_for_backward({", ".join(saved)})

    @staticmethod
    def backward(ctx, g, h):
        p, q, r = ctx.saved_tensors
        {"; ".join(statements)}
        return {results}
"""


class Watching(TorchDispatchMode):
    """Under a mode, an op's formula takes its Python route."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def arguments(seed):
    """A leaf, three arguments and two gradients, which share memory in a way that `seed` picks."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    size = rng.choice([2, 3, 5])
    leaf = torch.randint(-4, 5, (4 * size, size), generator=generator).float().to(DEVICE)
    memory = leaf.requires_grad_() * 1
    whole = memory[:size]
    views = [whole, whole, whole[:], whole.t(), memory[1 : size + 1], memory[size : 2 * size]]
    given = rng.choices([*views, whole + 1], k=3)
    upstream = memory.detach()[-size:] + 1
    grads = rng.choices([upstream, upstream, upstream.t(), upstream + 1, whole.detach()], k=2)
    return leaf, memory, given, grads


def outcome(call, seed, *, unshared=False):
    leaf, memory, given, grads = arguments(seed)
    if unshared:
        given, grads = ([tensor.clone() for tensor in group] for group in (given, grads))
    outputs = call(*given)
    (gradient,) = torch.autograd.grad(outputs, leaf, grads)
    return outputs, gradient, memory.detach(), arguments(seed)[3] if unshared else grads


@pytest.mark.parametrize("kind", ["class", "formula", "launcher"])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_backward_that_writes_gives_the_reference_s_gradients(seed, kind):
    rng, scope = random.Random(seed), {"torch": torch, "Tensor": Tensor, "__name__": __name__}
    print(source := generate(rng))
    exec(source, scope := scope | {"scale_in_place": scale_in_place})
    plain = scope["Generated"]
    if kind == "formula":
        ours = define(plain.compute)
        ours.register_autograd(plain.backward, setup_context=plain.save)
    else:
        ours = define(plain) if kind == "class" else tff.launcher(plain)
    calls = [rng.randrange(10**6) for _ in range(CALLS_PER_SEED // 4)]

    def compare(call, way=contextlib.nullcontext):
        expected = undecorated(outcome, plain.apply, call, unshared=kind != "launcher")
        with way():
            actual = outcome(ours, call)
        assert_identical(actual, expected)

    # Which route comes first matters, because each learns what the backward writes.
    ways = rng.sample([contextlib.nullcontext, contextlib.nullcontext, Watching], k=3)
    for way in ways:
        for call in calls:
            compare(call, way)
    with natively(ours):
        for call in calls:
            compare(call)
