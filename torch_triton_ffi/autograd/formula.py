"""A user's derivative, from `register_autograd` or from an `autograd.Function` class."""

import inspect
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch

from .. import _compat
from ..kernel.arguments import tensors_in, with_tensors
from ..user_code.reach import standing_for

# One for each argument or result: a flag for a tensor, None for anything else, or a list of these.
Flags = list[Any]
# By its id, each tensor that a forward has detached, and the tensor that it was detached from.
Detached = dict[int, tuple[torch.Tensor, torch.Tensor]]


@dataclass(frozen=True, eq=False)
class Formula:
    backward: Callable[..., Any]
    setup_context: Callable[..., Any] | None = None
    # A forward that takes `ctx`. It runs in place of the op's own host function.
    forward: Callable[..., Any] | None = None
    jvp: Callable[..., Any] | None = None
    from_class: bool = False
    # A launcher's, which runs its backward with no op.
    run_backward: Callable[..., Any] | None = None
    # A bundle's has no code to run. These give the fake results of its two hidden ops.
    hidden_fakes: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    @property
    def has_source(self) -> bool:
        return self.hidden_fakes is None


class Context:
    """What a formula knows as `ctx`. Its `vars` are the user's attributes."""

    __slots__ = (
        "__dict__",
        "_detached",
        "_dirty",
        "_dropped",
        "_materializes_grads",
        "_non_differentiable",
        "_op_name",
        "_saved_for_forward",
        "_shared",
        "needs_input_grad",
        "saved_tensors",
    )

    def __init__(self, op_name: str, inputs: Flags) -> None:
        self._op_name = op_name
        self._detached: Detached = {}
        self._shared: list[Any] = []  # containers that no copy can stand for
        self._dirty: tuple[torch.Tensor, ...] = ()
        self._dropped: Sequence[str] = ()
        self._materializes_grads = True
        self._non_differentiable: tuple[torch.Tensor, ...] = ()
        self._saved_for_forward: tuple[torch.Tensor | None, ...] = ()
        self.saved_tensors: tuple[torch.Tensor | None, ...] = ()
        self.needs_input_grad = tuple(
            list(map(bool, flag)) if isinstance(flag, list) else bool(flag) for flag in inputs
        )

    def __getattr__(self, name: str) -> Any:
        if name != "_dropped" and name in self._dropped:
            # No AttributeError, which getattr and hasattr would swallow.
            raise RuntimeError(
                f"{self._op_name}: expected the backward to name each object that it reads from "
                f"ctx, but it does not name ctx.{name}, which was dropped. Read it as ctx.{name}."
            )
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
        raise RuntimeError(
            f"{self._op_name}: expected a forward that writes no argument, but it calls "
            "ctx.mark_dirty. Write to a clone of the argument, and return that."
        )

    def _checked(self, method: str, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
        for position, tensor in enumerate(tensors):
            if not isinstance(tensor, torch.Tensor | None):
                raise TypeError(
                    f"{self._op_name}: expected argument {position} of ctx.{method} to be a tensor "
                    f"or None, but got a {type(tensor).__name__}. Make it an attribute of ctx."
                )
        return tensors


def flags_of(values: Iterable[Any], flags: Iterable[bool]) -> Flags:
    """`flags`, one for each tensor, in the shape of `values`."""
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


def presented(tensors: Iterable[torch.Tensor], needs: Iterable[bool]) -> list[torch.Tensor]:
    """The tensors with `requires_grad` as given. Compiled code does not keep it."""
    aliases: dict[tuple[int, bool], torch.Tensor] = {}
    with _compat.no_torch_function():
        return [
            tensor
            if tensor.requires_grad == need
            else aliases.setdefault((id(tensor), need), tensor.detach().requires_grad_(need))
            for tensor, need in zip(tensors, needs, strict=True)
        ]


def told_apart(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Stand-ins for tensors that share memory, so that a view shows which one it was made from."""
    stand_ins: dict[int, torch.Tensor] = {}
    with _compat.no_torch_function():
        for tensor in tensors:
            if any(t is not tensor and _compat.shares_memory(t, tensor) for t in tensors):
                is_fake = isinstance(tensor, _compat.FakeTensor)
                layout = tensor.shape, tensor.stride()
                new = tensor.new_empty_strided(*layout) if is_fake else tensor.detach()
                stand_ins.setdefault(id(tensor), new)
    return [stand_ins.get(id(tensor), tensor) for tensor in tensors]


def detached(results: Any) -> Any:
    """New tensors, none of which autograd takes for a view, on the same memory."""
    with _compat.no_torch_function(), _compat.below_autograd():
        aliases: dict[int, torch.Tensor] = {}
        tensors = (aliases.setdefault(id(t), t.detach()) for t in tensors_in(results))
        return with_tensors(results, tensors)


def is_function_class(fn: Any) -> TypeGuard[type]:
    return isinstance(fn, type) and issubclass(fn, torch.autograd.Function)


def overridden(cls: type, name: str) -> Callable[..., Any] | None:
    method = getattr(cls, name)
    return None if method is getattr(torch.autograd.Function, name) else method


def members_of_class(cls: Any, replacement: object) -> dict[str, Any]:
    """For what takes a class's name, through which its methods find their helpers."""
    own = set(dir(cls)) - set(dir(torch.autograd.Function)) | {"forward", "backward"}
    return {name: getattr(cls, name) for name in own - set(dir(replacement))}


def base_for_subclass(decorated: object, definition: Any) -> type:
    """What `class Child(decorated)` inherits from: the Function as it was before the decorator."""
    if not is_function_class(definition):
        raise TypeError(
            f"expected a decorated autograd.Function as a base class, but {decorated!r} was made "
            "from a function. Call it from the new class's forward instead."
        )
    return definition


def formula_of_class(cls: type) -> Formula | None:
    backward = overridden(cls, "backward") or overridden(cls, "vjp")
    jvp, setup_context = overridden(cls, "jvp"), overridden(cls, "setup_context")
    if backward is None and jvp is None:
        return None
    forward = None if setup_context else overridden(cls, "forward")
    return Formula(backward or cls.backward, setup_context, forward, jvp, from_class=True)  # type: ignore[attr-defined]


def host_function_of_class(op_name: str, cls: type) -> Callable[..., Any]:
    """The forward for calls that need no gradient. It has the signature of the op."""
    forward = overridden(cls, "forward")
    if forward is None:
        raise TypeError(f"{op_name}: expected {cls.__name__} to define forward. Add one.")
    takes_context = overridden(cls, "setup_context") is None
    signature = inspect.signature(forward)
    signature = signature.replace(parameters=list(signature.parameters.values())[takes_context:])

    def host_function(*args: Any) -> Any:
        tensors = tensors_in(args)
        needs = [False] * len(tensors)
        args = with_tensors(args, iter(presented(tensors, needs)))
        omitted = [None] * (len(signature.parameters) - len(args))
        context = [Context(op_name, flags_of(args, needs) + omitted)] if takes_context else []
        return detached(forward(*context, *args))

    vars(host_function)["__signature__"] = signature
    return standing_for(host_function, forward)


def prototype_of(host_function: Callable[..., Any]) -> Callable[..., Any]:
    """What torch can infer a schema from: it looks up annotations in the function's globals."""
    namespace = getattr(inspect.unwrap(host_function), "__globals__", {})
    prototype = types.FunctionType((lambda: None).__code__, namespace)
    vars(prototype)["__signature__"] = inspect.signature(host_function)
    return prototype
