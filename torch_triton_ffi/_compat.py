"""Every private torch or Triton name that we touch, and every difference between versions.

Triton, sympy and torch's symbolic shapes are slow to import, so functions import them on use.
"""

import contextlib
import copy
import functools
import importlib
import inspect
import sys
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch._library import custom_ops, utils
from torch._library import triton as library_triton
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import fake_tensor, functional_tensor
from torch.utils import _device, _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from . import _interrupts

__all__ = ["OpOverload", "TorchDispatchMode"]

_Key = torch._C.DispatchKey
Function = TypeVar("Function", bound=Callable[..., Any])

# ---- torch.library ----

# Torch 2.16 has none.
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
# Collecting one makes torch 2.14 drop the overload of whatever op then has its name.
_destroyed_libraries: list[torch.library.Library] = []
_overloads_by_name: dict[str, list[OpOverload]] = {}


def _supersede_namesakes(overload: OpOverload) -> OpOverload:
    """The dispatcher hands modes the first overload that had a name, by a bare pointer."""
    earlier = _overloads_by_name.setdefault(overload._name, [])
    for old in earlier:
        # Until the new one has a native entry, only the old entry holds other threads' calls.
        if isinstance(overload._op, _Rerouted) or not isinstance(old._op, _Rerouted):
            old.__dict__ = vars(overload)
    if overload not in earlier:
        earlier.append(overload)
    return overload


class CustomOp(custom_ops.CustomOpDef):
    """What `torch.library.custom_op` returns, with names for the parts that we use."""

    def __init__(
        self,
        name: str,
        schema: str,
        fn: Callable[..., Any],
        tags: Sequence[torch.Tag] | None,
        autograd_kernel: Callable[..., Any],
    ) -> None:
        namespace, _, short_name = name.partition("::")
        self._autograd_kernel = without_dynamo(autograd_kernel)
        super().__init__(namespace, short_name, schema, fn, tags)
        _supersede_namesakes(self._opoverload)
        self._when_undefined(functools.partial(_destroyed_libraries.append, self._lib))

    def _register_to_dispatcher(self, tags: Sequence[torch.Tag]) -> None:
        impl = self._lib.impl

        def with_our_autograd(name: str, fn: Any, key: str, **options: Any) -> None:
            impl(name, self._autograd_kernel if key == "Autograd" else fn, key, **options)

        vars(self._lib)["impl"] = with_our_autograd
        try:
            super()._register_to_dispatcher(tags)
        finally:
            del vars(self._lib)["impl"]

    def register_kernel(self, device_types: Any, fn: Any = None, /) -> Any:
        earlier = dict(self._backend_fns)
        result = super().register_kernel(device_types, fn)
        for kind, kernel in self._backend_fns.items():
            if kernel is not earlier.get(kind):
                unwrap = functools.partial(self._backend_fns.__setitem__, kind, kernel)
                self._backend_fns[kind] = _importing_dynamo_first(kernel, unwrap)
        return result

    @property
    def _library(self) -> torch.library.Library:
        """What is registered in it is removed with the op."""
        return self._lib

    @property
    def _schema_text(self) -> str:
        return self._schema

    @property
    def _overload(self) -> OpOverload:
        return self._opoverload

    def _when_undefined(self, callback: Callable[[], None]) -> None:
        """Runs `callback` when the op is defined again, or at exit."""
        self._lib._registration_handles.append(utils.RegistrationHandle(callback))


