"""Turns the notes of a trace into tapes, and into the context from which C++ makes their nodes.

Note [Results that are used inside]
In `y = f(x); return y, g(y)`, a hook on `y` must see the gradient that comes through `g` too. One
node for the whole function would hide that part. So the tape is cut after the call that makes `y`,
and each piece gets a node. Any other tensor that crosses the cut becomes an output of one node and
an input of the next. An expanded scalar stands for it, because only its history matters.

Note [Results that are views]
A write to a view must reach the history of its base and of the base's other views. So if the caller
can see any of those, the view is no output of our node. Its base is, and C++ makes the result again
as a view of that.
"""

import bisect
import collections
import graphlib
from typing import Any

import torch

from .. import _compat
from .._errors import Untraceable
from ..plan.steps import Allocate
from ..trace.builder import PlanBuilder
from ..trace.gradients import TapeResults
from .encoding import Numbers, TapeWriter
from .function_nodes import is_source
from .header import ALL_OUTPUTS, KEPT_ON_CONTEXT, NodeHeader, bit_of_output, header_of
from .notes import Boundary, Note, Notes, OpCall
from .seen_graph import SeenGraph, nodes_behind
from .tape import Tapes

# Tensors by their ids. A tensor's own `==` and hash are of no use here.
TensorSet = dict[int, torch.Tensor]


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
    nodes = nodes_behind(tensor.grad_fn for tensor in outputs.values())
    edges = {edge for node in nodes for edge in node.next_functions}
    all_edges = {
        e for n in nodes_behind(t.grad_fn for t in with_history.values()) for e in n.next_functions
    }
    if any(id(t) in bases and (t.grad_fn, t.output_nr) in all_edges for t in with_history.values()):
        raise Untraceable("it returns a view that it also computes with; return a clone of it")
    used_inside = {key for key, t in outputs.items() if (t.grad_fn, t.output_nr) in edges}

    ends = _ends_of_pieces(notes, used_inside) if outputs else []
    needed = _needed_calls(notes.calls, outputs)
    numbers = Numbers(builder.symbols, needs_offsets=any(map(_reads_offsets, needed)))
    writers = [TapeWriter(numbers) for _ in ends]
    starts = [Boundary(0, 0), *ends]
    for writer, start, end in zip(writers, starts, ends, strict=False):
        for note in notes.calls[start.notes : end.notes]:
            if note in needed:
                writer.add(note)
    outputs_by_piece = _outputs_of_pieces(builder, writers, outputs)
    users = _users_of_saved(builder, notes, outputs, nodes, is_cut=len(ends) > 1)

    # A saved tensor that nothing needs is still shown to a pack hook, as it is in eager mode.
    is_returned = [bool(each) or seen.has_hooks for each in users]
    tensors = [
        each.tensor if flag else None for each, flag in zip(notes.saved, is_returned, strict=True)
    ]
    positions: dict[int, int] = {id(value): i for i, value in reversed(list(enumerate(results)))}

    def position_of(tensor: torch.Tensor) -> int:
        if id(tensor) not in positions:
            positions[id(tensor)] = len(results) + len(tensors)
            is_real = id(tensor) in outputs or builder.is_given(tensor)
            tensors.append(tensor if is_real else _expanded_scalar_like(builder, tensor))
        return positions[id(tensor)]

    reached = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    sources = set(filter(is_source, nodes))

    def is_idle(tensor: torch.Tensor) -> bool:
        return (
            builder.is_given(tensor) and id(tensor) not in reached and tensor.grad_fn not in sources
        )

    headers = []
    for writer, own, start, end in zip(writers, outputs_by_piece, starts, ends, strict=False):
        inputs = [tensor for tensor in writer.inputs if not is_idle(tensor)]
        number = tapes.number_of(writer.tape(inputs, own))
        edges_to, outputs_at = (list(map(position_of, each)) for each in (inputs, own))
        headers.append(NodeHeader(number, edges_to, outputs_at, users[start.saved : end.saved]))
    views = [(positions[key], position_of(base)) for key, base in bases.items()]
    return TapeResults(tensors, header_of(headers, views), numbers.exprs, set(bases))


def _bases_of_shared_views(
    builder: PlanBuilder, with_history: dict[int, torch.Tensor], seen: SeenGraph
) -> TensorSet:
    """Each base, by the id of the result that is made again from it.

    See Note [Results that are views].
    """
    distinct = {id(tensor): tensor for tensor in with_history.values()}
    results_in = collections.Counter(builder.root_of(tensor).slot for tensor in distinct.values())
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
        bases[id(view)] = base
    return bases


