"""`tff.explain`, `tff.stats` and `tff.reset`."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .. import _compat
from ..autograd.opaque import is_differentiated
from ..direct.function import NativeFunction
from ..direct.jit import direct_kernel_of
from ..kernel import hooks
from ..kernel.arguments import sequence_of, tensors_in
from ..launchers.define import Launcher
from ..library.function_op import FunctionOp
from ..library.op import Op
from ..plan.printing import format_plan
from ..runtime.miss_handler import Answer, MissHandler
from ..trace.torch_writes import written_by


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


def resolve(caller: str, fn: object) -> Op | Launcher:
    found = fn if isinstance(fn, Launcher) else _compat.find_custom_op(_compat.op_name_of(fn))
    if not isinstance(found, Op | Launcher):
        raise TypeError(
            f"tff.{caller}: expected an op made by tff.op, its torch.ops entry or a tff.launcher, "
            f"but got {fn!r}."
        )
    return found


def stats(fn: object) -> Stats:
    """How often `fn` ran natively, ran as Python, was traced, and made Triton compile.

    Each run of its backward counts too.
    """
    direct = fn if isinstance(fn, NativeFunction) else direct_kernel_of(fn)
    counts = [direct.counts()] if direct else [r.counts() for r in resolve("stats", fn)._runners]
    return Stats(*(sum(c[field.name] for c in counts) for field in dataclasses.fields(Stats)))


def reset() -> None:
    """Forgets every plan that can be traced again, and zeroes the counters. Kernels are kept."""
    hooks.reset_all()


def explain(fn: object, /, *args: Any, **kwargs: Any) -> str:
    """The plan that serves this call, or the reason and source line that keep it in Python.

    If the call has no plan yet, the op runs once to make one. Your tensors are never written.
    For a call that needs a gradient, the plans that the op's backward has so far follow.
    """
    found = resolve("explain", fn)
    tensors = tensors_in((args, kwargs))
    if isinstance(found, FunctionOp) and not (found._gradient and is_differentiated(tensors)):
        return f"{found._runner.name} runs natively, with no plan: it is one TVM-FFI function"
    backward: MissHandler | None
    if isinstance(found, Launcher):
        found._go_native()
        forward, backward, written = found._runners[0], found._backward, tensors
        otherwise = "runs as Python: it gets a tensor subclass, or a mode or transform is on"
    else:
        gradient = found._gradient if is_differentiated(tensors) else None
        forward = gradient.runner if gradient else found._runner
        backward = gradient.backward_runner if gradient else None
        written = written_by(found._overload, args, kwargs)
        otherwise = (
            "does not run its host function for these arguments: its fake implementation or a "
            "kernel from register_kernel serves them"
        )
    copies = {id(tensor): copy_with_layout(tensor) for tensor in written}

    def swap(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: swap(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return sequence_of(type(value), map(swap, value))
        return copies.get(id(value), value)

    try:
        with forward.asking(explaining=True):
            found(*swap(args), **swap(kwargs))
    except Answer as answer:
        cache = backward.cache if backward and is_differentiated(tensors) else None
        name = f"The backward of {forward.name}"
        later = [format_plan(name, known.plan) for known in cache.plans()] if cache else []
        return "\n\n".join([str(answer), *later])
    return f"{forward.name} {otherwise}"


def copy_with_layout(tensor: torch.Tensor) -> torch.Tensor:
    if not _compat.is_plain(tensor) or tensor.layout != torch.strided:
        return tensor.clone()
    storage = tensor.untyped_storage().clone()
    copy = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return copy.requires_grad_(tensor.requires_grad)
