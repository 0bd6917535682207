"""Checks that a compiled forward leaves on `ctx` what its fake run did.

The backward is compiled from the fake run, with that run's numbers as constants. They differ from
the real ones only if the forward depends on more than its arguments, as on a random seed.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ... import _compat
from ..._errors import TffRuntimeError
from ...autograd.layout import PackedContext
from ...autograd.values import Kind, Recipe
from ...kernel.arguments import leaves, tensors_in

# Stands in the text for a number that depends on a dynamic size. It matches any number.
_SYMBOLIC = ["symbolic"]
_TENSOR_KINDS = (Kind.TENSOR, Kind.DETACHED, Kind.RESHAPE, Kind.STRIDED)


def _leaves(recipe: Recipe, numbers: Iterator[Any]) -> list[Any]:
    """Flattens a recipe, with each number in its place and a placeholder for each tensor."""
    kind, *parts = recipe
    if kind in (Kind.INT, Kind.FLOAT):
        return [kind, next(numbers)]
    inner = [
        leaf
        for part in parts
        for leaf in (_leaves(part, numbers) if isinstance(part, list) else [part])
    ]
    # Which tensor holds a view's memory makes no difference.
    return [Kind.TENSOR] if kind in _TENSOR_KINDS else [kind, *inner]


def _outline(packed: PackedContext) -> dict[str, list[Any]]:
    """The leaves of `saved_tensors` and of each attribute of a context, by name."""
    numbers = iter(packed.numbers)
    _, saved, for_jvp, (_, *attributes) = packed.layout.recipe
    parts = {"saved_tensors": [*_leaves(saved, numbers), *_leaves(for_jvp, numbers)]}
    parts["saved_tensors"].append(len(packed.intermediates))
    for _, (_, name), recipe in attributes:
        parts[name] = _leaves(recipe, numbers)
    return parts


def as_text(packed: PackedContext) -> str:
    """Describes the context of a fake run, for `GradRequest.expected`."""
    return json.dumps(_outline(packed), separators=(",", ":"), default=lambda _: _SYMBOLIC)


def check_real_run(text: str, packed: PackedContext, inputs_and_results: Sequence[Any]) -> None:
    """Raises if the context of a real run differs from the one that `text` describes."""
    expected, actual = json.loads(text), _outline(packed)

    def agree(wanted: Any, found: Any) -> bool:
        if wanted in (_SYMBOLIC, found):
            return True
        # Fake and real tensors may differ in the stride of a dimension that has one element.
        tensors = tensors_in((inputs_and_results, packed.intermediates))
        dims = (dim for t in tensors for dim in zip(t.shape, t.stride(), strict=True))
        return type(wanted) is int and any(n <= 1 and stride == found for n, stride in dims)

    for name in {**expected, **actual}:
        wanted, found = expected.get(name, []), actual.get(name, [])
        if len(wanted) != len(found) or not all(map(agree, wanted, found)):
            raise _difference(packed, name)


def check_fake_runs(first: PackedContext, second: PackedContext) -> None:
    """Raises if two fake runs differ in a symbolic number, which `check_real_run` cannot check."""
    others = _outline(second)
    for name, parts in _outline(first).items():
        for one, other in zip(parts, others[name], strict=True):
            if isinstance(one, torch.SymInt) and _compat.differ_by_constant(one, other):
                raise _difference(first, name)


def refuse_drawn_numbers(op_name: str, numbers: list[Any], arguments_and_results: Any) -> None:
    """Raises for a number such as `torch.randint(...).item()`, which a graph cannot pass on."""
    if _compat.has_own_data_dependent_number(numbers, list(leaves(arguments_and_results))):
        raise TffRuntimeError(
            f"{op_name}: under torch.compile, expected ctx to hold no number that was read from a "
            "tensor, such as a random seed, but it does. Keep it in a tensor."
        )


def _difference(packed: PackedContext, name: str) -> RuntimeError:
    return TffRuntimeError(
        f"{packed.layout.op_name}: under torch.compile, expected ctx.{name} to depend only on the "
        "arguments, but it differs from one run of the forward to the next. Pass it as an "
        "argument, or keep it in a tensor."
    )
