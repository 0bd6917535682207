"""The host function of the op that runs a forward and returns its packed context too."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ... import _compat
from ...autograd.formula import Context, Formula, detached, flags_of, presented, told_apart
from ...autograd.layout import pack
from ...kernel.arguments import tensors_in, with_tensors
from ...user_code.reach import standing_for
from ..autocast import under_autocast
from ..schema import as_results, complete_arguments, split_schema
from .detaching import noting_detached
from .expected import check_real_run


@dataclass(frozen=True)
class GradRequest:
    """The hidden forward's first argument: what compiled code and modes would otherwise lose."""

    needs: tuple[bool, ...]  # for each tensor, whether it needs a gradient
    has_tangents: bool = False
    autocast: tuple[str, ...] = ()  # such as "cuda=bfloat16"
    expected: str = ""  # what a compiled backward takes ctx to hold

    @classmethod
    def parse(cls, text: str) -> "GradRequest":
        head, _, expected = text.partition("|")
        digits, *words = head.split(" ")
        autocast = tuple(word for word in words if word != "jvp")
        return cls(tuple(digit == "1" for digit in digits), "jvp" in words, autocast, expected)

    def __str__(self) -> str:
        """csrc/torch/autograd/autograd.cc writes the digits too."""
        digits = "".join(str(int(need)) for need in self.needs)
        head = " ".join([digits, *["jvp"] * self.has_tangents, *self.autocast])
        return f"{head}|{self.expected}" if self.expected else head


def hidden_forward_schema(schema: torch.FunctionSchema) -> str:
    arguments, results = split_schema(schema)
    return f"(str _wanted, {arguments}) -> ({results}, Tensor[], SymInt[], SymInt[])"


def set_up(
    formula: Formula, context: Context, args: Any, keywords: dict[str, Any], output: Any
) -> None:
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
    """`call_op` gives the op's results, for a formula that has no forward of its own."""

    def forward(wanted_text: str, /, *args: Any, **keywords: Any) -> Any:
        wanted = GradRequest.parse(wanted_text)
        args = with_tensors(args, iter(presented(told_apart(tensors_in(args)), wanted.needs)))
        inputs, all_keywords = complete_arguments(schema, host_function, args, keywords)
        context = Context(schema.name, flags_of(inputs, wanted.needs))
        with under_autocast(wanted.autocast):
            if formula.forward:
                with noting_detached(formula, context):
                    output = formula.forward(context, *args, **keywords)
            else:
                output = call_op(*args, **keywords)
                set_up(formula, context, inputs, all_keywords, output)
        results = as_results(schema, output)
        with _compat.no_torch_function():
            packed = pack(
                formula,
                context,
                inputs,
                wanted.needs,
                results,
                has_tangents=wanted.has_tangents,
                hidden=True,
            )
            if wanted.expected:
                check_real_run(wanted.expected, packed, (inputs, results))
        return *detached((*results, packed.intermediates)), packed.layout.header, packed.numbers

    return standing_for(forward, formula.forward or host_function, formula.setup_context)