class _Rerouted:
    """Takes the place of the function behind a `torch.ops` entry, and differs only in its calls."""

    __slots__ = ("__weakref__", "_entry", "_original")

    def __init__(self, original: Any, entry: Callable[..., Any]) -> None:
        self._original, self._entry = original, entry

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._entry(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __hash__(self) -> int:
        return hash(self._original)

    def __copy__(self, *_: Any) -> "_Rerouted":
        return self

    __deepcopy__ = __copy__


def reroute(overload: OpOverload, make_entry: Callable[[Any, bool], Any]) -> Any:
    """Sends the calls of an overload, and of its packet, to `make_entry(torchs_entry, is_packet)`.

    Gives what the overload now calls. Torch undoes it for a packet that gains another overload.
    """
    packet = overload._overloadpacket
    for target in (overload, packet) if packet.overloads() == ["default"] else (overload,):
        if not isinstance(target._op, _Rerouted):
            rerouted = _Rerouted(target._op, make_entry(target._op, target is packet))
            if target is packet and HAS_TORCHSCRIPT:  # it knows an op by this function's identity
                torch.jit._builtins._register_builtin(rerouted, overload._name)
            target._op = rerouted
    return _supersede_namesakes(overload)._op


class OpChange:
    """Holds the `torch.ops` entries that one thread makes, until others may call them."""

    def __init__(self, namespace: str) -> None:
        self.thread = threading.get_ident()
        self.done = threading.Event()
        self.namespace = torch._ops._OpNamespace(namespace)

    def publish(self) -> None:
        public = getattr(torch.ops, self.namespace.name)
        for name in self.namespace:
            setattr(public, name, getattr(self.namespace, name))
            public._dir.append(name)


def on_missing_op(namespace: str, change_of: Callable[[str], OpChange | None]) -> None:
    """Has `torch.ops.<namespace>` wait for an op that it lacks because that is being changed."""
    members = vars(getattr(torch.ops, namespace))

    def look_up(name: str) -> Any:
        while (found := members.get(name)) is None:
            change = change_of(f"{namespace}::{name}")
            if change is None and name not in members:
                raise AttributeError(name)  # on which the namespace's own lookup runs
            if change and change.thread == threading.get_ident():
                return getattr(change.namespace, name)
            if change:
                change.done.wait()
        return found

    members.setdefault("__getattr__", look_up)


def op_name_of(op: object) -> str | None:
    """The qualified name of an op object, overload or `torch.ops` packet."""
    if isinstance(op, OpOverloadPacket):
        return op._qualified_op_name
    if isinstance(op, OpOverload | custom_ops.CustomOpDef):
        return op._name if isinstance(op, OpOverload) else op._qualname
    return None


def find_custom_op(name: str | None) -> object:
    return custom_ops.OPDEFS.get(name)


def fake_of(op: OpOverload) -> Any:
    return custom_ops.OPDEFS[op._name]._abstract_fn


def rules_of(op: CustomOp) -> list[Any]:
    """What the user has registered through torch's own methods."""
    autocast = {name: value for name, value in vars(op).items() if name.startswith("_autocast")}
    return [
        op._abstract_fn,
        op._vmap_fn,
        op._torch_dispatch_fns,
        autocast,
        list(map(str, op._tags)),
    ]


def autocast_rules_of(op: CustomOp) -> dict[str, torch.dtype]:
    rules = getattr(op, "_autocast_dtype", None)
    if rules is None:  # older torch has one attribute for each
        rules = {kind: getattr(op, f"_autocast_{kind}_dtype") for kind in ("cuda", "cpu")}
    return {kind: rules[kind] for kind in ("cuda", "cpu") if rules.get(kind) is not None}


def schema_named(name: str, overload: str = "") -> torch.FunctionSchema | None:
    try:
        return torch._C._get_schema(name, overload)
    except RuntimeError:
        return None


def dtype_numbered(number: int) -> torch.dtype:
    """A schema holds a default dtype as an int."""
    return torch.ops.aten.empty.memory_format([0], dtype=number, device="meta").dtype  # type: ignore[no-any-return]


def undefine(op: CustomOp) -> None:
    custom_ops.OPDEFS.pop(op._qualname, None)
    op._lib._destroy()


def tags_to_share(op: OpOverload) -> list[torch.Tag]:
    """For a hidden op that runs the same code."""
    return [tag for tag in op.tags if tag != torch.Tag.pointwise]


def overloads_of(op: object) -> list[OpOverload]:
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, OpOverload) else []


def define_op(
    library: torch.library.Library,
    name: str,
    schema: str,
    tags: Sequence[torch.Tag],
    *,
    kernel: Callable[..., Any],
    autograd_kernel: Callable[..., Any],
    fake: Callable[..., Any],
) -> OpOverload:
    """The Autograd kernel takes the dispatch keys first."""
    short_name = name.partition("::")[2]
    library.define(short_name + schema, tags=tags)
    library.impl(short_name, without_dynamo(kernel), "CompositeExplicitAutograd")
    library.impl(short_name, without_dynamo(autograd_kernel), "Autograd", with_keyset=True)
    library._register_fake(short_name, fake)
    return _supersede_namesakes(lookup_overload(name))


def lookup_overload(name: str) -> OpOverload:
    return utils.lookup_op(name)


def lookup_packet(name: str) -> OpOverloadPacket:
    return lookup_overload(name)._overloadpacket


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def parse_schema(text: str) -> torch.FunctionSchema:
    return torch._C.parse_schema(text)


def is_written(argument: torch.Argument) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


def is_dtype(argument: Any) -> bool:
    return "ScalarType" in str(argument.real_type)


def is_enum(argument: Any) -> bool:
    """Whether the dispatcher boxes this schema argument as an int, although it is no number."""
    return any(name in str(argument.real_type) for name in ("ScalarType", "Layout", "Format"))


