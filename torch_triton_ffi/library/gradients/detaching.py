"""Notes which tensors a forward detaches. Fake tensors do not show it, and `ctx` must keep it."""

import contextlib
import functools
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ... import _compat
from ...autograd.formula import Context, Detached, Formula
from ...kernel.arguments import tensors_in
from ...user_code.reach import names_in

_DETACHING = (torch.detach, torch.Tensor.detach, torch.Tensor.data.__get__)  # type: ignore[attr-defined]


class _Watch(TorchFunctionMode):
    def __init__(self, detached: Detached) -> None:
        self._detached = detached

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and (func in _DETACHING or id(args[0]) in self._detached):
            _, origin = self._detached.get(id(args[0]), (None, args[0]))
            with _compat.no_torch_function():
                aliases = [t for t in tensors_in(result) if _compat.shares_memory(t, args[0])]
            self._detached.update((id(alias), (alias, origin)) for alias in aliases)
        return result


@functools.lru_cache(maxsize=1024)
def _may_detach(formula: Formula) -> bool:
    methods = filter(None, (formula.forward, formula.setup_context))
    return any(names_in(method) & {"detach", "data"} for method in methods)


def noting_detached(formula: Formula, context: Context) -> contextlib.AbstractContextManager[Any]:
    return _Watch(context._detached) if _may_detach(formula) else contextlib.nullcontext()
