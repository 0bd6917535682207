"""Runs a model to see which ops it calls, and with tensors of which layouts.

Such a run is a *probe*. The built-in ops return zeros in it, so it traces and compiles nothing, and
needs no device of the bundle's target. preservation.py undoes its effects on the model.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import _compat
from ..kernel.arguments import tensors_in, with_tensors
from ..library.autocast import AutocastState
from ..library.op import Op
from ..library.plain_layouts import is_built_in
from ..patching.usual_calls import Scenario, Sizes, unfused
from ..trace.inputs import Inputs, ScalarInput, TensorInput
from ..trace.pattern import leaves_of_inputs, spelling
from .passes import Gradients
from .preservation import attributes_restored


@dataclasses.dataclass
class SeenCall:
    """One call of an op, without its tensors."""

    op: Op
    inputs: Inputs
    autocast: AutocastState
    # The gradients that reached its results, as meta tensors. It is None if it needs no gradient.
    gradients: Gradients | None = None

    def kind(self) -> Hashable:
        """Everything about the call that is not among its `numbers`."""
        identities = [tensor.identity for tensor in self.inputs.tensors]

        def spelled(value: Any) -> Hashable:
            if isinstance(value, TensorInput):
                needs_gradient = value.requires_grad and self.gradients is not None
                return (
                    spelling(value),
                    value.device,
                    needs_gradient,
                    identities.index(value.identity),
                )
            is_float = isinstance(value, ScalarInput) and isinstance(value.value, float)
            return repr(value.value) if is_float else spelling(value)

        arguments = tuple(spelled(value) for _, value in leaves_of_inputs(self.inputs))
        gradients = tuple(map(spelling, self.gradients or ()))
        return self.op, self.autocast, arguments, gradients

    def numbers(self) -> list[int]:
        """The call's registers, followed by the sizes, strides and offset of each gradient."""
        numbers = list(self.inputs.registers)
        for grad in tensors_in(self.gradients):
            numbers += (*grad.shape, *grad.stride(), int(grad.storage_offset()) * grad.itemsize)
        return numbers


def meta_tensor(sizes: Any, strides: Any, offset: Any, dtype: torch.dtype) -> torch.Tensor:
    extent = offset + 1 + sum(max(n - 1, 0) * step for n, step in zip(sizes, strides, strict=True))
    return torch.empty(extent, dtype=dtype, device="meta").as_strided(sizes, strides, offset)


class _Zeros(_compat.TorchDispatchMode):
    """Answers each call of a built-in op with zeros, laid out as its results would be."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_built_in(func):
            return func(*args, **kwargs or {})
        with self:  # A fake may call other ops.
            results = _compat.registered_fake_of(func)(*args, **kwargs or {})
        for tensor in tensors_in(results):
            tensor.zero_()
        return results


def _without_saved_values() -> Any:
    """Lets a backward compute on zeros, so that a long probe need not keep its activations."""

    def pack(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        is_activation = _compat.is_plain(tensor) and tensor.is_floating_point()
        if not (is_activation and tensor.layout == torch.strided and _compat.is_dense(tensor)):
            kept = tensor.detach()
            return lambda: kept
        layout, dtype, device = (tensor.shape, tensor.stride()), tensor.dtype, tensor.device
        return lambda: torch.empty_strided(*layout, dtype=dtype, device=device).zero_()

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())


class _NoteGradients(torch.autograd.Function):
    """Passes a call's results on, and gives the call the layouts of their gradients.

    A backward that asks only for the gradient of `anchor` runs all such nodes, and computes no
    parameter's gradient.
    """

    @staticmethod
    def forward(ctx: Any, call: SeenCall, anchor: torch.Tensor, *results: torch.Tensor) -> Any:
        ctx.call, aliases = call, tuple(result.detach() for result in results)
        ctx.set_materialize_grads(False)
        pairs = zip(aliases, results, strict=True)
        ctx.mark_non_differentiable(*(alias for alias, t in pairs if not t.requires_grad))
        return aliases

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        if tensors_in(grads):
            ctx.call.gradients = [
                None if g is None else meta_tensor(g.shape, g.stride(), g.storage_offset(), g.dtype)
                for g in grads
            ]
        return None, None, *grads


class _Recorder(TorchFunctionMode):
    """Notes each call of an op. A patched layer runs op by op under any such mode."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[SeenCall] = []
        self._anchor = torch.zeros((), device="cpu", requires_grad=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = _compat.find_custom_op(_compat.op_name_of(func))
        if not isinstance(op, Op):
            return func(*args, **kwargs or {})
        if other := unfused(op, args):
            with _without_saved_values():  # A checkpoint must not count what this call saves.
                self._record(*other, {})
        return self._record(op, args, kwargs or {})

    def _record(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        call = SeenCall(op, Inputs(op._contract, args, kwargs), AutocastState.current())
        self.calls.append(call)
        with _Zeros():
            returned = op._overload(*args, **kwargs)
        results = tensors_in(returned)
        if not (op._gradient and any(result.requires_grad for result in results)):
            return returned
        # These stay if the model's own loss does not use the results, as another loss may.
        call.gradients = [
            t.new_empty(t.shape, device="meta") if t.requires_grad else None for t in results
        ]
        return with_tensors(returned, iter(_NoteGradients.apply(call, self._anchor, *results)))

    def run_backward(self, output: Any) -> None:
        roots = [t for t in tensors_in(output) if _compat.is_plain(t) and t.requires_grad]
        roots = [root for root in roots if root.dim() == 0] or roots  # A loss, if there is one.
        if roots:
            ones = [root.new_ones(root.shape) for root in roots]
            with _Zeros(), _compat.without_autocast():
                torch.autograd.grad(roots, self._anchor, ones, allow_unused=True)


def probe(model: torch.nn.Module, scenario: Scenario, sizes: Sizes) -> list[SeenCall]:
    """The calls of ops that the model makes in this scenario, in order."""
    with attributes_restored(model), torch.set_grad_enabled(scenario.has_gradient):
        for module, name, value in scenario.settings:
            setattr(module, name, value)
        with _Recorder():  # Making the arguments may run the model, to fill a cache.
            args, kwargs = scenario.arguments(sizes)
        recorder = _Recorder()
        with _without_saved_values(), recorder:
            output = model(*args, **kwargs)
        recorder.run_backward(output)
    return recorder.calls
