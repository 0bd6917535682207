"""Gives the bundle code one view of an op or a launcher."""

from typing import Any

import torch

from ..launchers.define import Launcher
from ..library.function_op import FunctionOp
from ..library.op import Op
from ..runtime.miss_handler import MissHandler

# A plan's role is the manifest key that it is stored under. The roles are for a plain call, an op's
# hidden forward, and a backward. They are mirrored by csrc/runtime/bundle/bundle_check.h.
PLANS, FORWARD_PLANS, BACKWARD_PLANS = ROLES = ("plans", "forward_plans", "backward_plans")


def handlers_of(function: Op | Launcher) -> dict[str, MissHandler]:
    """The function's miss handlers, by the role of their plans."""
    roles = ROLES if isinstance(function, Op) else (PLANS, BACKWARD_PLANS)
    return dict(zip(roles, function._handlers, strict=False))


def name_of(function: Op | Launcher) -> str:
    return function._handler.name


def has_source(function: Op | Launcher) -> bool:
    """False for a function that `tff.load` defined, which has only its bundle's plans."""
    return function._handler.has_source


def check_has_plans(function: Any, device: torch.device | None = None) -> None:
    """Raises unless `function` can have plans to save, on `device` if one is given."""
    name = name_of(function)
    if isinstance(function, FunctionOp):
        raise TypeError(
            f"{name}: expected an op whose host function is Python, for a bundle, but it is one "
            "TVM-FFI function, which has no plan. Write its host function in Python."
        )
    if not has_source(function):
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
            "which register_kernel or device_types excludes. Name another target."
        )
