"""The object that `tff.op` returns."""

import contextlib
import dataclasses
import functools
import importlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

import torch

from .. import _compat, _native
from .._errors import TffLookupError, TffNotImplementedError, TffTypeError
from .._fork import ForkSafeLock
from .._native.build import BuildError
from .._patches import when_imported
from .._signatures import P, R
from ..autograd.formula import Formula, base_for_subclass, members_of_class
from ..autograd.native import NativeGradient
from ..autograd.opaque import is_differentiated
from ..dispatcher.fake import call_without_launching
from ..dispatcher.gate import calls_paused, enter_natively, note_undefined, successor_of
from ..dispatcher.native_kernels import NativeKernels
from ..dispatcher.op_misses import OpMissHandler
from ..dispatcher.randomness import Randomness
from ..dispatcher.undefined_ops import forget_plans_after_defining, watch_undefined_ops
from ..kernel.arguments import tensors_in, with_tensors
from ..runtime.late_definitions import warning_of_dropped_plans
from ..runtime.observation import forget_plans_that_use
from ..runtime.options import RunOptions
from ..runtime.routes import Answer
from ..trace.inputs import Contract
from ..trace.torch_writes import written_by
from ..user_code.reach import standing_for
from .autocast import AutocastTwin
from .gradients import kernels
from .graph_uses import note_use_in_graph
from .inlining import Inlining
from .lazy_views import resolve_written_views
from .plain_layouts import retry_with_plain_layouts
from .schema import check_differentiable

DeviceTypes = str | Sequence[str] | None

defined_ops: "weakref.WeakSet[Op]" = weakref.WeakSet()


def as_list(device_types: DeviceTypes) -> list[str | None]:
    return [device_types] if isinstance(device_types, str | None) else list(device_types)


def _device_types_of(args: Any) -> set[str]:
    """The device types that decide a call's dispatch key. CPU tensors count only on their own."""
    kinds = {tensor.device.type for tensor in tensors_in(args)}
    return kinds - {"cpu"} or kinds


class OpOptions(NamedTuple):
    """Where an op comes from, and the options that `tff.op` describes."""

    module: str  # The module that defines the op, which unpickling imports.
    device_types: DeviceTypes = None
    tags: Sequence[torch.Tag] | None = None
    run: RunOptions = RunOptions()
    inline: bool = False
    has_source: bool = True  # An op that a bundle defines has none.


