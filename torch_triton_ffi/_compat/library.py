"""Ops, their schemas, their registration and the rules that torch holds for them."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._library import custom_ops, simple_registry, utils
from torch._ops import OpOverload, OpOverloadPacket

from .._patches import when_imported
from .compile import importing_dynamo_first, without_dynamo
from .op_entries import supersede_namesakes

lookup_overload = utils.lookup_op
parse_schema = torch._C.parse_schema

# The libraries of undefined ops are kept alive. When one is collected, torch 2.14 drops the
# overload of whatever op has taken its op's name.
_destroyed_libraries: list[torch.library.Library] = []


class CustomOp(custom_ops.CustomOpDef):
    """What `torch.library.custom_op` returns, with stable names for the parts that we use.

    `autograd_kernel` takes the place of torch's own kernel at the Autograd key, and `before_fake`
    is called before each run of the fake implementation.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        fn: Callable[..., Any],
        tags: Sequence[torch.Tag] | None,
        autograd_kernel: Callable[..., Any],
        before_fake: Callable[[], object],
    ) -> None:
        namespace, _, short_name = name.partition("::")
        self._autograd_kernel = without_dynamo(autograd_kernel)
        self._before_fake = before_fake
        super().__init__(namespace, short_name, schema, fn, tags)
        # Whatever is registered in this library is removed with the op.
        self._library: torch.library.Library = self._lib
        self._schema_text: str = self._schema
        self._overload = supersede_namesakes(self._opoverload)
        self._when_undefined(functools.partial(_destroyed_libraries.append, self._lib))

    def _register_to_dispatcher(self, tags: Sequence[torch.Tag]) -> None:
        """Lets torch register the op, but with our Autograd kernel and our hook on the fake."""
        impl, register_fake = self._lib.impl, self._lib._register_fake

        def with_our_autograd(name: str, fn: Any, key: str, **options: Any) -> None:
            impl(name, self._autograd_kernel if key == "Autograd" else fn, key, **options)

        def with_our_hook(name: str, fake: Any, _stacklevel: int = 1, **options: Any) -> None:
            def hooked(*args: Any, **kwargs: Any) -> Any:
                self._before_fake()
                return fake(*args, **kwargs)

            register_fake(name, hooked, _stacklevel=_stacklevel + 1, **options)

        vars(self._lib).update(impl=with_our_autograd, _register_fake=with_our_hook)
        try:
            super()._register_to_dispatcher(tags)
        finally:
            del vars(self._lib)["impl"], vars(self._lib)["_register_fake"]

    def register_kernel(self, device_types: Any, fn: Any = None, /) -> Any:
        earlier = dict(self._backend_fns)
        result = super().register_kernel(device_types, fn)
        for kind, kernel in self._backend_fns.items():
            if kernel is not earlier.get(kind):
                unwrap = functools.partial(self._backend_fns.__setitem__, kind, kernel)
                self._backend_fns[kind] = importing_dynamo_first(kernel, unwrap)
        return result

    def _when_undefined(self, callback: Callable[[], None]) -> None:
        """Runs `callback` when the op is defined again, or at exit."""
        self._lib._registration_handles.append(utils.RegistrationHandle(callback))


def op_name_of(op: object) -> str | None:
    """The qualified name of a custom op, an overload or a `torch.ops` packet. Otherwise None."""
    if isinstance(op, OpOverloadPacket):
        return op._qualified_op_name
    if isinstance(op, OpOverload | custom_ops.CustomOpDef):
        return op._name if isinstance(op, OpOverload) else op._qualname
    return None


def find_custom_op(name: str | None) -> object:
    return custom_ops.OPDEFS.get(name)


def function_of_custom_op(op: object) -> Any:
    """The function that `custom_op` or `tff.op` decorated to make `op`, or None for another op."""
    found = custom_ops.OPDEFS.get(op_name_of(op))
    return found and found._init_fn


def custom_ops_named_in(names: Collection[object]) -> list[object]:
    """The custom ops that code which mentions `names` could reach as `torch.ops.namespace.name`."""
    ops = list(custom_ops.OPDEFS.values()) if "ops" in names else []
    return [op for op in ops if op._name in names and op._namespace in names]


def fake_of(op: OpOverload) -> Any:
    return custom_ops.OPDEFS[op._name]._abstract_fn


def registered_fake_of(op: OpOverload) -> Any:
    """What torch calls for fake tensors. Unlike `fake_of`, it takes ops from `define_op` too."""
    return simple_registry.singleton.find(op._name).fake_impl.kernel


