"""Warns when a definition that comes after `tff.load` loses the bundle's plans."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from .. import _compat

_REMEDY = "Import the modules that define your functions before you call tff.load."
# The ops and launchers that have been given plans from a bundle.
loaded_functions: "weakref.WeakSet[Any]" = weakref.WeakSet()
# The names of the launchers that a bundle has had to define, because nothing else had.
sourceless_launcher_names: set[str] = set()


def _passes_with_bundled_plans(function: Any) -> int:
    """How many of a function's plain call, forward and backward have plans from a bundle."""
    name = _compat.op_name_of(function)
    if name is not None and _compat.find_custom_op(name) is not function:
        return 0
    return sum(handler.cache.has_bundled_plans() for handler in function._handlers)


@contextlib.contextmanager
def warning_of_dropped_plans(op_name: str) -> Iterator[None]:
    """Wraps a block that changes an op. The warning comes last, since it may be made an error."""
    before = {function: _passes_with_bundled_plans(function) for function in list(loaded_functions)}
    yield
    losers = [f for f, count in before.items() if _passes_with_bundled_plans(f) < count]
    if names := sorted(function._handler.name for function in losers):
        warnings.warn(
            f"{op_name} was defined or changed after tff.load, which drops the bundle's plans for "
            f"{', '.join(names)}. Their calls will be traced and compiled again. {_REMEDY}",
            RuntimeWarning,
            stacklevel=4,
        )


def warn_if_defined_late(launcher_name: str) -> None:
    if launcher_name in sourceless_launcher_names:
        sourceless_launcher_names.discard(launcher_name)
        warnings.warn(
            f"The launcher {launcher_name} was defined after tff.load, so it lacks the bundle's "
            f"plans for that name. Its calls will be traced and compiled again. {_REMEDY}",
            RuntimeWarning,
            stacklevel=3,
        )
