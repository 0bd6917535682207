"""An op's Python kernels at the Autograd key, and its hidden forward op.

csrc/torch/autograd/autograd.cc passes these kernels the calls that involve tensor subclasses,
modes, transforms, tracers or tangents.

Note [Another release's ctx]
A built-in op accepts a bundle from any release, but that release's forward may put other things on
`ctx` than ours does. So its forward plans must only ever be paired with its own backward plans. In
an eager call, the number of the context's layout selects the right one. A compiled graph fixes the
backward in advance, and normally takes ours, which needs a new trace of the forward. While no trace
is possible, the graph takes both halves from the bundle instead. Its request then names the bundle,
so that no other plan can serve it.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ... import _compat, _frozen
from ..._errors import TffNotImplementedError, TffRuntimeError
from ...autograd import graph, opaque
from ...autograd.formula import Formula
from ...autograd.forward import ForwardCall
from ...autograd.hidden_backward import hidden_backward_of
from ...autograd.layout import PackedContext, split_results
from ...autograd.native import NativeGradient, native_gradient
from ...dispatcher.batching import loop_over_batch
from ...dispatcher.fake import call_without_launching
from ...dispatcher.op_misses import OpMissHandler
from ...dispatcher.randomness import Randomness, mentions_random_numbers
from ...kernel.arguments import tensors_in
from ...runtime.options import RunOptions
from ...runtime.routes import Answer
from ...trace.inputs import Contract, by_name
from ...trace.torch_writes import written_by
from ...user_code.reach import names_in
from ...user_code.reachable import Reachable
from ..autocast import AutocastState
from ..inlining import Inlining
from ..schema import as_results, complete_arguments
from . import expected, shards
from .hidden_forward import hidden_forward, hidden_forward_schema, set_up
from .request import GradRequest


def _refuse_tangents(schema: torch.FunctionSchema, args: Any) -> None:
    for name, value in by_name(schema, args, {}).items():
        if any(map(_compat.has_tangent, tensors_in(value))):
            raise TffNotImplementedError(
                f"{schema.name}: argument '{name}' has a forward-mode tangent, but the op has no "
                "forward-mode formula. Use reverse mode, or make the op from an autograd.Function "
                "class that has a jvp."
            )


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
    """Serves a differentiated call of an op that has no formula. Its backward raises `error`."""
    schema = _compat.schema_of(overload)
    _refuse_tangents(schema, args)
    written = {
        id(tensor): tensor
        for tensor in written_by(overload, args, kwargs)
        if tensor.is_floating_point() or tensor.is_complex()
    }
    for name, value in by_name(schema, args, kwargs).items():
        if any(id(t) in written and _compat.is_leaf_or_its_view(t) for t in tensors_in(value)):
            raise TffRuntimeError(
                f"{schema.name}: a leaf Variable that requires grad is being used in an in-place "
                f"operation, as argument '{name}'. Call the op under torch.no_grad()."
            )
    inputs = tensors_in(args)
    return opaque.without_formula(schema.name, inputs, list(written.values()), error, call_below)


class OtherRelease(NamedTuple):
    """A bundle of another release that has plans for this op. See Note [Another release's ctx]."""

    digest: str
    formula: Formula  # It has no source.
    plan_ids: list[int]  # The ids of its forward plans.


class Gradient:
    """Differentiates an op that has a formula, and owns the op's hidden forward.

    `call_op` runs the op's body. `serve` sets the formula.
    """

    def __init__(
        self,
        op: _compat.CustomOp,
        host_function: Callable[..., Any],
        call_op: Callable[..., Any],
        randomness: Randomness,
    ) -> None:
        self._overload = op._overload
        self._schema = schema = _compat.schema_of(op._overload)
        self._host_function = host_function
        self._call_op = call_op
        self._randomness = randomness
        self.backward = hidden_backward_of(schema.name)
        self.other_releases: dict[str, OtherRelease] = {}  # By digest, oldest first.
        # An op that returns a view cannot use the hidden forward, whose results must be new.
        self._returns_views = any(result.alias_info for result in schema.returns)

        self.forward = _compat.define_op(
            op._library,
            f"{schema.name}__forward",
            hidden_forward_schema(schema),
            _compat.tags_to_share(op._overload),
            kernel=lambda *args, **kwargs: self.handler.python_kernel(args, kwargs),
            autograd_kernel=self._forward_kernel,
            fake=self._forward_fake,
        )
        loop_over_batch(op._library, self.forward)

    def serve(
        self,
        formula: Formula,
        options: RunOptions,
        go_native: Callable[[], None],
        inlining: Inlining | None,
    ) -> None:
        """Makes `formula` the op's formula, with new miss handlers for both hidden ops."""
        self.formula = formula
        forward = hidden_forward(self._schema, formula, self._host_function, self._call_op)
        contract = Contract(self._schema.name, _compat.schema_of(self.forward), uses_autograd=True)
        self.handler = OpMissHandler(
            forward,
            contract,
            options,
            formula.has_source,
            go_native=go_native,
            check_real_run=self._randomness.check_real_run,
            retry_normalized=self._under_ambient_autocast,
        )
        # An overload has one rule for functionalization, and inlining's must precede randomness's.
        if inlining:
            inlining.add(self.forward, self.inline_forward, lambda: self._randomness)
        self._randomness.add([self.forward], formula.setup_context)
        vars(self).pop("_public_op_may_mislead", None)
        self.backward.serve(formula, options)
        self.backward_handler = self.backward.handler
        if inlining:
            backward = self.backward
            inlining.add(backward.overload, backward.inline, lambda: backward.randomness)

    def inline_forward(self, request_text: str, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the hidden forward's body for a compiler, unless the call is for a bundle's plan."""
        if GradRequest.decode(request_text).bundle:
            return NotImplemented
        return self.handler.fn(request_text, *args, **kwargs)

    def _under_ambient_autocast(self, request_text: str, /, *args: Any, **kwargs: Any) -> Any:
        """Makes the call as C++ does, with autocast switched on instead of named in the request."""
        request = GradRequest.decode(request_text)
        if not request.autocast:
            return NotImplemented
        plain = dataclasses.replace(request, autocast=AutocastState())
        with request.autocast.entered():
            return self.forward(plain.encode(), *args, **kwargs)

    def look_up(self, args: Any, kwargs: dict[str, Any]) -> "Answer":
        """The hidden forward's route for a call, with the arguments that C++ would pass."""
        request = GradRequest(tuple(tensor.requires_grad for tensor in tensors_in((args, kwargs))))
        with torch.no_grad():
            return self.handler.look_up_arguments((request.encode(), *args), kwargs)

    def native_gradient(self) -> NativeGradient:
        if self._returns_views:
            return NativeGradient()
        fields = native_gradient(self._schema.name, self.formula.policy, self.backward_handler)
        fields["forward_name"] = self.handler.contract.schema.name
        fields["forward_runner"] = self.handler.cache.runner_function
        return fields

    def formulas_for_graphs(self) -> list[Formula]:
        """The formulas that a graph which is compiled now may use. They key its cache entry."""
        return [self.formula, *(other.formula for other in self._releases_for_graphs())]

    def _releases_for_graphs(self) -> list[OtherRelease]:
        """The other releases whose formulas a graph that is compiled now should use, if it can."""
        if self.handler.can_trace and not _frozen.is_on():
            return []
        others = reversed(self.other_releases.values())
        return [other for other in others if any(map(self.handler.cache.find, other.plan_ids))]

    def call(self, keys: Any, call_below: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """Serves a call of the public op that is being differentiated."""
        if self.formula.jvp is None:
            _refuse_tangents(self._schema, args)
        if (output := shards.call_on_shards(self._overload, args, kwargs)) is not NotImplemented:
            return output
        inputs = tensors_in(args)
        request = self._request_for(inputs, GradRequest((False,) * len(inputs)))
        if self._needs_hidden_forward():
            request = dataclasses.replace(request, autocast=AutocastState.current())
            results, _ = self._through_hidden_forward(keys, request, args, kwargs)
        else:
            run = functools.partial(self._run_and_set_up, call_below, request, args, kwargs)
            results, _ = graph.with_formula(self._schema.name, inputs, run)
        return results[0] if len(results) == 1 else results

    def _needs_hidden_forward(self) -> bool:
        """Whether this call must use the hidden forward.

        Otherwise it uses the public op, for which subclasses and modes may have rules.
        """
        return self.formula.from_class or (not self._returns_views and self._public_op_may_mislead)

    @functools.cached_property
    def _public_op_may_mislead(self) -> bool:
        """Whether a graph of the public op and of `setup_context`'s calls could be wrong.

        A graph loses `requires_grad`, and would freeze a random number that `setup_context` draws.
        This goes by the names in the code, because a graph may be built before the host function
        has ever run, and two draws may well be equal. Always taking the hidden forward would be
        safe, but would hide the op from the rules of subclasses and modes.
        """
        return "requires_grad" in names_in(self._host_function) or mentions_random_numbers(
            Reachable(self.formula.setup_context)
        )

    def _request_for(self, inputs: list[torch.Tensor], above: GradRequest) -> GradRequest:
        """What this level of torch.func's transforms needs, together with the levels `above` it."""
        with _compat.no_torch_function():
            here = [tensor.requires_grad and torch.is_grad_enabled() for tensor in inputs]
        needs = tuple(map(any, zip(here, above.needs, strict=True)))
        has_tangents = above.has_tangents or any(map(_compat.has_tangent, inputs))
        return dataclasses.replace(above, needs=needs, has_tangents=has_tangents)

    def _run_and_set_up(
        self, call_below: Callable[[], Any], request: GradRequest, args: Any, kwargs: Any
    ) -> tuple[graph.Results, PackedContext]:
        """Calls the public op and then `setup_context`, both in view of any mode or subclass."""
        output = call_below()
        inputs, keywords = complete_arguments(self._schema, self._host_function, args, kwargs)
        call = ForwardCall(self._schema.name, self.formula, inputs, request.needs)
        set_up(self.formula, call.context, inputs, keywords, output)
        results = as_results(self._schema, output)
        packed = call.pack(results, is_watched=True)
        # The intermediates are about to become a node's outputs, and one could be the user's own.
        count = len(packed.intermediates) - packed.layout.has_objects
        with _compat.no_torch_function():
            packed.intermediates[:count] = map(torch.ops.aten.alias, packed.intermediates[:count])
        return results, packed

    def _through_hidden_forward(
        self, keys: Any, request: GradRequest, args: Any, kwargs: Any
    ) -> tuple[graph.Results, PackedContext]:
        """Calls the hidden forward, and gives its results a node."""

        def call(request: GradRequest) -> tuple[graph.Results, PackedContext]:
            below = (request.encode(), *args)
            returned = _compat.redispatch_below_autograd(self.forward, keys, below, kwargs)
            return split_results(returned)

        def try_out(request: GradRequest) -> PackedContext:
            with _compat.trial_call(tensors_in(args)):
                return call(request)[1]

        def run() -> tuple[graph.Results, PackedContext]:
            if not _compat.is_recording_calls():
                return call(request)
            for other in self._releases_for_graphs():
                from_bundle = dataclasses.replace(request, bundle=other.digest)
                with contextlib.suppress(RuntimeError):  # The bundle has no plan for this call.
                    try_out(from_bundle)
                    return call(from_bundle)
            trial = try_out(request)
            results, packed = call(dataclasses.replace(request, expected=expected.as_text(trial)))
            expected.check_fake_runs(trial, packed)
            return results, packed

        return graph.with_formula(self._schema.name, tensors_in(args), run)

    def _forward_kernel(self, keys: Any, request_text: str, /, *args: Any, **kwargs: Any) -> Any:
        """The hidden forward's own Autograd kernel, which the next level of a transform reaches."""
        inputs = tensors_in(args)
        if not opaque.is_differentiated(inputs):
            below = (request_text, *args)
            return _compat.redispatch_below_autograd(self.forward, keys, below, kwargs)
        if self.formula.jvp is None:
            _refuse_tangents(self._schema, args)
        request = self._request_for(inputs, GradRequest.decode(request_text))
        results, packed = self._through_hidden_forward(keys, request, args, kwargs)
        return packed.after(results)

    def _forward_fake(self, request_text: str, /, *args: Any, **kwargs: Any) -> Any:
        self._randomness.before_fake()
        bundle = GradRequest.decode(request_text).bundle
        formula = self.other_releases[bundle].formula if bundle else self.formula
        forward = formula.forward_stand_in or hidden_forward(
            self._schema, formula, self._host_function, _compat.fake_of(self._overload)
        )
        fake: Callable[..., Any] = functools.partial(call_without_launching, forward)
        # A formula with no forward of its own runs the op's fake, where a draw may mean nothing.
        fake = self._randomness.watching(fake) if formula.forward else fake
        *results, numbers = fake(request_text, *args, **kwargs)
        if self._randomness.draws:
            expected.refuse_drawn_numbers(self._schema.name, numbers, (args, kwargs, results))
        return *results, numbers
