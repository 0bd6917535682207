"""The class of the fake tensors that a host function sees during a trace.

A call's key says nothing of a tensor's Python object: its attributes, or whether it is a
Parameter. A function that asks about those therefore runs as Python.
"""

import dis
import sys
from types import FrameType
from typing import Any, NoReturn

import torch

from .. import _compat
from .._errors import is_called_by_user
from ..kernel.arguments import leaves
from ..user_code.comparisons import class_name_compared_with
from .current import refuse_tracing

CLASS_QUESTION = "it asks for a tensor's class, which may be Parameter; pass the answer as a bool"


class TracedTensor(_compat.FakeTensor):  # type: ignore[misc, valid-type]
    """A fake tensor that fails the trace if the user's code inspects its Python object."""

    # Only an argument can be a Parameter.
    _tff_is_argument = False

    def __getattr__(self, name: str) -> NoReturn:
        caller = sys._getframe(1)
        # `case Parameter():` comes here through torch's `__instancecheck__`.
        if caller.f_code.co_name == "__instancecheck__" and is_called_by_user(caller.f_back):
            refuse_tracing(CLASS_QUESTION)
        _refuse_if_from_user(
            f"it looks for the Python attribute '{name}' on a tensor; "
            "pass what it needs as an argument"
        )
        raise AttributeError(f"'Tensor' object has no attribute '{name}'")

    def __setattr__(self, name: str, value: Any) -> None:
        _refuse_if_from_user(f"it assigns to a tensor's {name}; do that outside the function")
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        _refuse_if_from_user(f"it deletes a tensor's {name}; do that outside the function")
        super().__delattr__(name)

    @property
    def constant(self) -> Any:
        """FakeTensor has this attribute for itself, but a user may have set it on a real tensor."""
        _refuse_if_from_user(
            "it looks for the Python attribute 'constant' on a tensor; "
            "pass what it needs as an argument"
        )
        return vars(self)["constant"]

    @constant.setter
    def constant(self, value: Any) -> None:
        vars(self)["constant"] = value

    @property
    def __dict__(self) -> Any:  # type: ignore[override]
        _refuse_if_from_user(
            "it looks at a tensor's Python attributes; pass what it needs as an argument"
        )
        return super().__dict__

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        caller = sys._getframe(1)
        if _is_reading_an_attribute(caller) and is_called_by_user(caller):
            if not self._tff_is_argument:
                return torch.Tensor
            if class_name_compared_with(caller) in (None, "Tensor", "Parameter"):
                refuse_tracing(CLASS_QUESTION)
        return type(self)


def _refuse_if_from_user(why: str) -> None:
    """Fails the trace if the user's code, and not torch, has called the method that calls this."""
    if is_called_by_user(sys._getframe(2)):
        refuse_tracing(why)


def _is_reading_an_attribute(frame: FrameType) -> bool:
    """False for an `isinstance`, which also asks for `__class__` whenever its answer is no."""
    running = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    may_use_getattr = "__class__" in frame.f_code.co_consts and "getattr" in frame.f_code.co_names
    return running in ("LOAD_ATTR", "LOAD_METHOD") or may_use_getattr


def watch_tensors(value: Any, *, is_argument: bool = False) -> None:
    """Changes the class of each fake tensor in `value` to `TracedTensor`."""
    for leaf in leaves(value):
        if type(leaf) is _compat.FakeTensor:
            vars(leaf)["_tff_is_argument"] = is_argument
            leaf.__class__ = TracedTensor
