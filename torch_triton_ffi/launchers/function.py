"""Turns an autograd.Function's forward into a launcher's host function, and binds its arguments."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat
from .._errors import TffTypeError
from ..autograd.formula import overridden
from ..autograd.forward import ForwardCall
from ..trace.current import guarded_attribute
from ..user_code.reach import standing_for
from .backward import BackwardMissHandler
from .containers import containers_in, left_alone
from .results import Shapes


def forward_of(
    name: str, cls: Any, backward: BackwardMissHandler, shapes: Shapes
) -> Callable[..., Any]:
    """The host function for `cls`. It returns the flattened result and then the packed context."""
    setup_context = overridden(cls, "setup_context")

    def forward(needs_gradient: bool, /, *args: Any) -> Any:
        needs = [value.requires_grad for value in args if isinstance(value, torch.Tensor)]
        call = ForwardCall(name, backward.formula, args, needs)
        context = call.context
        with _compat.forward_mode(False), left_alone(args) as results:
            method = guarded_attribute(cls, "forward")
            if setup_context:
                guarded_attribute(cls, "setup_context")(context, args, output := method(*args))
            else:
                output = method(context, *args)
            results.append(output)
        # The caller may read or change these containers around the backward, so no copy will do.
        shared = [c for c in containers_in(args) if type(c) is dict or backward.may_change_lists]
        context._tff_state.shared = shared
        if not needs_gradient:
            context.saved_tensors = ()
            vars(context).clear()
        packed = call.pack(output if isinstance(output, tuple) else [output])
        return packed.after([shapes.flatten(output)])

    vars(forward)["__signature__"] = signature_of(cls)
    return standing_for(forward, cls.forward, setup_context)


def signature_of(cls: Any) -> inspect.Signature:
    """The signature of `cls.apply`, which is that of `forward` without any `ctx`."""
    signature = inspect.signature(cls.forward)
    parameters = list(signature.parameters.values())
    if not overridden(cls, "setup_context") and parameters[0].kind != parameters[0].VAR_POSITIONAL:
        del parameters[0]
    return signature.replace(parameters=parameters)


def binding_fields(name: str, cls: Any) -> dict[str, Any]:
    """What the native entry needs in order to turn keywords into positional arguments.

    As in torch, defaults are always filled in for a class that has `setup_context`. A call with
    fewer than `least_count` arguments is therefore bound too. `bind` serves the unusual calls.
    """
    signature = signature_of(cls)
    parameters = list(signature.parameters.values())
    if any(parameter.kind != parameter.POSITIONAL_OR_KEYWORD for parameter in parameters):
        parameters = []

    def bind(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TffTypeError(f"{name}: {error}") from None
        bound.apply_defaults()
        if bound.kwargs:
            raise TffTypeError(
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
