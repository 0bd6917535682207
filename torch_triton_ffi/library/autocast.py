"""Keeps autocast in force inside an op, where a compiler or a dispatch mode would switch it off."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .. import _compat
from ..dispatcher.randomness import Randomness
from ..kernel.arguments import tensors_in
from ..kernel.dlpack import dtype_name
from .autocast_probe import AutocastProbe
from .schema import split_schema


def autocast_state() -> tuple[str, ...]:
    """Such as ("cuda=bfloat16",)."""
    return tuple(
        f"{kind}={dtype_name(torch.get_autocast_dtype(kind))}"
        for kind in ("cuda", "cpu")
        if torch.is_autocast_enabled(kind)
    )


def under_autocast(state: Iterable[str]) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for kind, dtype in (word.split("=") for word in state):
        stack.enter_context(torch.autocast(kind, getattr(torch, dtype)))
    return stack


class AutocastTwin:
    """A hidden op that takes the autocast state as an argument, and calls the op under it."""

    def __init__(
        self,
        op: _compat.OpOverload,
        library: torch.library.Library,
        fn: Callable[..., Any],
        randomness: Randomness,
    ) -> None:
        self._op = op
        self._probe = AutocastProbe(fn)
        self._randomness = randomness
        schema = _compat.schema_of(op)
        arguments, results = split_schema(schema)
        self.overload = _compat.define_op(
            library,
            f"{schema.name}__autocast",
            f"(str _autocast, {arguments}) -> ({results})",
            _compat.tags_to_share(op),
            kernel=self._call_op,
            autograd_kernel=self._autograd_kernel,
            fake=self._fake,
        )

    def call_below_autograd(self, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls the op, or its twin if that makes a difference."""
        state = autocast_state()
        if (
            state
            and _compat.has_dispatch_modes()
            and all(map(_compat.is_plain_or_traced, tensors_in(args)))
            and self._probe.may_be_changed(state, args, kwargs)
        ):
            args = (" ".join(state), *args)
            return _compat.redispatch_below_autograd(self.overload, keys, args, kwargs)
        return _compat.redispatch_below_autograd(self._op, keys, args, kwargs)

    def _call_op(self, state: str, /, *args: Any, **kwargs: Any) -> Any:
        with under_autocast(state.split()):
            return self._op(*args, **kwargs)

    def _autograd_kernel(self, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(args)):
            return self._call_op(*args, **kwargs)
        return _compat.redispatch_below_autograd(self.overload, keys, args, kwargs)

    def _fake(self, state: str, /, *args: Any, **kwargs: Any) -> Any:
        self._randomness.before_fake()
        fake = _compat.fake_of(self._op)
        with under_autocast(state.split()):
            return fake and fake(*args, **kwargs)
