"""The recipe for layers, which chooses on each call between a plan and the layer's own modules."""

import dataclasses
import functools
import inspect
import sys
from typing import Any

import torch

from ... import _compat, _frozen, _native, _switches
from ..._errors import Reason
from ...launchers.define import Launcher
from ...nn.eligibility import is_linear_intact
from ...nn.recomputation import as_in_forward, is_in_planned_layer
from ..attention import is_sdpa_replaced
from ..recipe import Recipe
from . import stateful_arguments
from .budget import CALLS_TO_WAIT, OverBudget, budget
from .description import NotPlannable, Survey, is_outside_forward, own_attributes
from .plans import CallKind, ChangedItself, LayerPlans, plans_for
from .snapshot import Snapshot, modules_in

# The names of two attributes of a patched layer: its `graphs` option, and its _LayerState.
GRAPHS = "_tff_graphs"
STATE = "_tff_state"

_MOST_RECENT_PLANS = 8
_PLAIN_TYPES = frozenset((torch.nn.Parameter, torch.Tensor, type(None)))
_IMPLEMENTATIONS = ("_attn_implementation_internal", "_experts_implementation_internal")
# Other implementations call other libraries, or torch.compile.
_PLANNABLE_IMPLEMENTATIONS = frozenset((None, "auto", "sdpa", "eager", "grouped_mm", "batched_mm"))


class _LayerState:
    """What is known of one layer, until its snapshot shows that it has changed."""

    def __init__(self, layer: Any, original: Any, earlier: "_LayerState | None") -> None:
        self.forward = original.forward
        self.calls_to_wait = 0
        self.snapshot = Snapshot(layer, is_outside_forward)
        self.plans: LayerPlans | None = None
        # Keeping earlier plans alive makes it cheap to change back, as `train()` and `eval()` do.
        self.recent_plans: list[LayerPlans] = earlier.recent_plans if earlier else []
        try:
            self.survey = Survey(layer, original)
        except NotPlannable:
            return
        self.plans = plans_for(self.survey.description)
        self.blueprint = self.plans.blueprint
        others = [plans for plans in self.recent_plans if plans is not self.plans]
        self.recent_plans = [self.plans, *others][:_MOST_RECENT_PLANS]

    def __reduce__(self) -> Any:
        """A copy or a pickle of the layer gets None, and makes a state of its own."""
        return type(None), ()


def _is_torch_intact() -> bool:
    """Whether nobody has replaced a function of torch that our kernels stand in for.

    A plan has no guard on those functions, so a layer asks before each call of its plan.
    """
    return (
        inspect.isbuiltin(torch.nn.functional.linear)
        and inspect.isbuiltin(torch.cat)
        and is_linear_intact()
        and not is_sdpa_replaced()
    )


def _may_plan_now() -> bool:
    """Whether the modes of this thread and this process let any layer run as a plan."""
    return not (
        _switches.is_disabled
        or is_in_planned_layer()
        # The first op that a layer calls loads the native libraries, or warns that it cannot.
        or not (_native.is_loaded() and _compat.has_triton())
        or _compat.has_global_hooks()
        or _compat.has_dispatch_modes()
        or _compat.has_function_modes()
        or _compat.is_transforming()
        or _compat.is_forward_mode_on()
        or torch.jit.is_tracing()
        or torch.is_anomaly_enabled()
        or not _is_torch_intact()
        # `tff.frozen` forbids tracing a backward, and by then it is too late to go op by op.
        or (_frozen.is_on() and torch.is_grad_enabled())
    )


def _is_collecting(outputs: set[str]) -> bool:
    """Whether the model's current call has asked for one of `outputs`."""
    collected = vars(sys.modules["transformers.utils.output_capturing"])["_active_collector"].get()
    return collected is not None and not outputs.isdisjoint(collected)


def _current_state(layer: Any, original: Any) -> _LayerState | None:
    """The layer's state, brought up to date. It is None while the layer waits for the budget."""
    state: _LayerState | None = vars(layer).get(STATE)
    if state is not None and state.calls_to_wait > 0:
        state.calls_to_wait -= 1
        budget.note_waiting_call()
        return None
    if (
        state is None
        or state.forward is not original.forward
        or not state.snapshot.is_current(layer)
    ):
        state = vars(layer)[STATE] = _LayerState(layer, original, state)
    return state