def _importing_dynamo_first(fn: Any, when_imported: Callable[[], None] = lambda: None) -> Any:
    """`fn` would import it, which takes seconds, and breaks for good if Ctrl-C cuts it short."""
    if "torch._dynamo" in sys.modules:
        return fn

    @never_compiled
    def call(*args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" not in sys.modules:
            with _interrupts.held():
                importlib.import_module("torch._dynamo")
        when_imported()
        return fn(*args, **kwargs)

    return call


def without_dynamo(fn: Callable[..., Any]) -> Callable[..., Any]:
    # Torch sets an attribute on what it is given, which a bound method does not allow.
    disabled = torch._disable_dynamo(lambda *args, **kwargs: fn(*args, **kwargs))  # type: ignore[attr-defined]
    return _importing_dynamo_first(disabled)  # type: ignore[no-any-return]


def never_compiled(fn: Function) -> Function:
    """Keeps Dynamo out of `fn` and all that it calls, at no cost, and without importing Dynamo."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(skip, skip))
    return fn


# ---- torch's thread-local state ----

no_torch_function = torch._C.DisableTorchFunction
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView  # type: ignore[attr-defined]
without_dispatch_modes = torch._C._DisableTorchDispatch
forward_mode = torch.autograd.forward_ad._set_fwd_grad_enabled
python_dispatcher = torch._C._EnablePythonDispatcher


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableAutocast()  # type: ignore[attr-defined, no-any-return]


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Lets code beneath the Autograd key build graphs of its own, as a Function's methods can."""
    with contextlib.ExitStack() as stack:
        if not torch.is_inference_mode_enabled():
            for key in (_Key.AutogradFunctionality, _Key.AutogradOther, _Key.ADInplaceOrView):
                stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(forward_mode(False))
        yield


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides calls from every mode and transform."""
    with no_torch_function(), _disable_current_modes(), torch._C._DisableFuncTorch():
        yield


def has_dispatch_modes() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(_Key.Python)


def is_building_graph() -> bool:
    """Whether torch.compile, torch.export or make_fx is tracing this thread's calls."""
    return is_recording_calls() or torch._guards.TracingContext.try_get() is not None


def is_recording_calls() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def unrecorded() -> contextlib.AbstractContextManager[Any]:
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    return disable_proxy_modes_tracing()


def can_use_dispatch_modes() -> bool:
    """False where a mode of ours would be ignored, or would share the stack with a stranger."""
    hidden = torch._C._dispatch_tls_is_dispatch_key_excluded(_Key.Python)
    return not hidden and torch._C._len_torch_dispatch_stack() == 0


@contextlib.contextmanager
def only_function_mode(mode: torch.overrides.TorchFunctionMode) -> Iterator[None]:
    """Makes `mode` the only function mode, and in force even if the caller disabled them."""
    count = torch._C._len_torch_function_stack()
    others = [torch._C._pop_torch_function_stack() for _ in range(count)]
    try:
        with contextlib.ExitStack() as stack:
            if not torch._C._is_torch_function_enabled():
                stack.enter_context(torch._C._EnableTorchFunction())  # type: ignore[attr-defined]
                stack.enter_context(torch._C.DisableTorchFunctionSubclass())
            stack.enter_context(mode)
            yield
    finally:
        for other in reversed(others):
            torch._C._push_on_torch_function_stack(other)


def callers_default_device() -> torch.device | None:
    """The default device where the op was called. Its mode steps aside while the op runs."""
    for index in range(torch._C._len_torch_function_stack()):
        mode = torch._C._get_function_stack_at(index)
        if isinstance(mode, _device.DeviceContext):
            return mode.device
    frame: Any = sys._getframe()
    code = _device.DeviceContext.__torch_function__.__code__
    while frame is not None:
        if frame.f_code is code:
            return frame.f_locals["self"].device  # type: ignore[no-any-return]
        frame = frame.f_back
    return None


def takes_default_device(function: object) -> bool:
    return function in _device._device_constructors()


def cuda_synchronisation_points() -> list[tuple[Any, str]]:
    """The attributes through which Python orders, waits for or asks about CUDA work."""
    names = {
        torch._C: "_cuda_synchronize _cuda_getCurrentStream _accelerator_synchronizeDevice",
        torch.cuda.graphs: "_cuda_isCurrentStreamCapturing",
        torch.cuda.Stream: "wait_event wait_stream record_event synchronize query",
        torch.cuda.Event: "record wait synchronize query",
    }
    points = [(target, name) for target, listed in names.items() for name in listed.split()]
    return [point for point in points if hasattr(*point)]  # a CPU build has fewer


def device_switch_points() -> list[tuple[Any, str]]:
    """The functions behind `torch.cuda.device`, which give the index of the device before."""
    return [(torch.cuda, "_exchange_device"), (torch.cuda, "_maybe_exchange_device")]


def random_state_points() -> list[tuple[Any, str]]:
    """The attributes through which Python reads or sets a generator of torch's."""
    names = [
        "initial_seed",
        "manual_seed",
        "manual_seed_all",
        "seed",
        "get_rng_state",
        "set_rng_state",
    ]
    owners = (torch, torch.random, torch.cuda)
    return [(owner, name) for owner in owners for name in names if hasattr(owner, name)]


def is_composite(op: OpOverload) -> bool:
    return op.has_kernel_for_dispatch_key(_Key.CompositeImplicitAutograd)


def has_autocast_rule(op: OpOverload, device_type: str) -> bool:
    return op.has_kernel_for_dispatch_key(getattr(_Key, f"Autocast{device_type.upper()}"))


def call_composite(op: OpOverload, autocast: Sequence[str], args: Any, kwargs: Any) -> Any:
    """Runs the C++ decomposition of `op`, with autocast on for the given device types."""
    with contextlib.ExitStack() as stack:
        for device_type in autocast:
            key = getattr(_Key, f"Autocast{device_type.upper()}")
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        return op._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill a block of memory, in any order of dimensions."""
    return bool(tensor.is_contiguous() or torch.ops.aten.is_non_overlapping_and_dense(tensor))


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is its own memory: no subclass that dispatches, and no transform's."""
    keys = torch._C._dispatch_keys(tensor)
    wrappers = (_Key.Python, _Key.Functionalize, _Key.FuncTorchBatched, _Key.FuncTorchGradWrapper)
    return not (any(map(keys.has, wrappers)) or is_legacy_batched(tensor))


# The vmap of torch.autograd.grad(is_grads_batched=True), which predates torch.func.
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor


def legacy_batch_of(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """The tensor with its batch as the first dimension, and the level of that batch."""
    attempts = ((torch._remove_batch_dim(tensor, level, 0, 0), level) for level in range(1, 64))
    return next(attempt for attempt in attempts if len(attempt[0]))


def as_legacy_batch(tensor: torch.Tensor, level: int) -> torch.Tensor:
    return torch._add_batch_dim(tensor, 0, level)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def base_id(tensor: torch.Tensor) -> int:
    """The same for a tensor and for all that autograd knows to be views of it."""
    return int((tensor if tensor._base is None else tensor._base)._cdata)


def history_of(tensor: torch.Tensor) -> Any:
    with contextlib.suppress(RuntimeError):  # a view that was made under no_grad, and then written
        return tensor.grad_fn
    return None


def has_own_apply(cls: type) -> bool:
    """Whether a Function overrides `apply`, which newer torch writes in C++."""
    bases = cls.__mro__[: cls.__mro__.index(torch.autograd.Function)]
    found = (vars(base).get("apply") for base in bases)
    return any(inspect.isfunction(getattr(apply, "__func__", apply)) for apply in found)


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def any_result_aliases(args: Any, kwargs: Any, result: Any) -> bool:
    results = tuple(result) if isinstance(result, tuple | list) else (result,)
    return torch._C._any_output_is_alias_to_input_or_output(args, kwargs, results)  # type: ignore[attr-defined, no-any-return]


def is_view_of(view: torch.Tensor, base: torch.Tensor) -> bool:
    return is_view(view) and base_id(view) == base_id(base)


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its values differ from what is in its memory."""
    return tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()


def is_plain_or_traced(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) or isinstance(tensor, FakeTensor | functional_tensor.FunctionalTensor)


def is_leaf_or_its_view(tensor: torch.Tensor) -> bool:
    base = tensor if tensor._base is None else tensor._base
    return base.is_leaf and base.requires_grad


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    first, second = map(torch.func.debug_unwrap, (first, second))
    has_storage = torch._C._has_storage(first) and torch._C._has_storage(second)
    return first is second or (has_storage and torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


TO_COPY = torch.ops.aten._to_copy.default
PRIVATE_TENSOR_STATE = ("_typed_storage", "_cdata", "_base", "_is_view", "_version")
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def new_wrapper_tensor(cls: Any, shape: Sequence[int], dtype: torch.dtype, device: Any) -> Any:
    """An instance of a tensor subclass that has no memory of its own."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def has_hooks(module: torch.nn.Module) -> bool:
    """Its own, or those of all modules."""
    everyone = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or everyone._global_forward_hooks
        or everyone._global_forward_pre_hooks
        or everyone._global_backward_hooks
        or everyone._global_backward_pre_hooks
    )


# ---- autograd ----

# An autograd.Function that serves one level of torch.func's transforms, from inside the dispatcher.
SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction
single_level_functions = enable_single_level_autograd_function


@contextlib.contextmanager
def beneath_this_level() -> Iterator[None]:
    """Hides calls from the running Autograd kernel, but not from the transforms beneath it."""
    with contextlib.ExitStack() as stack:
        if torch._C._are_functorch_transforms_active():
            stack.enter_context(torch.enable_grad())
            stack.enter_context(forward_mode(True))
        stack.enter_context(torch._C._AutoDispatchBelowAutograd())
        yield


def redispatch(op: OpOverload, keys: Any, args: Any, kwargs: Any) -> Any:
    return op.redispatch(keys, *args, **kwargs)


def redispatch_below_autograd(op: OpOverload, keys: Any, args: Any, kwargs: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *args, **kwargs)


def is_transforming() -> bool:
    """Under any of torch.func's transforms."""
    return torch._C._are_functorch_transforms_active()


def is_forward_mode_on() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def has_tangent(tensor: torch.Tensor) -> bool:
    if not is_forward_mode_on() or tensor.layout != torch.strided:
        return False
    with no_torch_function():
        return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def is_in_function_forward() -> bool:
    """An autograd.Function's forward runs with both modes of differentiation off."""
    return not torch.is_grad_enabled() and not torch._C._is_fwd_grad_enabled()


# ---- torch.compile and DTensor ----

COMPILE_CACHE_MODULE = "torch._inductor.codecache"
DTENSOR_MODULE = "torch.distributed.tensor"


def forget_compiled_code() -> None:
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset_code_caches()


def add_to_compile_cache_keys(digest: Callable[[], str]) -> None:
    """Both AOTAutograd and Inductor key their caches on the attributes of this class."""
    details = sys.modules[COMPILE_CACHE_MODULE].FxGraphHashDetails
    init = details.__init__

    @functools.wraps(init)
    def with_digest(self: Any, /, *args: Any, **kwargs: Any) -> None:
        self.torch_triton_ffi_ops = digest()
        init(self, *args, **kwargs)

    details.__init__ = with_digest


def register_sharding(op: OpOverload, rule: Callable[..., Any]) -> None:
    """Safe in the middle of DTensor's import, which torch's own function is not."""
    from torch.distributed.tensor import DTensor, _op_schema

    propagator = DTensor._op_dispatcher.sharding_propagator
    # By default, the cache of decisions would ignore every argument before the first int.
    keywords = [formal.name for formal in op._schema.arguments if formal.kwarg_only]
    info = _op_schema.RuntimeSchemaInfo(0, keywords or None, needs_pytree=True)

    def on_first_use(call: Any) -> Any:
        from torch.distributed.tensor import experimental

        experimental.register_sharding(op)(rule)
        propagator.op_to_schema_info[op] = info
        return propagator.op_strategy_funcs[op](call)

    propagator.register_op_strategy(op, on_first_use, info)
    propagator.propagate_op_sharding.cache_clear()
    torch._C._clear_DTensor_sharding_propagator_cache()


def choose_sharding(op: OpOverload, args: Any, kwargs: Any) -> tuple[list[Any], Any]:
    """The DTensorSpec that each tensor argument must have, and those of the results."""
    from torch.distributed.tensor import DTensor

    dispatcher = DTensor._op_dispatcher
    info: Any = dispatcher.unwrap_to_op_info(op, args, kwargs)
    dispatcher.sharding_propagator.propagate(info)
    chosen = info.output_sharding
    schema = chosen.redistribute_schema if chosen.needs_redistribute else info.schema
    return list(schema.args_spec), chosen.output_spec


# ---- fake tensors and symbolic shapes ----

FakeTensor = fake_tensor.FakeTensor
DATA_DEPENDENT_ERRORS = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)


