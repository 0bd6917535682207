"""Plans every pass of one `tff.precompile` example: with no gradient, forward and backward."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .. import _compat
from ..autograd.backward_arguments import LayoutArgument
from ..autograd.context import tensor_flags
from ..autograd.layout import ContextLayout, PackedContext, split_results
from ..kernel.arguments import tensors_in
from ..launchers import function as function_class
from ..launchers.define import Launcher
from ..library.autocast import AutocastState
from ..library.gradients.request import GradRequest
from ..library.op import Op
from ..plan.loaded import LoadedEntry
from ..runtime.miss_handler import MissHandler
from ..trace.inputs import Inputs, PendingWrite
from .dry_run import Job, plan_ahead
from .examples import as_dispatched

# One incoming gradient for each tensor that a call returns, or None for a result that is not used.
Gradients = list[torch.Tensor | None]


class Pass(NamedTuple):
    """One call that an example stands for, with the plan that serves it."""

    loaded: LoadedEntry
    inputs: Inputs
    # For a backward, what its forward has left on `ctx`.
    context: ContextLayout | None = None
    # Whether it is a backward for the gradients that were seen, and not for contiguous ones.
    has_seen_gradients: bool = False


def plan_all_passes(
    function: Op | Launcher, args: Any, kwargs: Any, job: Job, seen: Gradients | None = None
) -> list[Pass]:
    """Plans the calls that an example stands for, and returns an op's. Its tensors must be fake.

    The result has the call with no gradient, and then the hidden forward and the backwards if a
    gradient is needed. With `seen`, the backwards are for those gradients and for contiguous copies
    of them. Under autocast they are then planned with it too, as torch.compile runs them.
    """
    if isinstance(function, Launcher):
        _plan_launcher(function, args, kwargs, job)
        return []
    with as_dispatched(function, args, kwargs, job.device) as (args, kwargs):
        example = Inputs(function._contract, args, kwargs)
        passes = [Pass(plan_ahead(function._handler, example, job)[0].loaded, example)]
        needs = tuple(tensor.requires_grad for tensor in tensors_in(args))
        gradient = function._gradient
        if not (gradient and any(needs) and torch.is_grad_enabled()):
            return passes
        with torch.no_grad():
            request = GradRequest(needs).encode()
            example = Inputs(gradient.handler.contract, (request, *args), kwargs)
            traced, returned = plan_ahead(gradient.handler, example, job)
            results, packed = split_results(returned)
    tensors = tensors_in(args), tensors_in(results)
    passes.append(Pass(traced.loaded, example))
    with _compat.without_autocast():
        passes += _plan_backward(gradient.backward_handler, *tensors, packed, job, seen)
    if seen and AutocastState.current():
        passes += _plan_backward(gradient.backward_handler, *tensors, packed, job, seen)
    return passes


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
        with _compat.without_autocast():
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


def _seen_gradients(
    outputs: list[torch.Tensor], layout: ContextLayout, seen: Gradients
) -> Iterator[list[Any]]:
    """Yields `seen`, and then the copies with which a backward retries any other layout."""
    plain = [
        out.new_empty(out.shape) if grad is not None or layout.materializes_grads else None
        for out, grad in zip(outputs, seen, strict=True)
    ]
    yield [zeros if grad is None else grad for grad, zeros in zip(seen, plain, strict=True)]
    yield plain


def _plan_backward(
    handler: MissHandler,
    inputs: list[torch.Tensor],
    outputs: list[torch.Tensor],
    packed: PackedContext,
    job: Job,
    seen: Gradients | None = None,
) -> list[Pass]:
    layout, intermediates, numbers = packed
    layout_text, passes = LayoutArgument(layout).encode(), []
    with torch.no_grad():
        flagged = zip(outputs, tensor_flags(layout.outputs), strict=True)
        outputs = [out.detach().requires_grad_(flag) for out, flag in flagged]
        saved = [[*inputs, *outputs, *intermediates][source] for source in layout.sources]
        choices = (
            _seen_gradients(outputs, layout, seen) if seen else _usual_gradients(outputs, layout)
        )
        for position, grads in enumerate(choices):
            example = Inputs(handler.contract, (grads, saved, numbers, layout_text), {})
            try:
                loaded = _plan_until_writes_are_known(handler, example, layout, job)
            except Exception:
                if position == 0:  # A formula may well reject the less usual gradients.
                    raise
            else:
                passes.append(Pass(loaded, example, layout, bool(seen) and position == 0))
    return passes


def _plan_until_writes_are_known(
    handler: MissHandler, example: Inputs, layout: ContextLayout, job: Job
) -> LoadedEntry:
    """Plans a backward, and starts again whenever it is found to write another argument."""
    while True:
        try:
            return plan_ahead(handler, example, job)[0].loaded
        except PendingWrite as write:
            if write.op_name != handler.name or layout.written.issuperset(write.arguments):
                raise
            layout.written.update(write.arguments)