@dataclasses.dataclass(slots=True)
class _Route:
    """The plans that serve one call of a layer. A checkpoint keeps this for its recomputation."""

    state: _LayerState
    launcher: Launcher
    # Whether the call has needed a trace, and has gone op by op because the budget had none.
    was_refused: bool = False


def _route(layer: Any, original: type, objects: list[Any]) -> _Route | None:
    """The route of a call, or None if the layer must call its modules one by one."""
    state = _current_state(layer, original) if _may_plan_now() else None
    if state is None or state.plans is None:
        return None
    survey = state.survey
    phase = stateful_arguments.phase_of(objects, survey.layer_index)
    if phase is None or (survey.collected_outputs and _is_collecting(survey.collected_outputs)):
        return None
    configs = survey.configs.values()
    chosen = tuple([vars(config).get(name) for config in configs for name in _IMPLEMENTATIONS])
    if not _PLANNABLE_IMPLEMENTATIONS.issuperset(chosen):
        return None
    kind = CallKind(phase, torch.is_grad_enabled(), getattr(layer, GRAPHS), chosen)
    launcher = state.plans.launcher_for(kind)
    # A launcher that falls back builds a twin on every call, which is slower than using no plan.
    handler = launcher._handler
    if handler.fallback_reasons or (_frozen.is_on() and not handler.cache.has_plans()):
        return None
    return _Route(state, launcher)


def _give_up(launcher: Launcher, why: Exception) -> None:
    """Sends this kind of call to the layer's modules from now on. `tff.stats()` shows why."""
    launcher._handler.fallback_reasons[Reason(str(why))] = None


def _adopt_changes(layer: Any, twin: Any) -> None:
    """Repeats on the layer's real modules the assignments that its forward has made on a twin."""
    for module, changed in zip(modules_in(layer), modules_in(twin), strict=False):
        vars(module).update(own_attributes(changed))
        for table in _compat.MODULE_TENSORS:
            vars(module)[table].update(vars(changed)[table])


def _forward(layer: Any, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs one call of a patched layer, as a plan if it can and otherwise op by op."""
    objects = stateful_arguments.objects_among(args, kwargs)
    route = as_in_forward((layer, "route"), _route(layer, original, objects))
    if route is None or route.was_refused:
        return original.forward(layer, *args, **kwargs)
    state, launcher = route.state, route.launcher
    tensors, index = state.snapshot.tensors(layer), state.survey.layer_index
    if not _PLAIN_TYPES.issuperset(map(type, tensors)):
        return original.forward(layer, *args, **kwargs)

    arguments = stateful_arguments.with_contents(args, kwargs, index)
    try:
        result, contents = launcher(state.blueprint, tensors, index, *arguments)
    except ChangedItself as changed:
        _give_up(launcher, changed)
        _adopt_changes(layer, changed.twin)
        result, contents = changed.results
    except (NotPlannable, OverBudget, _frozen.FrozenError) as why:
        if isinstance(why, NotPlannable):
            _give_up(launcher, why)
        elif isinstance(why, OverBudget):
            route.was_refused, state.calls_to_wait = True, CALLS_TO_WAIT
        # The real cache has not been touched, so the call can start again.
        return original.forward(layer, *args, **kwargs)
    budget.note_planned_call()
    stateful_arguments.store(objects, contents, index)
    return result


@dataclasses.dataclass(frozen=True)
class _PlannedLayer(Recipe):
    def ops(self, module: Any) -> str:
        try:
            Survey(module, type(module).__base__)
        except NotPlannable as why:
            return f"op by op while {why}"
        return "one plan"

    def members(self, original: Any) -> dict[str, Any]:
        @functools.wraps(original.forward)
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original.forward(self, *args, **kwargs)
            return _forward(self, original, args, kwargs)

        return {"forward": forward, GRAPHS: None}


def recognize(cls: type) -> Recipe | None:
    """Transformers marks the repeated blocks of every model with one base class."""
    library = sys.modules.get("transformers.modeling_layers")
    is_layer = library is not None and issubclass(cls, library.GradientCheckpointingLayer)
    return _PlannedLayer() if is_layer else None
