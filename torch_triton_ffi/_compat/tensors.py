"""What a tensor is, beyond what its public attributes say."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses import fake_tensor, functional_tensor

_Key = torch._C.DispatchKey


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill a block of memory, in any order of dimensions."""
    return bool(tensor.is_contiguous() or torch.ops.aten.is_non_overlapping_and_dense(tensor))


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is ordinary memory: no dispatching subclass, no transform's wrapper."""
    keys = torch._C._dispatch_keys(tensor)
    wrappers = (_Key.Python, _Key.Functionalize, _Key.FuncTorchBatched, _Key.FuncTorchGradWrapper)
    return not (any(map(keys.has, wrappers)) or is_legacy_batched(tensor))


# A legacy batch comes from `torch.autograd.grad(is_grads_batched=True)`, whose vmap predates
# torch.func.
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
    """An id that a tensor shares with every tensor that autograd knows to be a view of it."""
    return int((tensor if tensor._base is None else tensor._base)._cdata)


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def version_counter_of(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor whose version is always that of `tensor`. It keeps no memory alive."""
    with torch._C.DisableTorchFunction():
        counter = tensor.detach()
        counter.data = tensor.new_empty(0)
    return counter


def any_result_aliases(args: Any, kwargs: Any, result: Any) -> bool:
    results = tuple(result) if isinstance(result, tuple | list) else (result,)
    return torch._C._any_output_is_alias_to_input_or_output(args, kwargs, results)  # type: ignore[attr-defined, no-any-return]


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values differ from its memory, as those of a conjugate view do."""
    return tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()


def is_plain_or_traced(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) or isinstance(
        tensor, fake_tensor.FakeTensor | functional_tensor.FunctionalTensor
    )


def is_leaf_or_its_view(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a leaf that requires grad, or a view of one."""
    base = tensor if tensor._base is None else tensor._base
    return base.is_leaf and base.requires_grad


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    first, second = map(torch.func.debug_unwrap, (first, second))
    has_storage = torch._C._has_storage(first) and torch._C._has_storage(second)
    return first is second or (has_storage and torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


TO_COPY = torch.ops.aten._to_copy.default
# The private attributes through which code can see a tensor's storage, base or version.
PRIVATE_TENSOR_STATE = ("_typed_storage", "_cdata", "_base", "_is_view", "_version")
HOOKS_OF_TENSOR = "_backward_hooks"
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def new_wrapper_tensor(cls: Any, shape: Sequence[int], dtype: torch.dtype, device: Any) -> Any:
    """An instance of a tensor subclass that has no memory of its own."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def is_wrapper_class(cls: type) -> bool:
    """Whether a tensor subclass says which plain tensors it holds, as torch.compile requires."""
    return hasattr(cls, "__tensor_flatten__") and hasattr(cls, "__tensor_unflatten__")
