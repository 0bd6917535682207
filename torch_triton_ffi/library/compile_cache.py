"""Adds our ops' code to the keys of torch.compile's caches.

A graph names an op but does not hold its code. Without this, a graph that was cached before an op's
fake or backward was edited would still be used afterwards.
"""

import torch

from .._patches import in_torch, when_imported
from ..autograd.backward_arguments import formulas_of
from ..user_code.fingerprint import fingerprint
from .op import defined_ops


def _calls_op(graph: torch.fx.GraphModule | None, name: str) -> bool:
    """Whether the graph, or one inside it, calls the op or one of its hidden ops."""
    modules = graph.modules() if graph is not None else ()
    call = f"torch.ops.{name.replace('::', '.')}"
    return any(
        call in module.code for module in modules if isinstance(module, torch.fx.GraphModule)
    )


def _digest_for_graph(graph: torch.fx.GraphModule | None) -> str:
    """Covers every op, since a graph does not show which ops a backward or a subclass will call."""
    ops = sorted(defined_ops, key=repr)
    # A graph names a formula by its position among those that the op has had.
    positions = [
        formulas_of(op._contract.name).index(formula)
        for op in ops
        if op._gradient
        for formula in op._gradient.formulas_for_graphs()
    ]
    overlooked = [op._contract.name for op in ops if op._has_overlooked_draws]
    called = [name for name in overlooked if _calls_op(graph, name)]
    return fingerprint([*positions, *called, *(op._code() for op in ops)])


def extend_compile_cache_keys() -> None:
    install = in_torch.compile_cache_keys.install
    when_imported(in_torch.COMPILE_CACHE_MODULE, lambda: install(_digest_for_graph))
