"""Autograd, checkpoints, forward-mode differentiation and torch.func's transforms."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch._ops import OpOverload

from .dispatch import forward_mode, no_torch_function

# An autograd.Function that serves one level of torch.func's transforms, from inside the dispatcher.
SingleLevelFunction: Any = torch.autograd.function._SingleLevelFunction
single_level_functions = enable_single_level_autograd_function
# Whether the call is under any of torch.func's transforms.
is_transforming = torch._C._are_functorch_transforms_active


@contextlib.contextmanager
def beneath_this_level() -> Iterator[None]:
    """Hides calls from the running Autograd kernel, but not from the transforms beneath it."""
    with contextlib.ExitStack() as stack:
        if is_transforming():
            stack.enter_context(torch.enable_grad())
            stack.enter_context(forward_mode(True))
        stack.enter_context(torch._C._AutoDispatchBelowAutograd())
        yield


def redispatch_below_autograd(op: OpOverload, keys: Any, args: Any, kwargs: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *args, **kwargs)


# Autograd numbers each thread's nodes in order. This gives the number that the next one will get.
next_node_number = torch._C._autograd._get_sequence_nr


def number_of_node(node: Any) -> int:
    return int(node._sequence_nr())


def replace_function_of_node(node: Any, replace: Callable[[type], Any]) -> None:
    """Makes one node of an autograd.Function take its backward from `replace(the Function)`."""
    node._forward_cls = replace(type(node)._forward_cls)


def is_forward_mode_on() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def has_tangent(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a dual tensor of forward-mode differentiation."""
    if not is_forward_mode_on() or tensor.layout != torch.strided:
        return False
    with no_torch_function():
        return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def is_in_function_forward() -> bool:
    """Whether both modes of differentiation are off, as in an autograd.Function's forward."""
    return not torch.is_grad_enabled() and not torch._C._is_fwd_grad_enabled()


def history_of(tensor: torch.Tensor) -> Any:
    """The tensor's `grad_fn`, or None if it has none or torch refuses to give it."""
    with contextlib.suppress(RuntimeError):  # a view that was made under no_grad, and then written
        return tensor.grad_fn
    return None


def has_own_apply(cls: type) -> bool:
    """Whether a Function overrides `apply` in Python. Newer torch writes its own in C++."""
    bases = cls.__mro__[: cls.__mro__.index(torch.autograd.Function)]
    found = (vars(base).get("apply") for base in bases)
    return any(inspect.isfunction(getattr(apply, "__func__", apply)) for apply in found)


def current_checkpoint() -> tuple[Any, Any] | None:
    """Identifies the checkpoint that is now receiving saved tensors, or returns None.

    This concerns `torch.utils.checkpoint` with `use_reentrant=False`.

    The first object stands for the checkpoint, and is shared by its forward and each recomputation.
    The second stands for this run of its function: it is None in the forward, and new for each
    recomputation. Attributes can be set on both. Torch keeps them only in the closure of its pack
    hook.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    pack = inspect.unwrap(hooks[0])
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "frame" in cells:
        return cells["frame"].cell_contents, None
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), pack
    return None
