"""Defines the functions of a bundle in a process that lacks their source."""

import weakref
from typing import Any, NamedTuple, NoReturn

import torch

from .. import _compat
from ..autograd.backward_arguments import SCHEMA
from ..autograd.formula import Formula
from ..launchers.define import Launcher
from ..library.gradients.hidden_forward import hidden_forward_schema
from ..library.op import Op
from .fakes import BundledFake
from .functions import BACKWARD_PLANS, FORWARD_PLANS, PLANS
from .signatures import stand_in_for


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

    def backward(*args: Any) -> NoReturn:
        raise RuntimeError(
            f"the backward of {name}: expected a call that the bundle has a plan for, because the "
            "forward came from it. Precompile such a call, and save the bundle again."
        )

    return Formula(
        backward,
        from_class=True,
        forward_stand_in=fakes[FORWARD_PLANS],
        backward_stand_in=fakes[BACKWARD_PLANS],
    )


def define_op(entry: dict[str, Any]) -> Op:
    """Registers the op that a manifest's entry describes. It has no plans yet."""
    name = entry["name"]
    fakes = fakes_for(name, entry["schema"])
    tags = [getattr(torch.Tag, tag) for tag in entry["tags"] if tag in torch.Tag.__members__]
    tags = [tag for tag in tags if tag != torch.Tag.pt2_compliant_tag]
    op = Op(
        name,
        entry["schema"],
        fakes[PLANS],
        fakes[PLANS],
        __name__,
        None,
        tags,
        strict=False,
        has_source=False,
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

    def refuse(*args: Any) -> NoReturn:
        raise RuntimeError(
            f"{entry['name']}: expected plain tensors, a call that its bundle has a plan for, and "
            "no mode, transform or compiler, because a launcher needs its source for those. Import "
            "the module that defines it before tff.load, or save it as an op."
        )

    return Launcher(stand_in_for(entry, refuse), strict=False, has_source=False)
