"""Turns the dispatcher ops that a traced function leads to into steps."""

import functools
from typing import Any

import torch

from .. import _compat
from .._errors import TraceError, Untraceable
from ..kernel import dlpack
from ..kernel.arguments import leaves, tensors_in
from ..plan.steps import Allocate, Call, Constant
from . import randomness
from .builder import PlanBuilder
from .fake_results import FakeResults
from .inputs import by_name
from .symbols import SYMBOLIC
from .torch_calls import DEPENDS_ON_DATA, ContextFactory, FunctionWatch
from .torch_writes import written_by

aten = torch.ops.aten

_DEVICE_OF = torch.ops.prim.device.default
_ALLOCATIONS = {
    aten.empty.memory_format,
    aten.empty_like.default,
    aten.empty_permuted.default,
    aten.empty_strided.default,
    aten.new_empty.default,
    aten.new_empty_strided.default,
}
# With a longer step, a real slice may overflow and raise where a fake one does not.
_LONGEST_SLICE_STEP = 2**31
_CONSTANT_TYPES = (str, torch.device, torch.memory_format, type(None))


def keeps_strides(like: torch.Tensor, kwargs: dict[str, Any]) -> bool:
    """Eager `empty_like` copies a dense tensor's strides. The fake one rebuilds them."""
    preserves = kwargs.get("memory_format") in (None, torch.preserve_format)
    return preserves and _compat.is_dense(like)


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
        self._fake_results = FakeResults(builder.fake_mode)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE_OF and isinstance(args[0], _compat.FakeTensor):
            return _compat.device_of_fake(args[0])
        # A subclass that wraps plain tensors turns the op into ops on those, which come back here.
        if any(map(_compat.is_wrapper_class, types)):
            return NotImplemented
        with self._watch.guarded(), self._unwatched(), _compat.no_torch_function():
            func = _compat.latest_namesake(func)
            result = self._dispatch(func, args, kwargs or {})
            if self._watch.gradients:
                self._watch.gradients.after_op(func, args, kwargs or {}, result)
            return result

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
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
            raise Untraceable(DEPENDS_ON_DATA)
        if torch.Tag.inplace_view in func.tags:
            raise Untraceable(
                f"{func} changes a tensor's shape or strides in place; "
                "use the op that returns a view"
            )
        draws = randomness.draws(func, args, kwargs)
        if draws and func.namespace != "aten":
            raise Untraceable(randomness.REASON)
        if draws:
            self._builder.note_not_storable(randomness.REASON)

        values = list(by_name(_compat.schema_of(func), args, kwargs).values())
        if func is aten.slice.Tensor and values[-1] > _LONGEST_SLICE_STEP:
            raise Untraceable("it slices with a step of over 2 ** 31; use a smaller step")
        written = written_by(func, args, kwargs)
        self._builder.check_writes(str(func), written)
        shapes = [tensor.shape for tensor in written]
        run = functools.partial(self._run_fake, func, args, kwargs)
        result = self._fake_results.call(func, args, kwargs, run)
        if shapes != [tensor.shape for tensor in written]:
            raise Untraceable(
                f"{func} resizes its out= argument; allocate that with the right shape"
            )
        given = set(map(id, tensors_in(values)))
        for tensor in tensors_in(result):
            if id(tensor) not in given:
                self._builder.shorten_formulas(tensor)
        self._record(func, values, result, bool(written), draws)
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
        """Records the constant that `torch.tensor([1, 2])` or `x[i] = 2.0` makes."""
        if self._builder.knows(tensor):
            return tensor
        if isinstance(tensor, _compat.FakeTensor):
            raise TraceError("it makes a tensor from a size; use torch.full")
        with _compat.without_dispatch_modes():
            value = tensor.item() if tensor.numel() == 1 else None
        if value is None:
            # An array may be too large to guard, or share its memory with the tensor.
            if not self._watch.has_only_literals:
                raise Untraceable(
                    "it makes a tensor from an array; make it once, and pass it as an argument"
                )
            self._builder.state.fixed_tensors.append(tensor)
            return self._dispatch(aten.clone.default, (self._builder.stand_in(tensor),), {})
        options = {"dtype": tensor.dtype, "device": tensor.device}
        return self._dispatch(aten.full.default, (list(tensor.shape), value), options)

    def _run_fake(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is aten.empty_like.default and keeps_strides(args[0], kwargs):
            options = {k: v for k, v in kwargs.items() if k != "memory_format"}
            return aten.new_empty_strided(args[0], args[0].shape, args[0].stride(), **options)
        try:
            with _compat.python_dispatcher():
                return func(*args, **kwargs)
        except _compat.DATA_DEPENDENT_ERRORS:
            raise Untraceable(DEPENDS_ON_DATA) from None

    def _record(self, func: Any, values: list[Any], result: Any, writes: bool, draws: bool) -> None:
        """Adds the step for an op that has just run, if the op needs one."""
        builder = self._builder
        outputs = list(leaves(result)) if _compat.schema_of(func).returns else []
        tensors = tensors_in(outputs)
        for tensor in tensors:
            builder.layout_of(tensor)  # This raises if no plan can hold the tensor.
        if any(not isinstance(output, torch.Tensor | None) for output in outputs):
            if func.namespace not in ("aten", "prim"):
                raise Untraceable(
                    f"{func} returns something other than tensors; call it outside the function"
                )
            # The numbers from torch's own ops follow from metadata, and from settings that choose
            # among kernels.
            if "sdp" in func.__name__ or tensors:
                builder.guard_autograd_settings()
            if not (tensors or writes):
                return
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
            builder.steps.append(Allocate(*builder.add_root(result, is_aligned=True)))
            return
        arguments = tuple(self._argument(func, value) for value in values)
        results = tuple(
            builder.add_root(output, is_aligned=func.namespace == "aten")
            if isinstance(output, torch.Tensor) and not builder.knows(output)
            else None
            for output in outputs
        )
        builder.steps.append(Call(func, arguments, results, draws))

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
