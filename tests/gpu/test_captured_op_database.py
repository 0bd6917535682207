"""With `graphs=True`, each op in torch's own test database gives what it gives in eager mode."""

import warnings

import pytest
import torch

import torch_triton_ffi as tff

from op_database import comparable_ops, flat_samples, function_of, largest, tensors_in

pytestmark = pytest.mark.gpu
SHARDS = 12
# Enough calls for a capture that fails to be followed by one that does not.
CALLS = 14


def calls_of(op):
    """The arguments of some calls that differ only in their tensors' values and addresses."""

    def description(leaves):
        return [(x.shape, x.stride()) if torch.is_tensor(x) else repr(x) for x in leaves]

    samples = [largest(flat_samples(op)) for _ in range(3)]
    first, structure = samples[0]
    alike = [leaves for leaves, _ in samples if description(leaves) == description(first)]
    return first, structure, [tensors_in(alike[turn % len(alike)]) for turn in range(CALLS)]


def count_graph_calls(op):
    leaves, structure, calls = calls_of(op)
    function = function_of(op, leaves, structure)
    fast, kept = tff.launcher(function, graphs=True), []
    for tensors in calls:
        expected = function(*map(torch.clone, tensors))
        kept.append((fast(*map(torch.clone, tensors)), expected))
    graph_calls = tff.stats(fast).graph_calls
    if graph_calls:
        torch.testing.assert_close(*zip(*kept, strict=True), equal_nan=True, rtol=1e-4, atol=1e-4)
    return graph_calls


@pytest.mark.parametrize("shard", range(SHARDS))
def test_ops_mean_the_same_when_captured(shard):
    ops, captured, failures = comparable_ops()[shard::SHARDS], 0, {}
    for op in ops:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                captured += count_graph_calls(op) > 0
            except Exception as error:
                failures[op.full_name] = repr(error)[:300]
    assert not failures
    assert captured > len(ops) / 3
