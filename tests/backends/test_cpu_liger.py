"""Liger's kernels and host functions, unmodified, on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from liger_kernel.ops import cross_entropy, geglu, layer_norm, rms_norm, rope, swiglu
from torch import Tensor

from helpers import HAS_GPU, define, falls_back, natively, undecorated

WIDTH = 200


def _rms_norm(x, weight, grad):
    out, x, rstd, block, warps, mode = rms_norm.rms_norm_forward(
        x, weight, 1e-6, 0.0, "gemma", None
    )
    return out, *rms_norm.rms_norm_backward(
        grad, x, weight, rstd, 0.0, mode, block, warps, False, None
    )


def _layer_norm(x, weight, bias, grad):
    out, x, mean, rstd, *_ = layer_norm.layer_norm_forward(x, weight, bias, 1e-5)
    return out, *layer_norm.layer_norm_backward(grad, x, weight, bias, mean, rstd)


def _gated(forward, backward):
    # Liger writes the gradients over the inputs.
    return lambda a, b, grad: (forward(a, b)[2], *backward(a.clone(), b.clone(), grad))


def _rope(q, k, angles, *grads):
    cos, sin = angles.cos().repeat(1, 1, 2), angles.sin().repeat(1, 1, 2)
    out = rope.rope_forward(q.clone(), k.clone(), cos, sin)[:2]
    return *out, *rope.rope_backward(*(grad.clone() for grad in grads), cos, sin)


def _rotate(q, k, angles):
    cos, sin = angles.detach().cos().repeat(1, 1, 2), angles.detach().sin().repeat(1, 1, 2)
    halves = [t.chunk(2, -1) for t in (q, k)]
    return [
        t * cos + torch.cat((-b, a), -1) * sin for t, (a, b) in zip((q, k), halves, strict=True)
    ]


ROWS, ROW = (2, 5, WIDTH), (WIDTH,)
# Liger's forward and backward, PyTorch's forward, and the shapes of the inputs.
CASES = {
    "rms_norm": (_rms_norm, lambda x, w: [F.rms_norm(x, ROW, w, 1e-6)], [ROWS, ROW]),
    "layer_norm": (_layer_norm, lambda x, w, b: [F.layer_norm(x, ROW, w, b)], [ROWS, ROW, ROW]),
    "swiglu": (
        _gated(swiglu.swiglu_forward, swiglu.swiglu_backward),
        lambda a, b: [F.silu(a) * b],
        [ROWS, ROWS],
    ),
    "geglu": (
        _gated(geglu.geglu_forward, geglu.geglu_backward),
        lambda a, b: [F.gelu(a, approximate="tanh") * b],
        [ROWS, ROWS],
    ),
    "rope": (_rope, _rotate, [(2, 6, 5, 24), (2, 3, 5, 24), (1, 5, 12)]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_forward_and_backward_match_pytorch(name, dtype):
    liger, reference, shapes = CASES[name]
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    leaves = [tensor.double().requires_grad_() for tensor in inputs]
    outputs = reference(*leaves)
    grads = [torch.randn(out.shape).to(dtype) for out in outputs]
    torch.autograd.backward(outputs, [grad.double() for grad in grads])
    expected = [*outputs, *(leaf.grad for leaf in leaves if leaf.grad is not None)]

    @define
    def op(tensors: list[Tensor]) -> list[Tensor]:
        return list(liger(*tensors))

    op(inputs + grads)
    with natively(op):
        actual = op(inputs + grads)
    # In bfloat16 Liger rounds intermediate results.
    tolerance = {"atol": 0.06, "rtol": 0.02} if dtype == torch.bfloat16 else {}
    torch.testing.assert_close(actual, [t.detach().to(dtype) for t in expected], **tolerance)
    if HAS_GPU and dtype == torch.float32:
        on_gpu = undecorated(op, [tensor.cuda() for tensor in inputs + grads])
        torch.testing.assert_close(actual, on_gpu, check_device=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_matches_pytorch(smoothing, dtype):
    @define
    def op(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        loss, *_, gradient = cross_entropy.cross_entropy_forward(
            logits.clone().requires_grad_(), target, None, -100, 0.0, smoothing, "mean", None, False
        )
        return loss, gradient.detach()

    logits, target = torch.randn(6, 40_000).to(dtype), torch.tensor([3, 39_999, -100, 0, 17, 5])
    leaf = logits.double().requires_grad_()
    loss = F.cross_entropy(leaf, target, label_smoothing=smoothing)
    expected = [t.detach().to(dtype) for t in (loss, *torch.autograd.grad(loss, leaf))]
    # This host function falls back to Python, but its kernel still runs on the CPU back end.
    with falls_back(op, "requires_grad_"):
        actual = op(logits, target)
    torch.testing.assert_close(list(actual), expected)
    if HAS_GPU:
        on_gpu = undecorated(op, logits.cuda(), target.cuda())
        torch.testing.assert_close(actual, on_gpu, check_device=False)