def rules_of(op: CustomOp) -> list[Any]:
    """The fake, vmap, dispatch and autocast rules and the tags that torch holds for the op."""
    autocast = {name: value for name, value in vars(op).items() if name.startswith("_autocast")}
    tags = list(map(str, op._tags))
    return [op._abstract_fn, op._vmap_fn, op._torch_dispatch_fns, autocast, tags]


def traced_functions_of(op: Any) -> list[Any]:
    """The functions of one of torch's custom ops that a compiler may run, and so look inside."""
    body = op._init_fn if op._torch_dispatch_fns else None  # `triton_op` inlines it by such a rule.
    rules = op._backward_fn, op._setup_context_fn, op._abstract_fn, op._vmap_fn
    return [body, *rules, *op._torch_dispatch_fns.values()]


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
    """The dtype that a schema or the dispatcher represents as this int."""
    return torch.ops.aten.empty.memory_format([0], dtype=number, device="meta").dtype  # type: ignore[no-any-return]


def undefine(op: CustomOp) -> None:
    custom_ops.OPDEFS.pop(op._qualname, None)
    op._lib._destroy()


def tags_to_share(op: OpOverload) -> list[torch.Tag]:
    """The tags of `op` that also suit a hidden op which runs the same code."""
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
    """Defines an op with Python kernels. `autograd_kernel` takes the dispatch keys first."""
    short_name = name.partition("::")[2]
    library.define(short_name + schema, tags=tags)
    library.impl(short_name, without_dynamo(kernel), "CompositeExplicitAutograd")
    library.impl(short_name, without_dynamo(autograd_kernel), "Autograd", with_keyset=True)
    library._register_fake(short_name, fake)
    return supersede_namesakes(lookup_overload(name))


def lookup_packet(name: str) -> OpOverloadPacket:
    return lookup_overload(name)._overloadpacket


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def is_written(argument: torch.Argument) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


def is_dtype(argument: Any) -> bool:
    return "ScalarType" in str(argument.real_type)


def is_enum(argument: Any) -> bool:
    """Whether the dispatcher boxes this schema argument as an int, although it is no number."""
    return any(name in str(argument.real_type) for name in ("ScalarType", "Layout", "Format"))


def count_flops_with(op_name: str, formula: Callable[..., int]) -> None:
    """Makes `FlopCounterMode` count an op by `formula`, which gets a shape for each tensor.

    The formula is registered once the counter's module is imported. We do not import it
    ourselves, because it imports Triton.
    """
    namespace, _, name = op_name.partition("::")

    def of_hidden_op(state: str, *args: Any, **kwargs: Any) -> int:
        return formula(*args, **kwargs)

    def register() -> None:
        from torch.utils.flop_counter import register_flop_formula

        # In training and under autocast, a mode may see one of the op's hidden ops in its place.
        formulas = {"": formula, "__forward": of_hidden_op, "__autocast": of_hidden_op}
        for suffix, count in formulas.items():
            if packet := getattr(getattr(torch.ops, namespace), name + suffix, None):
                register_flop_formula(packet)(count)

    when_imported("torch.utils.flop_counter", register)


# The attributes of a custom op that hold what `register_autograd` was given.
BACKWARD_OF_OP, SETUP_CONTEXT_OF_OP = "_backward_fn", "_setup_context_fn"


def overload_of_custom_op(op: Any) -> OpOverload:
    return op._opoverload  # type: ignore[no-any-return]


def kernel_tables_of(op: Any) -> tuple[Any, ...]:
    """The containers that `register_kernel` and `set_kernel_enabled` change."""
    return op._backend_fns, op._disabled_kernel


def only_function_of(name: str | None) -> Callable[..., Any] | None:
    """The function from which torch's `custom_op` made this op, if it has no other kernel."""
    op: Any = find_custom_op(name)
    if op is None or isinstance(op, CustomOp):
        return None
    wrappers = map(inspect.unwrap, op._backend_fns.values())
    kernels = (inspect.getclosurevars(wrapper).nonlocals.get("fn") for wrapper in wrappers)
    is_alone = not op._disabled_kernel and all(kernel is op._init_fn for kernel in kernels)
    return op._init_fn if is_alone else None


def takes_numbers_as_tensors(op: OpOverload) -> bool:
    """Whether Python may pass this op a number for a tensor, as in `aten.mul.Tensor(x, 2)`."""
    return torch._C._should_allow_numbers_as_tensors(op._opname)


def profiler_ops() -> tuple[str, str]:
    """The names of the ops with which `record_function` starts and ends a range."""
    return "profiler::_record_function_enter_new", "profiler::_record_function_exit._RecordFunction"
