"""Divides a function's calls among the nodes that will stand for them.

Note [One node for each set of results]
A backward runs every node that it can reach, frees what those have saved, and calls their hooks. So
a backward from some of a function's results must reach no more than it would in eager mode. Calls
share a node only if the same results depend on them, and a function with one result has one node.

In `y = f(x); return y, g(y)`, that gives `f` and `g` a node each, so a hook on `y` also sees the
gradient that comes through `g`.
"""

import bisect
import collections
import graphlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _compat
from .._errors import Untraceable
from ..trace.builder import PlanBuilder
from .function_nodes import is_source
from .notes import Note, Notes, OpCall
from .seen_graph import nodes_behind

# A set of the function's results, with one bit for each.
Results = int


@dataclass(eq=False)
class Piece:
    """The part of a trace that one node of ours stands for."""

    notes: list[Note] = field(default_factory=list)
    # The nodes of the trace's graph, each after those that it passes gradients to.
    nodes: list[Any] = field(default_factory=list)
    saved: list[int] = field(default_factory=list)  # Positions in `Notes.saved`.


def pieces_of(builder: PlanBuilder, notes: Notes, outputs: Sequence[torch.Tensor]) -> list[Piece]:
    """The pieces that `outputs` depend on, each after those whose tensors it uses."""
    dependents = _dependents_of_nodes(outputs)
    pieces = collections.defaultdict[Results, Piece](Piece)
    for node, results in reversed(dependents.items()):
        pieces[results].nodes.append(node)
    of_calls = _dependents_of_calls(notes, dependents)
    for call, results in zip(notes.calls, of_calls, strict=True):
        if results:
            pieces[results].saved += call.saved
    of_notes = _dependents_of_notes(
        notes, of_calls, {id(t): dependents[t.grad_fn] for t in outputs}
    )
    for note, results in of_notes.items():
        pieces[results].notes.append(note)
    _check_writes_stay_in_one_piece(builder, of_notes)
    # Autograd runs later nodes first, so this order also keeps that of eager mode where it can.
    last_use = {results: position for position, results in enumerate(of_notes.values())}
    order = sorted(pieces, key=lambda results: (-results.bit_count(), last_use.get(results, 0)))
    return [pieces[results] for results in order]


def _dependents_of_nodes(outputs: Sequence[torch.Tensor]) -> dict[Any, Results]:
    """The results that depend on each node, in an order in which autograd could run the nodes."""
    nodes = nodes_behind(
        (tensor.grad_fn for tensor in outputs),
        lambda node: not (is_source(node) or hasattr(node, "variable")),
    )
    earlier = {node: [each for each, _ in node.next_functions if each] for node in nodes}
    order = reversed(list(graphlib.TopologicalSorter(earlier).static_order()))
    dependents = {node: 0 for node in order if node in earlier}
    for position, tensor in enumerate(outputs):
        dependents[tensor.grad_fn] |= 1 << position
    for node in dependents:
        for each in filter(dependents.__contains__, earlier[node]):
            dependents[each] |= dependents[node]
    return dependents


def _dependents_of_calls(notes: Notes, of_nodes: dict[Any, Results]) -> list[Results]:
    """The results that depend on the nodes of each of `notes.calls`."""
    ends = [call.next_node for call in notes.calls]
    dependents = [0] * len(ends)
    for node, results in of_nodes.items():
        position = bisect.bisect_right(ends, _compat.number_of_node(node))
        # A view whose base has been written gets its node only when that is asked for.
        if position == len(ends):
            continue
        if dependents[position] not in (0, results):
            raise Untraceable(
                "its results depend on different parts of one torch call; return only one of them"
            )
        dependents[position] = results
    return dependents


def _dependents_of_notes(
    notes: Notes, of_calls: list[Results], of_outputs: dict[int, Results]
) -> dict[Note, Results]:
    """The notes that a tape must have, in order, each with the results that depend on it.

    A view is among them even if it has no node in the graph, since a later write may have replaced
    that node or have given the view its first history.
    """
    of_tensors, found = dict(of_outputs), {}
    for call, results in reversed(list(zip(notes.calls, of_calls, strict=True))):
        for note in reversed(call.notes):
            if results and note.has_node:
                found[note] = results
            elif isinstance(note.call, OpCall) and note.call.op.is_view:
                used = (t for t in note.made if t.requires_grad and id(t) in of_tensors)
                found.update((note, of_tensors[id(tensor)]) for tensor in used)
            if note in found:
                of_tensors.update((id(tensor), found[note]) for tensor, _ in note.used)
    return dict(reversed(found.items()))


def _check_writes_stay_in_one_piece(builder: PlanBuilder, of_notes: dict[Note, Results]) -> None:
    """A tensor passes from one piece to another only with its final history."""
    users = collections.defaultdict[Any, set[Results]](set)
    for note, results in of_notes.items():
        for tensor in (*note.made, *(tensor for tensor, _ in note.used)):
            users[builder.root_of(tensor).slot].add(results)
        if any(len(users[builder.root_of(tensor).slot]) > 1 for tensor in note.written):
            raise Untraceable(
                "it writes a tensor in place that another of its results also depends on; "
                "write to a clone"
            )
