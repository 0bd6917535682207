"""Showing Inductor the inside of an op: its decompositions, and rules for functionalization."""

import importlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._library import simple_registry
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .._patches import when_imported
from .dispatch import proxy_mode
from .symbolic import hint_of


def decompose_under_inductor(op: OpOverload, decomposition: Callable[..., Any]) -> None:
    """Has Inductor compile `decomposition` in place of `op`, unless it returns NotImplemented.

    Other compilers and `torch.export` have tables of their own, so they keep the op.
    """

    def register() -> None:
        lowering = importlib.import_module("torch._inductor.lowering")
        table = importlib.import_module("torch._inductor.decomposition")
        # Inductor refuses to call an op that is in the table, unless it knows how to beforehand.
        layout = lowering.tag_to_layout_constraint(torch.Tag.needs_exact_strides)
        lowering.make_fallback(op, layout, override_decomp=True)
        table.decompositions[op] = decomposition
        table.fast_random_decomps.cache_clear()  # The first compile has cached a copy of the table.

    when_imported("torch._inductor.compile_fx", register)


def inductor_writes_cpp_wrapper() -> bool:
    """Whether the graph that is being compiled will be called from C++."""
    return bool(importlib.import_module("torch._inductor.config").cpp_wrapper)


def has_same_strides(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether the strides are equal for every value of their symbols. This adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    return statically_known_true(sym_eq(first.stride(), second.stride()))


def functionalize_with(op: OpOverload, rule: Callable[..., Any]) -> Callable[[], None]:
    """Makes AOTAutograd call `rule(mode, op, types, args, kwargs)` for `op`. Returns the undo."""
    rules = simple_registry.singleton.find(op._name).torch_dispatch_rules
    return rules.register(FunctionalTensorMode, rule).destroy


def export_keeps_ops() -> bool:
    """Whether `torch.export` is tracing for a program that names its ops, not for AOTInductor."""
    from torch.export._trace import custom_triton_ops_decomposition_disabled

    return bool(custom_triton_ops_decomposition_disabled())


def subclass_rules_of(values: Iterable[Any]) -> list[Any]:
    """The `__torch_dispatch__` of each tensor subclass in `values`, and of those that it wraps."""
    rules = []
    wrappers: Iterable[Any] = filter(is_traceable_wrapper_subclass, values)
    for value in wrappers:
        parts = (getattr(value, name) for name in value.__tensor_flatten__()[0])
        rules += [value.__torch_dispatch__, *subclass_rules_of(parts)]
    return rules


def with_own_writes(tensor: torch.Tensor) -> torch.Tensor:
    """The same value under functionalization, but a write to it changes no other tensor.

    This adds nothing to the graph. Inductor makes a copy only if the old value is still needed.
    """
    if isinstance(tensor, FunctionalTensor):
        tensor = tensor.from_functional()
    return FunctionalTensor.to_functional(tensor)  # type: ignore[no-any-return]


def is_large(tensor: torch.Tensor, elements: int) -> bool:
    """Whether the tensor has this many elements or more in the compiled call. It adds no guard."""
    count: Any = tensor.numel()
    hint = count if isinstance(count, int) else hint_of(count)
    return hint is None or hint >= elements  # A size that depends on data has no hint.


def is_made_by_pointwise_op(tensor: torch.Tensor) -> bool:
    """Whether, in the graph being recorded, this is a pointwise op's result or a view of one."""
    from torch.fx.experimental.proxy_tensor import get_proxy_slot

    slot = get_proxy_slot(tensor, proxy_mode().tracer, None)
    node: Any = slot and slot.proxy.node
    while node and isinstance(node.target, OpOverload):
        if not (node.target.is_view or node.target is torch.ops.aten._unsafe_view.default):
            return torch.Tag.pointwise in node.target.tags
        node = node.args[0]
    return False


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """An assertion that does not wait for the GPU, and that Inductor keeps."""
    torch._assert_async(condition, message)
