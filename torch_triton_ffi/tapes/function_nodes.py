"""The Python nodes that stand for a Function's own in the graph of a trace or a replay."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .. import _compat
from ..autograd.context import tensor_flags
from ..autograd.function_classes import run_backward
from ..autograd.graph import with_formula
from ..autograd.layout import PackedContext
from ..autograd.opaque import run_with_node

Outputs = list[torch.Tensor]


class Backward(NamedTuple):
    """How a node reaches the backward of a Function, or of one of torch's custom ops."""

    find: Callable[[], Callable[..., Any]]
    # Called if that backward changes its `ctx`, so that it must not run again.
    on_changed_context: Callable[[], None] = lambda: None


class RealSaved(NamedTuple):
    """What a replay's pack hook puts in the place of a placeholder."""

    tensor: torch.Tensor
    version: int


def _as_eager_unpacks(alias: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """Behind a hook, autograd unpacks an alias that has the placeholder's history.

    In eager mode a backward gets a saved input itself, with its class and its attributes, such as
    a weight's `main_grad`. So the alias is used only where its history is needed.
    """
    is_computed_inside = alias.requires_grad and not is_source(alias.grad_fn)
    needs_history = torch.is_grad_enabled() and is_computed_inside
    return alias if needs_history or alias.requires_grad != real.requires_grad else real


class _OfFunction:
    """The methods of a node that behaves as an unmodified Function's, but has a packed context."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], *inputs: torch.Tensor) -> Any:
        outputs, packed, ctx.backward_method = run()
        ctx.layout = layout = packed.layout
        ctx.numbers = packed.numbers
        tensors = [*inputs, *outputs, *packed.intermediates]
        # A tensor that was only an attribute is saved too, because that restores its history.
        ctx.save_for_backward(*(tensors[source] for source in layout.sources))
        ctx.set_materialize_grads(layout.materializes_grads)
        ctx.mark_dirty(*(t for t, is_dirty in zip(outputs, layout.dirty, strict=True) if is_dirty))
        flagged = zip(outputs, tensor_flags(layout.outputs), strict=True)
        ctx.mark_non_differentiable(*(output for output, flag in flagged if not flag))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        pairs = zip(ctx.saved_tensors, _compat.saved_by(ctx), strict=True)
        with _compat.no_torch_function():
            saved = [_as_eager_unpacks(alias, real.tensor) for alias, real in pairs]
        method = ctx.backward_method
        results, has_changed = run_backward(method.find(), ctx.layout, grads, saved, ctx.numbers)
        if has_changed:
            method.on_changed_context()
        return None, *results

    jvp = None


def with_node(
    name: str,
    backward: Backward | None,
    inputs: Sequence[torch.Tensor],
    run: Callable[[], tuple[Outputs, PackedContext]],
) -> Outputs:
    """Gives a node to the outputs of `run()`. `backward` is None for one of our ops."""
    if backward is None:
        return list(with_formula(name, list(inputs), run)[0])  # type: ignore[arg-type]
    return list(run_with_node(name, _OfFunction, list(inputs), lambda: (*run(), backward))[1])


class _OfSource:
    """The methods of a node that passes its gradient on as it is."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], source: torch.Tensor) -> Any:
        ctx.is_source = True
        ctx.set_materialize_grads(False)
        return (run(),)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> Any:
        return None, grad

    jvp = None


def derive_from(source: torch.Tensor, tensor: torch.Tensor) -> None:
    """Makes `tensor`, which must not require grad yet, count as computed from `source`."""
    run_with_node("Source", _OfSource, [source], lambda: tensor)


def is_source(node: Any) -> bool:
    return getattr(node, "is_source", False)