# Torch 2.11's fake of these takes the dtype for `beta`.
_ADDMM_WITH_DTYPE = (torch.ops.aten.addmm.dtype, torch.ops.aten.addmm.dtype_out)


def new_shape_env() -> Any:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    shape_env = ShapeEnv(
        allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False
    )
    # Only torch's logs want that frame, and looking for it imports torch.export and Inductor.
    vars(shape_env)["_get_user_frame"] = lambda: None
    return shape_env


class _FakeMode(fake_tensor.FakeTensorMode):
    # Our devices all exist. With no GPU, torch 2.11 would register a stand-in for CUDA that dies
    # with the first thread to trace, and crash on the next trace.
    avoid_device_init = False

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _ADDMM_WITH_DTYPE:
            return super().dispatch(func, types, args, kwargs or {})
        with self:
            product, out = torch.ops.aten.mm.dtype(*args[1:]), (kwargs or {}).get("out")
            if out is not None and out.shape != product.shape:
                out.resize_(product.shape)
        return product if out is None else out


def new_fake_mode(shape_env: Any) -> fake_tensor.FakeTensorMode:
    from torch._functorch import config

    # Native code that takes a fake tensor's address must get an error, not a null pointer.
    with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        mode = _FakeMode(shape_env=shape_env, allow_fallback_kernels=False)
    mode.cache_enabled = False
    return mode


