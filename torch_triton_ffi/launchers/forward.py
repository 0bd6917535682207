"""Serves the calls of a launcher that csrc/torch/python/launcher_entry.cc passes on."""

import functools
import inspect
import struct
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat, _switches
from .._native.miss import Miss, MissKind
from ..autograd.cpu_nodes import send_nodes_to_cpu
from ..autograd.native import native_gradient
from ..kernel.arguments import constant_types, tensors_in
from ..runtime.miss_handler import MissHandler
from ..runtime.options import RunOptions
from ..runtime.routes import MissedCall
from ..trace.arguments import NUMPY_FLOATS, NUMPY_INTS, KindsOfTypes, tensor_arguments
from ..trace.containers import left_alone
from ..trace.inputs import Contract
from ..trace.recording import Recording
from ..user_code.reach import standing_for
from .backward import BackwardMissHandler, ClassBackward, TapeBackward
from .objects import ObjectWatch
from .results import Shapes


class LauncherMissHandler(MissHandler):
    """The miss handler of a launcher's own call.

    `fn` returns a tuple whose first item is a FlatResult of `shapes`. For an autograd.Function, it
    also takes a first argument that says whether a gradient is needed, and returns the packed
    context after the result.
    """

    def __init__(
        self,
        name: str,
        fn: Callable[..., Any],
        shapes: Shapes,
        options: RunOptions,
        has_source: bool,
        backward: BackwardMissHandler,
    ) -> None:
        self.backward, is_class = backward, isinstance(backward, ClassBackward)
        try:
            names = tuple(inspect.signature(fn).parameters)
        except (TypeError, ValueError):
            names = ()
        names = ("", *names) if is_class else names
        contract = Contract.of_launcher(name, names=names, is_class=is_class)
        super().__init__(fn, contract, options, has_source)
        self.shapes = shapes
        # The native entry that runs a diverted call's plan. The launcher sets it.
        self.plan_entry: Callable[..., list[Any] | Miss]
        # The native entry counts here the calls that it passes to the undecorated function.
        self._passed_on = bytearray(8)
        # The native entry notes here each unsupported type of argument that it has reported.
        self._reported_types: set[type] = set()
        self._kinds_of_types = KindsOfTypes()
        self._objects = ObjectWatch(self.cache, self._kinds_of_types)

    def entry_fields(self) -> dict[str, Any]:
        return {
            "runner": self.cache.runner_function,
            "on_miss": functools.partial(self._from_entry, self.serve),
            "on_lookup": functools.partial(self._from_entry, self.look_up),
            "constant_types": constant_types(),
            "numpy_floats": NUMPY_FLOATS,
            "numpy_ints": NUMPY_INTS,
            "kinds_of_types": self._kinds_of_types,
            "gradient": native_gradient(self.name, self.backward.policy, self.backward),
            "reported_types": self._reported_types,
            "shapes": self.shapes.by_number,
            "python_calls": self._passed_on,
            "strict": self.options.strict,
            "profiler_name": self.name,
        }

    def _counted_natively(self) -> dict[str, int]:
        (python_calls,) = struct.unpack("q", self._passed_on)
        return super()._counted_natively() | {"python_calls": python_calls}

    def reset(self) -> None:
        super().reset()
        self._reported_types.clear()
        self._objects.reset()

    @_compat.never_compiled
    def _from_entry(
        self,
        method: Callable[[MissedCall], Any],
        prefix: tuple[Miss, bool],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        miss, needs_gradient = prefix
        args = (needs_gradient, *args) if self.contract.is_class else args
        return method(MissedCall(miss, self.contract, args, kwargs))

    def _why_python_is_expected(self, call: MissedCall) -> str | None:
        """An argument that plans cannot take is reported even in Triton's interpreter."""
        may_be_expected = call.miss.kind is MissKind.NO_ENTRY_MATCHES or _switches.is_disabled
        return super()._why_python_is_expected(call) if may_be_expected else None

    def _run_python(self, call: MissedCall, is_warm: bool = False) -> Any:
        """Returns NotImplemented, on which the native entry calls the undecorated function."""
        return NotImplemented

    def _run_plan(self, call: MissedCall) -> list[Any] | Miss:
        return self.plan_entry(*call.args, **call.kwargs)

    def _run_reference(self, call: MissedCall) -> list[Any]:
        flat, *context = super()._run_reference(call)
        return [flat.original, *context]

    def _as_returned(self, results: list[Any]) -> Any:
        return results

    def _record(self, call: MissedCall) -> tuple[Any, Recording]:
        tensors = tensor_arguments((call.args, call.kwargs))
        with _compat.no_torch_function():
            histories = [] if self.contract.is_class else list(map(_compat.history_of, tensors))
        self._objects.watch(call.inputs().objects)
        first_node = _compat.next_node_number()
        results, real = super()._record(call)
        send_nodes_to_cpu(first_node, (results, tensors))
        flat, *context = results
        with _compat.no_torch_function():
            if call.inputs().device is None:
                real.obstacle = (
                    "its arguments name no CUDA or CPU device; pass a tensor or a torch.device"
                )
            elif obstacle := self._why_no_node_can_serve(tensors, histories, results):
                real.obstacle = obstacle
                # An autotuner's `restore_value` makes such calls, but only while it times configs.
                real.unsettled |= real.timed
            elif (
                isinstance(self.backward, TapeBackward) and _compat.next_node_number() > first_node
            ):
                real.record_gradients = _tape_recorder(self.backward, flat, first_node, histories)
                real.obstacle = real.obstacle or self.backward.obstacle
        return (flat.original, *context), real

    def _why_no_node_can_serve(
        self, arguments: list[torch.Tensor], histories: list[Any], results: Any
    ) -> str | None:
        pairs = zip(arguments, histories, strict=False)
        if any(_compat.history_of(tensor) is not before for tensor, before in pairs):
            return "autograd records its write to an argument; write to a clone, and return that"
        made_inside = (t for t in tensors_in(results) if t.requires_grad and _compat.history_of(t))
        bases = set(map(_compat.base_id, arguments))
        if self.contract.is_class and any(_compat.base_id(t) not in bases for t in made_inside):
            return "autograd records one of the calls in its forward; make that call outside"
        return None


def _tape_recorder(
    backward: TapeBackward, results: list[Any], first_node: int, histories: list[Any]
) -> Callable[..., Any]:
    """What makes the recorder for each trace of a call, whose real run has just given `results`."""
    # These modules import sympy, which takes seconds.
    from ..tapes.recorder import TapeRecorder
    from ..tapes.seen_graph import SeenGraph

    graph = SeenGraph.of(results, first_node, histories)
    return functools.partial(TapeRecorder, backward.tapes, graph)


def host_function_of(fn: Callable[..., Any], shapes: Shapes) -> Callable[..., Any]:
    """Wraps a plain function in the form that LauncherMissHandler traces."""

    def host_function(*args: Any, **kwargs: Any) -> Any:
        with left_alone((args, *kwargs.values())) as results:
            results.append(fn(*args, **kwargs))
        return (shapes.flatten(results[0]),)

    return standing_for(host_function, fn)
