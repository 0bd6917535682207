"""Turns a traced Triton launch into a step."""

import math
from dataclasses import replace
from typing import Any, cast

import torch
import triton.language as tl

from .. import _compat
from .._errors import Untraceable
from ..kernel.arguments import (
    GRID_LIMITS,
    Address,
    BoundLaunch,
    as_address,
    sequence_of,
    tensors_in,
    without_constexpr,
)
from ..kernel.dlpack import TRITON_FLOATS
from ..kernel.parameters import flatten, is_descriptor_size, range_of
from ..plan.expr import Expr, apply, as_float
from ..plan.steps import Constant, Launch, Pointer
from .builder import PlanBuilder, Root
from .data_pointers import FutureAddress, data_ptr_of, place_of
from .inputs import undeclared_write_text
from .symbols import SYMBOLIC, is_plan_number


class LaunchLowering:
    """Translates one launch's grid and arguments into plan expressions, pointers and constants."""

    def __init__(self, builder: PlanBuilder, kernel: Any, device: torch.device) -> None:
        self._builder = builder
        self._symbols = builder.symbols
        self._kernel = kernel
        self._device = device

    def step(self, bound: BoundLaunch, grid: tuple[Any, ...]) -> Launch:
        if self._kernel.pre_run_hooks:
            raise Untraceable(f"kernel {self._kernel.__name__} has a pre-run hook; remove the hook")
        if _compat.takes_varargs(self._kernel):
            raise Untraceable(f"kernel {self._kernel.__name__} takes *args; name its parameters")
        flat = flatten(bound, self._pinned)
        arguments = {
            name: self._parameter(parameter, name, value)
            for parameter in self._kernel.params
            for name, value in flat.groups[parameter.name].items()
        }
        arguments |= {name: self._constexpr(name, value) for name, value in bound.options.items()}
        blocks_per_program = self._symbols.pin(bound.options.get("num_ctas")) or 1
        limits = (GRID_LIMITS[0] // blocks_per_program, *GRID_LIMITS[1:])
        extents = tuple(
            self._bounded(self._symbols.lower(extent), 0, limit)
            for extent, limit in zip(grid, limits, strict=True)
        )
        return Launch(self._kernel, self._device, extents, arguments, flat.form)

    def require_same_variant(self, bound: BoundLaunch) -> None:
        """Adds guards that Triton would choose the variant that it chose in the real run."""
        flat = flatten(bound, self._pinned)
        self._pinned(list(bound.options.values()))
        for parameter in self._kernel.params:
            for value in flat.groups[parameter.name].values():
                # Taking the truth of a comparison adds its guard.
                if parameter.is_constexpr:
                    self._pinned(value)
                elif isinstance(value, torch.Tensor):
                    bool(data_ptr_of(self._builder, self._builder.stand_in(value)) % 16 == 0)
                elif isinstance(pointer := as_address(value), Address):
                    bool(pointer.address % 16 == 0)
                elif type(value) is FutureAddress:
                    bool(value % 16 == 0)
                elif isinstance(value, torch.SymInt):
                    list(map(bool, (value == 1, value % 16 == 0, value >= -(2**31), value < 2**31)))

    def _unsupported(self, name: str, what: str) -> Untraceable:
        return Untraceable(
            f"it passes {what} as '{name}' of kernel {self._kernel.__name__}; "
            "pass a tensor on the call's device, a number or a constexpr"
        )

    def _bounded(self, value: Expr, lowest: int, highest: int) -> Expr:
        """Returns `value`, after adding guards that it lies in the inclusive range."""
        if value.op != "const" or not lowest <= value.value <= highest:
            self._symbols.require(apply("le", lowest, value))
            self._symbols.require(apply("le", value, highest))
        return value

    def _constexpr(self, name: str, value: Any) -> Expr | Constant:
        return self._symbols.lower(value) if is_plan_number(value) else self._constant(name, value)

    def _pinned(self, value: Any) -> Any:
        """`value` with each symbolic number in it replaced by a constant. See `Symbols.pin`."""
        if isinstance(value, tuple | list):
            return sequence_of(type(value), map(self._pinned, value))
        if isinstance(value, tl.constexpr):
            return tl.constexpr(self._pinned(value.value))
        return self._symbols.pin(value)

    def _constant(self, name: str, value: Any) -> Constant:
        if tensors_in(without_constexpr(value)):
            raise self._unsupported(name, "a tensor, for a constexpr,")
        return Constant(self._pinned(value))

    def _parameter(self, parameter: Any, name: str, value: Any) -> Pointer | Expr | Constant:
        annotation = parameter.annotation_type if name == parameter.name else ""
        if is_descriptor_size(name):
            annotation = "i32"
        if parameter.is_constexpr:
            return self._constexpr(name, value)
        if isinstance(value, torch.Tensor) and annotation[:1] in ("", "*"):
            return self._pointer(name, self._builder.stand_in(value))
        if isinstance(value, Address) and annotation[:1] in ("", "*"):
            return self._pointer_at(name, value)
        if type(value) is FutureAddress and annotation in ("", "i64", "u64"):
            address = Address(torch.uint8, cast(int, value))
            return replace(self._pointer_at(name, address), as_int=True)
        if isinstance(value, (int, float, *SYMBOLIC)):
            return self._annotated(name, self._symbols.lower(value), annotation)
        is_static = value is None or isinstance(value, tl.constexpr)
        is_item = name != parameter.name and isinstance(value, str | tl.dtype)
        if not annotation and (is_static or is_item or _compat.is_jit_callable(value)):
            return self._constant(name, value)
        raise self._unsupported(name, f"a {type(value).__name__}")

    def _pointer(self, name: str, fake: torch.Tensor) -> Pointer:
        root, offset = self._builder.root_of(fake), self._builder.byte_offset(fake)
        return self._pointer_into(name, root, fake.dtype, offset)

    def _pointer_at(self, name: str, value: Address) -> Pointer:
        """The pointer for an object that has only a dtype, and an address from `data_ptr()`."""
        place = place_of(self._builder, value.address)
        if place is None:
            raise self._unsupported(name, "an address that belongs to no tensor")
        return self._pointer_into(name, place[0], value.dtype, place[1])

    def _pointer_into(self, name: str, root: Root, dtype: torch.dtype, offset: Expr) -> Pointer:
        if root.fake.device != self._device:
            raise self._unsupported(name, f"a tensor on {root.fake.device}")
        error = ""  # The runtime raises this if the compiled kernel turns out to write the pointer.
        if root.read_only_name:
            op_name, writer = self._builder.inputs.contract.name, f"kernel {self._kernel.__name__}"
            error = undeclared_write_text(op_name, writer, root.read_only_name)
        return Pointer(root.slot, dtype, offset, error)

    def _annotated(self, name: str, value: Expr, annotation: str) -> Expr:
        """Converts a number to its parameter's annotated type, with guards that it fits."""
        if not annotation:
            return value
        lowest, highest = range_of(annotation)
        if annotation in TRITON_FLOATS:
            if annotation == "fp16":
                size = apply("fabs", as_float(value))
                fits = apply("not", apply("flt", highest, size))
                self._symbols.require(apply("or", fits, apply("feq", size, math.inf)))
            return as_float(value)
        if not isinstance(lowest, int) or value.type is float:
            raise self._unsupported(name, f"a {value.type.__name__}, annotated {annotation},")
        return self._bounded(value, lowest, int(highest))
