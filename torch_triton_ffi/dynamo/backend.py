"""The function that torch calls for each graph. pyproject.toml names it as an entry point."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _compat
from .._errors import TffValueError
from ..launchers.define import Launcher
from ..runtime.options import RunOptions
from ..trace.symbolic_inputs import static_sizes_of
from .eager_calls import as_eager_function, take_device, take_floats

_NAME = 'torch.compile(backend="tff")'
_DEFAULT_OPTIONS = {"strict": False, "graphs": True}


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Returns a function that runs `module`. `options` are those of `tff.launcher`."""
    run_options = _checked_options(mode, options or {})
    # Dynamo goes on using its own graph, so the changes go to a copy.
    module = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    floats, devices = take_floats(module), take_device(module)
    launcher = _launcher_of(module, f"graph {_compat.id_of_current_graph()}", run_options)

    def call(*args: Any) -> Any:
        values = list(args)
        for position in floats:
            values[position] = values[position].item()
        return launcher(*values, *devices)

    return call if floats or devices else launcher


def _launcher_of(module: torch.fx.GraphModule, name: str, options: RunOptions) -> Launcher:
    def launcher_of_checkpoint(inner: torch.fx.GraphModule) -> Launcher:
        return _launcher_of(inner, f"a checkpoint in {name}", options)

    forward = as_eager_function(module, launcher_of_checkpoint)
    forward.__name__ = name
    launcher: Launcher = Launcher(forward, options)
    # Dynamo knows which sizes can vary. With that, the first trace is quick and serves all of them.
    arguments = module.graph.find_nodes(op="placeholder")
    for argument, node in zip(inspect.signature(forward).parameters, arguments, strict=True):
        example = _compat.example_value_of(node)
        if isinstance(example, torch.Tensor):
            launcher._handler.expect_to_be_fixed(static_sizes_of(argument, example))
        elif isinstance(example, torch.SymInt):
            launcher._handler.expect_to_vary(argument)
    return launcher


def _checked_options(mode: str | None, options: dict[str, Any]) -> RunOptions:
    # The configs of libraries such as transformers ask for "reduce-overhead" by default.
    if mode not in (None, "default", "reduce-overhead"):
        raise TffValueError(
            f"{_NAME}: expected 'mode' to be None, 'default' or 'reduce-overhead', but got "
            f"{mode!r}, which needs Inductor. Leave it out."
        )
    if unknown := options.keys() - _DEFAULT_OPTIONS.keys():
        raise TffValueError(
            f"{_NAME}: expected 'options' to hold only 'strict' and 'graphs', but it has "
            f"{min(unknown)!r}. Leave that out."
        )
    return RunOptions.checked(_NAME, **_DEFAULT_OPTIONS | options)
