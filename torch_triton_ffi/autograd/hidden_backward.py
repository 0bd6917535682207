"""The op that runs a backward formula on a packed context, out of sight of tracers and modes."""

import functools
import operator
from typing import Any

import torch

from .. import _compat
from .._fork import ForkSafeLock
from ..dispatcher.batching import call_under_legacy_vmap, loop_over_batch
from ..dispatcher.fake import call_without_launching
from ..dispatcher.native_kernels import NativeKernels
from ..dispatcher.op_misses import OpMissHandler
from ..dispatcher.randomness import Randomness
from ..kernel.arguments import tensors_in
from ..trace.addresses import BackwardContract
from ..trace.inputs import PendingWrite
from ..user_code.reach import standing_for
from . import layout as layouts
from .formula import Formula, presented
from .layout import ContextLayout, tensor_flags
from .opaque import is_differentiated, without_formula
from .run_formula import Grads, aliases_of, run_formula, separated

# `layout` is a ContextLayout's number, or its formula's position and its text. Only with a bare
# number may the results alias the arguments, which no op that torch can see is allowed.
SCHEMA = "(Tensor?[] grads, Tensor[] saved, SymInt[] numbers, str layout) -> Tensor?[]"
_NEW_RESULTS = "+"


def _as_new_tensors(results: Grads, arguments: list[torch.Tensor]) -> list[torch.Tensor | None]:
    new: list[torch.Tensor | None] = []
    with _compat.no_torch_function():
        for result in results:
            others = arguments + tensors_in(new)
            shared = result is not None and any(_compat.shares_memory(result, t) for t in others)
            new.append(result.clone() if shared and result is not None else result)
    return new


