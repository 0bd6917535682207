"""What a bundle needs to know of an op or a launcher."""

from typing import Any

import torch

from ..launchers.define import Launcher
from ..library.function_op import FunctionOp
from ..library.op import Op
from ..runtime.miss_handler import MissHandler

# The manifest's keys for the plans of a plain call, a forward with a gradient, and a backward.
# They are mirrored by csrc/runtime/bundle/bundle_check.h.
PLANS, FORWARD_PLANS, BACKWARD_PLANS = ROLES = ("plans", "forward_plans", "backward_plans")


def handlers_of(function: Op | Launcher) -> dict[str, MissHandler]:
    roles = ROLES if isinstance(function, Op) else (PLANS, BACKWARD_PLANS)
    return dict(zip(roles, function._handlers, strict=False))


def name_of(function: Op | Launcher) -> str:
    return function._handler.name


def check_has_plans(function: Any, device: torch.device | None = None) -> None:
    name = name_of(function)
    if isinstance(function, FunctionOp):
        raise TypeError(
            f"{name}: expected an op whose host function is Python, for a bundle, but it is one "
            "TVM-FFI function, which has no plan. Write its host function in Python."
        )
    if not function._handler.has_source:
        raise TypeError(
            f"{name}: expected a function with its source, but it comes from a bundle. Import the "
            "module that defines it."
        )
    if (
        device
        and isinstance(function, Op)
        and not function._is_served_by_host_function(device.type)
    ):
        raise TypeError(
            f"{name}: expected a device that its host function serves, but got {device.type}, "
            "which register_kernel or device_types has taken from it. Name another target."
        )
