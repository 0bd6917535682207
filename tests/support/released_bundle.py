"""Checks every function of tests/data/training.tff.xz against plain PyTorch.

tests/project/test_released_bundle.py runs this in new processes, with and without the source.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_triton_ffi as tff

from training_calls import CALLS, leaf

LAUNCHERS = {"Product", "ScaleInPlace", "containers"}


def _tensors_needing_gradients(tree):
    return [t for t in tree_leaves(tree) if torch.is_tensor(t) and t.requires_grad]


def _weighted(results):
    return sum((r * torch.linspace(-1, 2, r.numel()).view(r.shape)).sum() for r in results)


# Each loss gives the backward other gradients: contiguous, expanded, or only for some results.
LOSSES = {
    "weighted": _weighted,
    "summed": lambda results: sum(result.sum() for result in results),
    "last only": lambda results: _weighted(results[-1:]),
}


def outcome(function, call, loss):
    """The results, the arguments after the call, and their gradients unless `loss` is None."""
    torch.manual_seed(0)
    leaves = call.arguments()
    # A function may write its arguments, which autograd does not allow for a leaf.
    arguments = tree_map_only(torch.Tensor, torch.clone, leaves)
    with call.context(), torch.set_grad_enabled(loss is not None):
        results = function(*arguments, **call.keywords)
    inputs, outputs = map(_tensors_needing_gradients, (leaves, results))
    gradients = ()
    if loss and inputs:
        gradients = torch.autograd.grad(loss(outputs), inputs, materialize_grads=True)
    return results, arguments, len(outputs) if loss else 0, gradients


def assert_same(actual, expected, what):
    def split(tree):
        tensors = [item for item in tree_leaves(tree) if torch.is_tensor(item)]
        return tensors, tree_map_only(torch.Tensor, lambda _: "a tensor", tree)

    (tensors, rest), (expected_tensors, expected_rest) = split(actual), split(expected)
    assert rest == expected_rest, what
    torch.testing.assert_close(tensors, expected_tensors, msg=lambda text: f"{what}: {text}")


def check_eager(functions):
    """Every forward and backward is right, and is one native call."""
    for name, call in CALLS.items():
        function = functions[call.function]
        for loss_name, loss in {"no gradient": None, **LOSSES}.items():
            what, before = f"{name}, {loss_name}", tff.stats(function)
            actual = outcome(function, call, loss)
            assert_same(actual, outcome(call.reference, call, loss), what)
            after = tff.stats(function)
            assert after.native_calls - before.native_calls == 1 + bool(actual[-1]), what
            assert (after.python_calls, after.traces, after.compiles) == (0, 0, 0), what


def check_compiled(functions, names):
    """The ops have fakes, and a compiled graph can call their forward and backward."""
    for name in names:
        torch.compiler.reset()
        call = CALLS[name]
        compiled = torch.compile(functions[call.function], backend="aot_eager", fullgraph=True)
        expected = outcome(call.reference, call, _weighted)
        assert_same(outcome(compiled, call, _weighted), expected, f"{name}, compiled")


def check_other_calls(functions):
    """The plans serve calls that differ from the examples."""
    x, grad = leaf(9, 100), torch.randn(100, 9).t()
    for function, factor in ((torch.ops.training.scale, 2), (functions["tuned"], 4)):
        kept = grad.clone()
        out = function(x)
        torch.testing.assert_close(out, x * factor)
        torch.testing.assert_close(torch.autograd.grad(out, x, grad)[0], kept * factor)
        assert torch.equal(grad, kept)
    torch.testing.assert_close(functions["Product"].apply(x, x + 1, 4.0)[0], x * (x + 1) * 4)
    assert functions["gate"](*torch.empty(2, 7, 5, device="meta")).shape == (7, 5)


def check(path, *, has_source):
    functions = tff.load(path)
    names = {name.rpartition("::")[2] for name in functions}
    assert names == {call.function for call in CALLS.values()}
    compiled = [name for name, call in CALLS.items() if call.function not in LAUNCHERS]
    if not has_source:
        # This backward returns one tensor twice, which only its source can show to a compiler.
        compiled.remove("a list")
    with tff.frozen():
        check_eager(functions)
        check_other_calls(functions)
        check_compiled(functions, compiled)
    assert not any(tff.stats(function).python_calls for function in functions.values())
    if has_source:
        # Where tracing is allowed, a graph gets today's forward and backward of a built-in op.
        check_compiled(functions, ["cross_entropy", "linear_cross_entropy"])
    return functions