def _needed_calls(calls: list[Note], outputs: TensorSet) -> set[Note]:
    """The calls that have made a node, and those whose results have been given a history later."""
    needed, used = set(), set(outputs)
    for note in reversed(calls):
        has_node = note.is_differentiated and any(
            t.requires_grad for t in (*note.made, *note.written)
        )
        is_used_view = any(id(t) in used and t.requires_grad for t in note.made)
        if has_node or is_used_view or not isinstance(note.call, OpCall):
            needed.add(note)
            used.update(id(tensor) for tensor, _ in note.used)
    return needed


def _reads_offsets(note: Note) -> bool:
    """Whether the call's node depends on where in its storage a tensor starts."""
    is_strided = isinstance(note.call, OpCall) and "as_strided" in note.call.op.__name__
    return is_strided or any(map(_compat.is_view, note.written))


def _ends_of_pieces(notes: Notes, used_inside: set[int]) -> list[Boundary]:
    """Where each node's piece of the notes ends. See Note [Results that are used inside]."""
    last_change = {
        id(tensor): position
        for position, note in enumerate(notes.calls)
        for tensor in (*note.made, *note.written)
    }
    counts = [boundary.notes for boundary in notes.boundaries]
    cuts = {notes.boundaries[bisect.bisect_right(counts, last_change[key])] for key in used_inside}
    last = Boundary(len(notes.calls), len(notes.saved))
    if last in cuts:
        raise Untraceable(
            "one of its results is computed from another in one call; return only one"
        )
    return [*sorted(cuts), last]


def _outputs_of_pieces(
    builder: PlanBuilder, writers: list[TapeWriter], outputs: TensorSet
) -> list[list[torch.Tensor]]:
    """Each piece outputs the function's results that it makes, and what later pieces use of it."""
    first_piece: dict[Any, int] = {}
    for piece, writer in enumerate(writers):
        written = (builder.root_of(tensor).slot for tensor in writer.written)
        if any(slot in first_piece for slot in written):
            raise Untraceable(
                "it writes an earlier tensor in place after making a result that it also uses; "
                "write to a clone"
            )
        for tensor in writer.changed.values():
            first_piece.setdefault(builder.root_of(tensor).slot, piece)
    wanted = outputs | {
        id(t): t for writer in writers for t in writer.inputs if not builder.is_given(t)
    }
    owners = {
        key: piece for piece, writer in reversed(list(enumerate(writers))) for key in writer.changed
    }
    by_piece: list[list[torch.Tensor]] = [[] for _ in writers]
    for key, tensor in wanted.items():
        by_piece[owners[key]].append(tensor)
    return by_piece


def _users_of_saved(
    builder: PlanBuilder, notes: Notes, outputs: TensorSet, nodes: list[Any], is_cut: bool
) -> list[int]:
    """For each saved tensor, the outputs whose gradients need it. See header.py."""
    bits = collections.defaultdict[Any, int](int)
    for position, output in enumerate(outputs.values()):
        bits[output.grad_fn] |= ALL_OUTPUTS if is_cut else bit_of_output(position)
    found: dict[int, int] = {}
    hidden = 0  # The users of the nodes that do not show what they save.
    for node in _users_first(nodes):
        for earlier, _ in node.next_functions:
            bits[earlier] |= bits[node]
        found |= {each: bits[node] for each in _compat.saved_by(node) if type(each) is int}
        hidden |= bits[node] if node.name().endswith("CopySlices") else 0
    users = []
    for position, saved in enumerate(notes.saved):
        needed_by = found.get(position, hidden)
        writes = builder.written[builder.root_of(saved.tensor).slot.index]
        if needed_by and not saved.is_kept_on_context and writes != saved.writes_before:
            raise Untraceable("it writes a tensor that autograd has saved; write to a clone of it")
        users.append(KEPT_ON_CONTEXT if saved.is_kept_on_context else needed_by)
    return users


def _users_first(nodes: list[Any]) -> list[Any]:
    """`nodes` in an order in which autograd could run them."""
    order = graphlib.TopologicalSorter({n: [e for e, _ in n.next_functions if e] for n in nodes})
    return list(order.static_order())[::-1]


def _expanded_scalar_like(builder: PlanBuilder, tensor: torch.Tensor) -> torch.Tensor:
    scalar = _compat.new_fake_tensor(
        builder.fake_mode, (), (), 0, tensor.dtype, tensor.device, False
    )
    builder.steps.append(Allocate(*builder.add_root(scalar, is_aligned=True)))
    return _compat.new_fake_view(scalar, tensor.shape, [0] * tensor.dim(), 0)
