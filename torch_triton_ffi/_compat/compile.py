"""Dynamo: keeping it out of our code, importing it safely, and clearing what it has compiled."""

import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .. import _interrupts

_Function = TypeVar("_Function", bound=Callable[..., Any])


def forget_compiled_code() -> None:
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset_code_caches()


def importing_dynamo_first(fn: Any, on_import: Callable[[], None] = lambda: None) -> Any:
    """Wraps a function that would import Dynamo, so that Ctrl-C is deferred during the import.

    That import takes seconds, and Dynamo is broken for good if it is cut short. `on_import` is
    called before `fn`, and may take the wrapper off again.
    """
    if "torch._dynamo" in sys.modules:
        return fn

    @never_compiled
    def call(*args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" not in sys.modules:
            with _interrupts.held():
                importlib.import_module("torch._dynamo")
        on_import()
        return fn(*args, **kwargs)

    return call


def without_dynamo(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Like `torch.compiler.disable`, but it does not import Dynamo until the first call."""
    # Torch sets an attribute on what it is given, which a bound method does not allow.
    disabled = torch._disable_dynamo(lambda *args, **kwargs: fn(*args, **kwargs))  # type: ignore[attr-defined]
    return importing_dynamo_first(disabled)  # type: ignore[no-any-return]


def never_compiled(fn: _Function) -> _Function:
    """Keeps Dynamo out of `fn` and all that it calls, at no cost, and without importing Dynamo."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(skip, skip))
    return fn
