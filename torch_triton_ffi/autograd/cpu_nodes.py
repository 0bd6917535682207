"""Sends the kernels in a plain Function's backward to the CPU back end, as its forward's were.

Triton alone takes no CPU tensors. When code that we run on the CPU calls `SomeFunction.apply`, the
autograd engine later calls that class's backward directly, outside any call of ours.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat
from ..backends.routing import launching_on_cpu
from ..kernel.arguments import tensors_in
from .formula import overridden


def differentiable_on_cpu(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `fn` so that its kernels take CPU tensors, as do those of the backwards it sets up."""
    launching = launching_on_cpu(fn)

    @functools.wraps(fn)
    @_compat.never_compiled
    def call(*args: Any, **kwargs: Any) -> Any:
        first_node = _compat.next_node_number()
        result = launching(*args, **kwargs)
        if _compat.next_node_number() != first_node:
            send_nodes_to_cpu(first_node, (result, args, kwargs))
        return result

    return call


def on_cpu(cls: Any) -> Any:
    """A subclass of the Function `cls` whose methods are `differentiable_on_cpu`."""
    names = ("forward", "backward", "vjp", "jvp", "vmap")
    methods = {name: overridden(cls, name) for name in names}
    members = {name: staticmethod(differentiable_on_cpu(fn)) for name, fn in methods.items() if fn}
    return type(cls)(cls.__name__, (cls,), members)


class _BackwardOnCpu:
    """Stands in for a Function class in one node. It is much quicker to make than a subclass."""

    def __init__(self, cls: type) -> None:
        self._cls = cls

    def __getattr__(self, name: str) -> Any:
        method = overridden(self._cls, name) if name in ("backward", "vjp") else None
        return differentiable_on_cpu(method) if method else getattr(self._cls, name)


def send_nodes_to_cpu(first_node: int, values: Any) -> None:
    """Makes the new Function nodes behind the CPU tensors in `values` launch on the CPU back end.

    A node is new if this thread made it after `_compat.next_node_number` returned `first_node`.
    """
    recent = range(first_node, _compat.next_node_number())
    with _compat.no_torch_function():
        pending = [_compat.history_of(t) for t in tensors_in(values) if t.is_cpu]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and _compat.number_of_node(node) in recent:
            seen.add(node)
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                _compat.replace_function_of_node(node, _BackwardOnCpu)
            pending += (earlier for earlier, _ in node.next_functions)
