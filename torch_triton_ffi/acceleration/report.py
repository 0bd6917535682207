"""What `tff.accelerate` returns."""

from collections.abc import Callable

from ..direct.launch import DirectKernel
from ..launchers.define import Launcher


class Report:
    """How the Functions and kernels of a package have run so far. Print it for a summary.

    Each is named by its module and its own name, and is in one of `native`, `python` and `unused`.
    A kernel that only native Functions launch counts as unused, because their plans launch it.
    """

    def __init__(self, package: str, undo: Callable[[], None]) -> None:
        self._package = package
        self._undo = undo
        self._members: dict[str, Launcher | DirectKernel] = {}

    def undo(self) -> None:
        """Gives the package back its own Functions and kernels. Graphs that exist stay usable."""
        self._undo()

    @property
    def native(self) -> list[str]:
        """Those that have run from C++, and have never had to fall back to Python."""
        members = self._members.items()
        return [name for name, each in members if _native_calls(each) and not _why_python(each)]

    @property
    def python(self) -> dict[str, str]:
        """Why each of the others that have been called has run as Python."""
        reasons = {name: _why_python(member) for name, member in self._members.items()}
        return {name: reason for name, reason in reasons.items() if reason}

    @property
    def unused(self) -> list[str]:
        """Those that have not been called, or only for the first time."""
        used = {*self.native, *self.python}
        return [name for name in self._members if name not in used]

    def __repr__(self) -> str:
        native, python = self.native, self.python
        lines = [
            f"{self._package}: {len(native)} native, {len(python)} in Python, "
            f"{len(self.unused)} not used yet"
        ]
        lines += (f"native: {name}" for name in native)
        lines += (f"Python: {name}, because {reason}" for name, reason in python.items())
        return "\n".join(lines)

    def _add(self, name: str, member: Launcher | DirectKernel) -> None:
        while name in self._members:  # Two autotuners may wrap one function.
            name += "'"
        self._members[name] = member


def _native_calls(member: Launcher | DirectKernel) -> int:
    return (member._handler if isinstance(member, Launcher) else member).counts()["native_calls"]


def _why_python(member: Launcher | DirectKernel) -> str | None:
    if isinstance(member, DirectKernel):
        return None
    for prefix, handler in zip(("", "in its backward, "), member._handlers, strict=True):
        if reason := next(iter(handler.fallback_reasons), None):
            return f"{prefix}{reason}"
    if member._has_used_torchs_apply and not _native_calls(member):
        return "it gets a sparse tensor or a tensor subclass, or a mode or transform is on"
    return None
