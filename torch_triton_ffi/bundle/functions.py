"""What precompiling, saving and loading need to know of an op or a launcher, and of its plans."""

from typing import Any

import torch

from .._errors import TffTypeError
from ..launchers.define import Launcher
from ..library.function_op import FunctionOp
from ..library.op import Op
from ..runtime.miss_handler import MissHandler
from ..runtime.plan_cache import TracedCall
from ..trace.inputs import Inputs
from ..trace.pattern import first_difference

# A plan's role is the manifest key that it is stored under. The roles are for a plain call, an op's
# hidden forward, and a backward. They are mirrored by csrc/runtime/bundle/bundle_check.h.
PLANS, FORWARD_PLANS, BACKWARD_PLANS = ROLES = ("plans", "forward_plans", "backward_plans")


def handlers_of(function: Op | Launcher) -> dict[str, MissHandler]:
    """The function's miss handlers, by the role of their plans."""
    roles = ROLES if isinstance(function, Op) else (PLANS, BACKWARD_PLANS)
    return dict(zip(roles, function._handlers, strict=False))


def is_alike(known: TracedCall, target: str, inputs: Inputs, modes: dict[str, str]) -> bool:
    """Whether `known` was precompiled for this target, from a call with the same key."""
    if known.target != target:
        return False
    return not first_difference(inputs, modes, known.inputs, known.modes).parts


def check_has_plans(function: Any, device: torch.device | None = None) -> None:
    """Raises unless `function` can have plans to save, on `device` if one is given."""
    name = function._handler.name
    if isinstance(function, FunctionOp):
        raise TffTypeError(
            f"{name}: expected an op whose host function is Python, for a bundle, but it is one "
            "TVM-FFI function, which has no plan. Write its host function in Python."
        )
    if not function._handler.has_source:
        raise TffTypeError(
            f"{name}: expected a function with its source, but it comes from a bundle. Import the "
            "module that defines it."
        )
    if not (device and isinstance(function, Op)):
        return
    if not function._is_served_by_host_function(device.type):
        raise TffTypeError(
            f"{name}: expected a device that its host function serves, but got {device.type}, "
            "which register_kernel or device_types excludes. Name another target."
        )
