"""The op `name__backward`, which runs a formula on a packed context and has the backward's plans.

Tracers and modes see it as one call, and nothing of what the formula does inside.
"""

import functools
import operator
from typing import Any

import torch

from .. import _compat
from .._errors import TffNotImplementedError, TffRuntimeError
from .._fork import ForkSafeLock
from ..dispatcher.batching import call_under_legacy_vmap, loop_over_batch
from ..dispatcher.fake import call_without_launching
from ..dispatcher.native_kernels import NativeKernels
from ..dispatcher.op_misses import OpMissHandler
from ..dispatcher.randomness import Randomness
from ..kernel.arguments import tensors_in, with_tensors
from ..runtime.options import RunOptions
from ..trace.addresses import BackwardContract, Copyable
from ..trace.inputs import PendingWrite
from ..user_code.reach import standing_for
from .aliases import aliases_of, presented
from .backward_arguments import SCHEMA, Grads, LayoutArgument, formulas_of, grad_name, saved_name
from .formula import Formula
from .layout import ContextLayout
from .opaque import is_differentiated, without_formula
from .run_formula import run_formula, separated


def _as_new_tensors(results: Grads, arguments: list[torch.Tensor]) -> list[torch.Tensor | None]:
    """Clones each result that shares memory with an argument or with an earlier result."""
    new: list[torch.Tensor | None] = []
    with _compat.no_torch_function():
        for result in results:
            others = arguments + tensors_in(new)
            shared = result is not None and any(_compat.shares_memory(result, t) for t in others)
            new.append(result.clone() if shared and result is not None else result)
    return new


def with_plain_strides(tensor: torch.Tensor) -> torch.Tensor:
    """Like `contiguous`, but it also corrects the strides of dimensions of size 1."""
    plain = tensor.new_empty(tensor.shape)
    return tensor if plain.stride() == tensor.stride() else plain.copy_(tensor)