def new_fake_tensor(
    mode: fake_tensor.FakeTensorMode,
    sizes: Sequence[Any],
    strides: Sequence[Any],
    offset: Any,
    dtype: torch.dtype,
    device: torch.device,
    requires_grad: bool,
) -> torch.Tensor:
    """A fake tensor with a storage of its own, made without any guard."""
    assert mode.shape_env is not None
    with mode.shape_env.suppress_guards():
        meta = torch.empty(0, dtype=dtype, device="meta")
        meta.set_(meta.untyped_storage(), offset, sizes, strides)
        return mode.fake_tensor_converter.from_meta_and_device(mode, meta, device).requires_grad_(
            requires_grad
        )


def new_symbol(shape_env: Any, name: str, hint: int | float, *, is_size: bool) -> Any:
    """A SymInt or SymFloat. Torch assumes that a size is at least 2, and nothing of the others."""
    from torch._dynamo.source import LocalSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    create = shape_env.create_symbol if is_size else shape_env.create_unspecified_symbol
    symbol = create(hint, LocalSource(name), DimDynamic.DYNAMIC)
    wrap = shape_env.create_symfloatnode if isinstance(hint, float) else shape_env.create_symintnode
    return wrap(symbol, hint=hint)


def shape_env_of(value: Any) -> Any:
    return getattr(value.node, "shape_env", None)


def hint_of(value: Any) -> Any:
    return value.node.hint


def sympy_of(value: Any) -> Any:
    """The expression of a symbolic number. A float's keeps its symbol, which sympy would round."""
    return value.node._expr if isinstance(value, torch.SymFloat) else value.node.expr


def symbols_in(value: Any) -> set[Any]:
    """The symbols that `value` was computed from, including any replaced since."""
    return set(value.node._expr.free_symbols)


