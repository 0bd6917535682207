"""What a PrecompiledPlan of csrc/runtime/plan/precompiled.h is told of its plan."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from ..kernel.dlpack import to_device
from ..plan.printing import format_plan
from ..runtime.miss_handler import MissHandler, Stocked, by_op_name
from ..runtime.plan_cache import Planned
from ..trace.pattern import pattern_of


def describe(
    learner: MissHandler,
    planned: Planned,
    target: str,
    spell: Callable[[int, Any], list[str] | None] = lambda position, value: None,
) -> dict[str, Any]:
    plan = planned.assembled.plan
    inner = (by_op_name.get(name) for name in sorted(plan.provenance.inlined_ops))
    functions = [known._fn for known in (learner, *inner) if known]
    # A reason names a file of this machine.
    reason = plan.reason and dataclasses.replace(plan.reason, file=None)
    return {
        "target": target,
        **pattern_of(planned.inputs, planned.modes, plan.provenance.modes_read, functions, spell),
        "guards": planned.assembled.guard_texts(),
        "text": format_plan(learner.name, dataclasses.replace(plan, reason=reason)),
    }


def stock_own(learner: MissHandler, planned: Planned, device: torch.device) -> None:
    """Has a precompiled plan serve this process's calls."""
    assert planned.target is not None
    description, made = describe(learner, planned, planned.target), planned.assembled
    handle = _native.function("plan.precompiled")(description, to_device(device), made.record)
    learner.stock({made.id: Stocked(handle, description["text"])})
