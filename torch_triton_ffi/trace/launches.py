"""Turns a traced Triton launch into a step."""

import re
from typing import Any

import torch
import triton.language as tl

from .. import _compat
from .._errors import Refusal, Untraceable
from ..kernel.arguments import GRID_LIMITS, BoundLaunch, is_number, leaves
from ..plan.expr import Expr, apply, as_float
from ..plan.steps import Constant, Launch, Pointer
from .builder import PlanBuilder
from .inputs import undeclared_write_text
from .symbols import SYMBOLIC

_INTEGER_TYPE = re.compile(r"([iu])(\d+)")


class LaunchLowering:
    def __init__(self, builder: PlanBuilder, kernel: Any, device: torch.device) -> None:
        self._builder = builder
        self._symbols = builder.symbols
        self._kernel = kernel
        self._device = device

    def step(self, bound: BoundLaunch, grid: tuple[Any, ...]) -> Launch:
        if _compat.has_python_launch_hooks(self._kernel):
            raise Untraceable("a Triton launch hook or instrumentation is switched on")
        if any(p.kind is p.VAR_POSITIONAL for p in self._kernel.signature.parameters.values()):
            raise Untraceable(f"kernel {self._kernel.__name__} takes *args")
        arguments = {
            parameter.name: self._parameter(parameter, bound.parameters[parameter.name])
            for parameter in self._kernel.params
        }
        arguments |= {name: self._constexpr(name, value) for name, value in bound.options.items()}
        blocks_per_program = self._symbols.pin(bound.options.get("num_ctas", 1))
        limits = (GRID_LIMITS[0] // blocks_per_program, *GRID_LIMITS[1:])
        extents = tuple(
            self._bounded(self._symbols.lower(extent), 0, limit)
            for extent, limit in zip(grid, limits, strict=True)
        )
        return Launch(self._kernel, self._device, extents, arguments, bound.form)

    def _unsupported(self, name: str, what: str) -> Untraceable:
        return Untraceable(f"it passes {what} as '{name}' of kernel {self._kernel.__name__}")

    def _bounded(self, value: Expr, lowest: int, highest: int) -> Expr:
        if value.op != "const" or not lowest <= value.value <= highest:
            self._symbols.require(apply("le", lowest, value))
            self._symbols.require(apply("le", value, highest))
        return value

    def _constexpr(self, name: str, value: Any) -> Expr | Constant:
        if isinstance(value, SYMBOLIC) or is_number(value):
            return self._symbols.lower(value)
        return self._constant(name, value)

    def _constant(self, name: str, value: Any) -> Constant:
        for leaf in leaves(value.value if isinstance(value, tl.constexpr) else value):
            if isinstance(leaf, torch.Tensor):
                raise self._unsupported(name, "a tensor, for a constexpr,")
            if isinstance(leaf, SYMBOLIC):
                raise Refusal(f"it puts a size inside '{name}' of kernel {self._kernel.__name__}")
        return Constant(value)

    def _parameter(self, parameter: Any, value: Any) -> Pointer | Expr | Constant:
        name, annotation = parameter.name, parameter.annotation_type
        if parameter.is_constexpr:
            return self._constexpr(name, value)
        if isinstance(value, torch.Tensor) and annotation[:1] in ("", "*"):
            return self._pointer(name, value)
        if isinstance(value, (int, float, *SYMBOLIC)):
            return self._annotated(name, self._symbols.lower(value), annotation)
        is_static = value is None or isinstance(value, tl.constexpr)
        if not annotation and (is_static or _compat.is_jit_callable(value)):
            return self._constant(name, value)
        raise self._unsupported(name, f"a {type(value).__name__}")

    def _pointer(self, name: str, fake: torch.Tensor) -> Pointer:
        root = self._builder.root_of(fake)
        if fake.device != self._device:
            raise self._unsupported(name, f"a tensor on {fake.device}")
        error = ""
        if root.read_only_name:
            op_name, writer = self._builder.inputs.contract.name, f"kernel {self._kernel.__name__}"
            error = undeclared_write_text(op_name, writer, root.read_only_name)
        return Pointer(root.slot, fake.dtype, self._builder.byte_offset(fake), error)

    def _annotated(self, name: str, value: Expr, annotation: str) -> Expr:
        if not annotation:
            return value
        if annotation in ("fp32", "fp64"):
            return as_float(value)
        integer = _INTEGER_TYPE.fullmatch(annotation)
        if integer is None or value.type is float:
            raise self._unsupported(name, f"a {value.type.__name__}, annotated {annotation},")
        # Out of range, Triton raises or wraps according to its version. Such calls are left to it.
        signed, bits = integer[1] == "i", int(integer[2])
        span = 2 ** (bits - signed)
        return self._bounded(value, -span if signed else 0, min(span, 2**63) - 1)
