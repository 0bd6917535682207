"""Sees the calls that a traced function makes into torch, as Python makes them.

The dispatcher ops that such a call leads to become steps in op_recorder.py.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import _compat
from .._errors import Untraceable, is_user_file
from ..kernel.arguments import leaves, map_leaves, tensors_in
from ..plan.steps import Provenance, Range
from .builder import UNNESTED_RANGE, PlanBuilder
from .custom_ops import run_body
from .data_pointers import data_ptr_of
from .gradients import GradientRecorder
from .inline import inline
from .numbers import traced
from .recording import SeenCall
from .tensors import watch_tensors

DEPENDS_ON_DATA = (
    "it reads a tensor's data; pass the tensor to the kernel, or read it outside the function"
)
# These tensor attributes end a trace: a fake would give a wrong answer, or no guard covers them.
_READS_DATA = {"tolist", "numpy", "__array__", "__repr__", "__format__", "__reduce_ex__"}
_READS_STATE = {
    *("const_data_ptr", "untyped_storage", "storage"),
    *("__dlpack__", "__cuda_array_interface__", "is_set_to", "is_pinned", "is_shared"),
    *("grad", "grad_fn", "is_leaf", "grad_dtype", "retains_grad", "output_nr"),
    *("record_stream", "pin_memory", "requires_grad_", "backward"),
    *("register_hook", "register_post_accumulate_grad_hook", "retain_grad", "__dir__"),
    *_compat.PRIVATE_TENSOR_STATE,
}
_LITERAL_TYPES = (int, float, str, slice, type(None), type(...), torch.dtype, torch.device)
# Torch's C++ for these fixes every size. Its Python version calls the same ops, and fixes none.
_MATMULS = {"matmul", "__matmul__", "__rmatmul__", "linear"}
# These copy Python's numbers into a tensor. Of a symbolic number they copy only the lower 32 bits.
_FROM_PYTHON_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}

ContextFactory = Callable[[], contextlib.AbstractContextManager[None]]


def _autocast_device_types() -> list[str]:
    return [kind for kind in ("cuda", "cpu") if torch.is_autocast_enabled(kind)]


def _is_checking_a_descriptor() -> bool:
    """Whether the current torch call comes from the constructor of a Triton tensor descriptor."""
    frame: Any = sys._getframe(1)
    while frame and not is_user_file(frame.f_code.co_filename):
        if frame.f_code.co_name == "__post_init__":
            return isinstance(frame.f_locals.get("self"), _compat.descriptor_classes())
        frame = frame.f_back
    return False


@dataclass(eq=False)
class FunctionWatch(TorchFunctionMode):
    """Sees Python's calls into torch, including those that never reach the dispatcher."""

    _builder: PlanBuilder
    guarded: ContextFactory
    before_step: Callable[[], None]
    _real_calls: list[SeenCall]
    gradients: GradientRecorder | None = None
    calls: list[SeenCall] = field(default_factory=list)
    autocast: list[str] = field(default_factory=_autocast_device_types)
    # Whether the running call's arguments are just tensors and values written in Python.
    has_only_literals: bool = False
    # Whether a custom op's own code is running. The real run could not see the calls in there.
    _is_inside_op: bool = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        builder, kwargs = self._builder, kwargs or {}
        with self.guarded():
            if not all(isinstance(t, _compat.FakeTensor) for t in tensors_in((args, kwargs))):
                args, kwargs = map_leaves(builder.stand_in, (args, kwargs))
            self._check(func, args, kwargs)
            if (answer := self._answer(func, args)) is not NotImplemented:
                return answer
            result = self._call(func, args, kwargs)
            if not self._is_inside_op and (call := SeenCall.of(func, args, kwargs, result)):
                self.calls.append(call)
                result = self._with_real_strides(result, args)
            if self.gradients:
                self.gradients.after_call()
            watch_tensors(result)
            # `self.weight = self.weight.to(device)` must not leave a fake in the user's object.
            return builder.real_of(traced(builder.symbols, result))

    def _answer(self, func: Any, args: Any) -> Any:
        """Answers a question about a tensor that a fake cannot, or returns NotImplemented."""
        builder = self._builder
        if func is torch.Tensor.data_ptr and _is_checking_a_descriptor():
            self.before_step()  # Python would raise here for a misaligned tensor.
            return 0  # The driver checks the alignment again at each launch.
        with _compat.no_torch_function():
            if func is torch.Tensor.data_ptr:
                return data_ptr_of(builder, args[0])
            if func in (torch.Tensor.is_inference, torch.is_inference):
                builder.note_not_storable("it uses a tensor's is_inference; pass the answer in")
                return builder.root_of(args[0]).is_inference
            if func == torch.Tensor.nbytes.__get__:  # type: ignore[attr-defined]
                return traced(builder.symbols, args[0].numel() * args[0].element_size())
        return NotImplemented

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # The dispatcher has switched autocast off by the time it reaches a dispatch mode.
        self.autocast = _autocast_device_types()
        name = _compat.op_name_of(func)
        if name in _compat.profiler_ops():
            return self._mark_range(args[0], is_start=name == _compat.profiler_ops()[0])
        if name and (_compat.find_custom_op(name) or name.endswith("__backward")):
            return self._call_custom_op(func, args, kwargs)
        is_matmul = self.gradients and getattr(func, "__name__", "") in _MATMULS
        # The math back end of SDPA calls the C++ `matmul`, which would fix every size.
        if self.gradients and func is _compat.SDPA:
            func = _compat.attention_with_symbolic_sizes
        if getattr(func, "__name__", "") in _FROM_PYTHON_DATA:
            args, kwargs = map_leaves(self._builder.symbols.pin, (args, kwargs))
        self.has_only_literals = all(
            isinstance(leaf, (torch.Tensor, *_LITERAL_TYPES)) for leaf in leaves((args, kwargs))
        )
        try:
            with _compat.python_dispatcher() if is_matmul else contextlib.nullcontext():
                return func(*args, **kwargs)
        finally:
            self.has_only_literals = False

    def _mark_range(self, name_or_handle: Any, is_start: bool) -> Range:
        """Adds a step for `record_function`. The step that starts a range is its handle too."""
        open_ranges = self._builder.open_ranges
        if is_start:
            open_ranges.append(Range(name_or_handle))
        elif not open_ranges or open_ranges.pop() is not name_or_handle:
            raise Untraceable(UNNESTED_RANGE)
        self._builder.steps.append(step := open_ranges[-1] if is_start else Range(None))
        return step

    def _call_custom_op(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Inlines the op if that can be done. Otherwise the plan calls it through the dispatcher.

        Inlining happens in this mode, because below the dispatcher a float is no longer symbolic.
        """
        self._builder.provenance |= Provenance(calls_formulas=True)
        position = len(self._real_calls) if self._is_inside_op else len(self.calls)
        later_calls = self._real_calls[position : position + 1]
        real = next((call for call in later_calls if call.name == func.__name__), None)
        call = functools.partial(self._inline_or_call, func, real)
        if self.gradients:
            result = self.gradients.call_op(func, args, kwargs, call, real.inner if real else None)
            if result is not NotImplemented:
                return result
        return call(args, kwargs)

    def _inline_or_call(self, func: Any, real: SeenCall | None, args: Any, kwargs: Any) -> Any:
        result, name = NotImplemented, _compat.op_name_of(func)
        if real and real.inner and real.inner.inputs.contract.schema.name == name:
            self.before_step()
            with _compat.no_torch_function():
                result = inline(self._builder, real.inner, args, kwargs)
        elif self._is_inside_op or (real and real.launches):
            with self.inside_op():
                result = run_body(self._builder, name, args, kwargs)
        return func(*args, **kwargs) if result is NotImplemented else result

    @contextlib.contextmanager
    def inside_op(self) -> Iterator[None]:
        """Watches a custom op's own code, although torch has taken this mode off for the call."""
        was_inside, self._is_inside_op = self._is_inside_op, True
        try:
            with _compat.only_function_mode(self):
                yield
        finally:
            self._is_inside_op = was_inside

    def _check(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            owner = func.__self__
            attribute = getattr(owner, "__name__", None) or owner.fget.__name__
            # Autograd clears the hooks of a tensor that a Function has written.
            if name == "__set__" and (attribute, args[1] is None) != (
                _compat.HOOKS_OF_TENSOR,
                True,
            ):
                raise Untraceable(
                    f"it assigns to a tensor's {attribute}; do that outside the function"
                )
            name = attribute
        if name == "requires_grad":
            self._builder.note_read("requires_grad")
        if name in _READS_DATA:
            raise Untraceable(DEPENDS_ON_DATA)
        if name in _READS_STATE:
            raise Untraceable(f"it uses a tensor's {name}; do that outside the function")
        if func is torch.autograd.grad:
            raise Untraceable("it calls torch.autograd.grad; do that outside the function")
        if kwargs.get("pin_memory"):
            raise Untraceable("it uses a tensor's pin_memory; pass a pinned tensor in")
        if kwargs.get("device") is None and _compat.takes_default_device(func):
            self._builder.require_cpu_as_default_device(f"torch.{name}")

    def _with_real_strides(self, result: Any, args: Any) -> Any:
        """In an exact trace, gives `result` the strides that it had in the real run.

        Fake and real ops may disagree on the strides of an empty tensor, or of a dimension of size
        1. Those strides address nothing, but a kernel may still get them as arguments.
        """
        if self._builder.symbolic or not isinstance(result, torch.Tensor):
            return result
        if len(self.calls) > len(self._real_calls):
            return result
        real = self._real_calls[len(self.calls) - 1].strides
        if real is None or len(real) != result.dim() or any(result is arg for arg in args):
            return result
        dims = zip(result.shape, result.stride(), real, strict=True)
        differing = [size for size, fake, stride in dims if fake != stride]
        if differing and (result.numel() == 0 or all(size == 1 for size in differing)):
            return result.as_strided(result.shape, real)
        return result
