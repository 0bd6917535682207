"""A user's derivative, from `register_autograd` or from an `autograd.Function` class."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch

from .._errors import TffTypeError
from .policy import OP_POLICY, Policy


@dataclass(frozen=True, eq=False)
class Formula:
    """The methods that differentiate one op or launcher. Torch's docs describe their arguments."""

    backward: Callable[..., Any]
    setup_context: Callable[..., Any] | None = None
    # A forward that takes `ctx`. It runs in place of the op's own host function.
    forward: Callable[..., Any] | None = None
    jvp: Callable[..., Any] | None = None
    from_class: bool = False
    policy: Policy = OP_POLICY
    # Serves a backward that is no op. It takes the arguments that `differentiate` does.
    serve_backward: Callable[..., Any] | None = None
    # A formula from a bundle has no code to run. On fake tensors, these stand in for the host
    # functions of its two hidden ops.
    forward_stand_in: Callable[..., Any] | None = None
    backward_stand_in: Callable[..., Any] | None = None

    @property
    def has_source(self) -> bool:
        return self.backward_stand_in is None


def is_function_class(fn: Any) -> TypeGuard[type]:
    return isinstance(fn, type) and issubclass(fn, torch.autograd.Function)


def overridden(cls: type, name: str) -> Callable[..., Any] | None:
    """The method `name` of the Function `cls`, or None if the class has only torch's default."""
    method = getattr(cls, name)
    return None if method is getattr(torch.autograd.Function, name) else method


def members_of_class(cls: Any, replacement: object) -> dict[str, Any]:
    """The constants and helpers of `cls` that `replacement`, which takes its name, must have too.

    The class's methods find their helpers through that name, as in `MyFunction.BLOCK`.
    """
    own = set(dir(cls)) - set(dir(torch.autograd.Function)) | {"forward", "backward"}
    return {name: getattr(cls, name) for name in own - set(dir(replacement))}


def base_for_subclass(decorated: object, definition: Any) -> type:
    """What `class Child(decorated)` inherits from: the Function as it was before the decorator."""
    if not is_function_class(definition):
        raise TffTypeError(
            f"expected a decorated autograd.Function as a base class, but {decorated!r} was made "
            "from a function. Call it from the new class's forward instead."
        )
    return definition


def formula_of_class(cls: type) -> Formula | None:
    """The formula of an autograd.Function, or None if it has neither a backward nor a jvp."""
    backward = overridden(cls, "backward") or overridden(cls, "vjp")
    jvp, setup_context = overridden(cls, "jvp"), overridden(cls, "setup_context")
    if backward is None and jvp is None:
        return None
    forward = None if setup_context else overridden(cls, "forward")
    return Formula(backward or cls.backward, setup_context, forward, jvp, from_class=True)  # type: ignore[attr-defined]
