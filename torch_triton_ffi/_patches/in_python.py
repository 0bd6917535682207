"""Patches to Python itself, and to users' own modules."""

import importlib.abc
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType
from typing import Any

from .registry import Lifetime, add_name, declare, patch, prepend


@patch("`sys.meta_path`", Lifetime.PROCESS)
def import_finder(undo: ExitStack, finder: importlib.abc.MetaPathFinder) -> None:
    """Tells us when Inductor, DTensor, the FLOP counter or Triton has been imported, so that we
    need not import them. The other finders still find and load every module.
    """
    prepend(undo, sys.meta_path, finder)


@patch("`warnings.filters`", Lifetime.BLOCK, per_object=True)
def warning_filter(undo: ExitStack, entry: tuple[Any, ...]) -> None:
    """Hides the tracing thread's warnings, which the real run has already shown.

    `warnings.catch_warnings` would replace every thread's filters, and later restore stale ones.
    """
    prepend(undo, warnings.filters, entry)  # type: ignore[arg-type]


@patch("`isinstance` in a user's module", Lifetime.BLOCK, per_object=True)
def global_isinstance(undo: ExitStack, namespace: dict[str, Any], shadow: object) -> None:
    """Makes `isinstance(n, int)` true of torch.compile's SymInts, on that thread only."""
    add_name(undo, namespace, "isinstance", shadow)


@patch("`type` in a user's module", Lifetime.BLOCK, per_object=True)
def global_type(undo: ExitStack, namespace: dict[str, Any], shadow: object) -> None:
    """Does the same for `type(n) is int`, if the code has such a comparison."""
    add_name(undo, namespace, "type", shadow)


_TOOL_NAME = "torch_triton_ffi"
# Python reserves the other IDs for debuggers, coverage tools, profilers and optimizers.
_TOOL_IDS = (4, 3)


def _tool_named(name: str | None) -> int:
    monitoring: Any = vars(sys)["monitoring"]
    for tool in _TOOL_IDS:
        if monitoring.get_tool(tool) == name:
            return tool
    raise RuntimeError(f"other tools are using the IDs {_TOOL_IDS} of sys.monitoring")


@patch("A tool ID of `sys.monitoring`", Lifetime.BLOCK)
def monitoring_tool(undo: ExitStack, on_instruction: Callable[[CodeType, int], None]) -> None:
    """Receives the instruction events of the next row."""
    monitoring, tool = vars(sys)["monitoring"], _tool_named(None)
    monitoring.use_tool_id(tool, _TOOL_NAME)
    undo.callback(monitoring.free_tool_id, tool)
    monitoring.register_callback(tool, monitoring.events.INSTRUCTION, on_instruction)
    undo.callback(monitoring.register_callback, tool, monitoring.events.INSTRUCTION, None)


@patch("The monitored events of a traced function's code", Lifetime.BLOCK, per_object=True)
def instruction_events(undo: ExitStack, code: CodeType) -> None:
    """Shows which globals, attributes and items the function reads. Another thread that runs the
    same code meanwhile is only slower.
    """
    monitoring, tool = vars(sys)["monitoring"], _tool_named(_TOOL_NAME)
    monitoring.set_local_events(tool, code, monitoring.events.INSTRUCTION)
    undo.callback(monitoring.set_local_events, tool, code, 0)


declare(
    "The thread's trace function",
    Lifetime.BLOCK,
    "Shows which globals, attributes and items the function reads (`trace/instruction_events.py`).",
)
declare(
    "The thread's profile function",
    Lifetime.BLOCK,
    "Sees calls that torch's modes miss, such as a stream synchronisation (`trace/code_watch.py`).",
)
declare(
    "The builtins of a traced frame",
    Lifetime.OBJECT,
    "Makes both treat a traced int as an `int` (`trace/type_tests.py`).",
)
declare(
    "The watchers of a dict that a plan depends on",
    Lifetime.OBJECT,
    "Counts the dict's changes, so that a warm call need not compare its items (`plan/state.py`).",
)
declare(
    "The SIGINT handler",
    Lifetime.BLOCK,
    "Defers Ctrl-C, which would leave torch's state half changed (`_interrupts.py`).",
)
