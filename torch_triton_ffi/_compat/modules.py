"""The private parts of `torch.nn`."""

import copy
import os
from typing import Any

import torch

NN_MODULES_FOLDER = os.path.dirname(torch.nn.modules.__file__) + os.sep
DropoutModule = torch.nn.modules.dropout._DropoutNd

_NEW_MODULE = vars(torch.nn.Module())
# Keys of a module's `__dict__`. The bookkeeping is what `Module.__init__` adds, except `training`.
MODULE_BOOKKEEPING = frozenset(_NEW_MODULE) - {"training"}
MODULE_CHILDREN = "_modules"
MODULE_TENSORS = ("_parameters", "_buffers")
MODULE_FORWARD_HOOKS = "_forward_hooks"
MODULE_HOOKS = (
    MODULE_FORWARD_HOOKS,
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
)
# What `Module.compile` stores, and the prefix of what FSDP and torch's other wrappers do.
MODULE_COMPILED_CALL = "_compiled_call_impl"
MODULE_WRAPPER_STATE_PREFIX = "__composable"


def has_global_hooks() -> bool:
    """Whether any forward or backward hook is registered for all modules."""
    everyone = torch.nn.modules.module
    return bool(
        everyone._global_forward_hooks
        or everyone._global_forward_pre_hooks
        or everyone._global_backward_hooks
        or everyone._global_backward_pre_hooks
    )


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether the module has forward or backward hooks, or any are registered for all modules."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or has_global_hooks()
    )


def new_bare_module(cls: type) -> Any:
    """An instance of `cls` that can be called, made with no call of its `__init__`."""
    module: Any = object.__new__(cls)
    vars(module).update((name, copy.copy(value)) for name, value in _NEW_MODULE.items())
    return module


def is_dict_of_module(value: object) -> bool:
    """Whether `value` is the `__dict__` of a `torch.nn.Module`."""
    return type(value) is dict and "_forward_pre_hooks" in value


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` has wrapped to make `module`, or else `module` itself."""
    return dict(module.named_children()).get("_orig_mod", module)
