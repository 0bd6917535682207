"""`torch.compile(model, backend="tff")`: runs each of Dynamo's graphs as a launcher.

Dynamo captures the graph and guards it. Everything else is the launcher's work: the plan, the
derived backward and the CUDA graphs. pyproject.toml names `compile_graph` as the entry point of the
back end, so torch finds it without an import of this package.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import _compat
from ._errors import TffValueError
from .launchers.define import Launcher
from .runtime.options import RunOptions
from .trace.symbolic_inputs import static_sizes_of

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
    arguments = module.graph.find_nodes(op="placeholder")
    floats = [position for position, node in enumerate(arguments) if _take_as_float(node)]
    # Dynamo's own module generates its `forward` only on the first call.
    forward: Any = torch.fx.GraphModule(module, module.graph).forward
    forward.__func__.__name__ = f"graph {_compat.id_of_current_graph()}"
    launcher: Launcher = Launcher(forward, run_options)

    # Dynamo knows which sizes can vary. With that, the first trace is quick and serves all of them.
    for name, node in zip(inspect.signature(forward).parameters, arguments, strict=True):
        example = _compat.example_value_of(node)
        if isinstance(example, torch.Tensor):
            launcher._handler.expect_to_be_fixed(static_sizes_of(name, example))
        elif isinstance(example, torch.SymInt):
            launcher._handler.expect_to_vary(name)

    def call_with_floats(*args: Any) -> Any:
        values = list(args)
        for position in floats:
            values[position] = values[position].item()
        return launcher(*values)

    return call_with_floats if floats else launcher


def _checked_options(mode: str | None, options: dict[str, Any]) -> RunOptions:
    # The configs of libraries such as transformers ask for "reduce-overhead" by default.
    if mode not in (None, "default", "reduce-overhead"):
        raise TffValueError(
            f"{_NAME}: expected no 'mode', because the modes are Inductor's, but got {mode!r}. "
            "Leave it out."
        )
    if unknown := options.keys() - _DEFAULT_OPTIONS.keys():
        raise TffValueError(
            f"{_NAME}: expected 'options' to hold only 'strict' and 'graphs', but it has "
            f"{min(unknown)!r}. Leave that out."
        )
    return RunOptions.checked(_NAME, **_DEFAULT_OPTIONS | options)


def _take_as_float(argument: torch.fx.Node) -> bool:
    """Makes the graph take this argument as a float, if it is one that Dynamo has made a tensor of.

    Dynamo passes a float that may vary as a CPU tensor, which the graph reads with `item()`. A plan
    cannot read a tensor's data, but it can take any float.
    """
    reads = list(argument.users)
    if not _compat.is_wrapped_float(argument) or any(read.target != "item" for read in reads):
        return False
    for read in reads:
        read.replace_all_uses_with(argument)
        argument.graph.erase_node(read)
    argument.type = float
    return True
