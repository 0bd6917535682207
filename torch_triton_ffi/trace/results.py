"""Converts what a traced function has returned to the results of its plan."""

import collections
from typing import Any

import numpy
import torch

from .._errors import Untraceable
from ..kernel.arguments import leaves, map_leaves, tensors_in
from ..kernel.unknown_result import UnknownResult, refuse_unknown
from ..plan.expr import as_float, const
from ..plan.steps import Slot
from .builder import PlanBuilder
from .gradients import GradientRecorder
from .recording import Recording, SeenTensor
from .symbols import is_plan_number


def results_of(
    builder: PlanBuilder, returned: Any, real: Recording, gradients: GradientRecorder | None
) -> tuple[Any, ...]:
    contract = builder.inputs.contract
    if contract.results_may_alias:
        refuse_unknown(returned)
    returned = map_leaves(builder.stand_in, returned)
    if contract.names is None:
        return _results_by_schema(builder, returned)
    tape = gradients.finish(returned[0]) if gradients else None
    remade_views = tape.remade_views if tape else set()
    results = _launcher_results(builder, returned, real, remade_views, gradients is not None)
    if tape is None:
        return results
    tensors = [None if tensor is None else builder.slot_of(tensor) for tensor in tape.tensors]
    return *results, tensors, list(map(const, tape.header)), tape.numbers


def _launcher_results(
    builder: PlanBuilder,
    lists: tuple[list[Any], ...],
    real: Recording,
    remade_views: set[int],
    has_gradients: bool,
) -> tuple[Any, ...]:
    """Converts a launcher's results and the values on its `ctx`, which may alias anything."""
    if any(isinstance(result, numpy.generic) for result in real.results[: len(lists[0])]):
        raise Untraceable("it returns a NumPy scalar; return float() or int() of it")
    tensors = {id(t): t for t in tensors_in(lists[0])}
    seen = {
        id(fake): tensor
        for fake, tensor in zip(leaves(lists), real.results, strict=False)
        if isinstance(tensor, SeenTensor)
    }
    roots = collections.Counter(builder.root_of(tensor).slot for tensor in tensors.values())
    slots: dict[int, Slot] = {}

    def slot_for(fake: torch.Tensor) -> Slot:
        if id(fake) in remade_views:
            return builder.view_slot(fake)
        root, tensor = builder.root_of(fake), seen.get(id(fake))
        requires_grad = bool(tensor and tensor.requires_grad)
        if requires_grad and root.is_new and not has_gradients:
            raise Untraceable("it makes a tensor that requires grad; make it outside the function")
        # A backward cannot tell that a saved tensor is a view, unless that tensor requires grad.
        is_shared = not root.is_new or roots[root.slot] > 1
        shows_base = tensor and is_shared and (id(fake) in tensors or requires_grad)
        return builder.result_slot(fake, tensor.base if tensor and shows_base else None)

    def lower(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in slots:
                slots[id(value)] = slot_for(value)
            return slots[id(value)]
        if value is not None and not is_plan_number(value):
            raise Untraceable(
                f"it returns a {type(value).__name__}; "
                "return tensors, numbers, strings, dataclasses and containers of them"
            )
        return None if value is None else builder.symbols.lower(value)

    return tuple(list(map(lower, values)) for values in lists)


def _results_by_schema(builder: PlanBuilder, returned: Any) -> tuple[Any, ...]:
    contract = builder.inputs.contract
    types = [str(result.type) for result in contract.schema.returns]
    values = [returned] if len(types) == 1 else list(returned or ())
    roots = [builder.root_of(tensor) for tensor in tensors_in(values)]
    are_new = all(root.is_new for root in roots) and len({r.slot for r in roots}) == len(roots)
    if not (are_new or contract.results_may_alias):
        raise Untraceable("a result is a view of an argument or a global; return a clone of it")
    return tuple(_result(builder, *pair) for pair in zip(values, types, strict=True))


def _result(builder: PlanBuilder, value: Any, type_: str) -> Any:
    """Converts one result of an op, whose type in the schema is `type_`."""
    is_tensor = type_ in ("Tensor", "Optional[Tensor]")
    if is_tensor and value is None:
        return None
    if is_tensor and isinstance(value, torch.Tensor):
        root = builder.root_of(value).fake
        # A gradient that is written over a saved tensor does not require grad as that tensor does.
        is_alias = builder.inputs.contract.is_tape and root.requires_grad and value is not root
        return builder.view_slot(value) if is_alias else builder.slot_of(value)
    if type(value) is UnknownResult:
        if not (value.slot and is_tensor):
            value.refuse()
        return value.slot
    if type_.startswith("List[") and not type_.startswith("List[List["):
        return [_result(builder, item, type_[len("List[") : -1]) for item in value]
    if type_ in ("int", "float", "bool", "number"):
        number = builder.symbols.lower(value)
        if type_ == "float":
            return as_float(number)
        if type_ in ("number", number.type.__name__):
            return number
    raise Untraceable(
        f"it returns a {type(value).__name__} where its schema has {type_}; correct one of the two"
    )
