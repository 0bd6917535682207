"""Formulas for `torch.utils.flop_counter`."""

from collections.abc import Callable
from typing import Any

import torch

from .._patches import when_imported


def count_flops_with(op_name: str, formula: Callable[..., int]) -> None:
    """Makes `FlopCounterMode` count an op by `formula`, which gets a shape for each tensor.

    The formula is registered once the counter's module is imported. We do not import it
    ourselves, because it imports Triton.
    """
    namespace, _, name = op_name.partition("::")

    def of_hidden_op(state: str, *args: Any, **kwargs: Any) -> int:
        return formula(*args, **kwargs)

    def register() -> None:
        from torch.utils.flop_counter import register_flop_formula

        # In training and under autocast, a mode may see one of the op's hidden ops in its place.
        formulas = {"": formula, "__forward": of_hidden_op, "__autocast": of_hidden_op}
        for suffix, count in formulas.items():
            if packet := getattr(getattr(torch.ops, namespace), name + suffix, None):
                register_flop_formula(packet)(count)

    when_imported("torch.utils.flop_counter", register)
