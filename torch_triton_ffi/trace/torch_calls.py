"""Turns the torch ops that a traced function calls into steps.

Two of torch's modes share the work. `FunctionWatch` sees each call as Python makes it, and
`OpRecorder` sees the dispatcher ops that the call leads to.
"""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import _compat
from .._errors import TraceError, Untraceable, is_user_file
from ..kernel import dlpack
from ..kernel.arguments import leaves, tensors_in
from ..plan.steps import Allocate, Call, Constant
from . import randomness
from .builder import PlanBuilder
from .inline import inline
from .inputs import by_name
from .numbers import traced
from .recording import SeenCall
from .symbols import SYMBOLIC
from .tensors import watch_tensors
from .torch_writes import written_by

aten = torch.ops.aten

_ALLOCATIONS = {
    aten.empty.memory_format,
    aten.empty_like.default,
    aten.empty_permuted.default,
    aten.empty_strided.default,
    aten.new_empty.default,
    aten.new_empty_strided.default,
}
# With a longer step, a real slice may overflow and raise where a fake one does not.
_DEPENDS_ON_DATA = (
    "it reads a tensor's data; pass the tensor to the kernel, or read it outside the function"
)
_LONGEST_SLICE_STEP = 2**31
_CONSTANT_TYPES = (str, torch.device, torch.memory_format, type(None))
# These tensor attributes end a trace: a fake would give a wrong answer, or no guard covers them.
_READS_DATA = {"tolist", "numpy", "__array__", "__repr__", "__format__", "__reduce_ex__"}
_READS_STATE = {
    *("data_ptr", "const_data_ptr", "untyped_storage", "storage"),
    *("__dlpack__", "__cuda_array_interface__", "is_set_to", "is_pinned", "is_shared"),
    *("grad", "grad_fn", "is_leaf", "is_inference"),
    *("record_stream", "pin_memory", "requires_grad_", "backward"),
    *("register_hook", "register_post_accumulate_grad_hook", "retain_grad", "__dir__"),
    *_compat.PRIVATE_TENSOR_STATE,
}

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
    calls: list[SeenCall] = field(default_factory=list)
    autocast: list[str] = field(default_factory=_autocast_device_types)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self.guarded():
            if func is torch.Tensor.data_ptr and _is_checking_a_descriptor():
                self.before_step()  # Python would raise here for a misaligned tensor.
                return 0  # The driver checks the alignment again at each launch.
            self._check(func, args, kwargs)
            # The dispatcher has switched autocast off by the time it reaches a dispatch mode.
            self.autocast = _autocast_device_types()
            if func == torch.Tensor.nbytes.__get__:  # type: ignore[attr-defined]
                return traced(self._builder.symbols, args[0].numel() * args[0].element_size())
            result = self._inline(func, args, kwargs)
            if result is NotImplemented:
                result = func(*args, **kwargs)
            if call := SeenCall.of(func, args, kwargs, result):
                self.calls.append(call)
                result = self._with_real_strides(result, args)
            watch_tensors(result)
            return traced(self._builder.symbols, result)

    def _inline(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Inlines the plan of another of our ops, or returns NotImplemented for any other call.

        Inlining happens in this mode, because below the dispatcher a float is no longer symbolic.
        """
        real = self._real_calls[len(self.calls) : len(self.calls) + 1]
        inner = real[0].inner if real else None
        if inner is None or inner.inputs.contract.name != _compat.op_name_of(func):
            return NotImplemented
        self.before_step()
        with _compat.no_torch_function():
            return inline(self._builder, inner, args, kwargs)

    def _check(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            owner = func.__self__
            attribute = getattr(owner, "__name__", None) or owner.fget.__name__
            if name == "__set__":
                raise Untraceable(
                    f"it assigns to a tensor's {attribute}; do that outside the function"
                )
            name = attribute
        if name == "requires_grad":
            self._builder.note_read("requires_grad")
        if name in _READS_DATA:
            raise Untraceable(_DEPENDS_ON_DATA)
        if name in _READS_STATE:
            raise Untraceable(f"it uses a tensor's {name}; do that outside the function")
        if kwargs.get("pin_memory"):
            raise Untraceable("it uses a tensor's pin_memory; pass a pinned tensor in")
        if kwargs.get("device") is None and _compat.takes_default_device(func):
            raise Untraceable(f"torch.{name} depends on the default device; pass it device=")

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


class OpRecorder(_compat.ThreadLocalDispatchMode):
    """Runs each dispatcher op on fake tensors, and adds its step to the plan.

    Composite ops are not decomposed, so that a plan calls exactly what the function calls.
    """

    def __init__(
        self, builder: PlanBuilder, watch: FunctionWatch, unwatched: ContextFactory
    ) -> None:
        super().__init__()
        self._builder = builder
        self._watch = watch
        self._unwatched = unwatched

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._watch.guarded(), self._unwatched(), _compat.no_torch_function():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is torch.ops.prim.device.default:
            return func(*args)
        if func is aten.detach_.default:
            if args[0].requires_grad:
                raise Untraceable("it detaches an argument in place; use detach()")
            return args[0]
        if func in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            return self._literal(args[0])
        if self._autocasts_inside(func):
            with self:
                return _compat.call_composite(func, self._watch.autocast, args, kwargs)
        for tensor in tensors_in((args, kwargs)):
            self._builder.root_of(tensor)
        if func is aten.item.default or torch.Tag.data_dependent_output in func.tags:
            raise Untraceable(_DEPENDS_ON_DATA)
        if torch.Tag.inplace_view in func.tags:
            raise Untraceable(
                f"{func} changes a tensor's shape or strides in place; "
                "use the op that returns a view"
            )
        if randomness.draws(func, args, kwargs):
            raise Untraceable(randomness.REASON)

        values = list(by_name(_compat.schema_of(func), args, kwargs).values())
        if func is aten.slice.Tensor and values[-1] > _LONGEST_SLICE_STEP:
            raise Untraceable("it slices with a step of over 2 ** 31; use a smaller step")
        written = written_by(func, args, kwargs)
        self._builder.check_writes(str(func), written)
        shapes = [tensor.shape for tensor in written]
        result = self._run_fake(func, args, kwargs)
        if shapes != [tensor.shape for tensor in written]:
            raise Untraceable(
                f"{func} resizes its out= argument; allocate that with the right shape"
            )
        given = set(map(id, tensors_in(values)))
        for tensor in tensors_in(result):
            if id(tensor) not in given:
                self._builder.shorten_formulas(tensor)
        self._record(func, values, result, bool(written))
        return result

    def _autocasts_inside(self, func: Any) -> bool:
        """Whether `func` must be decomposed, because autocast applies to the ops that it calls."""
        if all(_compat.has_autocast_rule(func, kind) for kind in self._watch.autocast):
            return False
        if func.namespace not in ("aten", "prim"):
            raise Untraceable(
                f"it calls {func} under autocast; "
                "give it a rule with register_autocast, or switch autocast off"
            )
        return _compat.is_composite(func)

    def _literal(self, tensor: torch.Tensor) -> Any:
        """Records as `torch.full` the constant that `torch.tensor(2.0)` or `x[i] = 2.0` makes."""
        if self._builder.knows(tensor):
            return tensor
        if isinstance(tensor, _compat.FakeTensor):
            raise TraceError("it makes a tensor from a size; use torch.full")
        with _compat.without_dispatch_modes():
            if tensor.numel() != 1:
                raise Untraceable(
                    "it makes a tensor from Python data; make it once, and pass it as an argument"
                )
            value = tensor.item()
        options = {"dtype": tensor.dtype, "device": tensor.device}
        return self._dispatch(aten.full.default, (list(tensor.shape), value), options)

    def _run_fake(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is aten.empty_like.default and self._keeps_strides(args[0], kwargs):
            options = {k: v for k, v in kwargs.items() if k != "memory_format"}
            return aten.new_empty_strided(args[0], args[0].shape, args[0].stride(), **options)
        try:
            with _compat.python_dispatcher():
                return func(*args, **kwargs)
        except _compat.DATA_DEPENDENT_ERRORS:
            raise Untraceable(_DEPENDS_ON_DATA) from None

    def _keeps_strides(self, like: torch.Tensor, kwargs: dict[str, Any]) -> bool:
        """Eager `empty_like` copies a dense tensor's strides. The fake one rebuilds them."""
        preserves = kwargs.get("memory_format") in (None, torch.preserve_format)
        return preserves and _compat.is_dense(like)

    def _record(self, func: Any, values: list[Any], result: Any, writes: bool) -> None:
        """Adds the step for an op that has just run, if the op needs one."""
        builder = self._builder
        outputs = list(leaves(result)) if _compat.schema_of(func).returns else []
        tensors = tensors_in(outputs)
        for tensor in tensors:
            builder.layout_of(tensor)  # This raises if no plan can hold the tensor.
        if any(not isinstance(output, torch.Tensor | None) for output in outputs):
            if tensors or writes or func.namespace not in ("aten", "prim"):
                raise Untraceable(
                    f"{func} returns something other than tensors; call it outside the function"
                )
            return  # The op only reads metadata, and the guards cover its answer.
        fresh = [_compat.storage_id(tensor) for tensor in tensors if not builder.knows(tensor)]
        # Fakes are often written as `lambda x: x`, so only torch's own are believed about views.
        believed = len(fresh) == len(tensors) or func.namespace in ("aten", "prim")
        if len(set(fresh)) < len(fresh) or not believed:
            raise Untraceable(
                f"the fake of {func} returns a tensor that is not new; "
                "make that fake return a new tensor"
            )
        # A view needs no step, except that as_strided needs torch to check its bounds.
        if tensors and not writes and not fresh and func is not aten.as_strided.default:
            return
        self._watch.before_step()
        if func in _ALLOCATIONS:
            builder.steps.append(Allocate(*builder.add_root(result)))
            return
        arguments = tuple(self._argument(func, value) for value in values)
        results = tuple(
            None if output is None or builder.knows(output) else builder.add_root(output)
            for output in outputs
        )
        builder.steps.append(Call(func, arguments, results))

    def _argument(self, func: Any, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._builder.slot_of(value)
        if isinstance(value, list | tuple):
            return [self._argument(func, item) for item in value]
        if isinstance(value, (int, float, *SYMBOLIC)):
            return self._builder.symbols.lower(value)
        if isinstance(value, _CONSTANT_TYPES) or value in (torch.strided, *dlpack.DTYPES):
            return Constant(value)
        raise Untraceable(
            f"it passes a {type(value).__name__} to {func}; make that call outside the function"
        )
