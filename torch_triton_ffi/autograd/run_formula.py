"""Calls a backward or a jvp on flat lists of tensors, and checks what it returns."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from .. import _compat
from .._errors import TffRuntimeError
from ..kernel.arguments import tensors_in
from .aliases import copy_with_strides
from .backward_arguments import Grads, grad_name, saved_name
from .context import Context, Flags, tensor_flags
from .layout import ContextLayout


def _spread(flag: Any, tensors: Iterator[torch.Tensor | None]) -> Any:
    """Takes the argument that `flag` describes from the flat `tensors`."""
    if isinstance(flag, list):
        return [_spread(item, tensors) for item in flag]
    return None if flag is None else next(tensors)


def _gathered(layout: ContextLayout, flags: Flags, returned: Any) -> list[torch.Tensor | None]:
    """Flattens what a formula returned to one item for each tensor in `flags`, and checks it.

    A result that is not wanted becomes None.
    """
    kind, per = ("gradient", "argument") if layout.method == "backward" else ("tangent", "result")
    intro = f"{layout.op_name}: expected its {layout.method} to return"
    is_bare_list = isinstance(returned, list) and not isinstance(flags[0], list)
    values = list(returned) if isinstance(returned, tuple) or is_bare_list else [returned]
    if tensor_flags(flags[len(values) :]) or tensors_in(values[len(flags) :]):
        raise TffRuntimeError(
            f"{intro} {len(flags)} values, one for each {per}, but got {len(values)}. Return None "
            f"for each {per} that has no {kind}."
        )
    results = []
    for position, (flag, value) in enumerate(zip(flags, values, strict=False)):
        if isinstance(flag, list):
            value = [None] * len(flag) if value is None else value
            if not isinstance(value, list | tuple) or len(value) != len(flag):
                raise TffRuntimeError(
                    f"{intro} a list of {len(flag)} for {per} {position}, which is a list of "
                    f"tensors, but got {_described(value)}. Return a {kind} or None for each."
                )
        pairs = zip(flag, value, strict=True) if isinstance(flag, list) else [(flag, value)]
        for wanted, result in pairs:
            if result is not None and (wanted is None or not isinstance(result, torch.Tensor)):
                expected = "None" if wanted is None else "a tensor or None"
                raise TffRuntimeError(
                    f"{intro} {expected} for {per} {position}, but got {_described(result)}. "
                    f"Return the {kind}s in the order of the {per}s."
                )
            if wanted is not None:
                results.append(result if wanted else None)
    return results


def _described(value: Any) -> str:
    length = f" of {len(value)}" if isinstance(value, list | tuple) else ""
    return f"a {type(value).__name__}{length}"


def run_formula(
    layout: ContextLayout, grads: Grads, saved: Sequence[Any], numbers: Sequence[Any]
) -> list[torch.Tensor | None]:
    """Runs an op's formula on a packed context, with a copy of each tensor that it writes."""
    grads, saved = _with_copies(layout.written, grads, saved)
    return call_formula(layout, layout.context(saved, numbers), grads, saved)


def call_formula(
    layout: ContextLayout,
    context: Context,
    grads: Grads,
    saved: Sequence[Any] = (),
    method: Callable[..., Any] | None = None,
) -> list[torch.Tensor | None]:
    """Calls the user's method, which by default is the one in the layout's formula.

    An op passes the `saved` tensors, to be checked for lost writes.
    """
    method = method or getattr(layout.formula, layout.method)
    given, wanted = layout.outputs, layout.inputs
    if layout.method == "jvp":
        given, wanted = wanted, given
    returned = method(context, *_spread(given, iter(grads)))
    _refuse_lost_writes(layout, saved, tensors_in(returned))
    return _gathered(layout, wanted, returned)


def _with_copies(names: Collection[str], grads: Grads, saved: Any) -> tuple[list[Any], list[Any]]:
    def own(name: str, tensor: Any, copy: Callable[..., Any]) -> Any:
        return copy(tensor) if tensor is not None and name in names else tensor

    return (
        [own(grad_name(i), grad, torch.clone) for i, grad in enumerate(grads)],
        [own(saved_name(i), tensor, copy_with_strides) for i, tensor in enumerate(saved)],
    )


def separated(names: Collection[str], grads: Grads, saved: Any) -> tuple[list[Any], list[Any]]:
    """Copies all but one of the named arguments, which share memory.

    On the next run, a write then shows which argument it went through.
    """
    return _with_copies(sorted(names)[1:], grads, saved)


def _refuse_lost_writes(layout: ContextLayout, saved: Sequence[Any], returned: list[Any]) -> None:
    """Raises if the formula wrote an input that needs no gradient, and did not return its memory.

    Such a write is meant to update state, such as a running maximum, but it went to a copy.
    """
    for i, (source, copy) in enumerate(zip(layout.sources, saved, strict=False)):
        name = saved_name(i)
        if layout.input_needs[i] is not False or name not in layout.written - layout.reused:
            continue
        if not any(_compat.shares_memory(copy, result) for result in returned):
            raise TffRuntimeError(
                f"{layout.op_name}: expected a {layout.method} that writes no argument of the op, "
                f"but it writes tensor argument {source}, and that write would be lost. Write to "
                "a clone of it, or update it in a tensor hook."
            )
        layout.reused.add(name)