def differ_by_constant(first: Any, second: Any) -> bool:
    """Whether two formulas of the same sizes are not the same formula."""
    left, right = (sympy_of(n) if isinstance(n, torch.SymInt) else n for n in (first, second))
    return bool(left != right and left.free_symbols == getattr(right, "free_symbols", set()))


@contextlib.contextmanager
def only_returned_symbols(tensors: Sequence[Any]) -> Iterator[list[Any]]:
    """Forgets the sizes and numbers read from data in the block, unless they are in the list.

    Torch wants to find each such symbol among an op's results.
    """
    fakes = map(fake_tensor.maybe_get_fake_mode, tensors)
    env = next((mode.shape_env for mode in fakes if mode is not None), None)
    before = set(env.pending_fresh_unbacked_symbols) if env else set()
    results: list[Any] = []
    try:
        yield results
    finally:
        if env and set(env.pending_fresh_unbacked_symbols) - before:
            from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

            symbolic = torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
            leaves = [leaf for leaf in _pytree.tree_leaves(results) if isinstance(leaf, symbolic)]
            kept = before.union(free_unbacked_symbols(leaves))
            pending = env.pending_fresh_unbacked_symbols
            pending[:] = [symbol for symbol in pending if symbol in kept]


def is_data_dependent(error: Exception) -> bool:
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return isinstance(error, (*DATA_DEPENDENT_ERRORS, GuardOnDataDependentSymNode))


def assumptions_of(shape_env: Any) -> list[Any]:
    """Everything that `shape_env` took for granted, as sympy conditions.

    Its guards alone are not enough: it also narrows ranges and replaces symbols.
    """
    import sympy

    conditions = [guard.expr for guard in shape_env.guards]
    for checks in shape_env.deferred_runtime_asserts.values():
        conditions += [check.expr for check in checks]
    for symbol, value in shape_env.replacements.items():
        conditions.append(sympy.Eq(symbol, value, evaluate=False))
    for symbol, bounds in shape_env.var_to_range.items():
        for compare, bound in ((sympy.Ge, bounds.lower), (sympy.Le, bounds.upper)):
            if isinstance(bound, sympy.Integer | sympy.Float):
                conditions.append(compare(symbol, bound, evaluate=False))
    return conditions


# ---- Triton ----


@functools.cache
def has_triton() -> bool:
    try:
        with _interrupts.held():
            importlib.import_module("triton.runtime")
    except ImportError:
        return False
    return True


# The releases whose choice of variant, parameters and launch the tests have held against ours.
CHECKED_TRITONS = ("3.6", "3.7", "3.8", "3.9")


def why_triton_is_unchecked() -> str | None:
    import triton

    if ".".join(triton.__version__.split(".")[:2]) in CHECKED_TRITONS:
        return None
    return (
        f"Triton {triton.__version__} may launch kernels otherwise than the releases that "
        f"torch_triton_ffi knows, {CHECKED_TRITONS[0]} to {CHECKED_TRITONS[-1]}. Use one of those, "
        "or upgrade torch_triton_ffi"
    )


def swap_wrap_triton(enabled: bool) -> bool:
    """Sets whether `wrap_triton` sends this thread's launches to torch. Gives the old value."""
    previous = library_triton.is_wrap_triton_enabled()
    library_triton.wrap_triton_enabled.value = enabled
    return previous


def triton_interprets() -> bool:
    from triton import knobs

    return bool(knobs.runtime.interpret)


def launchable_classes() -> list[type]:
    """The classes whose `run` method performs one launch."""
    import triton

    if triton_interprets():
        import triton.runtime.interpreter
    interpreter = sys.modules.get("triton.runtime.interpreter")
    return [triton.JITFunction, *([interpreter.InterpretedFunction] if interpreter else [])]


def as_jit_function(kernel: Any) -> Any:
    """`kernel`, or what it would have been without TRITON_INTERPRET."""
    import triton

    return triton.JITFunction(kernel.fn, **kernel.kwargs) if is_interpreted(kernel) else kernel


@functools.cache
def _jit_module() -> Any:
    return importlib.import_module("triton.runtime.jit")


def is_interpreted(kernel: Any) -> bool:
    return not isinstance(kernel, _jit_module().JITFunction)


def is_jit_callable(value: object) -> bool:
    if isinstance(value, _jit_module().JITCallable):
        return True
    return isinstance(value, tuple(launchable_classes()))


