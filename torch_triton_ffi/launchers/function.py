"""The forward of an autograd.Function as a host function, and how its arguments are bound."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _compat
from ..autograd import layout as layouts
from ..autograd.formula import Context, overridden
from ..user_code.reach import standing_for
from .backward import BackwardMissHandler
from .containers import containers_in, left_alone
from .results import Shapes


class _Context(Context):
    __slots__ = ()

    def mark_dirty(self, *tensors: torch.Tensor) -> None:
        self._dirty = tensors


def _tensors_only(values: Sequence[Any]) -> list[torch.Tensor | None]:
    """Torch does not look inside a Function's arguments and results."""
    return [value if isinstance(value, torch.Tensor) else None for value in values]


def forward_of(
    name: str, cls: Any, backward: BackwardMissHandler, shapes: Shapes
) -> Callable[..., Any]:
    setup_context = overridden(cls, "setup_context")

    def forward(needs_gradient: bool, /, *args: Any) -> Any:
        inputs = _tensors_only(args)
        flags = [None if tensor is None else tensor.requires_grad for tensor in inputs]
        context = _Context(name, flags)
        with _compat.forward_mode(False), left_alone(args) as results:
            if setup_context:
                setup_context(context, args, output := cls.forward(*args))
            else:
                output = cls.forward(context, *args)
            results.append(output)
        # The caller may change these, or look at them, before or after the backward.
        context._shared = [
            given
            for given in containers_in(args)
            if type(given) is dict or backward.may_change_lists
        ]
        if not needs_gradient:
            context.saved_tensors = ()
            vars(context).clear()
        outputs = _tensors_only(output if isinstance(output, tuple) else [output])
        needs = layouts.tensor_flags(flags)
        with _compat.no_torch_function():
            packed = layouts.pack(
                backward.formula, context, inputs, needs, outputs, has_tangents=False, hidden=True
            )
        return shapes.flatten(output), packed.intermediates, packed.layout.header, packed.numbers

    vars(forward)["__signature__"] = signature_of(cls)
    return standing_for(forward, cls.forward, setup_context)


def signature_of(cls: Any) -> inspect.Signature:
    signature = inspect.signature(cls.forward)
    parameters = list(signature.parameters.values())
    if not overridden(cls, "setup_context") and parameters[0].kind != parameters[0].VAR_POSITIONAL:
        del parameters[0]
    return signature.replace(parameters=parameters)


def binding_fields(name: str, cls: Any) -> dict[str, Any]:
    """How the entry turns keywords and, where torch would, defaults into positions."""
    signature = signature_of(cls)
    parameters = list(signature.parameters.values())
    if any(parameter.kind != parameter.POSITIONAL_OR_KEYWORD for parameter in parameters):
        parameters = []

    def bind(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{name}: {error}") from None
        bound.apply_defaults()
        if bound.kwargs:
            raise TypeError(
                f"{name}: expected arguments that forward takes by position, but got "
                f"'{next(iter(bound.kwargs))}'. Move it before the * in forward."
            )
        return bound.args

    return {
        "names": tuple(parameter.name for parameter in parameters),
        "defaults": {p.name: p.default for p in parameters if p.default is not p.empty},
        "least_count": len(parameters) if overridden(cls, "setup_context") else 0,
        "bind": bind,
    }
