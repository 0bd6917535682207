"""The Python kernels at the Autograd key.

csrc/torch/autograd/autograd.cc passes them the calls that involve tensor subclasses, modes,
transforms, tracers or tangents.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from ... import _compat
from ...autograd import graph, opaque
from ...autograd import layout as layouts
from ...autograd.backward import intermediate_error
from ...autograd.formula import Context, Formula, flags_of
from ...autograd.hidden_backward import hidden_backward_of
from ...autograd.layout import PackedContext
from ...autograd.opaque import is_differentiated
from ...dispatcher.batching import loop_over_batch
from ...dispatcher.fake import call_without_launching
from ...dispatcher.op_misses import OpMissHandler
from ...dispatcher.randomness import Randomness, mentions_random_numbers
from ...kernel.arguments import tensors_in
from ...runtime.routes import Route
from ...trace.inputs import Contract, by_name
from ...trace.torch_writes import written_by
from ...user_code.reach import names_in
from ...user_code.reachable import Reachable
from ..autocast import autocast_state, under_autocast
from ..schema import as_output, as_results, complete_arguments
from . import expected, shards
from .hidden_forward import GradRequest, hidden_forward, hidden_forward_schema, set_up


def _refuse_tangents(schema: torch.FunctionSchema, args: Any, remedy: str) -> None:
    for name, value in by_name(schema, args, {}).items():
        if any(map(_compat.has_tangent, tensors_in(value))):
            raise NotImplementedError(
                f"{schema.name}: argument '{name}' has a forward-mode tangent, but the op has no "
                f"forward-mode formula. {remedy}"
            )


_ADD_JVP = "Use reverse mode, or make the op from an autograd.Function class that has a jvp."


def no_formula_error(schema: torch.FunctionSchema) -> str:
    if any(map(_compat.is_written, schema.arguments)):
        return (
            f"{schema.name}: a gradient is needed through an op that writes its arguments, which "
            "can have no backward. Call it under torch.no_grad(), or make it return new tensors "
            "and give it a backward with register_autograd."
        )
    return (
        f"{schema.name}: a gradient is needed, but the op has no backward. Give it one with "
        "register_autograd, or detach its arguments."
    )


def without_formula(
    overload: _compat.OpOverload, error: str, call_below: Callable[[], Any], args: Any, kwargs: Any
) -> Any:
    schema = _compat.schema_of(overload)
    _refuse_tangents(schema, args, _ADD_JVP)
    written = {
        id(tensor): tensor
        for tensor in written_by(overload, args, kwargs)
        if tensor.is_floating_point() or tensor.is_complex()
    }
    for name, value in by_name(schema, args, kwargs).items():
        if any(id(t) in written and _compat.is_leaf_or_its_view(t) for t in tensors_in(value)):
            raise RuntimeError(
                f"{schema.name}: a leaf Variable that requires grad is being used in an in-place "
                f"operation, as argument '{name}'. Call the op under torch.no_grad()."
            )
    inputs = tensors_in(args)
    return opaque.without_formula(schema.name, inputs, list(written.values()), error, call_below)


class Gradient:
    """The hidden ops of an op that has a formula. They are defined in the op's library."""

    def __init__(
        self,
        overload: _compat.OpOverload,
        library: torch.library.Library,
        host_function: Callable[..., Any],
        call_op: Callable[..., Any],
        call_fake: Callable[..., Any],
        randomness: Randomness,
    ) -> None:
        self._overload = overload
        self._schema = schema = _compat.schema_of(overload)
        self._host_function = host_function
        self._call_op = call_op
        self._call_fake = call_fake
        self._randomness = randomness
        self.backward = hidden_backward_of(schema.name)
        self.forward_name = f"{schema.name}__forward"
        # A hidden forward could not return the view that such an op does.
        self._returns_views = any(result.alias_info for result in schema.returns)

        self._forward = _compat.define_op(
            library,
            self.forward_name,
            hidden_forward_schema(schema),
            _compat.tags_to_share(overload),
            kernel=lambda *args, **kwargs: self.handler(*args, **kwargs),
            autograd_kernel=self._forward_kernel,
            fake=self._forward_fake,
        )
        loop_over_batch(library, self._forward)

    def serve(self, formula: Formula, strict: bool, go_native: Callable[[], None]) -> None:
        self.formula = formula
        forward = hidden_forward(self._schema, formula, self._host_function, self._call_op)
        contract = Contract(self._schema.name, _compat.schema_of(self._forward), uses_autograd=True)
        self.handler = OpMissHandler(
            forward,
            contract,
            strict,
            formula.has_source,
            go_native=go_native,
            check_real_run=self._randomness.check_real_run,
            retry_normalized=self._under_ambient_autocast,
        )
        self._randomness.add([self._forward], formula.setup_context)
        vars(self).pop("_cannot_be_traced_in_parts", None)
        self.backward.serve(formula, strict)
        self.backward_handler = self.backward.handler

    def _under_ambient_autocast(self, wanted_text: str, /, *args: Any, **kwargs: Any) -> Any:
        """As C++ calls the hidden forward."""
        wanted = GradRequest.parse(wanted_text)
        if not wanted.autocast:
            return NotImplemented
        with under_autocast(wanted.autocast):
            return self._forward(str(dataclasses.replace(wanted, autocast=())), *args, **kwargs)

    def look_up(self, args: Any, kwargs: dict[str, Any]) -> "Route | None":
        """The hidden forward's cached route for a call, with the arguments that C++ would pass."""
        request = GradRequest(tuple(tensor.requires_grad for tensor in tensors_in((args, kwargs))))
        with torch.no_grad():
            return self.handler.look_up((str(request), *args), kwargs)

    def native_fields(self) -> dict[str, Any]:
        """The Gradient of csrc/torch/autograd/function_graph.h."""
        if self._returns_views:
            return {}
        return {
            "forward_name": self.forward_name,
            "forward_plans": self.handler.cache.runner_function,
            "backward_plans": self.backward_handler.cache.runner_function,
            "node_name": graph.node_name(self._schema.name),
            "intermediate_error": intermediate_error(self._schema.name),
        }

    def call(self, keys: Any, call_below: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """Serves a call of the public op that is being differentiated."""
        if self.formula.jvp is None:
            _refuse_tangents(self._schema, args, _ADD_JVP)
        if shards.has_dtensors(args) and (sharded := shards.plan(self._overload, args, kwargs)):
            return sharded()
        inputs = tensors_in(args)
        wanted = self._wanted(inputs, GradRequest((False,) * len(inputs)))
        if self._needs_hidden_forward():
            wanted = dataclasses.replace(wanted, autocast=autocast_state())
            results, _ = self._through_hidden_forward(keys, wanted, args, kwargs)
        else:
            run = functools.partial(self._run_and_set_up, call_below, wanted, args, kwargs)
            results, _ = graph.with_formula(self._schema.name, inputs, run)
        return as_output(results)

    def _needs_hidden_forward(self) -> bool:
        """Otherwise the public op will do, which subclasses and modes may have rules for."""
        return self.formula.from_class or (
            not self._returns_views and self._cannot_be_traced_in_parts
        )

    @functools.cached_property
    def _cannot_be_traced_in_parts(self) -> bool:
        """A graph loses `requires_grad`, and would freeze a number that `setup_context` draws."""
        return "requires_grad" in names_in(self._host_function) or mentions_random_numbers(
            Reachable(self.formula.setup_context)
        )

    def _wanted(self, inputs: list[torch.Tensor], above: GradRequest) -> GradRequest:
        """What this level wants, together with the levels above it."""
        with _compat.no_torch_function():
            here = [tensor.requires_grad and torch.is_grad_enabled() for tensor in inputs]
        needs = tuple(map(any, zip(here, above.needs, strict=True)))
        has_tangents = above.has_tangents or any(map(_compat.has_tangent, inputs))
        return dataclasses.replace(above, needs=needs, has_tangents=has_tangents)

    def _run_and_set_up(
        self, call_below: Callable[[], Any], wanted: GradRequest, args: Any, kwargs: Any
    ) -> tuple[graph.Results, PackedContext]:
        output = call_below()
        inputs, keywords = complete_arguments(self._schema, self._host_function, args, kwargs)
        context = Context(self._schema.name, flags_of(inputs, wanted.needs))
        set_up(self.formula, context, inputs, keywords, output)
        results = as_results(self._schema, output)
        with _compat.no_torch_function():
            packed = layouts.pack(
                self.formula,
                context,
                inputs,
                wanted.needs,
                results,
                has_tangents=False,
                hidden=False,
            )
            # They are about to become outputs, and one of them could be a tensor of the user's.
            count = len(packed.intermediates) - ("object" in packed.layout.kinds)
            packed.intermediates[:count] = map(torch.ops.aten.alias, packed.intermediates[:count])
        return results, packed

    def _through_hidden_forward(
        self, keys: Any, wanted: GradRequest, args: Any, kwargs: Any
    ) -> tuple[graph.Results, PackedContext]:
        def call(wanted: GradRequest) -> tuple[graph.Results, PackedContext]:
            *results, intermediates, header, numbers = _compat.redispatch_below_autograd(
                self._forward, keys, (str(wanted), *args), kwargs
            )
            layout = layouts.from_number(header[0])
            return tuple(results), PackedContext(layout, intermediates, numbers)

        def run() -> tuple[graph.Results, PackedContext]:
            if not _compat.is_recording_calls():
                return call(wanted)
            with _compat.trial_call(tensors_in(args)):
                _, trial = call(wanted)
            results, packed = call(dataclasses.replace(wanted, expected=expected.as_text(trial)))
            expected.check_fake_runs(trial, packed)
            return results, packed

        return graph.with_formula(self._schema.name, tensors_in(args), run)

    def _forward_kernel(self, keys: Any, wanted_text: str, /, *args: Any, **kwargs: Any) -> Any:
        inputs = tensors_in(args)
        if not is_differentiated(inputs):
            below = (wanted_text, *args)
            return _compat.redispatch_below_autograd(self._forward, keys, below, kwargs)
        if self.formula.jvp is None:
            _refuse_tangents(self._schema, args, _ADD_JVP)
        wanted = self._wanted(inputs, GradRequest.parse(wanted_text))
        results, packed = self._through_hidden_forward(keys, wanted, args, kwargs)
        return *results, packed.intermediates, packed.layout.header, packed.numbers

    def _forward_fake(self, *args: Any, **kwargs: Any) -> Any:
        self._randomness.before_fake()
        forward = hidden_forward(self._schema, self.formula, self._host_function, self._call_fake)
        if self.formula.hidden_fakes:
            forward = self.formula.hidden_fakes[0]
        fake: Callable[..., Any] = functools.partial(call_without_launching, forward)
        # Without a forward of its own it runs the op's fake, where a draw may mean nothing.
        fake = self._randomness.watching(fake) if self.formula.forward else fake
        *results, numbers = fake(*args, **kwargs)
        if self._randomness.draws:
            expected.refuse_drawn_numbers(self._schema.name, numbers, (args, kwargs, results))
        return *results, numbers