def wrap_autotuner_benchmark(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wraps the method that times one config."""
    from triton.runtime import Autotuner

    Autotuner._bench = wrap(Autotuner._bench)


def before_compiles(notify: Callable[[str, dict[str, str], list[dict[str, str]]], None]) -> None:
    """Tells the kernel's name, the choices of the new variant and those of the ones that it has."""
    import triton

    compile_ = triton.JITFunction._do_compile

    def choices(types: Any, constants: Any, attributes: Any, options: Any) -> Any:
        found = {name: str(getattr(options, name)) for name in ("num_warps", "num_stages")}
        for i, (name, type_) in enumerate(types.items()):
            found[name] = _variant_choice(type_, constants.get((i,)), bool(attributes.get((i,))))
        return found

    def notifying(
        kernel: Any, key: Any, types: Any, device: Any, constants: Any, options: Any, *rest: Any
    ) -> Any:
        known = [k for k in kernel.device_caches[device][0].values() if hasattr(k, "src")]
        notify(
            kernel.__name__,
            choices(types, constants, rest[0], options),
            [choices(k.src.signature, k.src.constants, k.src.attrs, k.metadata) for k in known],
        )
        return compile_(kernel, key, types, device, constants, options, *rest)

    triton.JITFunction._do_compile = notifying


def _variant_choice(type_: Any, value: Any, is_aligned: bool) -> str:
    return str(value) if type_ == "constexpr" else f"{type_}{':16' * is_aligned}"


def active_driver_point() -> tuple[Any, str]:
    """The property through which Triton and host functions ask about the GPU."""
    from triton.runtime import driver

    return type(driver), "active"


def gpu_target(architecture: int) -> Any:
    from triton.backends.compiler import GPUTarget

    return GPUTarget("cuda", architecture, 32)


def copy_autotuner(autotuner: Any, results: dict[Any, Any], timer: Callable[..., Any]) -> Any:
    """An autotuner with other results and another timer, which leaves the disk cache alone."""
    twin = copy.copy(autotuner)
    twin.cache, twin.do_bench, twin.cache_results = results, timer, False
    return twin


_LAUNCH_HOOKS = ("launch_enter_hook", "launch_exit_hook")


def has_launch_hooks() -> bool:
    from triton import knobs

    hooks = (getattr(knobs.runtime, name) for name in _LAUNCH_HOOKS)
    return bool(knobs.compilation.instrumentation_mode) or any(
        getattr(hook, "calls", hook) for hook in hooks
    )


def _notifying(instance: Any, methods: Sequence[str], notify: Callable[[], object]) -> None:
    """Has `instance` call `notify` after each of these methods."""
    cls = type(instance)
    if hasattr(cls, "_notifies"):
        return

    def wrapped(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (method(*args, **kwargs), notify())[0]

    members: dict[str, Any] = {name: wrapped(getattr(cls, name)) for name in methods}
    instance.__class__ = type(cls.__name__, (cls,), members | {"_notifies": True})


def on_new_launch_hook(notify: Callable[[], object]) -> None:
    from triton import knobs

    _notifying(knobs.runtime, ["__setattr__"], notify)
    for chain in (getattr(knobs.runtime, name) for name in _LAUNCH_HOOKS):
        if isinstance(chain, knobs.HookChain):
            _notifying(chain, ["add", "remove"], notify)


def on_new_pre_run_hook(notify: Callable[[], None]) -> None:
    import triton

    add = triton.JITFunction.add_pre_run_hook

    def add_and_notify(kernel: Any, hook: Callable[..., Any]) -> None:
        add(kernel, hook)
        notify()

    triton.JITFunction.add_pre_run_hook = add_and_notify


def users_allocator() -> Any:
    """What `triton.set_allocator` has given this thread, or None."""
    from triton.runtime import _allocation

    allocator = _allocation._allocator.get()
    return None if isinstance(allocator, _allocation.NullAllocator) else allocator


@contextlib.contextmanager
def using_allocator(allocator: Callable[..., Any]) -> Iterator[None]:
    from triton.runtime import _allocation

    token = _allocation._allocator.set(allocator)
    try:
        yield
    finally:
        _allocation._allocator.reset(token)


@functools.cache
def descriptor_classes() -> tuple[Any, ...]:
    """The tensor descriptors that are made on the host."""
    from triton.experimental.gluon.nvidia import hopper
    from triton.tools import tensor_descriptor

    names = ("TensorDescriptor", "TensorDescriptorIm2Col")
    found = (
        getattr(module, name, None) for module in (tensor_descriptor, hopper) for name in names
    )
    return tuple(filter(None, found))


def launch_option_names() -> list[str]:
    from triton.backends.nvidia.compiler import CUDAOptions

    return list(CUDAOptions.__dataclass_fields__)


def takes_varargs(kernel: Any) -> bool:
    return any(p.kind is p.VAR_POSITIONAL for p in kernel.signature.parameters.values())


def triton_debugs() -> bool:
    from triton import knobs

    return bool(knobs.runtime.debug)


def compiled_launch_point() -> tuple[Any, str]:
    """The attribute that a launch of a compiled kernel goes through, whatever its route."""
    from triton.backends.nvidia.driver import CudaLauncher

    return CudaLauncher, "__call__"


def triton_device_index() -> int:
    from triton.runtime import driver

    return int(driver.active.get_current_device())


def compiled_count(kernel: Any) -> int:
    return len(kernel.device_caches[triton_device_index()][0])


def check_resources(compiled: Any) -> None:
    """Raises Triton's OutOfResources if the current device cannot run `compiled`."""
    compiled._init_handles()
    if getattr(compiled._run, "args", None):  # a failed load leaves a function that raises again
        compiled._run()


@contextlib.contextmanager
def parsed_ir(compiled: Any) -> Iterator[Any]:
    """The highest-level MLIR module that Triton kept of `compiled`, or None."""
    from triton._C.libtriton import ir
    from triton.compiler import make_backend

    stage = next((name for name in ("ttir", "ttgir") if name in compiled.asm), None)
    if stage is None:
        yield None
        return
    context = _mlir_context(make_backend(compiled.metadata.target))
    with tempfile.NamedTemporaryFile("w", suffix=".mlir", encoding="utf-8") as file:
        file.write(compiled.asm[stage])
        file.flush()
        yield ir.parse_mlir_module(file.name, context)


def _mlir_context(backend: Any) -> Any:
    from triton._C.libtriton import ir

    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    return context


@functools.cache
def _front_end_backend(architecture: int = 90) -> Any:
    """By default an H100's, so that the front end accepts what it does there. It needs no GPU."""
    from triton.compiler import make_backend

    return make_backend(gpu_target(architecture))


_binders: dict[int, tuple[Any, Callable[..., Any]]] = {}


class FrontEnd:
    """Triton's front end for one launch. It touches no driver and none of the kernel's caches."""

    def __init__(
        self, kernel: Any, args: Sequence[Any], kwargs: dict[str, Any], architecture: int = 90
    ) -> None:
        from triton import knobs
        from triton.runtime import jit

        if id(kernel) not in _binders:
            backend = _front_end_backend()
            binder = jit.create_function_from_signature(kernel.signature, kernel.params, backend)
            _binders[id(kernel)] = kernel, binder
        self._kernel = kernel
        self._backend = _front_end_backend(architecture)
        self._kwargs = kwargs | {"debug": kwargs.get("debug", kernel.debug) or knobs.runtime.debug}
        self._bound = _binders[id(kernel)][1](*args, **self._kwargs)
        _, specialization, options = self._bound
        # Alignment makes no difference to the IR.
        classes = [
            (type_, None if isinstance(type_, str) and type_ != "constexpr" else value)
            for type_, value in specialization
        ]
        self.key: str = kernel.cache_key + jit.compute_cache_key({}, classes, options)
        for (name, _), (value, scope) in kernel.used_global_vals.items():
            if scope.get(name) != value:
                raise RuntimeError(
                    f"Global variable {name} has changed since kernel {kernel.__name__} was "
                    f"compiled, from {value} to {scope.get(name)}. Pass it as an argument."
                )

    @property
    def choices(self) -> dict[str, str]:
        """What tells its variant on the CPU from others."""
        _, specialization, options = self._bound
        pairs = zip(self._kernel.arg_names, specialization, strict=True)
        found = {name: _variant_choice(type_, value, False) for name, (type_, value) in pairs}
        return found | {name: str(value) for name, value in options.items()}

    def module(self) -> tuple[Any, dict[str, Any], Any]:
        options, signature, constants, _ = self._packed()
        return triton_module(self._kernel, signature, constants, options)

    def compile(self) -> Any:
        import triton

        options, *stated = self._packed()
        source = _source_class(self._kernel)(self._kernel, *stated)
        return triton.compile(source, self._backend.target, vars(options))

    def _packed(self) -> Any:
        return self._kernel._pack_args(self._backend, self._kwargs, *self._bound)


def triton_module(
    kernel: Any, signature: dict[str, Any], constants: dict[Any, Any], options: Any
) -> tuple[Any, dict[str, Any], Any]:
    """The optimised Triton IR, the parameters' types and the parsed options."""
    from triton.compiler import ASTSource
    from triton.compiler.compiler import filter_traceback

    backend = _front_end_backend()
    options = backend.parse_options(options) if isinstance(options, dict) else options
    context = _mlir_context(backend)
    helpers = backend.get_codegen_implementation(options), backend.get_module_map()
    source = ASTSource(kernel, signature, constants)
    try:
        module = source.make_ir(backend.target, options, *helpers, context)
    except Exception as error:
        filter_traceback(error)
        raise
    # For a GPU before Hopper, tensor descriptors become plain pointers.
    return backend.make_ttir(module, {}, options, 80), signature, options


def current_architecture() -> int:
    from triton.runtime import driver

    return int(driver.active.get_current_target().arch)


def compile_for_architecture(
    kernel: Any,
    signature: dict[str, str],
    constants: dict[str, Any],
    aligned: Collection[str],
    options: dict[str, Any],
    architecture: int,
) -> Any:
    """It touches no driver."""
    import triton

    attributes = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in aligned}
    source = _source_class(kernel)(kernel, signature, constants, attributes)
    options = options | {"debug": bool(kernel.debug or triton_debugs())}
    return triton.compile(source, gpu_target(architecture), options)


def _source_class(kernel: Any) -> Any:
    if kernel.is_gluon():
        return importlib.import_module("triton.experimental.gluon._runtime").GluonASTSource
    return importlib.import_module("triton.compiler").ASTSource


def print_generically(module: Any) -> str:
    """The module in MLIR's generic form. It is unusable afterwards.

    The bindings have no switch for that form, but MLIR prints any invalid module in it.
    """
    from triton._C.libtriton import ir

    builder = ir.builder(module.context)
    type_ = builder.get_function_ty([], [])
    unfinished = builder.get_or_insert_function(module, "no body", type_, "private", False)
    module.push_back(unfinished)
    unfinished.add_entry_block()
    return str(module.str())
