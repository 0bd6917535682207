"""Stores a launcher's signature, so that it can bind its arguments without its source."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from ..autograd.formula import overridden
from ..launchers.define import Launcher
from ..launchers.function import signature_of

# The types of the defaults that are stored.
_PLAIN = (bool, int, float, str, type(None))


def stored_signature(launcher: Launcher) -> dict[str, Any]:
    """The manifest's fields that `stand_in_for` reads. Only a Function's signature is needed."""
    if launcher._backward is None:
        return {"has_gradient": False}
    parameters = [
        {"name": p.name, "kind": p.kind.name}
        | ({"default": p.default} if type(p.default) in _PLAIN else {})
        for p in signature_of(launcher._definition).parameters.values()
    ]
    fills_defaults = overridden(launcher._definition, "setup_context") is not None
    return {"has_gradient": True, "parameters": parameters, "fills_defaults": fills_defaults}


def stand_in_for(entry: dict[str, Any], refuse: Callable[..., Any]) -> Any:
    """A function or a Function with the entry's name and signature, which only calls `refuse`."""

    def function(*args: Any, **kwargs: Any) -> Any:
        return refuse()

    function.__name__ = function.__qualname__ = entry["name"]
    if not entry["has_gradient"]:
        return function
    empty = inspect.Parameter.empty
    parameters = [
        inspect.Parameter(
            p["name"], getattr(inspect.Parameter, p["kind"]), default=p.get("default", empty)
        )
        for p in entry["parameters"]
    ]
    methods = {"forward": function, "backward": refuse}
    if entry["fills_defaults"]:
        methods["setup_context"] = refuse
    else:
        parameters.insert(0, inspect.Parameter("_ctx", inspect.Parameter.POSITIONAL_ONLY))
    vars(function)["__signature__"] = inspect.Signature(parameters, __validate_parameters__=False)
    members = {name: staticmethod(method) for name, method in methods.items()}
    return type(entry["name"], (torch.autograd.Function,), members)
