"""The forward and the backward of an autograd.Function, as host functions."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _compat, _native
from ..autograd import layout as layouts
from ..autograd.cpu_nodes import differentiable_on_cpu
from ..autograd.formula import Context, Formula, formula_of_class, overridden
from ..autograd.graph import node_name
from ..autograd.hidden_backward import SCHEMA
from ..autograd.run_formula import Grads, call_formula
from ..kernel import hooks
from ..runtime.miss_handler import HOOKS_REASON, Call, MissHandler
from ..trace.inputs import Contract
from ..user_code.reach import names_in, standing_for
from .containers import containers_in, identities, left_alone
from .results import Shapes


class _Context(Context):
    __slots__ = ()

    def mark_dirty(self, *tensors: torch.Tensor) -> None:
        self._dirty = tensors


def _tensors_only(values: Sequence[Any]) -> list[torch.Tensor | None]:
    """Torch does not look inside a Function's arguments and results."""
    return [value if isinstance(value, torch.Tensor) else None for value in values]


class Backward(MissHandler):
    def __init__(self, name: str, cls: Any, strict: bool) -> None:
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
        self.formula = dataclasses.replace(found, run_backward=self._serve)
        schema = _compat.parse_schema(f"backward{SCHEMA}")
        contract = Contract.of_launcher(f"the backward of {name}", schema)
        super().__init__(standing_for(backward, found.backward), contract, strict)
        self.has_native_forward: Callable[[], bool] = lambda: True

    @functools.cached_property
    def _probes_context(self) -> bool:
        return bool(names_in(self._backward) & {"hasattr", "getattr", "AttributeError"})

    @functools.cached_property
    def may_change_lists(self) -> bool:
        return bool(names_in(self._backward) & {"append", "extend", "insert", "pop", "clear"})

    def _serve(self, grads: Grads, saved: Any, numbers: Any, number: int) -> Any:
        note = _native.function("torch.take_handoff")(self._strict)
        args = (grads, saved, numbers, str(number))
        # A graph is being built, a mode is watching, or the plan for this call says Python.
        if isinstance(note, int) or len(note) == 0:
            return self._run_plainly(args)
        kind, *note = note
        if kind == "error":
            raise self._native_error(*note)
        if kind == "miss" and not self.can_learn:
            raise self.unserved(note[3] or "expected a plan for it, but there is none")
        if not self.has_native_forward() or _compat.triton_interprets():
            return self._run_plainly(args)
        call = self._read_call(args, {})
        if kind == "unsupported":
            if not hooks.are_launch_hooks_set():
                return self._run_plainly(args)
            return self._run_python(call, self._python_plan(HOOKS_REASON))
        if known := self._cache.find(note[2]):
            return self._run_python(call, known.plan)
        return self._run_and_trace(call, tuple(note[0]), list(note[1]), note[3])

    def _run(self, call: Call) -> Any:
        return self._run_plainly(call.args)

    def _run_plainly(self, args: tuple[Any, ...]) -> Any:
        self._count("python_calls")
        return differentiable_on_cpu(self._fn)(*args)

    def gradient_fields(self, name: str) -> dict[str, Any]:
        """The Gradient of csrc/torch/autograd/function_graph.h."""
        return {
            "node_name": node_name(name),
            "backward_plans": self.launcher(),
            "changed_context_error": (
                f"{name}: expected one backward through this call, because the backward changes "
                "its ctx, which a launcher does not keep. Run the forward again, or call the "
                "class's own apply."
            ),
        }


def forward_of(name: str, cls: Any, backward: Backward, shapes: Shapes) -> Callable[..., Any]:
    setup_context = overridden(cls, "setup_context")

    def forward(needs_gradient: bool, /, *args: Any) -> Any:
        inputs = _tensors_only(args)
        flags = [None if tensor is None else tensor.requires_grad for tensor in inputs]
        context = _Context(name, flags)
        with _compat.forward_mode(False), left_alone(args) as results:
            if setup_context:
                setup_context(context, args, output := cls.forward(*args))
            else:
                output = cls.forward(context, *args)
            results.append(output)
        # The caller may change these, or look at them, before or after the backward.
        context._shared = [
            given
            for given in containers_in(args)
            if type(given) is dict or backward.may_change_lists
        ]
        if not needs_gradient:
            context.saved_tensors = ()
            vars(context).clear()
        outputs = _tensors_only(output if isinstance(output, tuple) else [output])
        needs = layouts.tensor_flags(flags)
        with _compat.no_torch_function():
            packed = layouts.pack(
                backward.formula, context, inputs, needs, outputs, has_tangents=False, hidden=True
            )
        return shapes.flatten(output), packed.intermediates, packed.layout.header, packed.numbers

    vars(forward)["__signature__"] = signature_of(cls)
    return standing_for(forward, cls.forward, setup_context)


def signature_of(cls: Any) -> inspect.Signature:
    signature = inspect.signature(cls.forward)
    parameters = list(signature.parameters.values())
    if not overridden(cls, "setup_context") and parameters[0].kind != parameters[0].VAR_POSITIONAL:
        del parameters[0]
    return signature.replace(parameters=parameters)


def binding_fields(name: str, cls: Any) -> dict[str, Any]:
    """How the entry turns keywords and, where torch would, defaults into positions."""
    signature = signature_of(cls)
    parameters = list(signature.parameters.values())
    if any(parameter.kind != parameter.POSITIONAL_OR_KEYWORD for parameter in parameters):
        parameters = []

    def bind(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{name}: {error}") from None
        bound.apply_defaults()
        if bound.kwargs:
            raise TypeError(
                f"{name}: expected arguments that forward takes by position, but got "
                f"'{next(iter(bound.kwargs))}'. Move it before the * in forward."
            )
        return bound.args

    return {
        "names": tuple(parameter.name for parameter in parameters),
        "defaults": {p.name: p.default for p in parameters if p.default is not p.empty},
        "least_count": len(parameters) if overridden(cls, "setup_context") else 0,
        "bind": bind,
    }
