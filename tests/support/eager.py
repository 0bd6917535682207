"""Compares a launcher with its undecorated function, forward and backward."""

import contextlib

import torch

import torch_triton_ffi as tff
from torch_triton_ffi.autograd.cpu_nodes import differentiable_on_cpu
from torch_triton_ffi.kernel.arguments import tensors_in

from helpers import assert_identical, natively


def eager(fn):
    """`fn` with no launcher. Triton alone takes no CPU tensors, forward or backward."""
    return differentiable_on_cpu(fn)


def gradient_for(tensor):
    values = torch.linspace(-1, 2, tensor.numel(), device=tensor.device)
    return values.view(tensor.shape).to(tensor.dtype)


def step(fn, args, parameters=()):
    """The results of `fn(*args)` under a fixed seed, and its arguments' gradients."""
    torch.manual_seed(1)
    results = fn(*args)
    outputs = [tensor for tensor in tensors_in(results) if tensor.requires_grad]
    inputs = [tensor for tensor in (*tensors_in(args), *parameters) if tensor.requires_grad]
    grads = torch.autograd.grad(
        outputs, inputs, list(map(gradient_for, outputs)), allow_unused=True
    )
    return results, [tensor.requires_grad for tensor in tensors_in(results)], grads


@contextlib.contextmanager
def in_plans(launcher, nodes=1):
    """The block runs the launcher's forward and each of its nodes once, with no Python."""
    before = tff.stats(launcher).native_calls
    with natively(launcher):
        yield
    assert tff.stats(launcher).native_calls == before + 1 + nodes


def warmed(fn, *args, parameters=(), **options):
    """A launcher that has plans for both passes, after each warm-up step has matched eager mode."""
    launcher = tff.launcher(fn, **{"strict": True} | options)
    expected = step(eager(fn), args, parameters)
    for _ in range(2):
        assert_identical(step(launcher, args, parameters), expected)
    return launcher


def check_step(launcher, *args, parameters=(), nodes=1):
    expected = step(eager(launcher.__wrapped__), args, parameters)
    with in_plans(launcher, nodes):
        assert_identical(step(launcher, args, parameters), expected)
