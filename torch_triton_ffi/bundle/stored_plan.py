"""Converts a plan to the record that a bundle stores, which refers to no live object."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat
from .._errors import TffValueError
from ..inspection.plan_text import plan_text
from ..kernel.arguments import leaves
from ..kernel.parameters import Record
from ..launchers.forward import LauncherMissHandler
from ..library.op import Op
from ..plan.assemble import Assembler
from ..plan.differentiable import may_be_differentiable
from ..plan.expr import Expr, const
from ..plan.printing import format_expr
from ..plan.steps import Foreign, Launch, Load, Plan, Range, Slot, View
from ..runtime.miss_handler import MissHandler
from ..runtime.plan_cache import TracedCall
from ..trace.pattern import pattern_of
from .kernels import Kernels

# Gets an argument's position and value. It may return the names under which a bundle knows that
# argument, and these then replace the value in the pattern.
Spell = Callable[[int, Any], list[str] | None]


def describe(handler: MissHandler, traced: TracedCall, spell: Spell) -> Record:
    """Returns the pattern of the calls that a plan serves, and its guards and steps as text.

    csrc/runtime/plan/precompiled.h matches calls against this description.
    """
    entry, provenance = traced.loaded.entry, traced.plan.provenance
    inlined = map(_compat.find_custom_op, sorted(provenance.inlined_ops))
    functions = [handler.fn, *(op._host_function for op in inlined if isinstance(op, Op))]
    # A reason's file is a path on this machine, which has no place in a bundle.
    reason = entry.reason and dataclasses.replace(entry.reason, file=None)
    # Nor has Python's state, which a bundle does not check, and which may hold a secret.
    stored = dataclasses.replace(entry, reason=reason, reads=())
    pattern = pattern_of(traced.inputs, traced.modes, provenance.modes_read, functions, spell)
    is_plain_function = isinstance(handler, LauncherMissHandler) and not handler.contract.is_class
    if is_plain_function and may_be_differentiable(traced.plan, len(traced.inputs.tensors)):
        # The plan makes no autograd node. TorchFramework::NamedModes gives a call's side of this.
        pattern["modes"]["the need for a gradient"] = "absent"
    return {
        "target": traced.target,
        **pattern,
        "guards": traced.loaded.guard_texts(),
        "text": plan_text(handler.name, handler, stored, traced.inputs),
    }


class StoredPlan(Assembler):
    """Assembles a plan's record with names for ops and devices, and indices for kernels.

    Some results hold a number that has a meaning in one process only, such as that of a `ctx`
    layout. `bound` maps each such result's position to a name, for which the loading process
    supplies its own number. See bindings.py.
    """

    def __init__(self, traced: TracedCall, kernels: Kernels, bound: dict[int, str]) -> None:
        assert traced.target is not None
        self._name, self._call_device = traced.inputs.contract.name, traced.inputs.device
        self._target, self._kernels, self._state = traced.target, kernels, traced.loaded.state
        entry, plan = traced.loaded.entry, traced.plan
        results = list(plan.results)
        for position in bound:  # Each such result is a list, and the number is its first item.
            results[position] = [Expr("bound", int, (const(position),)), *results[position][1:]]
        plan = dataclasses.replace(plan, results=tuple(results))
        super().__init__(dataclasses.replace(entry, plan=plan))

        instructions, self.fields["bound"] = self.fields["instructions"], []
        for position, name in bound.items():
            index = self._program.register(results[position][0]) - entry.input_count
            instructions[index] = {"op": "const", "operands": [0]}
            self.fields["bound"].append({"instruction": index, "name": name})
        if entry.tuning_key or plan.provenance.configs:
            self.fields["tuning"] = {
                "key": self._tuning_key,
                "names": list(map(format_expr, entry.tuning_key)),
                "is_float": [expr.type is float for expr in entry.tuning_key],
                "tuned_for": sorted(traced.loaded.admitted),
                "serves_nearby": not plan.provenance.is_tuned_narrowly,
                "configs": list(dict.fromkeys(plan.provenance.configs)),
            }

    def _unsavable(self, what: str) -> ValueError:
        return TffValueError(
            f"{self._name}: expected a plan that a bundle can hold, but it {what}. Leave this "
            "function out of tff.save's 'fns'."
        )

    def _device(self, device: torch.device) -> str:
        if device.type == "cuda" and device.index is not None and device != self._call_device:
            raise self._unsavable("uses two GPUs")
        return device.type

    def _variable(self, variable: Expr) -> Expr:
        """A bundle keeps the values that Python's state has when it is saved."""
        return const(self._state.latest_value_of(variable))

    def _device_text(self, device: torch.device) -> str:
        return self._device(device)

    def _constant_number(self, value: Any) -> int:
        return 0  # The value is compiled into the step's kernel.

    def _op_fields(self, name: str, overload: str, recipes: list[Any]) -> Record:
        return {"op": name, "overload": overload, "recipes": recipes}

    def _kernel_fields(self, step: Launch) -> Record:
        return {"kernel": self._kernels.add(step, self._target)}

    def _foreign(self, step: Foreign) -> Record:
        raise self._unsavable(f"calls {step.name}, which is not a Triton kernel")

    def _load(self, step: Load) -> Record:
        raise self._unsavable("uses a tensor that is not one of its arguments")

    def _range(self, step: Range) -> list[Record]:
        return []  # A range changes no result, and the format has no step for one.


def returns_new_tensors(plan: Plan, argument_count: int) -> bool:
    """Whether each result has memory of its own, shared with no argument or other result."""
    bases = {step.slot: step.base for step in plan.steps if isinstance(step, View)}
    roots = []
    for slot in leaves(plan.results):
        while slot in bases:
            slot = bases[slot]
        roots += [slot.index] if isinstance(slot, Slot) else []
    return len(set(roots)) == len(roots) and all(root >= argument_count for root in roots)
