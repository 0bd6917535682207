"""Gives a call that has no derivative a node that raises, so that no gradient is silently lost.

graph.py makes its nodes in the same way, with `run_with_node`.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _compat
from .._errors import TffRuntimeError
from ..kernel.arguments import tensors_in, with_tensors


def is_differentiated(tensors: list[torch.Tensor]) -> bool:
    """Whether a call on these tensors needs a gradient or has a forward-mode tangent."""
    with _compat.no_torch_function():
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return True
    return any(map(_compat.has_tangent, tensors))


@functools.cache
def _function_named(op_name: str, methods: type) -> Any:
    """A Function with the given methods and the op's name, after which torch names its nodes."""
    members = {name: vars(methods)[name] for name in ("forward", "backward", "jvp")}
    return type(op_name, (_compat.SingleLevelFunction,), members)


def run_with_node(
    op_name: str, methods: type, inputs: list[torch.Tensor], run: Callable[[], Any]
) -> tuple[Any, Iterator[torch.Tensor]]:
    """Returns `run()`, and the outputs of a Function that has the static methods of `methods`.

    The Function's forward takes a function that returns `run()`, and then `inputs`.
    """
    done = []

    def run_beneath() -> Any:
        with _compat.beneath_this_level():
            done.append(run())
        return done[0]

    with _compat.single_level_functions():
        outputs = _function_named(op_name, methods).apply(run_beneath, *inputs)
    return done.pop(), iter(outputs)


class _WithoutFormula:
    """The methods of a Function whose backward and jvp raise."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], *inputs: torch.Tensor) -> Any:
        results, written, ctx.error = run()
        outputs = tensors_in(results)
        ctx.mark_dirty(*written)
        ctx.set_materialize_grads(False)
        return *outputs, *(t for t in written if not any(t is output for output in outputs))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        raise TffRuntimeError(ctx.error)

    jvp = backward


def without_formula(
    op_name: str, inputs: list[Any], written: list[Any], error: str, run: Callable[[], Any]
) -> Any:
    """Returns `run()`. Differentiating a result, or a tensor in `written`, raises `error`."""
    done, tensors = run_with_node(op_name, _WithoutFormula, inputs, lambda: (run(), written, error))
    return with_tensors(done[0], tensors)
