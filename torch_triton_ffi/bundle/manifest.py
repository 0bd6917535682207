"""Builds a bundle's manifest. docs/reference/bundle-format.md describes it."""

import importlib.metadata
from typing import Any

import torch

from .. import _compat
from ..autograd import layout as layouts
from ..kernel import dlpack, frozen
from ..kernel.parameters import Record
from ..launchers.define import Launcher
from ..library.function_op import FunctionOp
from ..library.gradients.hidden_forward import GradRequest
from ..library.op import Op
from ..plan.steps import Call
from ..runtime.miss_handler import MissHandler
from ..runtime.plan_cache import TracedCall
from ..trace.pattern import Token, first_difference, leaves_of_inputs
from . import bindings, targets
from .describing import describe
from .functions import BACKWARD_PLANS, FORWARD_PLANS, ROLES, check_has_plans, handlers_of, name_of
from .kernels import Kernels
from .signatures import stored_signature
from .sources import sources_of
from .stored_plan import StoredPlan, returns_new_tensors


def _plans_of(handler: MissHandler) -> list[tuple[TracedCall, str]]:
    """Each with its target. That of a real call is left out if a precompiled one serves it."""
    plans = [(traced, traced.target or "") for traced in handler.cache.traced_ahead]
    for traced in list(handler.cache.traced):
        made, inputs = traced.loaded, traced.inputs
        if made.entry.plan is None or inputs.device is None:
            continue
        target = targets.target_of(inputs.device)
        if not any(
            known.target == target
            and not first_difference(inputs, traced.modes, known.inputs, known.modes).parts
            and known.loaded.evaluate(inputs.registers)
            and made.admitted <= known.loaded.admitted
            for known in handler.cache.traced_ahead
        ):
            plans.append((traced, target))
    return plans


def _ops_called_by(traced: TracedCall) -> set[str]:
    steps = traced.plan.steps
    return {_compat.schema_of(step.op).name for step in steps if isinstance(step, Call)}


def _with_callees(functions: list[Op | Launcher]) -> tuple[list[Op | Launcher], set[str]]:
    """Each function once, and then our ops that their plans call. With all the names called."""
    found, called = list(dict.fromkeys(functions)), set()
    for function in found:  # it grows
        check_has_plans(function)
        for traced, _ in (pair for handler in function._handlers for pair in _plans_of(handler)):
            called |= (names := _ops_called_by(traced))
            ops = map(_compat.find_custom_op, sorted(names))
            found += [
                o for o in ops if isinstance(o, Op) and o._handler.has_source and o not in found
            ]
    return found, called


def _inlined_in_backward(functions: list[Op | Launcher]) -> list[Op | Launcher]:
    """torch.compile traces a backward that has its source, and then calls these ops themselves."""
    backwards = (handlers_of(f).get(BACKWARD_PLANS) for f in functions if isinstance(f, Op))
    plans = (pair[0].plan for handler in filter(None, backwards) for pair in _plans_of(handler))
    names = {name for plan in plans for name in plan.provenance.inlined_ops}
    ops = map(_compat.find_custom_op, sorted(names))
    return [op for op in ops if isinstance(op, Op) and has_plans(op)]


def has_plans(function: Op | Launcher) -> bool:
    return not isinstance(function, FunctionOp) and any(map(_plans_of, function._handlers))


