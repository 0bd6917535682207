"""Tells, before a call into torch is made, which tensors it will write."""

import functools
from typing import Any

import torch

from .. import _compat
from ..kernel.arguments import tensors_in
from .inputs import by_name

_WRITING_OPERATORS = {
    f"__{name}__"
    for name in ("setitem", "iand", "ior", "ixor", "ilshift", "irshift", "idiv", "ipow", "imod")
}


@functools.cache
def _writes_first_argument(name: str) -> bool:
    if name.startswith("__") or not name.endswith("_") or name == "requires_grad_":
        return name in _WRITING_OPERATORS
    overloads = _compat.overloads_of(getattr(torch.ops.aten, name, None))
    return bool(overloads) and not any(torch.Tag.inplace_view in op.tags for op in overloads)


def written_by(function: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that this call will write.

    The answer is exact for an op with one schema. Any other function is judged by torch's
    conventions: a trailing underscore, `inplace=True` or `out=`.
    """
    if len(overloads := _compat.overloads_of(function)) == 1:
        schema = _compat.schema_of(overloads[0])
        values = by_name(schema, args, kwargs)
        return tensors_in([values[a.name] for a in schema.arguments if _compat.is_written(a)])
    if getattr(function, "__module__", None) == torch.nn.init.__name__:
        return tensors_in(args[:1] or kwargs.get("tensor"))
    in_place = _writes_first_argument(getattr(function, "__name__", "")) or kwargs.get("inplace")
    return tensors_in(args[:1] if in_place else kwargs.get("out"))
