"""The backward of a launcher that was made from an autograd.Function."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from .. import _compat
from .._native.miss import MissKind
from ..autograd import layout as layouts
from ..autograd.cpu_nodes import differentiable_on_cpu
from ..autograd.formula import Formula, formula_of_class
from ..autograd.graph import node_name
from ..autograd.hidden_backward import SCHEMA
from ..autograd.run_formula import Grads, call_formula
from ..runtime.miss_handler import MissHandler, take_miss
from ..runtime.routes import MissedCall
from ..trace.inputs import Contract
from ..user_code.reach import names_in, standing_for
from .containers import identities


class BackwardMissHandler(MissHandler):
    """Serves the backward calls that csrc/torch/autograd/backward_node.h has no plan for."""

    def __init__(self, name: str, cls: Any, strict: bool, has_source: bool) -> None:
        def backward(grads: Grads, saved: Any, numbers: Any, number: str) -> list[Any]:
            layout = layouts.from_number(int(number))
            context = layout.context(saved, numbers)
            before = {name: identities(value) for name, value in vars(context).items()}
            results = call_formula(layout, context, grads)
            after = {name: identities(value) for name, value in vars(context).items()}
            # A new attribute matters only to a backward that asks whether it is there.
            kept = after if self._probes_context else {k: after.get(k) for k in before}
            return results + [None] * (kept != before)  # see BackwardNode::apply

        found = formula_of_class(cls) or Formula(cls.backward)
        self._backward = found.backward
        self.formula = dataclasses.replace(found, run_backward=self._on_miss)
        schema = _compat.parse_schema(f"backward{SCHEMA}")
        contract = Contract.of_launcher(f"the backward of {name}", schema)
        super().__init__(standing_for(backward, found.backward), contract, strict, has_source)
        self.has_native_forward: Callable[[], bool] = lambda: True

    @functools.cached_property
    def _probes_context(self) -> bool:
        return bool(names_in(self._backward) & {"hasattr", "getattr", "AttributeError"})

    @functools.cached_property
    def may_change_lists(self) -> bool:
        return bool(names_in(self._backward) & {"append", "extend", "insert", "pop", "clear"})

    def _on_miss(self, grads: Grads, saved: Any, numbers: Any, number: int) -> Any:
        args = (grads, saved, numbers, str(number))
        return self.serve(MissedCall(take_miss(), self.contract, args, {}))

    def _why_python_is_expected(self, call: MissedCall) -> str | None:
        if call.miss.kind is MissKind.NOT_TRIED:
            return "autograd is building a graph of it, or a mode is on"
        if not self.has_native_forward():
            return "its forward runs as Python"
        if call.miss.kind is MissKind.UNSUPPORTED and not self._is_hook_set():
            return call.miss.text
        return super()._why_python_is_expected(call)

    def _run_python(self, call: MissedCall, is_warm: bool = False) -> Any:
        self.counters.count("python_calls")
        return differentiable_on_cpu(self.fn)(*call.args)

    def gradient_fields(self, name: str) -> dict[str, Any]:
        """The Gradient of csrc/torch/autograd/function_graph.h."""
        return {
            "node_name": node_name(name),
            "backward_plans": self.cache.runner_function,
            "changed_context_error": (
                f"{name}: expected one backward through this call, because the backward changes "
                "its ctx, which a launcher does not keep. Run the forward again, or call the "
                "class's own apply."
            ),
        }
