"""Forgets the plans that call or inline an op which has left the dispatcher, whoever defined it.

See Note [Undefined ops] in csrc/torch/dispatch/undefined_ops.h.
"""

from .. import _compat, _native
from ..runtime.observation import forget_plans_that_use


@_compat.never_compiled
def _forget_plans(qualified_names: list[str]) -> None:
    # A host function names "ns::op.overload" by its packet, "ns::op", or in full.
    packets = {name.partition(".")[0] for name in qualified_names}
    for name in packets.union(qualified_names):
        forget_plans_that_use(name)


def watch_undefined_ops() -> None:
    """Starts listening, which must happen before the first plan is made. A repeat does nothing."""
    _native.bridge().watch_undefined_ops(_forget_plans)


def forget_plans_after_defining(name: str) -> None:
    """Forgets the plans that use the op `name`, or any op that has been undefined.

    The next call would do this anyway, but would then also drop plans that were loaded in between.
    """
    undefined = _native.bridge().take_undefined_ops() if _native.is_loaded() else []
    _forget_plans([name, *undefined])
