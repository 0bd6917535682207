"""Notes which tensors a forward detaches.

A saved `x.detach()` is packed as a view of `x`, and the backward must get it detached again, or a
second derivative would flow through it. A fake tensor does not show that it was detached.
"""

import contextlib
import weakref
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ... import _compat
from ...autograd.context import Context
from ...autograd.formula import Formula
from ...kernel.arguments import tensors_in
from ...user_code.reach import names_in

_DETACHING = (torch.detach, torch.Tensor.detach, torch.Tensor.data.__get__)  # type: ignore[attr-defined]
# For each formula, whether it has been seen to detach a tensor, or else whether its code says so.
_may_detach: weakref.WeakKeyDictionary[Formula, bool] = weakref.WeakKeyDictionary()


class _Watch(TorchFunctionMode):
    """Records each detached tensor in `context`, and each view that is then taken of one."""

    def __init__(self, formula: Formula, context: Context) -> None:
        self._formula = formula
        self._detached = context._detached

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and (func in _DETACHING or id(args[0]) in self._detached):
            _may_detach[self._formula] = True
            _, origin = self._detached.get(id(args[0]), (None, args[0]))
            with _compat.no_torch_function():
                aliases = [t for t in tensors_in(result) if _compat.shares_memory(t, args[0])]
            self._detached.update((id(alias), (alias, origin)) for alias in aliases)
        return result


def noting_detached(formula: Formula, context: Context) -> contextlib.AbstractContextManager[Any]:
    """Watches a formula's forward or `setup_context`.

    Every run that is recorded, traced or under a mode is watched. In other runs, as of a forward
    that has fallen back, a mode would make the launchers that it calls run as Python. Those are
    watched only if an earlier run has detached a tensor, or if the code mentions a way to, because
    a branch on a tensor's data may never have been seen.
    """
    if formula not in _may_detach:
        methods = filter(None, (formula.forward, formula.setup_context))
        _may_detach[formula] = any(names_in(method) & {"detach", "data"} for method in methods)
    if _may_detach[formula] or _compat.has_function_modes() or _compat.has_dispatch_modes():
        return _Watch(formula, context)
    return contextlib.nullcontext()
