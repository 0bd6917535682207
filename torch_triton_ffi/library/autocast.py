"""Keeps autocast in force inside an op, where a compiler or a dispatch mode would switch it off."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat
from ..dispatcher.randomness import Randomness
from ..kernel.arguments import tensors_in
from ..kernel.dlpack import dtype_name
from ..user_code.reach import standing_for
from .autocast_probe import AutocastProbe
from .schema import split_schema


class AutocastState(tuple[tuple[str, torch.dtype], ...]):
    """The device types on which autocast is on, each with its dtype. It is empty if there is none.

    An op takes it as a string such as "cuda=bfloat16 cpu=float16". Compiled graphs and bundles
    store that string, so its form must not change.
    """

    @classmethod
    def current(cls) -> "AutocastState":
        kinds = filter(torch.is_autocast_enabled, ("cuda", "cpu"))
        return cls((kind, torch.get_autocast_dtype(kind)) for kind in kinds)

    @classmethod
    def decode(cls, text: str) -> "AutocastState":
        pairs = (word.split("=") for word in text.split())
        return cls((kind, getattr(torch, dtype)) for kind, dtype in pairs)

    def encode(self) -> str:
        return " ".join(f"{kind}={dtype_name(dtype)}" for kind, dtype in self)

    def entered(self) -> contextlib.ExitStack:
        """Switches autocast on as this state says, until the returned context manager exits."""
        stack = contextlib.ExitStack()
        for kind, dtype in self:
            stack.enter_context(torch.autocast(kind, dtype))
        return stack


class AutocastTwin:
    """The hidden op `name__autocast`, which calls an op under the autocast state that it is passed.

    A graph that calls it keeps the state, which it would lose if it called the op itself.
    """

    def __init__(
        self, op: _compat.CustomOp, fn: Callable[..., Any], randomness: Randomness
    ) -> None:
        self._op = op._overload
        self._call_op = self.under_autocast(self._op)
        self._probe = AutocastProbe(fn)
        self._randomness = randomness
        schema = _compat.schema_of(self._op)
        arguments, results = split_schema(schema)
        self.overload = _compat.define_op(
            op._library,
            f"{schema.name}__autocast",
            f"(str _autocast, {arguments}) -> ({results})",
            _compat.tags_to_share(self._op),
            kernel=self._call_op,
            autograd_kernel=self._autograd_kernel,
            fake=self._fake,
        )

    def call_below_autograd(self, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls the op, or its twin if a mode would switch off an autocast that matters."""
        state = AutocastState.current()
        if (
            state
            and _compat.has_dispatch_modes()
            and all(map(_compat.is_plain_or_traced, tensors_in(args)))
            and self._probe.may_be_changed(state, args, kwargs)
        ):
            args = (state.encode(), *args)
            return _compat.redispatch_below_autograd(self.overload, keys, args, kwargs)
        return _compat.redispatch_below_autograd(self._op, keys, args, kwargs)

    @staticmethod
    def under_autocast(fn: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function of the op's arguments, so that it takes those of the hidden op."""

        def call(state: str, /, *args: Any, **kwargs: Any) -> Any:
            with AutocastState.decode(state).entered():
                return fn(*args, **kwargs)

        return standing_for(call, fn)

    def _autograd_kernel(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(args)):
            return self._call_op(*args, **kwargs)
        return _compat.redispatch_below_autograd(self.overload, keys, args, kwargs)

    def _fake(self, state: str, /, *args: Any, **kwargs: Any) -> Any:
        self._randomness.before_fake()
        fake = _compat.fake_of(self._op)
        with AutocastState.decode(state).entered():
            return fake and fake(*args, **kwargs)
