"""Notes which tensors a forward detaches. Fake tensors do not show it, and `ctx` must keep it."""

import contextlib
import functools
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ... import _compat
from ...kernel.arguments import tensors_in
from ...trace.reach import names_in
from .formula import Context, Formula

_DETACHING = (torch.detach, torch.Tensor.detach, torch.Tensor.data.__get__)  # type: ignore[attr-defined]


class _Watch(TorchFunctionMode):
    def __init__(self, detached: list[torch.Tensor]) -> None:
        self._detached = detached

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and (func in _DETACHING or any(args[0] is known for known in self._detached)):
            with _compat.no_torch_function():
                self._detached += (
                    t for t in tensors_in(result) if _compat.shares_memory(t, args[0])
                )
        return result


@functools.lru_cache(maxsize=1024)
def _may_detach(formula: Formula) -> bool:
    methods = filter(None, (formula.forward, formula.setup_context))
    return any(names_in(method) & {"detach", "data"} for method in methods)


def noting_detached(formula: Formula, context: Context) -> contextlib.AbstractContextManager[Any]:
    return _Watch(context._detached) if _may_detach(formula) else contextlib.nullcontext()
