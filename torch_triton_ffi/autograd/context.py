"""The `ctx` object that a formula's methods get, in place of torch's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .._errors import TffRuntimeError, TffTypeError
from ..kernel.arguments import leaves
from .policy import Policy

# One item for each argument or result: a bool for a tensor, None for anything else, or a list of
# these for a list of tensors. For example, `(x, 2.0, [y, None])` may have
# `[True, None, [False, None]]`.
Flags = list[Any]


def flags_of(values: Iterable[Any], flags: Iterable[bool]) -> Flags:
    """Arranges `flags`, which has one item for each tensor, in the shape of `values`."""
    remaining = iter(flags)
    shaped: Flags = []
    for value in values:
        if isinstance(value, list | tuple) and all(
            isinstance(item, torch.Tensor | None) for item in value
        ):
            shaped.append(flags_of(value, remaining))
        else:
            shaped.append(next(remaining) if isinstance(value, torch.Tensor) else None)
    return shaped


def tensor_flags(flags: Flags) -> list[bool]:
    """The inverse of `flags_of`: one flag for each tensor."""
    return [flag for flag in leaves(flags) if flag is not None]


@dataclass(slots=True)
class ContextState:
    """What we know about one `ctx`, apart from what the user's code can read from it."""

    op_name: str
    policy: Policy
    # What the forward has passed to the methods of `ctx`.
    saved_for_forward: tuple[torch.Tensor | None, ...] = ()
    non_differentiable: tuple[torch.Tensor, ...] = ()
    materializes_grads: bool = True
    dirty: tuple[torch.Tensor, ...] = ()
    # By its id, each tensor that the forward has detached, and the tensor that it came from.
    detached: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    # The caller's own lists and dicts, which the backward must get instead of copies.
    shared: Sequence[Any] = ()
    # The forward's attributes that were not passed on to the backward.
    dropped: Sequence[str] = ()
    # The attributes that were looked up while they did not exist, as `hasattr` does.
    absent: set[str] = field(default_factory=set)


class Context:
    """What a formula knows as `ctx`. `vars(ctx)` holds the user's attributes, and none of ours.

    The forward and the backward each get their own. The backward's is rebuilt from a packed copy of
    the forward's.
    """

    __slots__ = ("__dict__", "_tff_state", "needs_input_grad", "saved_tensors")

    def __init__(self, op_name: str, policy: Policy, inputs: Flags) -> None:
        self._tff_state = ContextState(op_name, policy)
        self.saved_tensors: tuple[torch.Tensor | None, ...] = ()
        self.needs_input_grad = tuple(
            list(map(bool, flag)) if isinstance(flag, list) else bool(flag) for flag in inputs
        )

    def __getattr__(self, name: str) -> Any:
        # The slots are still empty while `copy` builds an object.
        if name not in self.__slots__ and hasattr(self, "_tff_state"):
            if name in self._tff_state.dropped:
                # This is no AttributeError, because `getattr` and `hasattr` would swallow that.
                raise TffRuntimeError(
                    f"{self._tff_state.op_name}: expected the backward to name each object that it "
                    f"reads from ctx, but it does not name ctx.{name}, which was dropped. Read it "
                    f"as ctx.{name}."
                )
            self._tff_state.absent.add(name)
        return object.__getattribute__(self, name)

    @property
    def saved_variables(self) -> tuple[torch.Tensor | None, ...]:
        return self.saved_tensors

    def save_for_backward(self, *tensors: torch.Tensor | None) -> None:
        self.saved_tensors = self._checked("save_for_backward", tensors)

    def save_for_forward(self, *tensors: torch.Tensor | None) -> None:
        self._tff_state.saved_for_forward = self._checked("save_for_forward", tensors)

    def mark_non_differentiable(self, *tensors: torch.Tensor) -> None:
        self._tff_state.non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self._tff_state.materializes_grads = bool(value)

    def mark_dirty(self, *tensors: torch.Tensor) -> None:
        if self._tff_state.policy.forward_is_op:
            raise TffRuntimeError(
                f"{self._tff_state.op_name}: expected a forward that writes no argument, but it "
                "calls ctx.mark_dirty. Write to a clone of the argument, and return that."
            )
        self._tff_state.dirty = tensors

    def _checked(self, method: str, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
        for position, tensor in enumerate(tensors):
            if not isinstance(tensor, torch.Tensor | None):
                raise TffTypeError(
                    f"{self._tff_state.op_name}: expected argument {position} of ctx.{method} to "
                    f"be a tensor or None, but got a {type(tensor).__name__}. Make it an attribute "
                    "of ctx."
                )
        return tensors
