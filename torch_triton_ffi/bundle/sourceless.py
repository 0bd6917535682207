"""Defines the functions of a bundle in a process that lacks their source.

An op is defined from its schema. A launcher has no schema, so `stored_signature` saves what it
needs to bind its arguments.
"""

import weakref
from inspect import Parameter, Signature
from typing import Any, NamedTuple, NoReturn

import torch

from .. import _compat
from .._errors import TffRuntimeError
from ..autograd.backward_arguments import SCHEMA
from ..autograd.formula import Formula, overridden
from ..autograd.function_classes import signature_of
from ..launchers.define import Launcher
from ..library.gradients.hidden_forward import hidden_forward_schema
from ..library.op import Op, OpOptions
from ..runtime.options import RunOptions
from .fakes import BundledFake
from .functions import BACKWARD_PLANS, FORWARD_PLANS, PLANS

# The types of the defaults that a launcher's stored signature keeps.
_PLAIN = (bool, int, float, str, type(None))


class Origin(NamedTuple):
    """What is known of an op that a bundle has defined."""

    sources: dict[str, str]  # The digests of the source that the bundle was made from.
    fakes: dict[str, BundledFake]  # By role.


defined: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()


def fakes_for(name: str, schema_text: str) -> dict[str, BundledFake]:
    """A fake for each of an op's roles. They have no plans yet."""
    schema = _compat.parse_schema(name + schema_text)
    fakes = {PLANS: BundledFake(name, schema)}
    if schema.returns:
        forward = _compat.parse_schema(name + hidden_forward_schema(schema))
        backward = _compat.parse_schema(name + SCHEMA)
        fakes[FORWARD_PLANS] = BundledFake(name, forward)
        fakes[BACKWARD_PLANS] = BundledFake(f"the backward of {name}", backward)
    return fakes


def formula_without_source(name: str, fakes: dict[str, BundledFake]) -> Formula:
    """A formula that only a bundle's plans can run."""

    def refuse(*args: Any) -> NoReturn:
        raise TffRuntimeError(
            f"the backward of {name}: expected a call that the bundle has a plan for, because the "
            "forward came from it. Precompile such a call, and save the bundle again."
        )

    forward, backward = fakes[FORWARD_PLANS], fakes[BACKWARD_PLANS]
    return Formula(refuse, from_class=True, forward_stand_in=forward, backward_stand_in=backward)


def _options_of(entry: dict[str, Any]) -> RunOptions:
    return RunOptions.checked(entry["name"], strict=False, graphs=entry.get("graphs"))


def define_op(entry: dict[str, Any]) -> Op:
    """Registers the op that a manifest's entry describes. It has no plans yet."""
    name, schema = entry["name"], entry["schema"]
    fakes = fakes_for(name, schema)
    tags = [getattr(torch.Tag, tag) for tag in entry["tags"] if tag in torch.Tag.__members__]
    tags = [tag for tag in tags if tag != torch.Tag.pt2_compliant_tag]
    fake = fakes[PLANS]  # It also stands in for the host function.
    op = Op(
        name,
        schema,
        fake,
        fake,
        OpOptions(__name__, tags=tags, run=_options_of(entry), has_source=False),
    )
    try:
        defined[op] = Origin(entry["sources"], fakes)
        for kind, dtype in entry["autocast"].items():
            op.register_autocast(kind, getattr(torch, dtype))
        if entry["has_gradient"]:
            op._use_formula(formula_without_source(name, fakes))
    except BaseException:
        _compat.undefine(op)
        raise
    return op


def define_launcher(entry: dict[str, Any]) -> Launcher:
    """Makes the launcher that a manifest's entry describes. It has no plans yet."""
    return Launcher(_stand_in_for(entry), _options_of(entry), has_source=False)


def stored_signature(launcher: Launcher) -> dict[str, Any]:
    """The manifest's fields that `_stand_in_for` reads. Only a Function's signature is needed."""
    if not launcher._handler.contract.is_class:
        return {"has_gradient": False}
    parameters = [
        {"name": p.name, "kind": p.kind.name}
        | ({"default": p.default} if type(p.default) in _PLAIN else {})
        for p in signature_of(launcher._definition).parameters.values()
    ]
    fills_defaults = overridden(launcher._definition, "setup_context") is not None
    return {"has_gradient": True, "parameters": parameters, "fills_defaults": fills_defaults}


def _stand_in_for(entry: dict[str, Any]) -> Any:
    """A function or a Function with the entry's name and signature, which only raises."""

    def refuse(*args: Any) -> NoReturn:
        raise TffRuntimeError(
            f"{entry['name']}: expected plain tensors, a call that its bundle has a plan for, and "
            "no mode, transform or compiler, because a launcher needs its source for those. Import "
            "the module that defines it before tff.load, or save it as an op."
        )

    def function(*args: Any, **kwargs: Any) -> Any:
        return refuse()

    function.__name__ = function.__qualname__ = entry["name"]
    if not entry["has_gradient"]:
        return function
    empty = Parameter.empty
    parameters = [
        Parameter(p["name"], getattr(Parameter, p["kind"]), default=p.get("default", empty))
        for p in entry["parameters"]
    ]
    methods = {"forward": function, "backward": refuse}
    if entry["fills_defaults"]:
        methods["setup_context"] = refuse
    else:
        parameters.insert(0, Parameter("_ctx", Parameter.POSITIONAL_ONLY))
    vars(function)["__signature__"] = Signature(parameters, __validate_parameters__=False)
    members = {name: staticmethod(method) for name, method in methods.items()}
    return type(entry["name"], (torch.autograd.Function,), members)
