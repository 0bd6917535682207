"""Finds out whether autocast changes what a host function does, by running it on fake tensors.

That run must leave no trace: the function must not keep a fake tensor, or draw a random number
that no real call would. Where it might, it is not run, and autocast is taken to matter. That answer
is always safe, but a mode then sees the op's autocast twin instead of the op.
"""

import contextlib
import functools
import sys
import traceback
import types
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch

from .. import _compat
from ..dispatcher.fake import call_without_launching
from ..dispatcher.randomness import mentions_random_numbers
from ..kernel import hooks
from ..kernel.arguments import tensors_in
from ..user_code.reachable import Reachable

_MAX_ANSWERS = 4096


class _WouldBeCached(BaseException):
    """Stops a cached function that works with tensors, before its result is remembered."""


class _DtypeLog(_compat.TorchDispatchMode):
    """Records the dtype of each tensor that is made, and stops any of the `cached_code`."""

    def __init__(self, cached_code: Collection[types.CodeType]) -> None:
        super().__init__()
        self._cached_code = cached_code
        self.dtypes: list[torch.dtype] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frames = traceback.walk_stack(sys._getframe()) if self._cached_code else ()
        if any(frame.f_code in self._cached_code for frame, _ in frames):
            raise _WouldBeCached
        result = func(*args, **(kwargs or {}))
        self.dtypes += [tensor.dtype for tensor in tensors_in(result)]
        return result


class _TensorExample(tuple[Any, ...]):
    """The sizes, strides, dtype and device of a tensor."""


def _described(value: Any) -> Any:
    """A hashable form of an argument. It has example sizes, so that using it adds no guard."""
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    if isinstance(value, torch.Tensor):
        sizes, strides = _described((value.shape, value.stride()))
        return _TensorExample((sizes, strides, value.dtype, value.device))
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        hint = _compat.hint_of(value)
        return 2 if hint is None else hint
    return value


def _example(described: Any) -> Any:
    """The inverse of `_described`. Call it under a fake mode."""
    if isinstance(described, _TensorExample):
        sizes, strides, dtype, device = described
        return torch.empty_strided(sizes, strides, dtype=dtype, device=device)
    return list(map(_example, described)) if isinstance(described, tuple) else described


class AutocastProbe:
    """Probes one host function, and remembers the answers until plans are forgotten."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._answers: dict[Any, bool] = {}
        hooks.caches.add(self)

    def forget_plans(self) -> None:
        self._answers = {}
        vars(self).pop("_cached_code", None)

    reset = forget_plans

    @functools.cached_property
    def _cached_code(self) -> Collection[types.CodeType] | None:
        """The cached functions that the host function reaches, or None if it must not be run.

        This goes by the names in the code, because a run would already have done the harm. Nor
        would a run show that the function asks about autocast, because no mode sees a call of
        `torch.is_autocast_enabled`.
        """
        code = Reachable(self._fn)
        asks = any("autocast" in name for name in code.names)
        if asks or code.may_store_values() or mentions_random_numbers(code):
            return None
        return code.cached_code

    def may_be_changed(self, state: Hashable, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether the autocast in force, which `state` identifies, may change this call."""
        if (cached_code := self._cached_code) is None:
            return True
        with _compat.no_torch_function():
            call = _described(args), _described(list(kwargs.items()))
        if (answer := self._answers.get((state, call))) is None:
            try:
                logs = [self._dtypes(cached_code, enabled, *call) for enabled in (True, False)]
                answer = logs[0] != logs[1]
            except _WouldBeCached:
                answer = True
            if len(self._answers) >= _MAX_ANSWERS:
                self._answers = {}
            self._answers[state, call] = answer
        return answer

    def _dtypes(
        self, cached_code: Collection[types.CodeType], enabled: bool, args: Any, keywords: Any
    ) -> list[torch.dtype]:
        """The dtype of each tensor that the function makes, with autocast as it is or off."""
        log = _DtypeLog(cached_code)
        with _compat.unobserved(), _compat.new_fake_mode(None), contextlib.ExitStack() as stack:
            for kind in () if enabled else ("cuda", "cpu"):
                if torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, enabled=False))
            stack.enter_context(log)
            # If the function raises, what it did until then has to decide.
            with contextlib.suppress(Exception):
                call_without_launching(self._fn, *_example(args), **dict(_example(keywords)))
        return log.dtypes
