"""The `ctx` object that a formula's methods get, in place of torch's."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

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


class Context:
    """What a formula knows as `ctx`. `vars(ctx)` holds the user's attributes, and none of ours.

    The forward and the backward each get their own. The backward's is rebuilt from a packed copy of
    the forward's.
    """

    __slots__ = (
        "__dict__",
        "_absent",
        "_detached",
        "_dirty",
        "_dropped",
        "_materializes_grads",
        "_non_differentiable",
        "_op_name",
        "_policy",
        "_saved_for_forward",
        "_shared",
        "needs_input_grad",
        "saved_tensors",
    )

    def __init__(self, op_name: str, policy: Policy, inputs: Flags) -> None:
        self._op_name = op_name
        self._policy = policy
        # The attributes that were looked up while they did not exist, as `hasattr` does.
        self._absent: set[str] = set()
        # By its id, each tensor that the forward has detached, and the tensor that it came from.
        self._detached: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        # The caller's own lists and dicts, which the backward must get instead of copies.
        self._shared: list[Any] = []
        self._dirty: tuple[torch.Tensor, ...] = ()
        # The forward's attributes that were not passed on to the backward.
        self._dropped: Sequence[str] = ()
        self._materializes_grads = True
        self._non_differentiable: tuple[torch.Tensor, ...] = ()
        self._saved_for_forward: tuple[torch.Tensor | None, ...] = ()
        self.saved_tensors: tuple[torch.Tensor | None, ...] = ()
        self.needs_input_grad = tuple(
            list(map(bool, flag)) if isinstance(flag, list) else bool(flag) for flag in inputs
        )

    def __getattr__(self, name: str) -> Any:
        # The slots are still empty while `copy` builds an object.
        if name not in self.__slots__ and hasattr(self, "_dropped"):
            if name in self._dropped:
                # This is no AttributeError, because `getattr` and `hasattr` would swallow that.
                raise RuntimeError(
                    f"{self._op_name}: expected the backward to name each object that it reads "
                    f"from ctx, but it does not name ctx.{name}, which was dropped. Read it as "
                    f"ctx.{name}."
                )
            self._absent.add(name)
        return object.__getattribute__(self, name)

    @property
    def saved_variables(self) -> tuple[torch.Tensor | None, ...]:
        return self.saved_tensors

    def save_for_backward(self, *tensors: torch.Tensor | None) -> None:
        self.saved_tensors = self._checked("save_for_backward", tensors)

    def save_for_forward(self, *tensors: torch.Tensor | None) -> None:
        self._saved_for_forward = self._checked("save_for_forward", tensors)

    def mark_non_differentiable(self, *tensors: torch.Tensor) -> None:
        self._non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self._materializes_grads = bool(value)

    def mark_dirty(self, *tensors: torch.Tensor) -> None:
        if not self._policy.allows_mark_dirty:
            raise RuntimeError(
                f"{self._op_name}: expected a forward that writes no argument, but it calls "
                "ctx.mark_dirty. Write to a clone of the argument, and return that."
            )
        self._dirty = tensors

    def _checked(self, method: str, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
        for position, tensor in enumerate(tensors):
            if not isinstance(tensor, torch.Tensor | None):
                raise TypeError(
                    f"{self._op_name}: expected argument {position} of ctx.{method} to be a tensor "
                    f"or None, but got a {type(tensor).__name__}. Make it an attribute of ctx."
                )
        return tensors
