"""Limits how often layers are traced, so that plans never cost much more time than they save.

A trace takes about a second, and a call that runs as a plan saves a few hundred microseconds. A
program can make every call a new one, for example by changing a LoRA scale on each step. Each value
then has launchers of its own, whose limits are never reached. So all layers share this one budget.
"""

from ... import _compat, _switches
from ...kernel import hooks

_MOST_TRACES = 16
# How many calls of layers earn one more trace, if they run as plans and if they wait for a trace.
_PLANNED_CALLS_PER_TRACE, _WAITING_CALLS_PER_TRACE = 1000, 20_000
# A layer that is refused a trace runs op by op for this many calls, because asking takes time too.
CALLS_TO_WAIT = 64


class OverBudget(Exception):
    """The call needs a trace, and must run op by op instead. Nothing has run yet."""


class _Budget:
    """Threads may lose each other's updates, which only moves the next trace a little."""

    def __init__(self) -> None:
        self._traces = float(_MOST_TRACES)
        hooks.caches.add(self)

    def reset(self) -> None:
        """Refills the budget, for `tff.reset()` and for a newly patched model."""
        self._traces = _MOST_TRACES

    def forget_plans(self) -> None:
        """A change to Triton's settings has dropped every plan, so all need a new trace."""
        self.reset()

    def note_planned_call(self) -> None:
        self._traces += 1 / _PLANNED_CALLS_PER_TRACE

    def note_waiting_call(self) -> None:
        self._traces += 1 / _WAITING_CALLS_PER_TRACE

    def spend_trace(self) -> None:
        """Pays for a run of a twin, or raises OverBudget."""
        # TFF_CHECK runs a twin on every call, and a recomputation must do what its forward did.
        checkpoint = _compat.current_checkpoint()
        if _switches.is_checking or (checkpoint is not None and checkpoint[1] is not None):
            return
        if self._traces < 1:
            raise OverBudget
        self._traces = min(self._traces, _MOST_TRACES) - 1


budget = _Budget()
