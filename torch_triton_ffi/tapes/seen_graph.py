"""Describes an autograd graph, so that the one of a trace can be compared with the real one."""

import collections
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from .. import _compat
from ..trace.symbols import hint_of


def nodes_behind(roots: Iterable[Any], is_inside: Callable[[Any], bool] = bool) -> list[Any]:
    """The nodes that a gradient reaches from the nodes `roots`, as far as `is_inside` holds."""
    found: dict[Any, None] = {}
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node is not None and node not in found and is_inside(node):
            found[node] = None
            pending += (earlier for earlier, _ in node.next_functions)
    return list(found)


def what_ops_save(
    nodes: Iterable[Any], tensor_of: Callable[[Any], torch.Tensor] | None
) -> collections.Counter[Any]:
    """Counts the nodes of torch's own ops that save tensors, by their names and what they save.

    That shows whether a composite op, such as attention, has chosen the same kernel in both graphs.
    `tensor_of` undoes the pack hook. If it is None, only the names are compared.
    """

    def describe(saved: Any) -> Any:
        tensor = tensor_of and tensor_of(saved)
        if not isinstance(tensor, torch.Tensor):
            return None
        sizes = tuple(map(hint_of, tensor.shape))
        # Attention's fakes cannot know the device of the seed and the offset that it saves.
        may_be_seed = not tensor.dtype.is_floating_point and math.prod(sizes) <= 2
        return None if may_be_seed else (sizes, tensor.dtype, tensor.device)

    return collections.Counter(
        (node.name(), *map(describe, saved))
        for node in nodes
        if not _compat.function_of_node(node) and (saved := _compat.saved_by(node))
    )


@dataclass(frozen=True)
class SeenGraph:
    """The graph that a real call has built. It keeps none of that graph alive."""

    # The positions, among the flat results, of the tensors that require grad, of those that have a
    # node from this call, and of the views among those that may be written.
    requiring_grad: set[int]
    with_history: set[int]
    plain_views: set[int]
    ops: collections.Counter[Any]
    functions: set[type]
    has_hooks: bool

    @classmethod
    def of(cls, results: list[Any], first_node: int, inputs: Collection[Any]) -> "SeenGraph":
        """`first_node` numbers the call's first node, and `inputs` are its arguments' nodes."""
        recent, outside = range(first_node, _compat.next_node_number()), set(inputs)

        def is_inside(node: Any) -> bool:
            return node not in outside and _compat.number_of_node(node) in recent

        tensors = {i: t for i, t in enumerate(results) if isinstance(t, torch.Tensor)}
        histories = {i: _compat.history_of(tensor) for i, tensor in tensors.items()}
        histories = {i: node for i, node in histories.items() if node and is_inside(node)}
        nodes = nodes_behind(histories.values(), is_inside)
        has_hooks = _compat.saved_tensors_hooks() is not None
        return cls(
            requiring_grad={i for i, tensor in tensors.items() if tensor.requires_grad},
            with_history=set(histories),
            plain_views={
                i for i in histories if _compat.base_of_plain_view(tensors[i]) is not None
            },
            ops=what_ops_save(nodes, None if has_hooks else lambda tensor: tensor),
            functions=set(filter(None, map(_compat.function_of_node, nodes))),
            has_hooks=has_hooks,
        )
