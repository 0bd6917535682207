"""The private parts of `torch.nn`."""

import os

import torch

NN_MODULES_FOLDER = os.path.dirname(torch.nn.modules.__file__) + os.sep
DropoutModule = torch.nn.modules.dropout._DropoutNd


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether the module has forward or backward hooks, or any are registered for all modules."""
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


def is_dict_of_module(value: object) -> bool:
    """Whether `value` is the `__dict__` of a `torch.nn.Module`."""
    return type(value) is dict and "_forward_pre_hooks" in value
