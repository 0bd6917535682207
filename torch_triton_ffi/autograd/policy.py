"""How the gradients of an op and of a launcher differ. All else in this package is shared.

An op follows torch.library's rules, so that compilers, modes and transforms can handle it. A
launcher is hidden from all of those, and behaves as its autograd.Function would.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Policy:
    """The rules for one kind of function. The defaults are an op's.

    C++ reads the last four, in backward_node.h.
    """

    # Whether the forward is an op. If so, all of these hold, and otherwise none does:
    # - It may not write an argument and pass it to `ctx.mark_dirty`.
    # - Tensors in a list, among the arguments or the results, take part in autograd.
    # - A view on `ctx` is saved as its base and its geometry, because no op may return an alias.
    # - A tensor that is an attribute of `ctx` counts as saved for backward. So its version is
    #   checked, and the backward frees it.
    forward_is_op: bool = True
    # Whether the backward is an op, which a compiler can trace and which writes only copies of its
    # arguments. Such a backward can safely be called again after a miss.
    backward_is_op: bool = True
    # Whether the node notices that the backward changed `ctx`, and then refuses a second backward.
    backward_may_change_context: bool = False
    # Whether a second derivative raises on reaching a saved tensor that is neither an input nor an
    # output. Otherwise that tensor counts as a constant, as it does in torch.
    refuses_gradients_of_intermediates: bool = True
    # Whether the node hands its gradients and saved tensors over to the backward's plan, which
    # frees each after its last use.
    backward_frees_arguments: bool = False


OP_POLICY = Policy()
LAUNCHER_POLICY = Policy(
    forward_is_op=False,
    backward_is_op=False,
    backward_may_change_context=True,
    refuses_gradients_of_intermediates=False,
)
# The node of a launcher whose backward is derived from a tape.
TAPE_POLICY = dataclasses.replace(LAUNCHER_POLICY, backward_frees_arguments=True)