class HiddenBackward:
    """The hidden backward of the op with one name. backward_arguments.py describes its arguments.

    It is never undefined, because an autograd graph may outlive the definition that built it. Each
    call's layout says which formula to run.
    """

    def __init__(self, op_name: str) -> None:
        self.op_name = op_name
        self._lock = ForkSafeLock()
        self._kernels = NativeKernels()
        self.randomness = Randomness(op_name)
        self._library = torch.library.Library(op_name.partition("::")[0], "FRAGMENT")
        self.overload = _compat.define_op(
            self._library,
            f"{op_name}__backward",
            SCHEMA,
            [torch.Tag.pt2_compliant_tag],
            kernel=self._kernel,
            autograd_kernel=self._autograd_kernel,
            fake=self._fake,
        )
        loop_over_batch(self._library, self.overload)

    def serve(self, formula: Formula, options: RunOptions) -> None:
        """Starts again with no plans, for an op that has just been given `formula`."""

        def backward(grads: Grads, saved: list[Any], numbers: list[Any], layout: str) -> Any:
            found, results_are_new = LayoutArgument.decode(self.op_name, layout)
            needs = list(map(bool, found.input_needs))
            saved[: len(needs)] = presented(saved[: len(needs)], needs)
            if not results_are_new:
                return run_formula(found, grads, saved, numbers)
            results = run_formula(found, aliases_of(grads), saved, numbers)
            return _as_new_tensors(results, tensors_in((grads, saved)))

        formulas_of(self.op_name).append(formula)
        self._host_function = standing_for(backward, formula.backward, formula.jvp)
        contract = BackwardContract(
            f"the backward of {self.op_name}",
            _compat.schema_of(self.overload),
            results_may_alias=True,
            uses_autograd=True,
            copyable=self._copyable,
        )
        with self._lock:
            self._kernels.detach_all()
            self.randomness.release()
            self.randomness = Randomness(contract.name)
            self.randomness.add([self.overload], formula.backward, formula.jvp)
            self.handler = OpMissHandler(
                self._host_function,
                contract,
                options,
                formula.has_source,
                go_native=self.go_native,
                check_real_run=self.randomness.check_real_run,
                retry_normalized=self._retry_normalized,
            )

    def inline(self, grads: Grads, saved: Any, numbers: Any, layout: str) -> Any:
        """Runs the formula for a compiler. No real run has shown yet which tensors it writes."""
        tensors = map(_compat.with_own_writes, tensors_in((grads, saved)))
        grads, saved = with_tensors((grads, saved), tensors)
        return self._host_function(grads, saved, numbers, layout)

    def _layout(self, text: str) -> ContextLayout:
        return LayoutArgument.decode(self.op_name, text).layout

    def _copyable(self, grads: Grads, saved: Any, numbers: Any, layout: str) -> Copyable:
        """The arguments that the backward may be given copies of.

        Inputs that need no gradient are excluded, because the formula may mean to update them.
        """
        found = self._layout(layout)
        sources = [i for i, needs in enumerate(found.input_needs) if needs is not False]
        return Copyable(
            grads=set(map(grad_name, range(len(grads)))) - found.written,
            saved=set(map(saved_name, sources)) - found.written,
        )

    def _retry_normalized(self, grads: Grads, saved: Any, numbers: Any, layout: str) -> Any:
        """Calls the op as `tff.precompile` does, with a bare number and contiguous gradients."""
        number = LayoutArgument(self._layout(layout)).encode()
        if layout != number:
            results = self.overload(grads, saved, numbers, number)
            return _as_new_tensors(results, tensors_in((grads, saved)))
        packed = [None if grad is None else with_plain_strides(grad) for grad in grads]
        if all(map(operator.is_, packed, grads)):
            return NotImplemented
        return self.overload(packed, saved, numbers, layout)

    def go_native(self) -> None:
        with self._lock:
            if not self._kernels.are_attached:
                self._kernels.attach(self.handler)

    def call(
        self, layout: ContextLayout, grads: Grads, saved: Any, numbers: Any, *, visibly: bool
    ) -> list[torch.Tensor | None]:
        """Calls the op. `visibly` says that a mode, a transform, a tracer or autograd sees it."""
        name = LayoutArgument(layout, results_are_new=visibly).encode()
        if _compat.is_building_graph():
            if layout.has_objects:
                raise TffRuntimeError(
                    f"{self.op_name}: expected ctx to hold only tensors, numbers, strings, dtypes, "
                    "importable names and containers of them, which a compiled graph can carry, "
                    "but it holds another object. Keep on ctx what that object is made from."
                )
            name = LayoutArgument(layout).encode_for_graph()
            if _compat.is_recording_calls() and not self.randomness.check_before_compiling():
                # Any random draw must be known before the call is recorded, and the fake shows it.
                with _compat.trial_call(tensors_in((grads, saved))):
                    self.overload(grads, saved, numbers, name)
        if visibly and any(map(_compat.is_legacy_batched, tensors_in(grads))):
            return call_under_legacy_vmap(self.overload, grads, saved, numbers, name)
        return list(self.overload(grads, saved, numbers, name))

    def _autograd_kernel(self, keys: Any, /, *args: Any) -> Any:
        """Makes a second derivative raise, because this op has no formula of its own."""
        below = functools.partial(_compat.redispatch_below_autograd, self.overload, keys, args, {})
        tensors = tensors_in(args)
        if not is_differentiated(tensors):
            return below()
        error = (
            f"{self.op_name}: expected a differentiable backward, for a second derivative, but it "
            "launches a kernel itself, runs under no_grad or takes a tensor from an object on ctx. "
            "Move each launch into an op that has a backward, and use ctx.save_for_backward."
        )
        if not self._layout(args[-1]).formula.has_source:
            error = (
                f"{self.op_name}: expected the op's source, for a second derivative, but it comes "
                "from a bundle. Import the module that defines it before tff.load."
            )
        if any(map(_compat.has_tangent, tensors)):
            raise TffNotImplementedError(error)
        return without_formula(f"{self.op_name}__backward", tensors, [], error, below)

    def _fake(self, *args: Any) -> Any:
        self.randomness.before_fake()
        try:
            stand_in = self._layout(args[-1]).formula.backward_stand_in
            fake = self.randomness.watching(call_without_launching)
            return fake(stand_in or self._host_function, *args)
        except Exception as error:
            if not _compat.is_data_dependent(error):
                raise
            raise TffRuntimeError(
                f"{self.op_name}: expected a backward that runs on fake tensors, but it depends on "
                "a tensor's data. Move that part into an op with register_fake, and call that."
            ) from error

    def _kernel(self, grads: Grads, saved: Any, numbers: Any, layout: str) -> Any:
        """Serves a miss, and finds out which arguments the formula writes.

        The formula is stopped just before such a write. The layout notes the argument, and the call
        is made again, this time on a copy.
        """
        written = self._layout(layout).written
        known = set(written)
        try:
            return self.handler.python_kernel((grads, saved, numbers, layout), {})
        except PendingWrite as write:
            if not write.arguments:  # A new variant of a kernel was found in mid-plan.
                self.handler.forget_plans()
            elif write.op_name != self.handler.name or known.issuperset(write.arguments):
                raise
            names = write.arguments
        if len(names) > 1:
            results = self.overload(*separated(names, grads, saved), numbers, layout)
            # If that showed which argument is written, the original call is made again, so that it
            # gets a plan of its own.
            if written == known:
                return results
        else:
            written.update(names)
        return self.overload(grads, saved, numbers, layout)


hidden_backward_of = functools.cache(HiddenBackward)
