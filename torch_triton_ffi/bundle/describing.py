"""Describes a plan for csrc/runtime/plan/precompiled.h, which matches calls against it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat, _native
from ..kernel.dlpack import to_device
from ..library.op import Op
from ..plan.printing import format_entry
from ..runtime.miss_handler import MissHandler
from ..runtime.plan_cache import PrecompiledPlan, TracedCall
from ..trace.pattern import pattern_of


def describe(
    handler: MissHandler,
    traced: TracedCall,
    target: str,
    spell: Callable[[int, Any], list[str] | None] = lambda position, value: None,
) -> dict[str, Any]:
    """Returns the pattern of the calls that a plan serves, and its guards and steps as text.

    `spell` gets each argument's position and value. It may return the names under which a bundle
    knows that argument, and these then replace the value in the pattern.
    """
    entry, provenance = traced.loaded.entry, traced.plan.provenance
    inlined = map(_compat.find_custom_op, sorted(provenance.inlined_ops))
    functions = [handler.fn, *(op._host_function for op in inlined if isinstance(op, Op))]
    # A reason's file is a path on this machine, which has no place in a bundle.
    reason = entry.reason and dataclasses.replace(entry.reason, file=None)
    return {
        "target": target,
        **pattern_of(traced.inputs, traced.modes, provenance.modes_read, functions, spell),
        "guards": traced.loaded.guard_texts(),
        "text": format_entry(handler.name, dataclasses.replace(entry, reason=reason)),
    }


def use_in_this_process(handler: MissHandler, traced: TracedCall, device: torch.device) -> None:
    """Lets a plan from `tff.precompile` serve calls on `device`, with no bundle in between."""
    assert traced.target is not None
    description, loaded = describe(handler, traced, traced.target), traced.loaded
    handle = _native.plan.precompiled(description, to_device(device), loaded.record)
    handler.cache.add_precompiled({loaded.id: PrecompiledPlan(handle, description["text"])})
