"""The integers from which C++ makes the autograd nodes of a call that has a tape.

After its flat results, the forward's plan returns a list of tensors, this header, and the nodes'
numbers. The list starts with the saved tensors, in the order in which eager mode saves them, which
checkpointing relies on. A position counts through the flat results and then through that list.
`AttachTape` in csrc/torch/autograd/autograd.cc reads the header, in which each list is preceded by
its length.
"""

from collections.abc import Sequence
from typing import NamedTuple

# These are mirrored by csrc/torch/autograd/tape_node.h. A tensor that is an attribute of a
# Function's `ctx` is neither freed by the backward nor shown to saved-tensor hooks.
KEPT_ON_CONTEXT = -1
NO_NODE = -1


def bit_of_input(position: int) -> int:
    return 1 << min(position, 62)


class NodeHeader(NamedTuple):
    """The number of one node's tape, and the positions of its tensors."""

    tape: int
    inputs: Sequence[int]
    outputs: Sequence[int]


class SavedHeader(NamedTuple):
    """Which node has one saved tensor. It is NO_NODE if no result depends on that tensor."""

    node: int
    # A bit for each of the node's inputs whose gradient needs the tensor, or KEPT_ON_CONTEXT.
    readers: int


def header_of(
    nodes: Sequence[NodeHeader], saved: Sequence[SavedHeader], views: Sequence[tuple[int, int]]
) -> list[int]:
    """`views` has the positions of each result that is made again as a view, and of its base."""
    words = [len(nodes)]
    for tape, inputs, outputs in nodes:
        words += [tape, len(inputs), *inputs, len(outputs), *outputs]
    for pairs in (saved, views):
        words += [len(pairs), *(word for pair in pairs for word in pair)]
    return words
