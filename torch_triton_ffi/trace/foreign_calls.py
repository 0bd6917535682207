"""Turns a traced call of a TVM-FFI function into a step."""

from typing import Any

import torch
import tvm_ffi

from .._errors import Untraceable
from ..kernel.intercept import ForeignCall
from ..plan.steps import Constant, Foreign
from .builder import PlanBuilder
from .symbols import is_plan_number

_CONSTANT_TYPES = (str, bytes, type(None), torch.dtype)
_FFI_TYPES = (tvm_ffi.Device, tvm_ffi.Object, tvm_ffi.Function)


def foreign_step(builder: PlanBuilder, request: ForeignCall, result_type: type) -> Foreign:
    """The step that makes the call `request`. In the real run, the call gave a `result_type`."""

    def lower(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            value = builder.stand_in(value)
            builder.layout_of(value)  # This raises if no plan can hold the tensor.
            return builder.slot_of(value)
        if isinstance(value, list | tuple):
            return list(map(lower, value))
        if is_plan_number(value):
            return builder.symbols.lower(value)
        is_ffi_constant = isinstance(value, _FFI_TYPES) and not isinstance(value, tvm_ffi.Tensor)
        if is_ffi_constant or isinstance(value, _CONSTANT_TYPES):
            return Constant(value)
        raise Untraceable(
            f"it passes a {type(value).__name__} to {request.name}; "
            "pass tensors, numbers, strings and lists of them"
        )

    arguments = tuple(map(lower, request.args))
    result = builder.new_slot() if issubclass(result_type, torch.Tensor) else None
    return Foreign(request.function, request.name, arguments, result, result_type is type(None))
