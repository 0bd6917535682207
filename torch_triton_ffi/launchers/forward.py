"""Serves the calls that csrc/torch/python/launcher_entry.cc cannot."""

import collections
import inspect
import struct
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat
from ..autograd.cpu_nodes import send_nodes_to_cpu
from ..kernel import hooks
from ..kernel.arguments import constant_types, tensors_in
from ..runtime.miss_handler import HOOKS_REASON, Call, MissHandler
from ..trace.inputs import Contract
from ..trace.recording import Recording
from ..user_code.reach import standing_for
from .containers import left_alone
from .results import Shapes


class Forward(MissHandler):
    """`fn` gives a Flat of `shapes`, and for a Function its packed context after that."""

    def __init__(
        self, name: str, fn: Callable[..., Any], shapes: Shapes, strict: bool, is_class: bool
    ) -> None:
        try:
            names = ("", *inspect.signature(fn).parameters)[not is_class :]
        except (TypeError, ValueError):
            names = ()
        super().__init__(fn, Contract.of_launcher(name, names=names, is_class=is_class), strict)
        self._shapes = shapes
        self._is_class = is_class
        # The entry counts the calls that it passes straight to the undecorated function.
        self._passed_on = bytearray(8)
        self._reported_types: set[type] = set()

    def entry_fields(self) -> dict[str, Any]:
        return {
            "launcher": self.launcher(),
            "on_miss": self._on_miss,
            "on_unsupported": self._on_unsupported,
            "constant_types": constant_types(),
            "reported": self._reported_types,
            "shapes": self._shapes.by_number,
            "python_calls": self._passed_on,
            "strict": self._strict,
        }

    def counts(self) -> collections.Counter[str]:
        counts = super().counts()
        counts["python_calls"] += struct.unpack("q", self._passed_on)[0]
        return counts

    def reset(self) -> None:
        super().reset()
        self._passed_on[:] = bytes(8)
        self._reported_types.clear()

    def fall_back(self, why: str) -> None:
        self._report(self._take_question() is not None, self._python_plan(why))

    @_compat.never_compiled
    def _on_unsupported(self, kind: type | None) -> None:
        if kind is None:
            hooked = self.can_learn and hooks.are_launch_hooks_set()
            self.fall_back(HOOKS_REASON if hooked else "it gets a tensor that plans cannot take")
        else:
            self.fall_back(f"it gets a {kind.__name__} that plans cannot take")
            self._reported_types.add(kind)

    @_compat.never_compiled
    def _on_miss(self, news: tuple[Any, bool], /, *args: Any, **kwargs: Any) -> Any:
        """The result and what follows it, or NotImplemented for the entry to pass the call on."""
        (kind, *note), needs_gradient = news
        if kind == "error":
            raise self._native_error(*note)
        key, registers, plan_id, lack = note
        call = self._read_call((needs_gradient, *args) if self._is_class else args, kwargs)
        if known := self._cache.find(plan_id):
            return self._run_python(call, known.plan)
        self._consult_stock(call, plan_id, lack)
        if _compat.triton_interprets():
            return self._run_as_asked(call, "TRITON_INTERPRET=1 is set")
        results = self._run_and_trace(call, key, list(registers), lack)
        return results if results is NotImplemented else (results[0].original, *results[1:])

    def _run(self, call: Call) -> Any:
        return NotImplemented

    def _record(self, call: Call) -> tuple[Any, Recording]:
        tensors = tensors_in((call.args, call.kwargs))
        with _compat.no_torch_function():
            before = [] if self._is_class else list(map(_compat.history_of, tensors))
        first_node = _compat.next_node_number()
        results, real = super()._record(call)
        send_nodes_to_cpu(first_node, (results, tensors))
        with _compat.no_torch_function():
            moved = any(
                _compat.history_of(t) is not was for t, was in zip(tensors, before, strict=False)
            )
            joins_graph = moved or self._returns_history(tensors, tensors_in(results))
        if call.inputs.device is None:
            real.obstacle = "its arguments name no CUDA or CPU device"
        elif joins_graph:
            real.obstacle = (
                "autograd records one of its calls. A launcher can do that only for an "
                "autograd.Function class, so wrap that class rather than its caller"
            )
            real.unsettled |= real.timed  # restore_value makes such calls
        return results, real

    def _returns_history(self, arguments: list[torch.Tensor], results: list[torch.Tensor]) -> bool:
        given = set(map(_compat.base_id, arguments))
        return any(
            _compat.base_id(t) not in given or (not self._is_class and _compat.history_of(t))
            for t in results
            if t.requires_grad and not any(t is argument for argument in arguments)
        )


def host_function_of(fn: Callable[..., Any], shapes: Shapes) -> Callable[..., Any]:
    def host_function(*args: Any, **kwargs: Any) -> Any:
        with left_alone((args, *kwargs.values())) as results:
            results.append(fn(*args, **kwargs))
        return (shapes.flatten(results[0]),)

    return standing_for(host_function, fn)
