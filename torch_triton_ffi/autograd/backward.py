"""Chooses how to run an op's backward or jvp when a C++ node has not run a plan for it.

If nothing is watching, the hidden backward runs. Autograd with `create_graph=True`, a compiler, a
transform or a mode gets to see the formula's own torch calls instead, which is to run it "visibly".
If those calls would not tell the whole story, as when the formula launches a kernel itself, the
watcher sees one call of the hidden backward, which raises if it is differentiated.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import _compat
from .._errors import TffNotImplementedError
from ..backends.routing import LaunchRouter
from ..kernel.arguments import tensors_in
from ..kernel.intercept import LaunchRequest, current_handler, intercept
from ..trace.addresses import is_from_compiled_kernel
from ..trace.current import is_tracing
from ..trace.torch_writes import written_by
from .aliases import aliases_of
from .backward_arguments import Grads, grad_name, saved_name
from .cpu_nodes import send_nodes_to_cpu
from .hidden_backward import hidden_backward_of
from .layout import ContextLayout
from .run_formula import run_formula, separated
from .values import Kind


class _Opaque(BaseException):
    """Stops a formula before it does something that no watcher would see.

    It is a BaseException so that the formula's own `except Exception` does not catch it.
    """


class _WouldWrite(BaseException):
    """Stops a formula before it writes to the memory of the arguments with these names."""

    def __init__(self, names: set[str]) -> None:
        self.names = names


class _Watch(TorchFunctionMode):
    """Checks each torch call of a formula that runs visibly, and raises if the run must stop."""

    def __init__(self, layout: ContextLayout, grads: Grads, saved: Sequence[torch.Tensor]) -> None:
        self._layout = layout
        self._builds_graph = torch.is_grad_enabled()
        self._arguments = {
            name(i): tensor
            for name, tensors in ((grad_name, grads), (saved_name, saved))
            for i, tensor in enumerate(tensors)
            if tensor is not None
        }
        self.in_torch_call = False
        self.has_stopped_compiled_kernel = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for target in written_by(func, args, kwargs):
            names = {n for n, t in self._arguments.items() if _compat.shares_memory(t, target)}
            if names - self._layout.written:
                raise _WouldWrite(names)
        if is_from_compiled_kernel(func) and not _compat.is_in_function_forward():
            self.has_stopped_compiled_kernel = True
            raise _Opaque
        self.in_torch_call = True
        try:
            result = func(*args, **kwargs)
        finally:
            self.in_torch_call = False
        if self._hides_dependence(args, kwargs, result):
            raise _Opaque
        return result

    def _hides_dependence(self, args: Any, kwargs: Any, result: Any) -> bool:
        """Whether autograd missed this call, as under `once_differentiable` or `no_grad`."""
        if not self._builds_graph or torch.is_grad_enabled() or _compat.is_in_function_forward():
            return False
        return bool(tensors_in(result)) and any(t.requires_grad for t in tensors_in((args, kwargs)))


class _Launches(LaunchRouter):
    """Allows a launch only inside an op or a Function, which has a gradient of its own."""

    def __init__(self, watch: _Watch) -> None:
        super().__init__(torch.device("cpu"))
        self._watch = watch

    def _check(self, arguments: Any) -> None:
        with _compat.no_torch_function():
            plain = all(map(_compat.is_plain, tensors_in(arguments)))
        in_function = _compat.is_in_function_forward() and not _compat.has_dispatch_modes()
        if not (plain and (in_function or self._watch.in_torch_call)):
            raise _Opaque

    def enters(self, wrapper: Any) -> bool:
        self._check(())
        return True

    def tune(self, tuner: Any, run: Any, args: Any, kwargs: Any) -> Any:
        self._check((args, kwargs))
        return super().tune(tuner, run, args, kwargs)

    def launch(self, request: LaunchRequest) -> Any:
        self._check((request.args, request.kwargs))
        return super().launch(request)


def _run_visibly(layout: ContextLayout, grads: Grads, saved: Any, numbers: Any) -> Any:
    """Runs the formula visibly. If it is about to write an argument, it is run again on a copy."""
    if _compat.is_building_graph():
        grads = aliases_of(grads)
    first_node = _compat.next_node_number()
    while True:
        watch = _Watch(layout, grads, saved)
        try:
            with intercept(_Launches(watch)), watch, _compat.forward_mode(layout.method != "jvp"):
                results = run_formula(layout, grads, saved, numbers)
        except _WouldWrite as write:
            if len(write.names) > 1:
                grads, saved = separated(write.names, grads, saved)
            else:
                layout.written.update(write.names)
            continue
        except TypeError:  # Triton turns any error from `data_ptr()` into this.
            if watch.has_stopped_compiled_kernel:
                raise _Opaque from None
            raise
        send_nodes_to_cpu(first_node, results)
        return results


def differentiate(
    layout: ContextLayout, grads: Grads, saved: Sequence[torch.Tensor], numbers: Sequence[Any]
) -> list[torch.Tensor | None]:
    """Returns a gradient for each input tensor, or for a jvp a tangent for each output tensor."""
    hidden = hidden_backward_of(layout.op_name)
    with _compat.no_torch_function():
        tensors = tensors_in((grads, saved))
        plain = all(map(_compat.is_plain, tensors))
        _check_forward_over_reverse(layout, saved)
        watched = not plain or _compat.has_dispatch_modes() or _compat.is_forward_mode_on()
        # Tracers and transforms mishandle as_strided, and wrap the tensor that holds the objects.
        can_be_shown = plain or not (
            Kind.STRIDED in layout.kinds or (layout.has_objects and not _compat.is_plain(saved[-1]))
        )
    # The trace of a tape's backward inlines the plan that its real run has used.
    if is_tracing() or not (watched or torch.is_grad_enabled()):
        with contextlib.nullcontext() if current_handler() else _compat.no_torch_function():
            return hidden.call(layout, grads, saved, numbers, visibly=False)
    # A graph of the formula's own calls would hold a number from Python's `random` as a constant.
    if _compat.is_building_graph() and hidden.randomness.check_before_compiling():
        can_be_shown = False
    try:
        if can_be_shown and layout.formula.has_source and Kind.HOLDING_TENSORS not in layout.kinds:
            return _run_visibly(layout, grads, saved, numbers)  # type: ignore[no-any-return]
    except _Opaque:
        pass
    except Exception:
        # The cause may be a call such as `data_ptr()` on a transform's tensor. If it is a bug in
        # the formula, the hidden backward raises it again.
        if plain:
            raise
    return hidden.call(layout, grads, saved, numbers, visibly=True)


def _check_forward_over_reverse(layout: ContextLayout, saved: Sequence[torch.Tensor]) -> None:
    """Raises if a tangent would have to pass through an intermediate, which has none."""
    if layout.method == "jvp" or not (layout.has_tangents and _compat.is_forward_mode_on()):
        return
    for source, tensor in zip(layout.sources, saved, strict=False):
        if source >= layout.first_intermediate and tensor.is_floating_point():
            raise TffNotImplementedError(intermediate_error(layout.op_name))


def intermediate_error(op_name: str) -> str:
    return (
        f"{op_name}: expected a differentiable backward, for a second derivative, but it uses a "
        "saved tensor that is neither an input nor an output. Compute that in the backward instead."
    )
