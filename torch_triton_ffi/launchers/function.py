"""Turns an autograd.Function's forward into a launcher's host function, and binds its arguments."""

import functools
from collections.abc import Callable
from typing import Any

from ..autograd.formula import Formula, overridden
from ..autograd.function_classes import as_positional, run_forward, signature_of
from ..user_code.reach import standing_for
from .results import Shapes


def forward_of(name: str, cls: Any, formula: Formula, shapes: Shapes) -> Callable[..., Any]:
    """The host function for `cls`. It returns the flattened result and then the packed context."""

    def forward(needs_gradient: bool, /, *args: Any) -> Any:
        output, packed = run_forward(name, cls, formula, args, needs_gradient)
        return packed.after([shapes.flatten(output)])

    vars(forward)["__signature__"] = signature_of(cls)
    return standing_for(forward, cls.forward, overridden(cls, "setup_context"))


def binding_fields(name: str, cls: Any) -> dict[str, Any]:
    """What the native entry needs in order to turn keywords into positional arguments.

    As in torch, defaults are always filled in for a class that has `setup_context`. A call with
    fewer than `least_count` arguments is therefore bound too. `bind` serves the unusual calls.
    """
    signature = signature_of(cls)
    parameters = list(signature.parameters.values())
    if any(parameter.kind != parameter.POSITIONAL_OR_KEYWORD for parameter in parameters):
        parameters = []
    return {
        "names": tuple(parameter.name for parameter in parameters),
        "defaults": {p.name: p.default for p in parameters if p.default is not p.empty},
        "least_count": len(parameters) if overridden(cls, "setup_context") else 0,
        "bind": functools.partial(as_positional, name, signature),
    }
