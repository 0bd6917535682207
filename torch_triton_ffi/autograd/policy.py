"""How the gradients of an op and of a launcher differ. All else in this package is shared.

An op follows torch.library's rules, so that compilers, modes and transforms can handle it. A
launcher is hidden from all of those, and behaves as its autograd.Function would.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Policy:
    """The rules for one kind of function. C++ reads the last three, in backward_node.h."""

    # Whether the forward may write an argument and pass it to `ctx.mark_dirty`.
    allows_mark_dirty: bool
    # Whether tensors in a list, among the arguments or the results, take part in autograd.
    looks_inside_lists: bool
    # Whether a view on `ctx` is saved as its base and its geometry. No op may return an alias.
    saves_views_as_bases: bool
    # Whether a tensor that is an attribute of `ctx` counts as saved for backward. If it does not,
    # its version is not checked and the backward does not free it.
    saves_attributes: bool
    # Whether the backward is an op, which a compiler can trace and which writes only copies of its
    # arguments. Such a backward can safely be called again after a miss.
    backward_is_op: bool
    # Whether the node notices that the backward changed `ctx`, and then refuses a second backward.
    backward_may_change_context: bool
    # Whether a second derivative raises on reaching a saved tensor that is neither an input nor an
    # output. Otherwise that tensor counts as a constant, as it does in torch.
    refuses_gradients_of_intermediates: bool


OP_POLICY = Policy(
    allows_mark_dirty=False,
    looks_inside_lists=True,
    saves_views_as_bases=True,
    saves_attributes=True,
    backward_is_op=True,
    backward_may_change_context=False,
    refuses_gradients_of_intermediates=True,
)
LAUNCHER_POLICY = Policy(
    allows_mark_dirty=True,
    looks_inside_lists=False,
    saves_views_as_bases=False,
    saves_attributes=False,
    backward_is_op=False,
    backward_may_change_context=True,
    refuses_gradients_of_intermediates=False,
)
