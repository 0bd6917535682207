"""The recipes for gated MLPs and for the experts of a mixture, which get `swiglu` or `geglu`."""

import dataclasses
import functools
import re
from typing import Any

from torch import Tensor

from ..nn.gated_mlp import Gate, activate, gate_for, gate_to_fuse, project_down
from ..ops.gated_linear import gated_linear
from ..ops.geglu import geglu
from ..ops.swiglu import swiglu
from .bundles import are_missing_from_bundle, if_served
from .expressions import expression_of
from .recipe import Recipe


def _activated(name: Gate, activation: Any, gate: Tensor, up: Tensor) -> Any:
    out = if_served(f"tff::{name}", activate, name, activation, gate, up)
    return activation(gate) * up if out is None else out


@dataclasses.dataclass(frozen=True)
class _Gated(Recipe):
    """Each field of these recipes is the name of one of the module's attributes."""

    activation: str

    def ops(self, module: Any) -> str:
        return gate_for(getattr(module, self.activation)) or "none"

    def objection(self, module: Any) -> str | None:
        activation = getattr(module, self.activation, None)
        return None if gate_for(activation) else f"no op has its activation, {activation}"


@dataclasses.dataclass(frozen=True)
class _MLP(_Gated):
    down: str
    gate: str
    # This is None if `gate` is one projection for both, whose second half is `up`.
    up: str | None = None

    def members(self, original: Any) -> dict[str, Any]:
        activation_name, down, gate, up = dataclasses.astuple(self)

        @functools.wraps(original.forward)
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            # Classes name their argument differently, so a call by keyword is left to them.
            activation = getattr(self, activation_name)
            name = gate_to_fuse(self, activation) if len(args) == 1 and not kwargs else None
            if name is None or are_missing_from_bundle(swiglu, geglu, gated_linear):
                return original.forward(self, *args, **kwargs)
            projected = getattr(self, gate)(*args)
            halves = (projected, getattr(self, up)(*args)) if up else projected.chunk(2, dim=-1)
            out = if_served(
                None, project_down, self, name, activation, getattr(self, down), *halves
            )
            if out is not None:
                return out
            # Small layers do not fuse the gate with `down`. So after a warm-up with those, a frozen
            # model or a bundle has plans for the gate alone.
            return getattr(self, down)(_activated(name, activation, *halves))

        return {"forward": forward}


@dataclasses.dataclass(frozen=True)
class _Experts(_Gated):
    """Transformers' grouped and batched experts call `_apply_gate` between their two matmuls."""

    def members(self, original: Any) -> dict[str, Any]:
        activation_name = self.activation

        def apply_gate(self: Any, gate_up: Tensor) -> Any:
            activation = getattr(self, activation_name)
            name = gate_to_fuse(self, activation)
            if name is not None and not are_missing_from_bundle(swiglu, geglu):
                return _activated(name, activation, *gate_up.chunk(2, dim=-1))
            return getattr(original, _APPLY_GATE)(self, gate_up)

        return {_APPLY_GATE: apply_gate}


def _pattern(expression: str) -> re.Pattern[str]:
    """Compiles an expression in which each `<field>` matches any one attribute of the module."""
    pattern = re.escape(expression)
    for field in set(re.findall(r"<(\w+)>", expression)):
        first, *others = pattern.split(f"<{field}>")
        pattern = first + rf"self\.(?P<{field}>\w+)" + rf"self\.(?P={field})".join(others)
    return re.compile(pattern)


def _products(gate: str, up: str) -> list[str]:
    return [f"mul(<activation>({gate}), {up})", f"mul({up}, <activation>({gate}))"]


def _halves(tensor: str) -> list[str]:
    return [f"getitem(chunk({tensor}, 2, dim=-1), {half})" for half in (0, 1)]


_APPLY_GATE = "_apply_gate"
_MLPS = [
    _pattern(f"<down>({product})")
    for product in (*_products("<gate>(x)", "<up>(x)"), *_products(*_halves("<gate>(x)")))
]
_EXPERTS = [_pattern(product) for product in _products(*_halves("x"))]


def recognize(cls: type) -> Recipe | None:
    for method, patterns, recipe in (("forward", _MLPS, _MLP), (_APPLY_GATE, _EXPERTS, _Experts)):
        expression = expression_of(cls, method) if hasattr(cls, method) else ""
        for pattern in patterns:
            if match := pattern.fullmatch(expression):
                return recipe(**match.groupdict())
    return None
