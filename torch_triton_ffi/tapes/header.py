"""The integers from which C++ makes the autograd nodes of a call that has a tape.

After its flat results, the forward's plan returns a list of tensors, this header, and the nodes'
numbers. The list starts with the saved tensors of each node in turn. A position counts through the
flat results and then through that list. `AttachTape` in csrc/torch/autograd/autograd.cc reads the
header, in which each list is preceded by its length.
"""

from collections.abc import Sequence
from typing import NamedTuple

# These are mirrored by csrc/torch/autograd/tape_node.h. A saved tensor's users are the outputs
# whose gradients need it, with one bit for each. A tensor that is an attribute of a Function's
# `ctx` is neither freed by the backward nor shown to saved-tensor hooks.
KEPT_ON_CONTEXT = -1
ALL_OUTPUTS = 2**63 - 1


def bit_of_output(position: int) -> int:
    return 1 << min(position, 62)


class NodeHeader(NamedTuple):
    """One node's tape, the positions of its tensors, and the users of each tensor that it saves."""

    tape: int
    inputs: Sequence[int]
    outputs: Sequence[int]
    users: Sequence[int]


def header_of(nodes: Sequence[NodeHeader], views: Sequence[tuple[int, int]]) -> list[int]:
    """`views` has the positions of each result that is made again as a view, and of its base."""
    words = [len(nodes)]
    for tape, *lists in nodes:
        words += [tape, *(word for each in lists for word in (len(each), *each))]
    return [*words, len(views), *(position for pair in views for position in pair)]
