"""Patches to Python itself, and to users' own modules."""

import importlib.abc
import sys
import warnings
from contextlib import ExitStack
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
    "The SIGINT handler",
    Lifetime.BLOCK,
    "Defers Ctrl-C, which would leave torch's state half changed (`_interrupts.py`).",
)
