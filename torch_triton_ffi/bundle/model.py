"""Precompiles the ops that a model calls, for every input in the ranges of `dynamic_shapes`."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from .. import _frozen
from .._errors import Error, TffRuntimeError, TffTypeError, TffValueError
from ..kernel.arguments import tensors_in
from ..patching.usual_calls import (
    PER_TOKEN,
    Scenario,
    Sizes,
    TokenSizes,
    scenarios_of,
    token_input_of,
)
from . import preservation, probes
from .coverage import Coverage, PrecompileCall, TooManyExamples
from .dynamic_shapes import DynamicExample
from .families import families_of

# The most probes of one scenario. A regular model needs a few dozen, whatever its ranges.
_MOST_PROBES = 2000


def precompile_model(
    model: torch.nn.Module,
    args: Any,
    kwargs: dict[str, Any],
    dynamic_shapes: Any,
    target: str | None,
    precompile_call: PrecompileCall,
) -> None:
    name, example = type(model).__name__, DynamicExample(model, args, kwargs, dynamic_shapes)
    _frozen.check(name, "be traced", "tff.precompile was called")
    if any(map(torch.nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise TffTypeError(
            f"{name}: expected initialised parameters, but it has a lazy module that has never "
            "run. Call the model once first."
        )
    scenarios, found = _scenarios(model, example), []
    with preservation.unchanged(model):
        _check_that_example_runs(model, example)
        for scenario in scenarios:
            probe = functools.partial(_probe, model, scenario, itertools.count())
            found += [(*pair, scenario.applies) for pair in families_of(scenario, probe)]
    if not found:
        raise TffTypeError(
            f"{name}: expected a model that calls ops made by tff.op, but this one calls none. "
            "Call tff.patch(model) first."
        )
    coverage = Coverage(target, precompile_call)
    try:
        for family, ranges, applies in found:
            coverage.cover(family, ranges, applies)
    except TooManyExamples as op:
        raise TffValueError(
            f"{name}: expected dynamic_shapes that a bundle can cover, but {op} needs another plan "
            "or kernel for nearly every size. Narrow the ranges, or loosen the guards and "
            "constexprs that tff.explain shows for that op."
        ) from None


def _scenarios(model: torch.nn.Module, example: DynamicExample) -> list[Scenario]:
    names = None
    if key := token_input_of(model, example.kwargs):
        names = TokenSizes(example.name_of_size(key, 0), example.name_of_size(key, 1))
        example.tie(PER_TOKEN, to=key)
    example.check_combinations()
    tensors = (*model.parameters(), *tensors_in((example.args, example.kwargs)))
    has_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return list(scenarios_of(model, Scenario(example.ranges, example.at, has_gradient), names))


def _check_that_example_runs(model: torch.nn.Module, example: DynamicExample) -> None:
    """After this check, an error in a probe can be blamed on its sizes."""
    try:
        probes.probe(model, Scenario({}, lambda _: example.at(None)), {})
    except (Error, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise TffRuntimeError(
            f"{type(model).__name__}: expected it to accept the example, but it raised "
            f"{type(error).__name__}: {error}\nCheck the example's arguments."
        ) from error


def _probe(
    model: torch.nn.Module, scenario: Scenario, counter: Iterator[int], sizes: Sizes
) -> list[probes.SeenCall]:
    name = type(model).__name__
    if next(counter) == _MOST_PROBES:
        raise TffValueError(
            f"{name}: expected its ops' sizes to be sums and products of those in dynamic_shapes, "
            f"but {_MOST_PROBES} runs have shown no such rule. Narrow the ranges, or call "
            "model.eval() if it skips layers at random."
        )
    try:
        return probes.probe(model, scenario, sizes)
    except (Error, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if "use_reentrant" in str(error):
            raise TffRuntimeError(
                f"{name}: expected a backward that torch.autograd.grad can run, but it has a "
                "reentrant checkpoint. Pass use_reentrant=False to checkpoint."
            ) from error
        where = ", ".join(f"{size} = {value}" for size, value in sizes.items()) or "its example"
        raise TffRuntimeError(
            f"{name}: expected it to accept every size in dynamic_shapes, but at {where} it raised "
            f"{type(error).__name__}: {error}\nNarrow the ranges, or give the sizes that must be "
            "equal one torch.export.Dim."
        ) from error
