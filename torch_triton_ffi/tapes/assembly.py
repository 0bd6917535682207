"""Turns the notes of a trace into tapes, and into the context from which C++ makes their nodes.

Each piece of pieces.py gets a tape and a node. A tensor that one piece makes and another uses is an
output of the first node and an input of the second.

Note [Results that are views]
A write to a view must reach the history of its base and of the base's other views. So if the caller
can see any of those, the view is no output of our node. Its base is, and C++ makes the result again
as a view of that.
"""

import collections
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from .. import _compat
from .._errors import Untraceable
from ..plan import expr
from ..plan.steps import Allocate
from ..trace.builder import PlanBuilder
from ..trace.gradients import TapeResults
from ..trace.inputs import TensorInput
from .encoding import Numbers, TapeWriter
from .header import KEPT_ON_CONTEXT, NO_NODE, NodeHeader, SavedHeader, bit_of_input, header_of
from .notes import Note, Notes, OpCall, Saved
from .pieces import Piece, pieces_of
from .seen_graph import SeenGraph, nodes_behind
from .tape import Tape, Tapes

# Tensors by their ids. A tensor's own `==` and hash are of no use here.
TensorSet = dict[int, torch.Tensor]

_TANGLED = "its results share a view that it has written in place; write to a clone"
_MAY_WRITE_SAVED = (
    "it writes an argument, which may be a view of a tensor that autograd has saved; "
    "write it before the other calls, or write to a clone"
)


@dataclass(eq=False)
class _Node:
    """One node of ours. Its `inputs` are the tensors that it has edges to."""

    piece: Piece
    writer: TapeWriter
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]

    def tape(self, saved: list[Saved]) -> Tape:
        own_saved = [saved[position].tensor for position in sorted(self.piece.saved)]
        return self.writer.tape(self.inputs, self.outputs, own_saved)


def assemble(
    tapes: Tapes,
    builder: PlanBuilder,
    notes: Notes,
    results: list[Any],
    with_history: dict[int, torch.Tensor],
    seen: SeenGraph,
) -> TapeResults:
    """`with_history` has the results that the function's calls have given a node, by position."""
    bases = _bases_of_shared_views(builder, with_history, seen)
    outputs = {id(t): t for t in (bases.get(id(t), t) for t in with_history.values())}
    outputs = {key: tensor for key, tensor in outputs.items() if not builder.is_given(tensor)}
    pieces = pieces_of(builder, notes, list(outputs.values()))
    needs_offsets = any(_reads_offsets(note) for piece in pieces for note in piece.notes)
    numbers = Numbers(builder.symbols, needs_offsets)
    nodes = [_node_for(piece, numbers) for piece in pieces]
    _choose_outputs(builder, nodes, outputs)
    saved = _saved_headers(builder, notes.saved, nodes)

    # A saved tensor that no node reads is still shown to a pack hook, as it is in eager mode.
    shown = [
        each.tensor if header.readers or (seen.has_hooks and not each.is_kept_on_context) else None
        for each, header in zip(notes.saved, saved, strict=True)
    ]
    context = _Context(builder, results, outputs, shown)
    headers = [
        NodeHeader(
            tapes.number_of(node.tape(notes.saved)),
            list(map(context.position_of, node.inputs)),
            list(map(context.position_of, node.outputs)),
        )
        for node in nodes
    ]
    remade = {id(view): view for view in with_history.values() if id(view) in bases}
    views = [(context.position_of(remade[key]), context.position_of(bases[key])) for key in bases]
    return TapeResults(context.tensors, header_of(headers, saved, views), numbers.exprs, set(bases))


class _Context:
    """The tensors that the forward's plan returns after the function's results. See header.py."""

    def __init__(
        self, builder: PlanBuilder, results: list[Any], outputs: TensorSet, saved: list[Any]
    ) -> None:
        self._builder = builder
        self._outputs = outputs
        self._result_count = len(results)
        self._positions: dict[int, int] = {
            id(value): i for i, value in reversed(list(enumerate(results)))
        }
        self.tensors: list[torch.Tensor | None] = saved

    def position_of(self, tensor: torch.Tensor) -> int:
        """Adds the tensor if it is not among the results and has not been added yet."""
        if id(tensor) not in self._positions:
            self._positions[id(tensor)] = self._result_count + len(self.tensors)
            is_visible = id(tensor) in self._outputs or self._builder.is_given(tensor)
            self.tensors.append(tensor if is_visible else self._expanded_scalar_like(tensor))
        return self._positions[id(tensor)]

    def _expanded_scalar_like(self, tensor: torch.Tensor) -> torch.Tensor:
        """Of a tensor that only links two nodes, the history matters and the memory does not."""
        builder = self._builder
        scalar = _compat.new_fake_tensor(
            builder.fake_mode, (), (), 0, tensor.dtype, tensor.device, False
        )
        builder.steps.append(Allocate(*builder.add_root(scalar, is_aligned=True)))
        return _compat.new_fake_view(scalar, tensor.shape, [0] * tensor.dim(), 0)


