"""The table of calls that drives the tests of the built-in ops for models."""

import contextlib
import dataclasses
import importlib
from collections.abc import Callable

import torch
from torch.utils._pytree import tree_leaves

import torch_triton_ffi as tff

from helpers import DEVICE

f16, bf16, f32, f64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


class Make:
    """Makes a case's arguments in one dtype."""

    def __init__(self, dtype):
        self.dtype = dtype

    def __call__(self, *shape, scale=1.0, shift=0.0):
        return (torch.randn(shape, device=DEVICE) * scale + shift).to(self.dtype)

    def labels(self, classes, *shape, ignored=-100):
        labels = torch.randint(classes, shape, device=DEVICE)
        labels.view(-1)[1::4] = ignored
        return labels

    def heads(self, batch, heads, tokens, width):
        """As an attention layer has them."""
        return self(batch, tokens, heads, width).transpose(1, 2)


@dataclasses.dataclass(frozen=True)
class Case:
    op_name: str
    title: str
    arguments: Callable[[Make], tuple]
    frozen: tuple = ()  # positions of floating-point tensors that need no gradient

    def __str__(self):
        return f"{self.op_name}-{self.title}"

    @property
    def op(self):
        return getattr(tff, self.op_name)

    @property
    def reference(self):
        return importlib.import_module(f"torch_triton_ffi.ops.{self.op_name}").reference

    def make(self, dtype):
        args = self.arguments(Make(dtype))
        for position, arg in enumerate(args):
            if is_float(arg) and position not in self.frozen:
                arg.requires_grad_()
        return args


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def in_float64(args):
    return [a.detach().to(f64).requires_grad_(a.requires_grad) if is_float(a) else a for a in args]


def leaves_of(args):
    return [arg for arg in args if is_float(arg) and arg.requires_grad]


def round_trip(fn, args, grads):
    """The results, and then the gradients."""
    results = tree_leaves(fn(*args))
    grads = [grad.to(result.dtype) for grad, result in zip(grads, results, strict=True)]
    return [*results, *torch.autograd.grad(results, leaves_of(args), grads)]


@contextlib.contextmanager
def fp16_accumulation():
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


def _cases(op_name, frozen=(), **arguments):
    return [Case(op_name, title, make, frozen) for title, make in arguments.items()]


_GATES = {
    "typical": lambda m: (m(2, 9, 200, scale=3), m(2, 9, 200)),
    "halves": lambda m: m(3, 5, 2, 1100, scale=3).unbind(2),
    "strided": lambda m: (m(40, 30).t(), m(1, 80)[:, ::2].expand(30, 40)),
    "saturated": lambda m: (m(2000, scale=60), m(2000)),
    "scalar": lambda m: (m(), m()),
    "empty": lambda m: (m(0, 8), m(0, 8)),
}

