"""Autograd, checkpoints, forward-mode differentiation and torch.func's transforms."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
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
    hooks = saved_tensors_hooks()
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    pack = inspect.unwrap(hooks[0])
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "frame" in cells:
        return cells["frame"].cell_contents, None
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), pack
    return None


def saved_tensors_hooks() -> tuple[Any, Any] | None:
    """The pack and unpack hooks that autograd would use now, if any."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)  # type: ignore[no-any-return]


def is_function_apply(callee: Any) -> bool:
    """Whether `callee` is `SomeFunction.apply`, which is Python or C++ by torch's version."""
    if type(callee) is types.MethodType:
        return callee.__func__ is getattr(torch.autograd.Function.apply, "__func__", None)
    return (
        type(callee) is types.BuiltinMethodType
        and callee.__name__ == "apply"
        and issubclass(type(callee.__self__), type)
        and issubclass(callee.__self__, torch.autograd.Function)  # type: ignore[arg-type]
    )


def function_of_node(node: Any) -> Any:
    """The autograd.Function that made `node`, or None for a node that is written in C++."""
    return getattr(type(node), "_forward_cls", None)


@functools.cache
def _saved_attributes(node_class: type) -> list[str]:
    return [name for name in dir(node_class) if name.startswith("_raw_saved_")]


def saved_by(node: Any) -> list[Any]:
    """What `node` holds for each of its saved tensors: that tensor, or what a pack hook made of it.

    No unpack hook runs. A node that wraps another, as `CopySlices` does, shows nothing.
    """
    found: list[Any] = []
    node_class: type = type(node)
    for name in _saved_attributes(node_class):
        saved = getattr(node, name)
        found += saved if isinstance(saved, tuple) else [saved]
    return [each.data for each in found if each is not None and each.data is not None]


def base_of_plain_view(tensor: torch.Tensor) -> torch.Tensor | None:
    """The base of a view that may be written in place. It is None for any other tensor.

    Autograd forbids writing a view that came from a Function, `split` or a `no_grad` block.
    """
    autograd = torch._C._autograd
    if tensor._base is None or autograd._get_creation_meta(tensor) != autograd.CreationMeta.DEFAULT:
        return None
    return tensor._base


def run_autograd_engine(
    outputs: Sequence[torch.Tensor], grads: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
) -> tuple[torch.Tensor | None, ...]:
    """`torch.autograd.grad` on this thread, with any function mode left on for the nodes.

    It builds a graph if grad mode is on.
    """
    builds_graph = torch.is_grad_enabled()
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.Variable._execution_engine.run_backward(  # type: ignore[no-any-return]
            *(tuple(outputs), tuple(grads), builds_graph, builds_graph, tuple(inputs), True),
            accumulate_grad=False,
        )