def _bases_of_shared_views(
    builder: PlanBuilder, with_history: dict[int, torch.Tensor], seen: SeenGraph
) -> TensorSet:
    """Each base, by the id of the result that is made again from it.

    See Note [Results that are views].
    """
    distinct = {id(tensor): tensor for tensor in with_history.values()}
    results_in = collections.Counter(builder.root_of(tensor).slot for tensor in distinct.values())
    graph = nodes_behind(tensor.grad_fn for tensor in distinct.values())
    used = {edge for node in graph for edge in _edges_from(node)}
    bases = {}
    for view in (with_history[position] for position in sorted(seen.plain_views)):
        root = builder.root_of(view)
        if root.is_new and results_in[root.slot] == 1:
            continue
        base = _compat.base_of_plain_view(view)
        if base is None or base.dtype != view.dtype or not _compat.is_dense(base):
            raise Untraceable(
                "it returns a view of a tensor that has gaps or another dtype; return a clone of it"
            )
        if _edge_to(view) in used:
            raise Untraceable("it returns a view that it also computes with; return a clone of it")
        bases[id(view)] = base
    return bases


def _edge_to(tensor: torch.Tensor) -> Hashable:
    """Where autograd sends the tensor's gradient. A leaf goes by its id."""
    node = _compat.history_of(tensor)
    return id(tensor) if node is None else (node, tensor.output_nr)


def _edges_from(node: Any) -> list[Any]:
    """Where a node sends its gradients, in the terms of `_edge_to`."""
    return [
        id(earlier.variable) if hasattr(earlier, "variable") else (earlier, number)
        for earlier, number in node.next_functions
        if earlier is not None
    ]


def _reads_offsets(note: Note) -> bool:
    """Whether the call's node depends on where in its storage a tensor starts."""
    is_strided = isinstance(note.call, OpCall) and "as_strided" in note.call.op.__name__
    return is_strided or any(map(_compat.is_view, note.written))


def _node_for(piece: Piece, numbers: Numbers) -> _Node:
    """The piece's node, which has no outputs yet."""
    writer = TapeWriter(numbers)
    for note in piece.notes:
        writer.add(note)
    own = set(piece.nodes)
    edges = (edge for node in piece.nodes for edge in _edges_from(node))
    leaving = {edge for edge in edges if isinstance(edge, int) or edge[0] not in own}
    inputs = [tensor for tensor in writer.inputs if _edge_to(tensor) in leaving]
    if len(inputs) != len(leaving):
        raise Untraceable(_TANGLED)
    return _Node(piece, writer, inputs, [])


def _choose_outputs(builder: PlanBuilder, nodes: list[_Node], results: TensorSet) -> None:
    """A node outputs the function's results that it makes, and what other nodes use of it."""
    owners = {each: node for node in nodes for each in node.piece.nodes}
    links = {id(t): t for node in nodes for t in node.inputs if not builder.is_given(t)}
    for key, tensor in (results | links).items():
        owner = owners[tensor.grad_fn]
        if key not in owner.writer.changed:
            raise Untraceable(_TANGLED)
        owner.outputs.append(tensor)


def _saved_headers(
    builder: PlanBuilder, saved: list[Saved], nodes: list[_Node]
) -> list[SavedHeader]:
    headers = [SavedHeader(NO_NODE, 0)] * len(saved)
    read = []
    for number, node in enumerate(nodes):
        for position, readers in _readers_of_saved(node).items():
            if saved[position].is_kept_on_context:
                readers = KEPT_ON_CONTEXT
            elif readers:
                read.append(saved[position])
            headers[position] = SavedHeader(number, readers)
    _check_not_written_since(builder, read)
    return headers


def _readers_of_saved(node: _Node) -> dict[int, int]:
    """For each tensor that the node saves, the inputs whose gradients need it. See header.py."""
    of_edges = {_edge_to(tensor): bit_of_input(i) for i, tensor in enumerate(node.inputs)}
    of_nodes: dict[Any, int] = {}
    found: dict[int, int] = {}
    of_the_rest = 0
    for each in node.piece.nodes:
        of_nodes[each] = 0
        for edge in _edges_from(each):
            of_nodes[each] |= of_edges.get(edge) or of_nodes[edge[0]]
        # The recorder's pack hook has left a position in the place of each saved tensor.
        positions = (packed for packed in _compat.saved_by(each) if type(packed) is int)
        found |= dict.fromkeys(positions, of_nodes[each])
        # The node of a write to a view hides another node, and with it what that has saved.
        if each.name().endswith("CopySlices"):
            of_the_rest |= of_nodes[each]
    return {position: found.get(position, of_the_rest) for position in node.piece.saved}


def _check_not_written_since(builder: PlanBuilder, saved: list[Saved]) -> None:
    """C++ saves a tensor after the whole plan has run, too late for autograd to notice a write."""
    # The arguments that are written after autograd has saved a tensor that the caller can see.
    written_later: dict[int, TensorInput] = {}
    for each in saved:
        root = builder.root_of(each.tensor)
        if builder.written[root.slot.index] != each.writes_before:
            raise Untraceable("it writes a tensor that autograd has saved; write to a clone of it")
        writes = [] if root.is_new else builder.argument_writes[each.argument_writes_before :]
        if writes and root.slot.index >= len(builder.inputs.tensors):
            raise Untraceable(_MAY_WRITE_SAVED)  # No guard compares an outside tensor's storage.
        written_later |= {argument.slot: argument for argument in writes}
    for argument in written_later.values():
        is_shared = expr.shares_storage(argument.slot, argument.name)
        if builder.inputs.shares_storage(argument):
            builder.symbols.require(is_shared)
            raise Untraceable(_MAY_WRITE_SAVED)
        builder.symbols.require(expr.negation(is_shared))
