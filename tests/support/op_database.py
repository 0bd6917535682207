"""Turns the samples of torch's own test database into functions of tensors."""

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from helpers import DEVICE


def comparable_ops():
    """The ops whose results follow from their arguments alone."""
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    return list(filter(_is_comparable, op_db))


def _is_comparable(op):
    """The database wraps each random op in a lambda that sets the seed."""
    is_random = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
    is_undefined = "empty" in op.name or "resize" in op.name or "max_unpool" in op.name
    return (
        op.supports_dtype(torch.float32, DEVICE)
        and not (is_random or is_undefined)
        and not op.name.startswith(("sparse", "jiterator", "as_strided"))
    )


def flat_samples(op, requires_grad=False):
    """Each sample as the leaves and the structure of its arguments."""
    samples = op.sample_inputs_func(op, DEVICE, torch.float32, requires_grad)
    return [tree_flatten(((each.input, *each.args), each.kwargs)) for each in samples]


def tensors_in(leaves):
    return [leaf for leaf in leaves if torch.is_tensor(leaf)]


def largest(samples):
    return max(samples, key=lambda sample: sum(map(torch.numel, tensors_in(sample[0]))))


def function_of(op, leaves, structure):
    """A function that calls `op` as the sample does, but on the tensors that it is given."""
    constants = tuple(... if torch.is_tensor(leaf) else leaf for leaf in leaves)

    def function(*tensors):
        remaining = list(tensors)
        filled = [remaining.pop(0) if leaf is ... else leaf for leaf in constants]
        args, kwargs = tree_unflatten(filled, structure)
        return op.op(*args, **kwargs)

    return function