CASES = [
    *_cases(
        "rms_norm",
        typical=lambda m: (m(3, 37, 200), m(200)),
        no_weight=lambda m: (m(200, scale=1e-2), None, 1e-3),
        strided=lambda m: (m(50, 7, 6).permute(2, 1, 0), m(100)[::2]),
        many_rows=lambda m: (m(5000, 48)[:, 3:27], m(24)),
        barely_held=lambda m: (m(150, 8208), m(8208)),
        wide=lambda m: (m(3, 70_001), m(70_001)),
        no_rows=lambda m: (m(0, 8), m(8)),
        no_columns=lambda m: (m(4, 0), m(0)),
    ),
    *_cases(
        "add_rms_norm",
        typical=lambda m: (m(3, 37, 200), m(3, 37, 200), m(200)),
        strided=lambda m: (m(9, 70)[:, 1:51], m(50).expand(9, 50), None, 1e-2),
        wide=lambda m: (m(2, 40_000), m(2, 40_016)[:, 16:], m(40_000)),
        no_rows=lambda m: (m(0, 8), m(0, 8), m(8)),
    ),
    *_cases(
        "layer_norm",
        typical=lambda m: (m(3, 37, 200), m(200), m(200)),
        bare=lambda m: (m(50, 33).t(),),
        far_from_zero=lambda m: (m(20, 1000, shift=100), None, m(1000), 1e-3),
        wide=lambda m: (m(3, 70_001, shift=30), m(70_001), m(70_001)),
        uneven=lambda m: (
            torch.cat([m(3, 2048, shift=100), m(3, 67_953)], 1),
            m(70_001),
            m(70_001),
        ),
        no_rows=lambda m: (m(0, 8), m(8), m(8)),
    ),
    *_cases("layer_norm", (1,), frozen_weight=lambda m: (m(9, 64), m(64), m(64))),
    *_cases("swiglu", **_GATES),
    *_cases("geglu", **{title: _GATES[title] for title in ("typical", "halves", "saturated")}),
    *_cases(
        "rope",
        (2, 3),
        typical=lambda m: (m.heads(2, 9, 7, 64), m.heads(2, 3, 7, 64), m(1, 7, 64), m(1, 7, 64)),
        partial=lambda m: (m(2, 4, 5, 50), m(2, 4, 5, 50), m(2, 5, 12), m(2, 5, 12)),
        decoding=lambda m: (m(1, 40, 1, 128), m(1, 1, 1, 128), m(1, 1, 128), m(1, 1, 128)),
        fused=lambda m: (*m.heads(2, 8, 5, 32).split((4, 2, 2), 1)[:2], m(5, 32), m(5, 32)),
        rank_5=lambda m: (m(2, 3, 2, 4, 16), m(2, 3, 1, 4, 16), m(3, 4, 16), m(3, 4, 16)),
        wide=lambda m: (m(2, 3, 9000)[..., ::2], m(1, 3, 4500), m(3, 2400), m(2400, 3).t()),
        no_tokens=lambda m: (m(2, 4, 0, 8), m(2, 2, 0, 8), m(2, 0, 8), m(2, 0, 8)),
    ),
    *_cases("rope", learnt=lambda m: (m(3, 4, 5, 32), m(3, 2, 5, 32), m(1, 5, 24), m(1, 5, 24))),
    *_cases(
        "cross_entropy",
        typical=lambda m: (m(3, 37, 200, scale=3), m.labels(200, 3, 37)),
        smoothed_sum=lambda m: (
            m(70, 90, shift=50)[:, :77],
            m.labels(77, 70, ignored=5),
            5,
            "sum",
            0.1,
        ),
        unreduced=lambda m: (
            m(50, 9, 8).permute(2, 1, 0),
            m.labels(50, 9, 8).t(),
            -100,
            "none",
            0.2,
        ),
        wide=lambda m: (m(5, 70_001, scale=4), m.labels(70_001, 5).int()),
        wide_smoothed=lambda m: (
            m(3, 30_001, scale=4).sort()[0],
            m.labels(30_001, 3),
            -100,
            "mean",
            0.3,
        ),
        one_row=lambda m: (m(300), m.labels(300)),
        all_ignored=lambda m: (m(4, 32), torch.full((4,), -100, device=DEVICE)),
        no_rows=lambda m: (m(0, 8), m.labels(8, 0)),
    ),
    *_cases(
        "linear_cross_entropy",
        typical=lambda m: (m(3, 37, 64), m(200, 64, scale=0.3), m.labels(200, 3, 37)),
        smoothed_sum=lambda m: (
            m(24, 70).t(),
            m(24, 77).t(),
            m.labels(77, 70, ignored=5),
            5,
            "sum",
            0.1,
        ),
        unreduced=lambda m: (
            m(8, 9, 32),
            m(50, 32, scale=0.3),
            m.labels(50, 9, 8).t(),
            -100,
            "none",
        ),
        one_row=lambda m: (m(32), m(300, 32, scale=0.3), m.labels(300)),
        all_ignored=lambda m: (m(4, 16), m(32, 16), torch.full((4,), -100, device=DEVICE)),
        no_rows=lambda m: (m(0, 16), m(32, 16), m.labels(32, 0)),
    ),
    *_cases(
        "linear_cross_entropy",
        (1,),
        frozen_weight=lambda m: (m(111, 64), m(200, 64, scale=0.3), m.labels(200, 111)),
    ),
]
TYPICAL = [case for case in CASES if case.title == "typical"]
