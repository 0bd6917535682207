"""Says where a plan's CUDA graphs begin and end, and why, for `tff.explain`."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .. import _native
from ..backends.routing import backend_for
from ..plan import steps
from ..plan.capturable import why_not_capturable
from ..runtime.routes import SelectedPlan
from .kernel_text import variant_of


class _Item(NamedTuple):
    """A step that matters to graphs. It is in a graph if `reason` is empty."""

    step: steps.Allocate | steps.View | steps.Call | steps.Launch | steps.Foreign
    reason: str

    @property
    def name(self) -> str:
        match self.step:
            case steps.Launch():
                return str(self.step.kernel.__name__)
            case steps.Call():
                return str(self.step.op)
            case steps.Foreign():
                return self.step.name
            case _:
                return f"the making of {self.step.slot.name}"


def graph_lines(selected: SelectedPlan, graphs: bool | None) -> list[str]:
    """One line for each graph that a hot call launches, and for each step between them."""
    plan, device = selected.loaded.entry.plan, selected.inputs.device
    if plan is None or device is None or not backend_for(device).has_graphs:
        return []
    if graphs is False:
        return ["none, because graphs=False"]
    if _native.graphs.is_switched_off():
        return ["none, because TFF_GRAPHS=0 is set"]
    lines: list[str] = []
    numbers = itertools.count(1)
    items = _without_idle_breaks(list(_items(selected, plan, graphs)))
    for is_outside, run in itertools.groupby(items, key=lambda item: bool(item.reason)):
        if is_outside:
            lines += (f"outside graphs: {item.name}, because {item.reason}" for item in run)
        else:
            lines.append(f"graph {next(numbers)}: {_listed([item.name for item in run])}")
    return lines


def _items(selected: SelectedPlan, plan: steps.Plan, graphs: bool | None) -> Iterator[_Item]:
    # The runtime has a reason, which may be empty, for each step that this loop asks it about.
    learned = itertools.chain(selected.loaded.reasons_not_captured(), itertools.repeat(""))
    for step in plan.steps:
        if isinstance(step, steps.Release | steps.Range) or (
            isinstance(step, steps.View) and step.tracked
        ):
            continue
        reason = next(learned)
        if isinstance(step, steps.Load):  # It comes first, and so ends no graph.
            continue
        if isinstance(step, steps.Launch):
            variant = variant_of(step, selected)
            yield _Item(step, (variant and variant.why_not_in_graph) or "")
        elif isinstance(step, steps.Foreign):
            yield _Item(step, "it is a TVM-FFI function")
        elif isinstance(step, steps.Call):
            reason = reason if graphs else "only graphs=True captures library calls"
            yield _Item(step, why_not_capturable(step) or reason)
        elif reason:
            yield _Item(step, reason)


def _without_idle_breaks(items: Sequence[_Item]) -> Iterator[_Item]:
    """An allocation or a view ends a graph only if a captured call is in that one or the next."""

    def has_captured_call(neighbours: Sequence[_Item]) -> bool:
        in_graph = itertools.takewhile(lambda item: not item.reason, neighbours)
        return any(isinstance(item.step, steps.Call) for item in in_graph)

    for position, item in enumerate(items):
        if not isinstance(item.step, steps.Allocate | steps.View) or any(
            map(has_captured_call, (items[:position][::-1], items[position + 1 :]))
        ):
            yield item


def _listed(names: list[str]) -> str:
    runs = ((name, len(list(run))) for name, run in itertools.groupby(names))
    return ", ".join(name if count == 1 else f"{name} ({count} times)" for name, count in runs)
