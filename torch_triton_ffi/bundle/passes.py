"""Plans every pass of one `tff.precompile` example: with no gradient, forward and backward."""

from collections.abc import Iterator
from typing import Any

import torch

from .. import _compat
from ..autograd.backward_arguments import LayoutArgument
from ..autograd.context import tensor_flags
from ..autograd.layout import ContextLayout, PackedContext, split_results
from ..kernel.arguments import tensors_in
from ..launchers import function as function_class
from ..launchers.define import Launcher
from ..library.gradients.request import GradRequest
from ..library.op import Op
from ..runtime.miss_handler import MissHandler
from ..trace.inputs import Inputs, PendingWrite
from .dry_run import Job, plan_ahead
from .examples import as_dispatched


def plan_all_passes(function: Op | Launcher, args: Any, kwargs: Any, job: Job) -> None:
    """Plans the calls that an example stands for. Its tensors must be fake."""
    if isinstance(function, Launcher):
        return _plan_launcher(function, args, kwargs, job)
    with as_dispatched(function, args, kwargs, job.device) as (args, kwargs):
        plan_ahead(function._handler, Inputs(function._contract, args, kwargs), job)
        needs = tuple(tensor.requires_grad for tensor in tensors_in(args))
        gradient = function._gradient
        if not (gradient and any(needs) and torch.is_grad_enabled()):
            return
        with torch.no_grad():
            request = GradRequest(needs).encode()
            example = Inputs(gradient.handler.contract, (request, *args), kwargs)
            results, packed = split_results(plan_ahead(gradient.handler, example, job)[1])
    _plan_backward(gradient.backward_handler, tensors_in(args), tensors_in(results), packed, job)


def _plan_launcher(launcher: Launcher, args: Any, kwargs: Any, job: Job) -> None:
    forward = launcher._handler
    if not forward.contract.is_class:
        plan_ahead(forward, Inputs(forward.contract, args, kwargs), job)
        return
    fields = function_class.binding_fields(launcher._name, launcher._definition)
    if kwargs or len(args) < fields["least_count"]:
        args = fields["bind"](*args, **kwargs)
    inputs = [value for value in args if isinstance(value, torch.Tensor)]
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    with torch.no_grad():
        for needs in (False, True) if needs_gradient else (False,):
            example = Inputs(forward.contract, (needs, *args), {})
            (flat,), packed = split_results(plan_ahead(forward, example, job)[1])
    if needs_gradient:
        results = flat.original if isinstance(flat.original, tuple) else [flat.original]
        outputs = [value for value in results if isinstance(value, torch.Tensor)]
        _plan_backward(launcher._backward, inputs, outputs, packed, job)


def _usual_gradients(outputs: list[torch.Tensor], layout: ContextLayout) -> Iterator[list[Any]]:
    """Yields the lists of incoming gradients that a backward is planned for.

    Gradients are contiguous, or expanded from one number as those of a `sum()` are. They are given
    for all outputs, and for each output alone.
    """
    flags = tensor_flags(layout.outputs)

    def gradient(out: torch.Tensor, is_used: bool, is_expanded: bool) -> torch.Tensor | None:
        if is_used and is_expanded:
            return out.new_empty_strided(out.shape, [0] * out.dim())
        return out.new_empty(out.shape) if is_used or layout.materializes_grads else None

    alone = ([i == j for j in range(len(flags))] for i, flag in enumerate(flags) if flag)
    for used in (flags, *alone) if sum(flags) > 1 else (flags,):
        for is_expanded in (False, True):
            yield [gradient(*pair, is_expanded) for pair in zip(outputs, used, strict=True)]


def _plan_backward(
    handler: MissHandler,
    inputs: list[torch.Tensor],
    outputs: list[torch.Tensor],
    packed: PackedContext,
    job: Job,
) -> None:
    layout, intermediates, numbers = packed
    layout_text = LayoutArgument(layout).encode()
    with torch.no_grad(), _compat.without_autocast():
        flagged = zip(outputs, tensor_flags(layout.outputs), strict=True)
        outputs = [out.detach().requires_grad_(flag) for out, flag in flagged]
        saved = [[*inputs, *outputs, *intermediates][source] for source in layout.sources]
        for position, grads in enumerate(_usual_gradients(outputs, layout)):
            example = Inputs(handler.contract, (grads, saved, numbers, layout_text), {})
            try:
                _plan_until_writes_are_known(handler, example, layout, job)
            except Exception:
                if position == 0:  # A formula may well reject the less usual gradients.
                    raise


def _plan_until_writes_are_known(
    handler: MissHandler, example: Inputs, layout: ContextLayout, job: Job
) -> None:
    """Plans a backward, and starts again whenever it is found to write another argument."""
    while True:
        try:
            plan_ahead(handler, example, job)
            return
        except PendingWrite as write:
            if write.op_name != handler.name or layout.written.issuperset(write.arguments):
                raise
            layout.written.update(write.arguments)