class _Entry:
    """One of the manifest's functions."""

    def __init__(self, function: Op | Launcher, kernels: Kernels, is_called: bool) -> None:
        self._function, self._kernels = function, kernels
        self._contexts: dict[str, int] = {}
        self._shapes: list[Any] = []
        self.record: Record = {"name": name_of(function)}
        self.record |= {role: [] for role in ROLES}
        inlined: set[str] = set()
        for role, handler in handlers_of(function).items():
            for traced, target in _plans_of(handler):
                # A plan that nobody asked for must not make the op need the torch host.
                if traced.is_inner and not is_called and _ops_called_by(traced):
                    continue
                inlined |= traced.plan.provenance.inlined_ops
                with frozen.on_behalf_of(handler.name):
                    stored = self._stored(role, handler, traced, target)
                self.record[role] += [stored] * (stored not in self.record[role])
        self.record["sources"] = sources_of(function, sorted(inlined))
        self.record |= {"inlined": sorted(inlined), "contexts": list(self._contexts)}
        if isinstance(function, Op):
            self.record |= _op_fields(function)
        else:
            self.record |= {"shapes": self._shapes} | stored_signature(function)

    def _context(self, layout: layouts.ContextLayout) -> int:
        return self._contexts.setdefault(layout.text, len(self._contexts))

    def _refusal(self, what: str) -> ValueError:
        return ValueError(
            f"{self.record['name']}: expected tensors, numbers, strings, dtypes and plain "
            f"containers, which any process has, but it {what}. Call it from a function that has "
            "none."
        )

    def _stored(self, role: str, handler: MissHandler, traced: TracedCall, target: str) -> Record:
        plan, inputs = traced.plan, traced.inputs
        last = len(leaves_of_inputs(inputs)) - 1

        def spell(position: int, value: Any) -> list[str] | None:
            if role == FORWARD_PLANS and position == 0:
                head = value.partition("|")[0]
                return (
                    [bindings.needs_argument(head)]
                    if not GradRequest.parse(value).has_tangents
                    else None
                )
            if role == BACKWARD_PLANS and position == last:
                gradient = getattr(self._function, "_gradient", None)
                layout = (
                    gradient.backward.find(value) if gradient else layouts.from_number(int(value))
                )
                is_new = returns_new_tensors(plan, len(inputs.tensors))
                return [bindings.context_argument(self._context(layout), is_new)]
            if isinstance(value, Token) and type(value.value) is not int:
                if (name := bindings.object_name(value.value)) is None:
                    raise self._refusal(f"takes {value.value!r}")
                return [name]
            return None

        bound = {}
        if role == FORWARD_PLANS or inputs.contract.is_class:
            layout = layouts.from_number(plan.results[-2][0].value)
            bound[len(plan.results) - 2] = bindings.context_number(self._context(layout))
        if isinstance(self._function, Launcher) and role != BACKWARD_PLANS:
            bound[0] = bindings.shape_number(self._shape(self._function, plan.results[0][0].value))
        stored = StoredPlan(traced, target, self._kernels, bound)
        description = describe(handler, traced, target, spell)
        if role == FORWARD_PLANS:
            description["arguments"][0]["name"] = "requires_grad of each tensor"
        return description | stored.fields

    def _shape(self, launcher: Launcher, number: int) -> int:
        try:
            shape = bindings.stored_shape(launcher._handler.shapes.by_number[number])
        except LookupError as error:
            raise self._refusal(f"returns {error.args[0]!r}") from None
        self._shapes += [shape] * (shape not in self._shapes)
        return self._shapes.index(shape)


def _parameter(formal: Any) -> Record:
    """For a caller that has no parser of schemas."""
    record = {"name": formal.name, "is_float": "float" in str(formal.type)}
    default = formal.default_value
    if _compat.is_dtype(formal) and type(default) is int:
        return record | {"default_dtype": dlpack.to_dtype(_compat.dtype_numbered(default))}
    is_plain = not isinstance(default, torch.device | complex)
    return record | ({"default": default} if formal.has_default_value() and is_plain else {})


def _op_fields(op: Op) -> Record:
    rules = _compat.autocast_rules_of(op)
    return {
        "schema": op._schema_text,
        "parameters": list(map(_parameter, op._contract.schema.arguments)),
        "tags": sorted({tag.name for tag in op._overload.tags}),
        "autocast": {kind: dlpack.dtype_name(dtype) for kind, dtype in rules.items()},
        "has_gradient": op._gradient is not None,
    }


def manifest_of(functions: list[Op | Launcher]) -> tuple[Record, bytes]:
    """With the code that follows it. Our ops that the plans call come too."""
    from .. import __version__

    direct = _with_callees(functions)[0]
    functions, called = _with_callees([*direct, *_inlined_in_backward(direct)])
    kernels, records = Kernels(), list[Record]()
    for function in functions:
        name = name_of(function)
        if any(record["name"] == name for record in records):
            raise ValueError(f"tff.save: expected one function named {name}. Rename the other.")
        is_direct = function in direct
        record = _Entry(function, kernels, name in called or not is_direct).record
        records.append(record if is_direct else record | {"is_for_compiled_backward": True})
        if not any(records[-1][role] for role in ROLES):
            raise ValueError(_why_no_plan(function))
    stored_kernels, code = kernels.stored()
    versions = {name: importlib.metadata.version(name) for name in ("torch", "triton")}
    return {
        "made_by": {"torch_triton_ffi": __version__} | versions,
        "targets": sorted(
            {p["target"] for record in records for role in ROLES for p in record[role]}
        ),
        "functions": records,
        "kernels": stored_kernels,
    }, code


def _why_no_plan(function: Op | Launcher) -> str:
    reasons = [loaded.entry.reason for h in function._handlers for loaded in h.cache.entries()]
    why = (
        f"runs as Python: {reasons[0]}\nChange that"
        if reasons
        else "has none. Call tff.precompile first"
    )
    return f"{name_of(function)}: expected a plan to save, but it {why}."
