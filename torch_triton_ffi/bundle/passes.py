"""Plans each of the calls that one example stands for: with no gradient, forward and backward."""

from collections.abc import Iterator
from typing import Any

import torch

from .. import _compat
from ..autograd import layout as layouts
from ..kernel.arguments import tensors_in
from ..launchers import function as function_class
from ..launchers.define import Launcher
from ..library.gradients.hidden_forward import GradRequest
from ..library.op import Op
from ..runtime.miss_handler import MissHandler
from ..trace.inputs import Inputs, PendingWrite
from .dry_run import Job, plan_ahead
from .examples import as_dispatched


def plan_all_passes(function: Op | Launcher, args: Any, kwargs: Any, job: Job) -> None:
    """The tensors are fake."""
    if isinstance(function, Launcher):
        return _plan_launcher(function, args, kwargs, job)
    with as_dispatched(function, args, kwargs, job.device) as (args, kwargs):
        plan_ahead(function._handler, Inputs(function._contract, args, kwargs), job)
        needs = tuple(tensor.requires_grad for tensor in tensors_in(args))
        gradient = function._gradient
        if not (gradient and any(needs) and torch.is_grad_enabled()):
            return
        with torch.no_grad():
            inputs = Inputs(gradient.handler.contract, (str(GradRequest(needs)), *args), kwargs)
            *results, intermediates, header, numbers = plan_ahead(gradient.handler, inputs, job)[1]
    tensors = tensors_in(args), tensors_in(results), intermediates
    _plan_backward(gradient.backward_handler, *tensors, header[0], numbers, job)


def _plan_launcher(launcher: Launcher, args: Any, kwargs: Any, job: Job) -> None:
    forward = launcher._handler
    if launcher._backward is None:
        plan_ahead(forward, Inputs(forward.contract, args, kwargs), job)
        return
    fields = function_class.binding_fields(launcher._name, launcher._definition)
    if kwargs or len(args) < fields["least_count"]:
        args = fields["bind"](*args, **kwargs)
    inputs = [value for value in args if isinstance(value, torch.Tensor)]
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    with torch.no_grad():
        for needs in range(needs_gradient + 1):
            example = Inputs(forward.contract, (bool(needs), *args), {})
            flat, intermediates, header, numbers = plan_ahead(forward, example, job)[1]
    if needs_gradient:
        results = flat.original if isinstance(flat.original, tuple) else [flat.original]
        outputs = [value for value in results if isinstance(value, torch.Tensor)]
        _plan_backward(launcher._backward, inputs, outputs, intermediates, header[0], numbers, job)


def _usual_gradients(
    outputs: list[torch.Tensor], layout: layouts.ContextLayout
) -> Iterator[list[Any]]:
    """Contiguous ones, those of a sum, and for each output a call in which it alone has one."""
    flags = layouts.tensor_flags(layout.outputs)

    def gradients(used: list[bool], is_expanded: bool) -> list[Any]:
        return [
            out.new_empty_strided(out.shape, [0] * out.dim())
            if is_used and is_expanded
            else out.new_empty(out.shape)
            if is_used or layout.materializes_grads
            else None
            for out, is_used in zip(outputs, used, strict=True)
        ]

    alone = ([i == j for j in range(len(flags))] for i, flag in enumerate(flags) if flag)
    for used in (flags, *alone) if sum(flags) > 1 else (flags,):
        yield from (gradients(used, is_expanded) for is_expanded in (False, True))


def _plan_backward(
    handler: MissHandler,
    inputs: list[torch.Tensor],
    outputs: list[torch.Tensor],
    intermediates: list[torch.Tensor],
    number: int,
    numbers: list[int],
    job: Job,
) -> None:
    layout = layouts.from_number(number)
    with torch.no_grad(), _compat.without_autocast():
        flags = layouts.tensor_flags(layout.outputs)
        outputs = [
            out.detach().requires_grad_(flag) for out, flag in zip(outputs, flags, strict=True)
        ]
        saved = [[*inputs, *outputs, *intermediates][source] for source in layout.sources]
        for position, grads in enumerate(_usual_gradients(outputs, layout)):
            example = Inputs(handler.contract, (grads, saved, numbers, str(number)), {})
            try:
                _plan_until_writes_are_known(handler, example, layout, job)
            except Exception:
                if position == 0:  # a formula may well refuse the others
                    raise


def _plan_until_writes_are_known(
    handler: MissHandler, example: Inputs, layout: layouts.ContextLayout, job: Job
) -> None:
    """As HiddenBackward learns them."""
    while True:
        try:
            plan_ahead(handler, example, job)
            return
        except PendingWrite as write:
            if write.op_name != handler.name or layout.written.issuperset(write.arguments):
                raise
            layout.written.update(write.arguments)
