"""Says whether autograd could record a function that was traced on tensors that need no gradient.

A precompiled plan serves any `requires_grad`, which is right only if the answer is no.
"""

from .. import _compat
from ..kernel.arguments import leaves
from .steps import Call, Plan, Slot, View


def may_be_differentiable(plan: Plan, argument_count: int) -> bool:
    """Whether torch's calls or views lead from an argument to a result, or write an argument."""
    if plan.provenance.calls_formulas:
        return True
    arguments = set(range(argument_count))
    with_history = set(arguments)
    for step in plan.steps:
        if isinstance(step, View) and step.base.index in with_history:
            with_history.add(step.slot.index)
        if isinstance(step, Call) and not _only_copies_metadata(step):
            used = {leaf.index for leaf in leaves(step.arguments) if isinstance(leaf, Slot)}
            if used & with_history and _compat.schema_of(step.op).is_mutable:
                return True  # The write may go through a view, to a tensor that the caller sees.
            if used & with_history:
                with_history.update(result[0].index for result in step.results if result)
    returned = {leaf.index for leaf in leaves(plan.results) if isinstance(leaf, Slot)}
    return bool(returned & with_history - arguments)


def _only_copies_metadata(call: Call) -> bool:
    name: str = call.op.overloadpacket.__name__
    return name.endswith("_like") or name.startswith("new_")
