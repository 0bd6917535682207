"""Ops, their schemas and their registration."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._library import custom_ops, utils
from torch._ops import OpOverload, OpOverloadPacket

from .compile import importing_dynamo_first, without_dynamo
from .op_entries import supersede_namesakes

# Collecting one makes torch 2.14 drop the overload of whatever op then has its name.
_destroyed_libraries: list[torch.library.Library] = []


class CustomOp(custom_ops.CustomOpDef):
    """What `torch.library.custom_op` returns, with names for the parts that we use."""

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
        supersede_namesakes(self._opoverload)
        self._when_undefined(functools.partial(_destroyed_libraries.append, self._lib))

    def _register_to_dispatcher(self, tags: Sequence[torch.Tag]) -> None:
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


def op_name_of(op: object) -> str | None:
    """The qualified name of an op object, overload or `torch.ops` packet."""
    if isinstance(op, OpOverloadPacket):
        return op._qualified_op_name
    if isinstance(op, OpOverload | custom_ops.CustomOpDef):
        return op._name if isinstance(op, OpOverload) else op._qualname
    return None


def find_custom_op(name: str | None) -> object:
    return custom_ops.OPDEFS.get(name)


def function_of_custom_op(op: object) -> Any:
    """What was decorated to make `op`, or None if `custom_op` and `tff.op` did not make it."""
    found = custom_ops.OPDEFS.get(op_name_of(op))
    return found and found._init_fn


def custom_ops_named_in(names: Collection[object]) -> list[object]:
    """Those that code which mentions `names` could reach as `torch.ops.namespace.name`."""
    ops = list(custom_ops.OPDEFS.values()) if "ops" in names else []
    return [op for op in ops if op._name in names and op._namespace in names]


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
    return supersede_namesakes(lookup_overload(name))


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
