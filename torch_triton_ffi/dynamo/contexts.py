"""Leaves a graph's contexts when a trace of the graph stops midway.

Dynamo turns a `with` block, such as autocast or a `torch.func` transform, into one call that enters
it and one that leaves it. The graph has no `finally`, so a failed trace would leave the context on
for the rest of the program. Here a failed trace still makes the graph's remaining calls of that
kind, which ends in the state that the real run has ended in.
"""

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .. import _compat
from ..trace.current import is_tracing
from ..user_code.reach import standing_for

# The results of the context calls that the running trace of a graph has made so far.
_results: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("results")


def function_of(module: GraphModule) -> Callable[..., Any]:
    """The graph as a function that is safe to trace."""
    graph = module.graph
    calls = list(filter(_is_context_call, graph.nodes))
    for call in calls:
        with graph.inserting_after(call):
            graph.call_function(_note_result, (call,))
    # A module of Dynamo's own would generate its `forward` only on the first call.
    forward = GraphModule(module, graph).forward

    def run(*args: Any) -> Any:
        if not is_tracing():
            return forward(*args)
        results: list[Any] = []
        token = _results.set(results)
        try:
            return forward(*args)
        finally:
            _results.reset(token)
            _make_remaining_calls(calls, results)

    return standing_for(run, forward)


def _is_context_call(node: Node) -> bool:
    """Whether the node calls one of torch's functions for its effect, and involves no tensor."""
    if node.op != "call_function" or _compat.is_symbolic_example(node):
        return False
    values = map(_compat.example_value_of, (node, *node.all_input_nodes))
    is_torchs = str(getattr(node.target, "__module__", "")).startswith("torch")
    return is_torchs and not any(isinstance(value, torch.Tensor | tuple | list) for value in values)


def _note_result(result: Any) -> None:
    if is_tracing():
        _results.get().append(result)


def _make_remaining_calls(calls: list[Node], results: list[Any]) -> None:
    known = dict(zip(calls, results, strict=False))

    def value_of(node: Node) -> Any:
        """A context that is entered here is left at once, so any batch size will do for vmap."""
        return known[node] if node in known else _compat.example_number_of(node)

    for call in calls[len(results) :]:
        with contextlib.suppress(Exception):  # The trace has an error to report already.
            function: Any = call.target
            known[call] = function(*map_arg(call.args, value_of), **map_arg(call.kwargs, value_of))
