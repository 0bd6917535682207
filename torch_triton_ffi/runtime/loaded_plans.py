"""Warns when a definition that comes after `tff.load` goes without the bundle's plans."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from .. import _compat

_REMEDY = "Import the modules that define your functions before you call tff.load."
# The ops and launchers that a bundle has given plans.
functions: "weakref.WeakSet[Any]" = weakref.WeakSet()
# The names of the launchers that a bundle has had to define, because nothing else had.
launcher_names: set[str] = set()


def _served_passes(function: Any) -> int:
    """How many of its plain call, its forward and its backward have plans from a bundle."""
    name = _compat.op_name_of(function)
    if name is not None and _compat.find_custom_op(name) is not function:
        return 0
    return sum(runner.has_bundled_plans for runner in function._runners)


@contextlib.contextmanager
def warning_of_dropped_plans(op_name: str) -> Iterator[None]:
    """For a block that changes an op. It warns at the end, since a warning may be an error."""
    before = [(function, _served_passes(function)) for function in list(functions)]
    yield
    if names := sorted(f._runners[0].name for f, count in before if _served_passes(f) < count):
        warnings.warn(
            f"{op_name} was defined or changed after tff.load, which drops the bundle's plans for "
            f"{', '.join(names)}. Their calls will be traced and compiled again. {_REMEDY}",
            RuntimeWarning,
            stacklevel=4,
        )


def warn_if_defined_late(launcher_name: str) -> None:
    if launcher_name in launcher_names:
        launcher_names.discard(launcher_name)
        warnings.warn(
            f"The launcher {launcher_name} was defined after tff.load, so it lacks the bundle's "
            f"plans for that name. Its calls will be traced and compiled again. {_REMEDY}",
            RuntimeWarning,
            stacklevel=3,
        )
