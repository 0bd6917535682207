"""Each op in torch's own test database has eager mode's gradients through a launcher.

A trace cannot compare the calls of a C++ derivative with a real run's, so this test stands in for
that check.
"""

import warnings

import pytest
import torch

import torch_triton_ffi as tff

from eager import step
from helpers import HAS_GPU
from op_database import comparable_ops, flat_samples, function_of, largest, tensors_in

SHARDS = 12
# The forward is traced on the first step, and the backward on the second.
STEPS = 3


def copies_of(tensors):
    return [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in tensors]


def is_native_with_gradients(op):
    leaves, structure = largest(flat_samples(op, requires_grad=True))
    function, tensors = function_of(op, leaves, structure), tensors_in(leaves)
    fast = tff.launcher(function)
    try:
        expected = step(function, copies_of(tensors))
    except RuntimeError:
        return False  # Torch has no derivative for this sample, or cannot give it a gradient.
    for _ in range(STEPS):
        before = tff.stats(fast).native_calls
        actual = step(fast, copies_of(tensors))
        torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-4, atol=1e-4)
    return tff.stats(fast).native_calls >= before + 2


# Without a GPU, one shard keeps the suite short.
@pytest.mark.parametrize("shard", range(SHARDS if HAS_GPU else 1))
def test_gradients_are_those_of_eager_mode(shard):
    ops = [op for op in comparable_ops() if op.supports_autograd][shard::SHARDS]
    native, failures = 0, {}
    for op in ops:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                native += is_native_with_gradients(op)
            except Exception as error:
                failures[op.full_name] = repr(error)[:300]
    assert not failures
    assert native > len(ops) / 2
