"""Adds the code of the ops that a graph can reach to its keys in torch.compile's caches.

A graph names an op but does not hold its code. Without this, a graph that was cached before an op's
fake or backward was edited would still be used afterwards. A graph that reaches none of our ops has
the key that it would have without us.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import _compat
from .._patches import in_torch, when_imported
from ..autograd.backward_arguments import formulas_of
from ..kernel.arguments import leaves
from ..user_code.fingerprint import fingerprint
from ..user_code.reachable import Reachable
from ..user_code.walk import Walk
from . import graph_uses
from .op import Op

_HIDDEN_SUFFIX = re.compile(r"__(forward|backward|autocast)$")


def _named_in(graph: torch.fx.GraphModule | None) -> Iterator[Any]:
    """What the graph and those inside it call, or pass to a call such as `with_effects`."""
    for module in graph.modules() if graph is not None else ():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            yield from filter(callable, leaves((node.target, node.args, node.kwargs)))


def _custom_op_behind(item: Any) -> Any:
    """The custom op, ours or torch's, that `item` calls. A hidden op stands for its public one."""
    name = _compat.op_name_of(item)
    if name is None:
        return None
    return _compat.find_custom_op(name) or _compat.find_custom_op(_HIDDEN_SUFFIX.sub("", name))


def _ops_reached_by(graph: torch.fx.GraphModule | None, inputs: Sequence[Any]) -> list[Op]:
    """The graph's own ops, those of its tensor subclasses, and any that their rules may call."""
    subclasses = _compat.subclass_rules_of(inputs)
    walk = Walk[Any](map(_custom_op_behind, (*_named_in(graph), *Reachable(*subclasses).objects)))
    found = []
    for op in filter(walk.is_first_visit, filter(None, walk)):
        if isinstance(op, Op):
            found.append(op)
        code = op._code() if isinstance(op, Op) else _compat.traced_functions_of(op)
        walk.add(map(_custom_op_behind, Reachable(*filter(callable, leaves(code))).objects))
    return sorted(found, key=repr)


def _digest_for_graph(
    graph: torch.fx.GraphModule | None, inputs: Sequence[Any], is_for_autograd: bool
) -> str | None:
    ops = _ops_reached_by(graph, inputs)
    if is_for_autograd:
        graph_uses.note_covered(ops)
    if not ops:
        return None
    # A graph names a formula by its position among those that the op has had.
    positions = [
        formulas_of(op._contract.name).index(formula)
        for op in ops
        if op._gradient
        for formula in op._gradient.formulas_for_graphs()
    ]
    overlooked = [op._contract.name for op in ops if op._has_overlooked_draws]
    return fingerprint([*positions, *overlooked, *(op._code() for op in ops)])


def extend_compile_cache_keys() -> None:
    when_imported(
        in_torch.COMPILE_CACHE_MODULE,
        lambda: in_torch.compile_cache_keys.install(_digest_for_graph),
    )
    when_imported(
        in_torch.AUTOGRAD_CACHE_MODULE,
        lambda: in_torch.autograd_cache_saves.install(graph_uses.is_key_incomplete),
    )