class Op(_compat.CustomOp, Generic[P, R]):
    """A registered host function. Its `register_*` methods are those of a torch custom op.

    Torch's class registers a Python kernel at each dispatch key. Our C++ kernels go on top of those
    as soon as the native libraries are there: at once if they are built, or else on the first call.
    Calling an Op goes to `_entry`, which from then on is csrc/torch/python/op_entry.cc.
    """

    __slots__ = ("_entry",)  # C++ reads this slot on every call.
    _handler_class = OpMissHandler

    def __init__(
        self, name: str, schema: str, fn: Callable[..., Any], definition: Any, options: OpOptions
    ) -> None:
        """`fn` is the host function, and `definition` the function or class it was made from."""

        @functools.wraps(fn)
        def python_kernel(*args: Any, **kwargs: Any) -> Any:
            return self._handler.python_kernel(args, kwargs)

        self._randomness = randomness = Randomness(name)
        super().__init__(
            name, schema, python_kernel, options.tags, self._differentiate, self._before_fake
        )
        functools.update_wrapper(self, definition, updated=())
        self._definition = definition
        self._host_function = fn
        self._defined_in = options.module
        is_class = isinstance(definition, type)
        self._contract = Contract(name, _compat.schema_of(self._overload), uses_autograd=is_class)
        self._handler = self._handler_class(
            fn,
            self._contract,
            options.run,
            options.has_source,
            go_native=self._go_native,
            check_real_run=randomness.check_real_run,
            retry_normalized=functools.partial(retry_with_plain_layouts, self._overload),
        )
        self._takes_tensors = any("Tensor" in str(a.type) for a in self._contract.schema.arguments)
        # The op's own overload, and those of the hidden ops that are removed with it.
        self._overloads = [self._overload]
        self._gradient: kernels.Gradient | None = None
        self._entry: Callable[..., Any] = self._overload
        self._lock = ForkSafeLock()
        self._kernels = NativeKernels()
        self._is_native = False
        self._was_compiled = False
        self._host_device_types = set(as_list(options.device_types))
        self._user_device_types: set[str | None] = set()
        self._sharding_rule: Callable[..., Any] | None = None
        if is_class:
            vars(self).update(members_of_class(definition, self))

        for device_type in self._host_device_types:
            super().register_kernel(device_type, python_kernel)
        if self._contract.schema.returns:  # Torch supplies the fake of any other op.
            super().register_fake(
                randomness.watching(functools.partial(call_without_launching, fn))
            )
        if self._takes_tensors:
            self._twin = AutocastTwin(self, fn, randomness)
            self._overloads.append(self._twin.overload)
            for overload in self._overloads:
                resolve_written_views(self._library, overload)
        self._inlining = Inlining(name, self._may_inline) if options.inline else None
        if self._inlining:
            self._inlining.add(self._overload, fn, lambda: randomness)
            if self._takes_tensors:
                twin = self._twin
                self._inlining.add(twin.overload, twin.under_autocast(fn), lambda: randomness)
        randomness.add(self._overloads, fn)
        self._when_undefined(self._retire)
        defined_ops.add(self)
        if _native.is_built():
            self._try_to_go_native()

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def apply(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls the op, so that it can replace the autograd.Function that it was made from."""
        return self(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<tff.op {self._contract.name}>"

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        return (base_for_subclass(self, self._definition),)

    def __reduce__(self) -> tuple[Any, ...]:
        """An op is pickled and copied by name, as a function is."""
        return find_op, (self._contract.name, self._defined_in)

    def register_kernel(
        self, device_types: DeviceTypes, fn: Callable[..., Any] | None = None, /
    ) -> Callable[..., Any]:
        """Serves these device types with `fn` in place of the host function."""
        if fn is None:
            return functools.partial(self.register_kernel, device_types)
        with calls_paused(self._contract.name), self._lock:
            self._kernels.detach_all()
            try:
                for device_type in as_list(device_types):
                    super().register_kernel(device_type, fn)
                    self._user_device_types.add(device_type)
                self._randomness.add([], fn)
            finally:
                self._attach()
        self._forget_what_depends_on_it()
        return fn

    def register_fake(self, fn: Callable[..., Any], /) -> Callable[..., Any]:
        super().register_fake(fn)
        self._forget_what_depends_on_it()
        return fn

    def register_autocast(self, device_type: str, cast_inputs: torch.dtype) -> Any:
        kernel = super().register_autocast(device_type, cast_inputs)
        self._forget_what_depends_on_it()
        return kernel

    def register_autograd(
        self, backward: Callable[..., Any], /, *, setup_context: Callable[..., Any] | None = None
    ) -> None:
        """Registers a backward formula. It may launch kernels itself."""
        check_differentiable(self._contract.name, self._schema_text)
        with warning_of_dropped_plans(self._contract.name):
            self._use_formula(Formula(backward, setup_context))

    def register_sharding(self, rule: Callable[..., Any], /) -> Callable[..., Any]:
        """Registers a DTensor rule, as torch.distributed.tensor's `register_sharding` takes it."""
        if not callable(rule):
            raise TffTypeError(
                f"{self._contract.name}: expected a sharding rule, but got {rule!r}. Pass a "
                "function that gives a list of (output placements, input placements)."
            )
        self._sharding_rule = rule
        when_imported(_compat.DTENSOR_MODULE, self._hand_rule_to_dtensor)
        return rule

    def _hand_rule_to_dtensor(self) -> None:
        if self in defined_ops and self._sharding_rule:
            _compat.register_sharding(self._overload, self._sharding_rule)

    def _use_formula(self, formula: Formula) -> None:
        if formula.forward and None not in self._host_device_types:
            formula = dataclasses.replace(formula, forward=self._checking_device(formula.forward))
        with calls_paused(self._contract.name), self._lock:
            self._kernels.detach_all()
            if not self._gradient:
                self._gradient = kernels.Gradient(
                    self, self._host_function, self._call_body, self._randomness
                )
                self._overloads.append(self._gradient.forward)
            self._gradient.serve(formula, self._handler.options, self._go_native, self._inlining)
            self._attach()
        self._forget_compiled_code()

    def _checking_device(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Enforces `device_types`, which the hidden forward's kernels for all devices do not."""

        def checked(*args: Any, **kwargs: Any) -> Any:
            served = {"meta", *self._host_device_types, *self._user_device_types}
            if None not in served and (others := _device_types_of(args) - served):
                raise TffNotImplementedError(
                    f"{self._contract.name}: expected tensors on one of its device_types, but got "
                    f"one on {others.pop()}. Move it, or add that type to device_types."
                )
            return forward(*args, **kwargs)

        return standing_for(checked, forward)

    @property
    def _handlers(self) -> list[OpMissHandler]:
        gradient = self._gradient
        return [self._handler, *([gradient.handler, gradient.backward_handler] if gradient else [])]

    def _handlers_for(self, needs_gradient: bool) -> tuple[OpMissHandler, OpMissHandler | None]:
        """The handlers of a call's forward and of its backward, if it has one."""
        if needs_gradient and self._gradient:
            return self._gradient.handler, self._gradient.backward_handler
        return self._handler, None

    def _may_write(self, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
        return written_by(self._overload, args, kwargs)

    def _look_up(self, args: Any, kwargs: dict[str, Any]) -> "Answer":
        """The route of a call, found without running anything.

        It is None if the call has to be traced first, or if only making the call can show where it
        goes, as for a tensor subclass.
        """
        device_types = _device_types_of(args)
        is_direct = (
            not _compat.has_dispatch_modes()
            and all(map(_compat.is_plain, tensors_in(args)))
            and "meta" not in device_types
            and all(map(self._is_served_by_host_function, device_types))
        )
        if not (is_direct and self._try_to_go_native()):
            return None
        device_type = next(iter(device_types), "cpu")
        with _compat.no_torch_function(), self._under_autocast_rule(args, device_type) as args:
            plain = (t.resolve_neg().resolve_conj() for t in tensors_in(args))
            args = with_tensors(args, plain)
            if self._gradient and is_differentiated(tensors_in(args)):
                return self._gradient.look_up(args, kwargs)
            return self._handler.look_up_arguments(args, kwargs)

    @contextlib.contextmanager
    def _under_autocast_rule(self, args: Any, device_type: str) -> Iterator[Any]:
        """Yields `args` as `register_autocast` would cast them. If it does, autocast is off."""
        dtype = _compat.autocast_rules_of(self).get(device_type)
        if dtype is None or not torch.is_autocast_enabled(device_type):
            yield args
            return

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point() or tensor.dtype in (dtype, torch.float64):
                return tensor
            return tensor.to(dtype).requires_grad_(tensor.requires_grad)

        with _compat.without_autocast():
            with _compat.below_autograd():
                args = with_tensors(args, map(cast, tensors_in(args)))
            yield args

    @property
    def _has_overlooked_draws(self) -> bool:
        backward = self._gradient and self._gradient.backward.randomness.was_overlooked
        return self._randomness.was_overlooked or bool(backward)

    def _is_served_by_host_function(self, device_type: str) -> bool:
        for candidate in (device_type, None):
            if candidate in self._user_device_types | self._host_device_types:
                return candidate not in self._user_device_types
        return False

    def _runs_host_function(self, args: Any) -> bool:
        """False if the op has been redefined, or if `register_kernel` serves this call's device."""
        served = map(self._is_served_by_host_function, _device_types_of(args))
        return self in defined_ops and all(served)

    def _note_if_compiling(self) -> None:
        self._was_compiled |= _compat.is_building_graph()
        note_use_in_graph(self)

    def _may_inline(self, args: Any) -> bool:
        self._note_if_compiling()
        return self._runs_host_function(args)

    def _before_fake(self) -> None:
        self._note_if_compiling()
        self._randomness.before_fake()

    def _call_body(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the host function, or the op if `register_kernel` serves this device."""
        body = self._host_function if self._runs_host_function(args) else self._overload
        return body(*args, **kwargs)

    def _differentiate(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The Python kernel at the Autograd key."""
        self._note_if_compiling()
        self._randomness.check_before_compiling()
        below = functools.partial(self._twin.call_below_autograd, keys, args, kwargs)
        if not is_differentiated(tensors_in(args)):
            return below()
        if not self._is_native and not _compat.has_dispatch_modes() and self._try_to_go_native():
            return self._overload.redispatch(keys, *args, **kwargs)
        if self._gradient:
            return self._gradient.call(keys, below, args, kwargs)
        error = kernels.no_formula_error(self._contract.schema)
        return kernels.without_formula(self._overload, error, below, args, kwargs)

    def _try_to_go_native(self) -> bool:
        with contextlib.suppress(BuildError):  # The miss handler reports the error.
            self._go_native()
        return self._is_native

    def _go_native(self) -> None:
        """Loads the native libraries and routes calls to C++. Raises BuildError."""
        bridge = _native.bridge()
        watch_undefined_ops()
        with self._lock:
            if self._is_native or self not in defined_ops:
                return
            self._is_native = True
            self._attach()
            self._entry, *_ = map(enter_natively, self._overloads)
            bridge.route_calls_to_entry(type(self))

    def _attach(self) -> None:
        """Registers the C++ kernels for the op as it is now. The caller holds the lock."""
        if not self._is_native:
            return
        schema, gradient = self._contract.schema, NativeGradient()
        if self._gradient:
            self._gradient.backward.go_native()
            self._kernels.attach(self._gradient.handler)
            gradient = self._gradient.native_gradient()
        elif not any(formal.alias_info for formal in schema.arguments):
            gradient = NativeGradient(error=kernels.no_formula_error(schema))
        served = [kind for kind in ("cuda", "cpu") if self._is_served_by_host_function(kind)]
        # A call with no tensor has no CUDA or CPU key, so it is caught at BackendSelect.
        selects = not self._takes_tensors and "cuda" in served and not self._user_device_types
        self._kernels.attach(self._handler, served, gradient, selects)

    def _forget_compiled_code(self) -> None:
        if self._was_compiled:
            self._was_compiled = False
            _compat.forget_compiled_code()

    def _forget_what_depends_on_it(self) -> None:
        with warning_of_dropped_plans(self._contract.name):
            for handler in self._handlers:
                handler.forget_plans()
            forget_plans_that_use(self._contract.name)
            self._forget_compiled_code()

    def _retire(self) -> None:
        """Removes the native kernels. From here on this object calls the op that has its name."""
        name = self._contract.name
        with self._lock:
            self._kernels.detach_all()
            self._is_native = False
            for overload in self._overloads:
                note_undefined(overload)
            if self._entry is self._overload:  # A native entry forwards calls itself.
                self._entry = lambda *args, **kwargs: successor_of(name)(*args, **kwargs)
            defined_ops.discard(self)
            self._randomness.release()
            if self._inlining:
                self._inlining.release()

    def _code(self) -> list[Any]:
        """Everything that can change how a call compiles. It goes into compile-cache keys."""
        formulas = self._gradient.formulas_for_graphs() if self._gradient else []
        # A compiler looks inside an op only for the devices that its host function serves.
        inside = (bool(self._inlining), self._user_device_types)
        rules = (*inside, self._sharding_rule, *_compat.rules_of(self))
        return [str(self._contract.schema), self._host_function, *map(vars, formulas), *rules]


def find_op(name: str, module: str) -> Op:
    """Pickles name this function, so it can neither move nor change its arguments."""
    if _compat.find_custom_op(name) is None:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(module)
    found = _compat.find_custom_op(name)
    if not isinstance(found, Op):
        raise TffLookupError(
            f"{name}: expected this op to be defined before it is unpickled, but importing "
            f"{module} did not define it. Run its tff.op first."
        )
    return found


@contextlib.contextmanager
def replacing(name: str) -> Iterator[None]:
    """Wraps the definition of an op, so that other threads see the old op or the whole new one."""
    old = _compat.find_custom_op(name)
    try:
        with calls_paused(name):
            yield
    finally:
        # This waits until the gate is open, because a thread that traces or compiles may be
        # waiting there.
        if _compat.find_custom_op(name) is not old:
            forget_plans_after_defining(name)
            if isinstance(old, Op):
                old._forget_compiled_code()
