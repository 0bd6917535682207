"""An op's default fake implementation: its host function, with the launches skipped."""

from collections.abc import Callable
from typing import Any

import torch

from .. import _compat
from .._errors import TffRuntimeError
from ..kernel.arguments import map_leaves, tensors_in
from ..kernel.intercept import ForeignCall, LaunchHandler, intercept
from ..kernel.unknown_result import UnknownResult, refuse_unknown
from ..runtime.miss_handler import under_default_device
from .number_types import plain_isinstance


class _SkipLaunches(LaunchHandler):
    """Skips kernel launches and calls of TVM-FFI functions. Using such a call's result raises."""

    def call_foreign(self, request: ForeignCall) -> Any:
        def refuse() -> None:
            raise TffRuntimeError(
                "expected an op with a fake implementation, but its results depend on what "
                f"{request.name} returns, which only a real call can tell. Give the op one with "
                "register_fake."
            )

        return UnknownResult(refuse)


def call_without_launching(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs `fn` on fake tensors. Each branch that it takes on a size becomes a guard in torch."""
    with _compat.only_returned_symbols(tensors_in((args, kwargs))) as returned:
        returned.append(_call_until_hashable(fn, args, kwargs))
    refuse_unknown(returned)
    return returned[0]


def _call_until_hashable(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls `fn`, and fixes symbolic sizes if it tries to hash one.

    A SymInt cannot be hashed, so `assert head_dim in {64, 128}` raises. Each retry fixes one more
    dimension of every tensor, starting with the last, because the last dimensions vary least.
    """
    rank = max((tensor.dim() for tensor in tensors_in((args, kwargs))), default=0)
    with intercept(_SkipLaunches()), plain_isinstance(fn):
        for fixed_dims in range(1, rank + 2):
            try:
                return under_default_device(fn)(*args, **kwargs)
            except TypeError as error:
                if "SymInt" not in str(error) or "unhashable" not in str(error):
                    raise
            args, kwargs = _fixed((args, kwargs), fixed_dims)
        return under_default_device(fn)(*args, **kwargs)


def _fixed(value: Any, dims: int) -> Any:
    """Returns `value` with plain ints for its SymInts and each tensor's last `dims` dimensions."""
    copies: dict[int, torch.Tensor] = {}

    def fix(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return int(leaf) if isinstance(leaf, torch.SymInt) else leaf
        sizes, strides = ([*n[:-dims], *map(int, n[-dims:])] for n in (leaf.shape, leaf.stride()))
        return copies.setdefault(id(leaf), leaf.new_empty_strided(sizes, strides))

    return map_leaves(fix, value)
