"""The backward of a launcher, which is that of its autograd.Function or is derived from a tape."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection
from typing import Any

from .. import _compat
from .._errors import Reason
from .._native.miss import MissKind
from ..autograd.backward_arguments import SCHEMA, Grads, LayoutArgument
from ..autograd.cpu_nodes import differentiable_on_cpu
from ..autograd.formula import Formula, formula_of_class
from ..autograd.function_classes import backward_of, run_backward
from ..autograd.layout import ContextLayout
from ..autograd.native import CONTEXT_CHANGED
from ..autograd.policy import LAUNCHER_POLICY, TAPE_POLICY, Policy
from ..runtime.miss_handler import MissHandler, take_miss
from ..runtime.options import RunOptions
from ..runtime.routes import MissedCall
from ..tapes.replay import differentiate
from ..tapes.tape import Tape, Tapes
from ..trace.inputs import Contract
from ..user_code.reach import standing_for


class BackwardMissHandler(MissHandler):
    """Serves the backward calls that a launcher's C++ node has no plan for."""

    policy: Policy

    def __init__(
        self, name: str, backward: Callable[..., Any], options: RunOptions, has_source: bool
    ) -> None:
        contract = dataclasses.replace(
            Contract.of_launcher(
                f"the backward of {name}", _compat.parse_schema(f"backward{SCHEMA}")
            ),
            is_tape=self.policy is TAPE_POLICY,
        )
        super().__init__(backward, contract, options, has_source)
        self.has_native_forward: Callable[[], bool] = lambda: True

    def _serve_node(self, *args: Any) -> Any:
        call = MissedCall(take_miss(), self.contract, args, {})
        # The node tries no plan while autograd builds a graph of the backward, or a mode is on.
        return self._run_python(call) if call.miss.kind is MissKind.NOT_TRIED else self.serve(call)

    def _why_python_is_expected(self, call: MissedCall) -> str | None:
        if not self.has_native_forward():
            return "its forward runs as Python"
        if call.miss.kind is MissKind.UNSUPPORTED and not self._is_hook_set():
            return call.miss.text
        return super()._why_python_is_expected(call)

    def _run_python(self, call: MissedCall, is_warm: bool = False) -> Any:
        self.counters.count("python_calls")
        return differentiable_on_cpu(self.fn)(*call.args)


class ClassBackward(BackwardMissHandler):
    """The backward of a launcher that was made from an autograd.Function."""

    policy = LAUNCHER_POLICY

    def __init__(self, name: str, cls: Any, options: RunOptions, has_source: bool) -> None:
        def backward(grads: Grads, saved: Any, numbers: Any, layout_text: str) -> list[Any]:
            layout = LayoutArgument.decode(name, layout_text).layout
            results, has_changed = run_backward(backward_of(cls), layout, grads, saved, numbers)
            return [*results, *CONTEXT_CHANGED] if has_changed else results

        found = formula_of_class(cls) or Formula(cls.backward)
        self.formula = dataclasses.replace(found, policy=self.policy, serve_backward=self._on_miss)
        super().__init__(name, standing_for(backward, found.backward), options, has_source)

    def _on_miss(self, layout: ContextLayout, grads: Grads, saved: Any, numbers: Any) -> Any:
        return self._serve_node(grads, saved, numbers, LayoutArgument(layout).encode())


class TapeBackward(BackwardMissHandler):
    """The backward of a launcher that was made from a plain function."""

    policy = TAPE_POLICY

    def __init__(
        self, name: str, fn: Callable[..., Any], options: RunOptions, has_source: bool
    ) -> None:
        self.tapes = tapes = Tapes(functools.partial(_serve_tape, weakref.ref(self)))

        def backward(grads: Grads, saved: Any, numbers: Any, number: str) -> list[Any]:
            return differentiate(tapes.by_number[int(number)], grads, saved, numbers)

        super().__init__(name, standing_for(backward, fn), options, has_source)
        # Why the backward has no plan. Running a tape as Python is slower than eager mode, so from
        # then on the forward leaves the graph to autograd.
        self.obstacle: Reason | None = None
        self.forget_forward_plans: Callable[[], None] = lambda: None

    def _run_python(self, call: MissedCall, is_warm: bool = False) -> Any:
        if is_warm and self.obstacle is None and self.fallback_reasons:
            self.obstacle = next(reversed(self.fallback_reasons))
            self.forget_forward_plans()
        return super()._run_python(call, is_warm)

    def _fixed_sizes_of(self, call: MissedCall) -> Collection[str]:
        return self.tapes.by_number[int(call.args[-1])].fixed_sizes

    def reset(self) -> None:
        super().reset()
        self.obstacle = None


def _serve_tape(
    launchers_backward: "weakref.ref[TapeBackward]",
    tape: Tape,
    number: int,
    grads: Grads,
    saved: Any,
    numbers: Any,
) -> Any:
    """A node may outlive its launcher."""
    if (backward := launchers_backward()) is not None:
        return backward._serve_node(grads, saved, numbers, str(number))
    return differentiable_on_cpu(differentiate)(tape, grads, saved, numbers)
