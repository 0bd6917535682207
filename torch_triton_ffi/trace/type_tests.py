"""Gives Python's answers to a traced function that calls `type` or `isinstance`.

`type(n)` must be `int` for a traced int. But no object can change what `type` says of it, or hide
its real class from `isinstance`. So each frame that names one of the two gets builtins of its own,
with the stand-ins below. The function, its module and other threads are not affected.
"""

import builtins
import os
import sys
from types import FrameType
from typing import Any

import torch

from .. import _compat, _native
from .._errors import Untraceable
from ..user_code.comparisons import classes_compared_with
from . import current
from .symbols import Traced
from .tensors import CLASS_QUESTION, TracedTensor

_TENSOR_CLASSES = (torch.Tensor, torch.nn.Parameter, _compat.FakeTensor)


def _isinstance(value: Any, classes: Any) -> bool:
    if type(value) is TracedTensor and _includes_attribute_based_class(classes):
        current.refuse_tracing(
            "it asks whether a tensor is a Parameter or a Buffer; pass the answer as a bool"
        )
    return isinstance(value.traced_value if isinstance(value, Traced) else value, classes)


def _includes_attribute_based_class(classes: Any) -> bool:
    """Whether `isinstance(tensor, classes)` depends on the tensor being a Parameter or a Buffer.

    Torch decides both by a Python attribute of the tensor, which a plan cannot check.
    """
    members = list(classes) if isinstance(classes, tuple) else [classes]
    for member in members:  # The list grows by the members of nested tuples and unions.
        members += member if isinstance(member, tuple) else getattr(member, "__args__", ())
    has_any_tensor = any(member is torch.Tensor for member in members)
    special = (torch.nn.Parameter, torch.nn.Buffer)
    return not has_any_tensor and any(member is each for member in members for each in special)


def _type_of(value: Any, caller: FrameType) -> Any:
    if isinstance(value, Traced):
        return type(value.traced_value)
    if type(value) is not TracedTensor:
        return _Type if type(value) is type else type(value)
    if not value._tff_is_argument:
        return torch.Tensor
    if _may_tell_parameters_apart(caller):
        current.refuse_on_return(Untraceable(CLASS_QUESTION))
    return TracedTensor


def _may_tell_parameters_apart(caller: FrameType) -> bool:
    """Whether the `type(tensor)` that `caller` is running may matter to what the function does."""
    code = caller.f_code
    if (classes := classes_compared_with(caller)) is not None:
        return any(cls in _TENSOR_CLASSES for cls in classes)
    # Array libraries such as einops use a tensor's class as the key of a cache.
    is_library = f"-packages{os.sep}" in code.co_filename
    return not is_library or bool({"Parameter", "Tensor", "__name__"} & set(code.co_names))


class _TypeStandInClass(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _type_of(args[0], sys._getframe(1)) if len(args) == 1 else type(*args, **kwargs)

    def __getitem__(cls, item: Any) -> Any:
        return type[item]

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, type)


_Type = _TypeStandInClass("type", (type,), {})
STAND_INS = {"type": _Type, "isinstance": _isinstance}
# A suspended generator may go on using these after its trace, so this dict is never freed.
_builtins: dict[str, Any] = {}


def give_stand_ins(frame: FrameType) -> None:
    """Makes a user's frame that is just starting use the stand-ins, if its code names one."""
    if frame.f_builtins is _builtins or STAND_INS.keys().isdisjoint(frame.f_code.co_names):
        return
    _builtins.update(vars(builtins) | STAND_INS)
    if frame.f_builtins is vars(builtins):
        _native.bridge().set_builtins(frame, _builtins)
    else:
        current.refuse_on_return(
            Untraceable(
                "it tests a type where a trace cannot answer; "
                "give the function Python's usual builtins"
            )
        )
