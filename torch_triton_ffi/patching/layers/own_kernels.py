"""Makes a twin use our kernels for its small matmuls and for growing its cache.

Every call of torch in a plan ends a CUDA graph, unless it is captured. With our kernels in place of
those calls, a typical layer is one graph for a token or a short prompt.
"""

import functools
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...nn.eligibility import are_ordinary
from ...ops import append, products, small_linear
from ...ops.rows import row_count
from .snapshot import modules_in


class _SmallLinear(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        operands = (input, self.weight, self.bias)
        if are_ordinary(*operands) and small_linear.suits_kernel(*operands):
            return small_linear.small_linear(*operands)  # type: ignore[no-any-return]
        return F.linear(*operands)


def use_small_linears(twin: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Changes the class of the twin's linear modules, if all of their products will be small.

    Deciding for the whole layer gives its plans one limit on the number of tokens. With a limit for
    each weight, prompts of different lengths would need several more traces.

    The new class also keeps an MLP from fusing its gate with its last matmul. That fusion calls
    cuBLAS, and would save little memory at these sizes.
    """
    hidden = args[0] if args else kwargs.get("hidden_states")
    linears = [module for module in modules_in(twin) if type(module) is torch.nn.Linear]
    weights = [getattr(linear, "weight", None) for linear in linears]
    supported = [w for w in weights if isinstance(w, Tensor) and small_linear.is_supported(w)]
    most_rows = min(map(small_linear.most_rows, supported), default=0)
    if most_rows > 0 and isinstance(hidden, Tensor) and row_count(hidden) <= most_rows:
        for linear in linears:
            linear.__class__ = _SmallLinear


class _TorchThatAppends:
    """Stands in for the `torch` module in the `update` of a cache's entry."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def cat(tensors: Any, dim: int = 0) -> Tensor:
        is_covered = (
            len(tensors) == 2
            and dim == -2
            and are_ordinary(*tensors)
            and products.small_product_limit(tensors[0].device) > 0
            and append.suits_kernel(*tensors)
        )
        return append.append(*tensors) if is_covered else torch.cat(tensors, dim)


@functools.lru_cache(maxsize=16)
def with_our_append(update: Any) -> Any:
    """A copy of a cache entry's `update` that grows its tensors with our kernel."""
    if not isinstance(update, types.FunctionType) or "cat" not in update.__code__.co_names:
        return update
    namespace = update.__globals__ | {"torch": _TorchThatAppends()}
    return types.FunctionType(
        update.__code__, namespace, None, update.__defaults__, update.__closure__
    )
