"""The host function of the op `name__forward`, which returns an op's results and its packed ctx."""

from collections.abc import Callable
from typing import Any

import torch

from ... import _compat
from ...autograd.aliases import detached, presented, told_apart
from ...autograd.context import Context
from ...autograd.formula import Formula
from ...autograd.forward import ForwardCall
from ...autograd.layout import PackedContext
from ...kernel.arguments import tensors_in, with_tensors
from ...user_code.reach import standing_for
from ..schema import as_results, complete_arguments, split_schema
from .detaching import noting_detached
from .expected import check_real_run
from .request import GradRequest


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
    with noting_detached(formula, context):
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
            raise RuntimeError(
                f"{schema.name}: expected a call that another release's bundle has a plan for, "
                "because this graph was compiled for that bundle's backward. Call "
                "torch.compiler.reset() to compile it again."
            )
        args = with_tensors(args, iter(presented(told_apart(tensors_in(args)), request.needs)))
        inputs, all_keywords = complete_arguments(schema, host_function, args, keywords)
        call = ForwardCall(schema.name, formula, inputs, request.needs)
        with request.autocast.entered():
            if formula.forward:
                with noting_detached(formula, call.context):
                    output = formula.forward(call.context, *args, **keywords)
            else:
                output = call_op(*args, **keywords)
                set_up(formula, call.context, inputs, all_keywords, output)
        results = as_results(schema, output)
        packed = call.pack(results, has_tangents=request.has_tangents)
        if request.expected:
            with _compat.no_torch_function():
                check_real_run(request.expected, packed, (inputs, results))
        results, intermediates = detached((results, packed.intermediates))
        return PackedContext(packed.layout, intermediates, packed.numbers).after(results)

    return standing_for(forward, formula.forward or host_function, formula.setup_context)
