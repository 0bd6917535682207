"""The launchers that layers with one description share, and the function that they trace."""

import functools
import importlib
import operator
import weakref
from typing import Any, NamedTuple

from ...launchers.define import Launcher, launcher
from ...nn.recomputation import planned_layer
from ...trace.current import is_tracing
from .budget import budget
from .description import Description, is_outside_forward
from .foreign_code import run_without_foreign_code
from .own_kernels import use_small_linears
from .residuals import with_fused_residuals
from .snapshot import Snapshot
from .stateful_arguments import Twins


class CallKind(NamedTuple):
    """A kind of call. Each has its own launcher, so that one can be given up without the others."""

    # The state of the cache, such as "prefill" or "decoding".
    phase: str
    is_grad_enabled: bool
    graphs: bool | None
    # The implementations of attention and of experts that the layer's configs choose.
    implementations: tuple[str | None, ...]


class ChangedItself(Exception):
    """The forward has assigned to its modules, which a warm call would not do."""

    def __init__(self, twin: Any, results: tuple[Any, Any]) -> None:
        super().__init__("its forward assigns to one of its modules")
        self.twin, self.results = twin, results


class Blueprint:
    """Holds a description, and the forward to run on its twins.

    A launcher compares this object by identity, whereas it would read a description item by item on
    every call. A bundle cannot hold a plan with such an argument, so `tff.save` leaves these out.
    """

    def __init__(self, description: Description) -> None:
        self.description = description
        self.forward = with_fused_residuals(description.forward)


def _run_twin(
    blueprint: Blueprint,
    tensors: list[Any],
    layer_index: int | None,
    args: list[Any],
    kwargs: dict[str, Any],
) -> tuple[Any, list[Any]]:
    """Returns the layer's result, and the new contents of its cache and other such arguments."""
    if not is_tracing():
        budget.spend_trace()
    twin = blueprint.description.build(iter(tensors), layer_index)
    use_small_linears(twin, args, kwargs)
    snapshot, twins = Snapshot(twin, is_outside_forward), Twins(args, kwargs, layer_index)
    forward = functools.partial(blueprint.forward, twin, *twins.args, **twins.kwargs)
    with planned_layer():
        # The tracer runs this function for real first, so a trace meets no foreign code.
        result = forward() if is_tracing() else run_without_foreign_code(forward, (args, kwargs))
    results = result, twins.contents()
    if not snapshot.is_current(twin) or not all(map(operator.is_, tensors, snapshot.tensors(twin))):
        raise ChangedItself(twin, results)
    return results


class LayerPlans:
    """The launchers of every layer that has one description. It lives as long as those layers."""

    def __init__(self, description: Description) -> None:
        self.blueprint = Blueprint(description)
        self._launchers: dict[CallKind, Launcher] = {}
        # A layer's views make sympy import this, which takes several times as long in a trace.
        importlib.import_module("sympy.physics.units")

    def launcher_for(self, kind: CallKind) -> Launcher:
        if kind not in self._launchers:
            function: Any = functools.partial(_run_twin)
            grad_mode = " with gradients" if kind.is_grad_enabled else ""
            function.__name__ = (
                f"{self.blueprint.description.cls.__name__}, {kind.phase}{grad_mode}"
            )
            made = launcher(function, graphs=kind.graphs)
            # The layer's modules still run natively if it has no plan, so that needs no warning.
            for handler in made._handlers:
                handler.warns = False
            made._handler.expect_to_vary("layer_index")
            self._launchers.setdefault(kind, made)
        return self._launchers[kind]


_plans: "weakref.WeakValueDictionary[Description, LayerPlans]" = weakref.WeakValueDictionary()


def plans_for(description: Description) -> LayerPlans:
    return _plans.get(description) or _plans.setdefault(description, LayerPlans(description))
