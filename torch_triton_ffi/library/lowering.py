"""Lets Inductor compile plain PyTorch in place of a built-in op, and so fuse it.

The replacement happens only in the graph that Inductor gets, after autograd has run. So the op's
own backward formula still decides the gradients, and the ops that it calls are lowered too.
"""

from collections.abc import Callable
from typing import Any

import torch

from .. import _compat
from ..kernel.arguments import tensors_in, with_tensors
from .op import Op

# Both of these take an op's arguments.
Function = Callable[..., Any]
Condition = Callable[..., bool]


def lower_to(op: Op, formula: Function, when: Condition = lambda *args, **kwargs: True) -> None:
    """Has Inductor compile `formula` in place of each call of `op` for which `when` holds.

    The op's fake still checks the arguments, and decides the dtypes and strides of the results.
    """

    def conforming(*args: Any, **kwargs: Any) -> Any:
        expected = _compat.fake_of(op._overload)(*args, **kwargs)
        with _compat.without_autocast():
            results = formula(*args, **kwargs)
        pairs = zip(tensors_in(results), tensors_in(expected), strict=True)
        return with_tensors(expected, (_laid_out_like(*pair) for pair in pairs))

    _register(op, op._overload, conforming, when)
    _register(op, op._twin.overload, op._twin.under_autocast(conforming), when)


def lower_to_body(op: Op, when: Condition = lambda *args, **kwargs: False) -> None:
    """As `lower_to`, for an op that is made from a class and only calls other ops.

    The hidden forward is always lowered for Inductor's `cpp_wrapper`, which cannot call an op that
    returns lists beside tensors.
    """

    def forward_is_lowered(*args: Any, **kwargs: Any) -> bool:
        return _compat.inductor_writes_cpp_wrapper() or when(*args, **kwargs)

    assert op._gradient is not None
    _register(op, op._overload, op._host_function, when)
    _register(op, op._twin.overload, op._twin.under_autocast(op._host_function), when)
    _register(op, op._gradient.forward, op._gradient.inline_forward, forward_is_lowered)


def _register(op: Op, overload: _compat.OpOverload, body: Function, when: Condition) -> None:
    def decomposition(*args: Any, **kwargs: Any) -> Any:
        # A hidden op takes one more argument, before the op's own.
        own = args if overload is op._overload else args[1:]
        is_lowered = op._runs_host_function(own) and when(*own, **kwargs)
        return body(*args, **kwargs) if is_lowered else NotImplemented

    _compat.decompose_under_inductor(overload, decomposition)


def _laid_out_like(result: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The rest of the graph may rely on the fake's strides, as a `view` does."""
    result = result.to(expected.device, expected.dtype)
    if _compat.has_same_strides(result, expected):
        return result
    return torch.ops.aten.copy(expected, result)  # type: ignore[no-any-return]
