"""What the C++ in csrc/torch/autograd is told about a formula, and how it calls back to Python."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypedDict

import torch

from .. import _compat, _native
from ..runtime.miss_handler import MissHandler
from .backward import differentiate, intermediate_error
from .backward_arguments import Grads
from .layout import layout_numbered
from .policy import Policy

# A backward that has changed its `ctx` adds this after its gradients, and the node takes it off.
# Only a result can carry the news, because a plan has no other effects. Bundles store such plans.
CONTEXT_CHANGED = (None,)


# A node that has a tape in place of a layout names it by `~index`, where this is what runs it.
tape_backwards: list[Callable[[Grads, Any, Any], Any]] = []


class NativeGradient(TypedDict, total=False):
    """Tells C++ how to differentiate a function. If it is empty, Python builds every graph."""

    # What a backward raises, for an op that has no formula. It comes with no other field.
    error: str
    # These five are for the nodes.
    node_name: str
    policy: dict[str, bool]
    backward_runner: Any  # The backward's plan runner.
    intermediate_error: str
    changed_context_error: str
    # An op also gives the name and the plan runner of its hidden forward.
    forward_name: str
    forward_runner: Any


def native_gradient(name: str, policy: Policy, backward: MissHandler) -> NativeGradient:
    """The fields for the nodes of the op or the launcher called `name`."""
    return NativeGradient(
        node_name=f"{name}Backward",
        policy=dataclasses.asdict(policy),
        backward_runner=backward.cache.runner_function,
        intermediate_error=intermediate_error(name),
        changed_context_error=(
            f"{name}: expected one backward through this call, because the backward changes its "
            "ctx, which a launcher does not keep. Run the forward again, or call the class's own "
            "apply."
        ),
    )


def _backward_in_python(grads: Grads, saved: Any, numbers: Any, layout_number: int) -> Any:
    """Serves a backward for which a C++ node has run no plan."""
    if layout_number < 0:
        _native.torch.let_go_of_saved()
        return tape_backwards[~layout_number](grads, saved, numbers)
    layout = layout_numbered(layout_number)
    return (layout.formula.serve_backward or differentiate)(layout, grads, saved, numbers)


# The node calls this op's CPU kernel directly, with no dispatching.
_library = torch.library.Library("tff", "FRAGMENT")
_library.define(
    "_backward_in_python(Tensor?[] grads, Tensor[] saved, SymInt[] numbers, int layout)"
    " -> Tensor?[]"
)
_library.impl("_backward_in_python", _compat.without_dynamo(_backward_in_python), "CPU")
