"""`tff.explain`, `tff.stats` and `tff.reset`."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .. import _compat
from ..kernel.arguments import tensors_in
from ..plan.printing import format_plan
from .autograd.opaque import is_differentiated
from .op import Op, defined_ops
from .runner import Answer


@dataclasses.dataclass(frozen=True, eq=False)
class Stats(Mapping[str, int]):
    """An op's counters since it was defined or reset, as attributes or by name."""

    native_calls: int
    python_calls: int
    traces: int
    compiles: int

    def __getitem__(self, name: str) -> int:
        return int(vars(self)[name])

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


def _resolve(caller: str, fn: object) -> Op:
    found = _compat.find_custom_op(_compat.op_name_of(fn))
    if not isinstance(found, Op):
        raise TypeError(
            f"tff.{caller}: expected an op made by tff.op, or its torch.ops entry, but got {fn!r}."
        )
    return found


def stats(fn: object) -> Stats:
    """How often `fn` ran natively, ran as Python, was traced, and made Triton compile.

    Each run of its backward counts too.
    """
    counts = [runner.counts() for runner in _resolve("stats", fn)._runners]
    return Stats(*(sum(c[field.name] for c in counts) for field in dataclasses.fields(Stats)))


def reset() -> None:
    """Forgets every op's plans and zeroes its counters. Compiled kernels are kept."""
    for op in list(defined_ops):
        for runner in op._runners:
            runner.reset()


def explain(fn: object, /, *args: Any, **kwargs: Any) -> str:
    """The plan that serves this call, or the reason and source line that keep it in Python.

    If the call has no plan yet, the op runs once to make one. Your tensors are never written.
    For a call that needs a gradient, the plans that the op's backward has so far follow.
    """
    op = _resolve("explain", fn)
    schema = _compat.schema_of(op._overload)
    copies = {
        id(tensor): _copy_with_layout(tensor)
        for position, formal in enumerate(schema.arguments)
        if _compat.is_written(formal)
        for tensor in tensors_in(
            args[position] if position < len(args) else kwargs.get(formal.name)
        )
    }

    def swap(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [swap(item) for item in value]
        return copies.get(id(value), value)

    gradient = op._gradient if is_differentiated(tensors_in((args, kwargs))) else None
    try:
        with (gradient.runner if gradient else op._runner).asking(explaining=True):
            op(*swap(args), **{name: swap(value) for name, value in kwargs.items()})
    except Answer as answer:
        cache = gradient and gradient.backward_runner.cache
        name = f"The backward of {schema.name}"
        backward = [format_plan(name, known.plan) for known in cache.plans()] if cache else []
        return "\n\n".join([str(answer), *backward])
    return (
        f"{schema.name} does not run its host function for these arguments: its fake "
        "implementation or a kernel from register_kernel serves them"
    )


def _copy_with_layout(tensor: torch.Tensor) -> torch.Tensor:
    storage = tensor.untyped_storage().clone()
    copy = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return copy.requires_grad_(tensor.requires_grad)
