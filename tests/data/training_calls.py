"""The calls that training.tff.xz was precompiled for, each with a plain PyTorch reference.

This module imports neither Triton nor the functions' source, so it works in a process without them.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class Call:
    function: str
    arguments: Callable[[], tuple]
    reference: Callable
    keywords: dict = field(default_factory=dict)
    context: Callable = contextlib.nullcontext


def plain(*shape):
    return torch.randn(shape or (4, 12))


def leaf(*shape):
    return plain(*shape).requires_grad_()


def labels():
    return torch.tensor([3, -100, 0, 11])


def gate(x, y, sharpness=2.0):
    return (x * sharpness).sigmoid() * y


def weighted_sum(terms, bias=0):
    return terms[0] + 2 * terms[1] + bias


def scale_(x, *, factor):
    x.mul_(factor)


def containers(pair, *, options):
    doubled = (pair[0] * options["factor"]).to(options["dtype"])
    return {"tensors": [doubled, pair[1][1:]], "facts": (doubled.shape, doubled.dtype, None)}


def rms_norm(x, weight):
    return F.rms_norm(x, (12,), weight, 1e-6)


def rope(q, k, cos, sin):
    def rotated(x):
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]

    return rotated(q), rotated(k)


USER_CALLS = {
    "a formula": Call("scale", lambda: (leaf(), 0.75), torch.mul),
    "autocast": Call(
        "scale",
        lambda: (plain(12).bfloat16().requires_grad_(),),
        lambda x: x.float() * 2,
        context=lambda: torch.autocast("cpu"),
    ),
    "a written argument": Call("scale_", lambda: (plain(),), scale_, {"factor": 3.0}),
    "nested ops": Call("nested", lambda: (leaf(),), lambda x: x * 3),
    "autotuning": Call("tuned", lambda: (leaf(),), lambda x: x * 4),
    "a list": Call("weighted_sum", lambda: ([leaf(), leaf()], leaf()), weighted_sum),
    "a list and None": Call("weighted_sum", lambda: ([plain(), leaf()],), weighted_sum),
    "both gradients": Call("gate", lambda: (leaf(), leaf(), 1.5), gate),
    "the first gradient": Call("gate", lambda: (leaf(), plain()), gate),
    "the second gradient": Call("gate", lambda: (plain(), leaf()), gate),
    "three results": Call(
        "three_results", lambda: (leaf(),), lambda x: (x * 2, x.exp(), x.detach().sign())
    ),
    "a rich context": Call("rich_context", lambda: (leaf(), 1.5), lambda x, k: x * x * k),
    "a class's launcher": Call(
        "Product", lambda: (leaf(), leaf(), 1.5), lambda x, y, k: (x * y * k, x + y)
    ),
    "a dirty argument": Call("ScaleInPlace", lambda: (leaf() * 1, 1.5), torch.Tensor.mul_),
    "containers": Call(
        "containers",
        lambda: ((plain(), plain(5)),),
        containers,
        {"options": {"factor": 2.0, "dtype": torch.float64}},
    ),
}
BUILT_IN_CALLS = [
    Call("add", lambda: (leaf(), leaf()), torch.add),
    Call("softmax", lambda: (leaf(), -1), torch.softmax),
    Call("rms_norm", lambda: (leaf(), leaf(12)), rms_norm),
    Call(
        "add_rms_norm",
        lambda: (leaf(), leaf(), leaf(12)),
        lambda x, residual, weight: (rms_norm(x + residual, weight), x + residual),
    ),
    Call(
        "layer_norm",
        lambda: (leaf(), leaf(12), leaf(12)),
        lambda x, weight, bias: F.layer_norm(x, (12,), weight, bias),
    ),
    Call("swiglu", lambda: (leaf(), leaf()), lambda gate, up: F.silu(gate) * up),
    Call("geglu", lambda: (leaf(), leaf()), lambda gate, up: F.gelu(gate, approximate="tanh") * up),
    Call(
        "rope", lambda: (leaf(2, 4, 3, 8), leaf(2, 2, 3, 8), plain(2, 3, 8), plain(2, 3, 8)), rope
    ),
    Call("cross_entropy", lambda: (leaf(), labels()), F.cross_entropy),
    Call(
        "linear_cross_entropy",
        lambda: (leaf(4, 8), leaf(12, 8), labels()),
        lambda hidden, weight, target: F.cross_entropy(F.linear(hidden, weight), target),
    ),
    # These two are private, but the bundle of a patched model names them.
    Call(
        "_model_rms_norm",
        lambda: (leaf(), leaf(12), 1e-6, False),
        lambda x, weight, *_: rms_norm(x, weight),
    ),
    Call(
        "_gated_linear",
        lambda: (leaf(), leaf(), leaf(8, 12), False),
        lambda gate, up, weight, _: F.linear(F.silu(gate) * up, weight),
    ),
]
CALLS = USER_CALLS | {call.function: call for call in BUILT_IN_CALLS}