def with_plain_strides(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `contiguous`, it also corrects the strides of dimensions of size 1."""
    plain = tensor.new_empty(tensor.shape)
    return tensor if plain.stride() == tensor.stride() else plain.copy_(tensor)


class HiddenBackward:
    """There is one for each name. It outlives every definition, as their graphs may."""

    def __init__(self, op_name: str) -> None:
        self.op_name = op_name
        self._lock = ForkSafeLock()
        self.formulas: list[Formula] = []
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

    def serve(self, formula: Formula, strict: bool) -> None:
        def backward(grads: Grads, saved: list[Any], numbers: list[Any], layout: str) -> Any:
            found = self.find(layout)
            needs = tensor_flags(found.inputs)
            shown = [source < len(needs) and needs[source] for source in found.sources]
            saved[: len(shown)] = presented(saved[: len(shown)], shown)
            if layout.isdigit():
                return run_formula(found, grads, saved, numbers)
            results = run_formula(found, aliases_of(grads), saved, numbers)
            return _as_new_tensors(results, tensors_in((grads, saved)))

        self.formulas.append(formula)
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
                strict,
                formula.has_source,
                go_native=self.go_native,
                check_real_run=self.randomness.check_real_run,
                retry_normalized=self._in_plainest_form,
            )

    def _copyable(self, grads: Grads, saved: Any, numbers: Any, layout: str) -> set[str]:
        """An argument that needs no gradient is left out, because it may be the formula's state."""
        found = self.find(layout)
        needs = tensor_flags(found.inputs)
        names = {f"grads[{i}]" for i in range(len(grads))}
        for i, source in enumerate(found.sources):
            if source >= len(needs) or needs[source]:
                names.add(f"saved[{i}]")
        return names - found.written

    def _in_plainest_form(self, grads: Grads, saved: Any, numbers: Any, layout: str) -> Any:
        """As a precompiled backward is called: by a bare number, with contiguous gradients."""
        number = str(self.find(layout).number)
        if layout != number:
            results = self.overload(grads, saved, numbers, number)
            return _as_new_tensors(results, tensors_in((grads, saved)))
        packed = [None if grad is None else with_plain_strides(grad) for grad in grads]
        if all(map(operator.is_, packed, grads)):
            return NotImplemented
        return self.overload(packed, saved, numbers, layout)

    def names_of(self, layout: ContextLayout) -> list[str]:
        """Its bare number, and then the names under which its results must be new."""
        positions = (i for i, formula in enumerate(self.formulas) if formula is layout.formula)
        in_graphs = (f"{position} {layout.text}" for position in positions)
        return [str(layout.number), f"{layout.number}{_NEW_RESULTS}", *in_graphs]

    def go_native(self) -> None:
        with self._lock:
            if not self._kernels.are_attached:
                self._kernels.attach(self.handler)

    def call(
        self, layout: ContextLayout, grads: Grads, saved: Any, numbers: Any, *, visibly: bool
    ) -> list[torch.Tensor | None]:
        """`visibly` is for calls that a mode, a transform, a tracer or autograd will see."""
        name = f"{layout.number}{_NEW_RESULTS * visibly}"
        if _compat.is_building_graph():
            if "object" in layout.kinds:
                raise RuntimeError(
                    f"{self.op_name}: expected ctx to hold only tensors, numbers, strings, dtypes, "
                    "importable names and containers of them, which a compiled graph can carry, "
                    "but it holds another object. Keep on ctx what that object is made from."
                )
            name = self.names_of(layout)[2]
            if _compat.is_recording_calls() and not self.randomness.check_before_compiling():
                # The fake must have shown any draws before the call is recorded.
                with _compat.trial_call(tensors_in((grads, saved))):
                    self.overload(grads, saved, numbers, name)
        if visibly and any(map(_compat.is_legacy_batched, tensors_in(grads))):
            return call_under_legacy_vmap(self.overload, grads, saved, numbers, name)
        return list(self.overload(grads, saved, numbers, name))

    def find(self, name: str) -> ContextLayout:
        if name.removesuffix(_NEW_RESULTS).isdigit():
            return layouts.from_number(int(name.removesuffix(_NEW_RESULTS)))
        position, _, text = name.partition(" ")
        return layouts.from_text(self.op_name, self.formulas[int(position)], text)

    def _autograd_kernel(self, keys: Any, /, *args: Any) -> Any:
        below = functools.partial(_compat.redispatch_below_autograd, self.overload, keys, args, {})
        tensors = tensors_in(args)
        if not is_differentiated(tensors):
            return below()
        error = (
            f"{self.op_name}: expected a differentiable backward, for a second derivative, but it "
            "launches a kernel itself, runs under no_grad or takes a tensor from an object on ctx. "
            "Move each launch into an op that has a backward, and use ctx.save_for_backward."
        )
        if self.find(args[-1]).formula.hidden_fakes:
            error = (
                f"{self.op_name}: expected the op's source, for a second derivative, but it comes "
                "from a bundle. Import the module that defines it before tff.load."
            )
        if any(map(_compat.has_tangent, tensors)):
            raise NotImplementedError(error)
        return without_formula(f"{self.op_name}__backward", tensors, [], error, below)

    def _fake(self, *args: Any) -> Any:
        self.randomness.before_fake()
        try:
            fakes = self.find(args[-1]).formula.hidden_fakes
            fake = self.randomness.watching(call_without_launching)
            return fake(fakes[1] if fakes else self._host_function, *args)
        except Exception as error:
            if not _compat.is_data_dependent(error):
                raise
            raise RuntimeError(
                f"{self.op_name}: expected a backward that runs on fake tensors, but it depends on "
                "a tensor's data. Move that part into an op with register_fake, and call that."
            ) from error

    def _kernel(self, grads: Grads, saved: Any, numbers: Any, layout: str) -> Any:
        """Learns which arguments the formula writes, by stopping it each time it is about to."""
        written = self.find(layout).written
        known = set(written)
        try:
            return self.handler(grads, saved, numbers, layout)
        except PendingWrite as write:
            if not write.arguments:  # a new variant of a kernel, in mid-plan
                self.handler.forget_plans()
            elif write.op_name != self.handler.name or known.issuperset(write.arguments):
                raise
            names = write.arguments
        if len(names) > 1:
            results = self.overload(*separated(names, grads, saved), numbers, layout)
            # Unless that taught nothing, the call is made again, so that it gets its own plan.
            if written == known:
                return results
        else:
            written.update(names)
        return self.overload(grads, saved, numbers, layout)


@functools.cache
def hidden_backward_of(op_name: str) -> HiddenBackward:
    return HiddenBackward(op_name)
