"""Runs an op's forward and its `setup_context`, and notes which tensors they detach.

`hidden_forward` makes the host function of the op `name__forward`, which returns the op's results
and its packed context.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ... import _compat
from ..._errors import TffRuntimeError
from ...autograd.aliases import detached, presented, told_apart
from ...autograd.context import Context
from ...autograd.formula import Formula
from ...autograd.forward import ForwardCall
from ...kernel.arguments import tensors_in, with_tensors
from ...user_code.reach import names_in, standing_for
from ..schema import as_results, complete_arguments, split_schema
from .expected import check_real_run
from .request import GradRequest

_DETACHING = (torch.detach, torch.Tensor.detach, torch.Tensor.data.__get__)  # type: ignore[attr-defined]
# For each formula, whether it has been seen to detach a tensor, or else whether its code says so.
_may_detach: weakref.WeakKeyDictionary[Formula, bool] = weakref.WeakKeyDictionary()


class _DetachWatch(TorchFunctionMode):
    """Records each detached tensor in `context`, and each view that is then taken of one.

    A saved `x.detach()` is packed as a view of `x`, and the backward must get it detached again, or
    a second derivative would flow through it. A fake tensor does not show that it was detached.
    """

    def __init__(self, formula: Formula, context: Context) -> None:
        self._formula = formula
        self._detached = context._tff_state.detached

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and (func in _DETACHING or id(args[0]) in self._detached):
            _may_detach[self._formula] = True
            _, origin = self._detached.get(id(args[0]), (None, args[0]))
            with _compat.no_torch_function():
                aliases = [t for t in tensors_in(result) if _compat.shares_memory(t, args[0])]
            self._detached.update((id(alias), (alias, origin)) for alias in aliases)
        return result


def _noting_detached(formula: Formula, context: Context) -> contextlib.AbstractContextManager[Any]:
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
        return _DetachWatch(formula, context)
    return contextlib.nullcontext()


def hidden_forward_schema(schema: torch.FunctionSchema) -> str:
    """The op's schema, with a GradRequest before the arguments and a context after the results."""
    arguments, results = split_schema(schema)
    return f"(str _wanted, {arguments}) -> ({results}, Tensor[], SymInt[], SymInt[])"


def set_up(
    formula: Formula, context: Context, args: Any, keywords: dict[str, Any], output: Any
) -> None:
    """Calls the formula's `setup_context`, if it has one."""
    if formula.setup_context is None:
        return
    with _noting_detached(formula, context):
        if keywords:
            formula.setup_context(
                ctx=context, inputs=args, keyword_only_inputs=keywords, output=output
            )
        else:
            formula.setup_context(context, args, output)


def hidden_forward(
    schema: torch.FunctionSchema,
    formula: Formula,
    host_function: Callable[..., Any],
    call_op: Callable[..., Any],
) -> Callable[..., Any]:
    """Makes the host function. It calls `call_op` if the formula has no forward of its own."""

    def forward(request_text: str, /, *args: Any, **keywords: Any) -> Any:
        request = GradRequest.decode(request_text)
        if request.bundle:
            raise TffRuntimeError(
                f"{schema.name}: expected a call that another release's bundle has a plan for, "
                "because this graph was compiled for that bundle's backward. Call "
                "torch.compiler.reset() to compile it again."
            )
        args = with_tensors(args, iter(presented(told_apart(tensors_in(args)), request.needs)))
        inputs, all_keywords = complete_arguments(schema, host_function, args, keywords)
        call = ForwardCall(schema.name, formula, inputs, request.needs)
        with request.autocast.entered():
            if formula.forward:
                with _noting_detached(formula, call.context):
                    output = formula.forward(call.context, *args, **keywords)
            else:
                output = call_op(*args, **keywords)
                set_up(formula, call.context, inputs, all_keywords, output)
        results = as_results(schema, output)
        packed = call.pack(results, has_tangents=request.has_tangents)
        if request.expected:
            with _compat.no_torch_function():
                check_real_run(request.expected, packed, (inputs, results))
        results, packed = detached((results, packed))
        return packed.after(results)

    return standing_for(forward, formula.forward or host_function, formula.setup_context)
