"""Defines the functions of a bundle in a process that lacks their source."""

import weakref
from typing import Any, NoReturn

import torch

from .. import _compat
from ..autograd.formula import Formula
from ..autograd.hidden_backward import SCHEMA
from ..launchers.define import Launcher
from ..library.gradients.hidden_forward import hidden_forward_schema
from ..library.op import Op
from .fakes import BundledFake
from .functions import BACKWARD_PLANS, FORWARD_PLANS, PLANS, ROLES
from .signatures import stand_in_for

# The digests of the source that each was made from, and its fakes by role.
defined: weakref.WeakKeyDictionary[Any, tuple[dict[str, str], dict[str, BundledFake]]]
defined = weakref.WeakKeyDictionary()


def fakes_for(name: str, schema_text: str) -> dict[str, BundledFake]:
    schema = _compat.parse_schema(name + schema_text)
    fakes = {PLANS: BundledFake(name, schema)}
    if schema.returns:
        texts = {FORWARD_PLANS: hidden_forward_schema(schema), BACKWARD_PLANS: SCHEMA}
        for role in ROLES[1:]:
            shown = name if role == FORWARD_PLANS else f"the backward of {name}"
            fakes[role] = BundledFake(shown, _compat.parse_schema(name + texts[role]))
    return fakes


def formula_without_source(name: str, fakes: dict[str, BundledFake]) -> Formula:
    def backward(*args: Any) -> NoReturn:
        raise RuntimeError(
            f"the backward of {name}: expected a call that the bundle has a plan for, because the "
            "forward came from it. Precompile such a call, and save the bundle again."
        )

    hidden = fakes[FORWARD_PLANS], fakes[BACKWARD_PLANS]
    return Formula(backward, from_class=True, hidden_fakes=hidden)


def define_op(entry: dict[str, Any]) -> Op:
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
        defined[op] = entry["sources"], fakes
        for kind, dtype in entry["autocast"].items():
            op.register_autocast(kind, getattr(torch, dtype))
        if entry["has_gradient"]:
            op._use_formula(formula_without_source(name, fakes))
    except BaseException:
        _compat.undefine(op)
        raise
    return op


def define_launcher(entry: dict[str, Any]) -> Launcher:
    def refuse(*args: Any) -> NoReturn:
        raise RuntimeError(
            f"{entry['name']}: expected plain tensors, a call that its bundle has a plan for, and "
            "no mode, transform or compiler, because a launcher needs its source for those. Import "
            "the module that defines it before tff.load, or save it as an op."
        )

    return Launcher(stand_in_for(entry, refuse), strict=False, has_source=False)
