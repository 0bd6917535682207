"""Autograd, forward-mode differentiation and torch.func's transforms."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch._ops import OpOverload

from .dispatch import forward_mode, no_torch_function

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


def redispatch_below_autograd(op: OpOverload, keys: Any, args: Any, kwargs: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *args, **kwargs)


def redispatch_below_lazy_views(op: OpOverload, keys: Any, args: Any, kwargs: Any) -> Any:
    """For a kernel at the Conjugate or Negative key that has resolved both kinds of view."""
    key = torch._C.DispatchKey
    return op.redispatch(keys.remove(key.Conjugate).remove(key.Negative), *args, **kwargs)


# Autograd numbers the nodes that each thread makes, in order.
next_node_number = torch._C._autograd._get_sequence_nr


def number_of_node(node: Any) -> int:
    return int(node._sequence_nr())


def replace_function_of_node(node: Any, replace: Callable[[type], Any]) -> None:
    """Has the node of an autograd.Function take its backward from `replace(that Function)`."""
    node._forward_cls = replace(type(node)._forward_cls)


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
