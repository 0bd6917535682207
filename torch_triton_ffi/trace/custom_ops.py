"""Traces the body of a `torch.library.custom_op` or `triton_op` that launches kernels.

A plan could call such an op through the dispatcher, but then its Python would run on every call.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .. import _compat
from ..kernel.arguments import tensors_in, with_tensors
from .builder import PlanBuilder
from .current import reads_contents
from .inputs import by_name


def run_body(builder: PlanBuilder, name: str | None, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls the op's function as the dispatcher would, or returns NotImplemented."""
    if (function := _compat.only_function_of(name)) is None:
        return NotImplemented
    op = _compat.find_custom_op(name)
    for table in _compat.kernel_tables_of(op):
        reads_contents(table)
    schema = _compat.schema_of(_compat.overload_of_custom_op(op))
    positional, keywords = as_the_kernel_gets(schema, args, kwargs)
    with under_autocast_rule(op, positional) as positional, _compat.below_autograd():
        written = (formal.name for formal in schema.arguments if _compat.is_written(formal))
        values = by_name(schema, positional, keywords)
        with _compat.no_torch_function():
            builder.check_writes(schema.name, tensors_in([values[each] for each in written]))
        with torch.no_grad():
            return function(*positional, **keywords)


def as_the_kernel_gets(
    schema: torch.FunctionSchema, args: Any, kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword-only arguments, with defaults and the dispatcher's conversions."""
    values = by_name(schema, args, kwargs)
    for formal in schema.arguments:
        value = values[formal.name]
        if isinstance(value, tuple):
            values[formal.name] = list(value)
        elif isinstance(value, int | torch.SymInt) and "float" in str(formal.type):
            values[formal.name] = torch.sym_float(value)
        elif type(value) is int and _compat.is_dtype(formal):
            with _compat.unobserved():
                values[formal.name] = _compat.dtype_numbered(value)
    positional = tuple(values[formal.name] for formal in schema.arguments if not formal.kwarg_only)
    return positional, {f.name: values[f.name] for f in schema.arguments if f.kwarg_only}


@contextlib.contextmanager
def under_autocast_rule(op: Any, args: Any) -> Iterator[Any]:
    """Yields `args` as `register_autocast` would cast them. If it does, autocast is off."""
    device_types = {tensor.device.type for tensor in tensors_in(args)}
    rules = _compat.autocast_rules_of(op).items()
    active = [
        (kind, d) for kind, d in rules if kind in device_types and torch.is_autocast_enabled(kind)
    ]
    if not active:
        yield args
        return
    device_type, dtype = active[0]

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if is_eligible and tensor.device.type == device_type else tensor

    with _compat.without_autocast():
        yield with_tensors(args, map(cast, tensors_in(args)))
