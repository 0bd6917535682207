"""What a trace needs from the recorder of a function that autograd differentiates.

The recorder itself is in the package `tapes`, which builds on this one.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from ..plan.expr import Expr
from .recording import InnerCall


class TapeResults(NamedTuple):
    """The context that a forward's plan returns for its autograd nodes. See tapes/header.py."""

    tensors: list[torch.Tensor | None]
    header: list[int]
    numbers: list[Expr]
    # The ids of the results that C++ makes again as views which autograd tracks.
    remade_views: set[int]


class GradientRecorder(Protocol):
    """Notes what autograd does during one trace. Autograd is switched on for such a trace."""

    def recording(self) -> contextlib.AbstractContextManager[None]:
        """Wraps the call of the host function."""

    def after_op(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Called from beneath autograd, once a dispatcher op has run."""

    def after_call(self) -> None:
        """Called when a call from Python into torch has returned."""

    def apply_function(self, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Serves `cls.apply`. It returns NotImplemented if the call needs no gradient."""

    def call_op(
        self,
        op: Any,
        args: Any,
        kwargs: dict[str, Any],
        run: Callable[[Any, dict[str, Any]], Any],
        inner: InnerCall | None,
    ) -> Any:
        """The same for a custom op. `run(args, kwargs)` calls the op with no gradient."""

    def finish(self, results: list[Any]) -> TapeResults | None:
        """Takes the function's flat results. It returns None if none of them has a history."""
