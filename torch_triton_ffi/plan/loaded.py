"""A cache entry in the form that this process's plan runner executes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import tvm_ffi

from .. import _native
from .._fork import ForkSafeLock
from .._native.miss import Registers
from ..backends.variants import native_kernel
from ..kernel import dlpack
from ..kernel.arguments import bits_to_float
from ..kernel.parameters import Record
from .assemble import Assembler
from .entry import CacheEntry
from .expr import Expr, Number, leaves_of
from .state import Read, StateGuard
from .steps import Constant, Foreign, Launch, Load, Range

# Gives the value that an expression has on one call.
Evaluator = Callable[[Expr], Number]

_ids_lock = ForkSafeLock()
_next_id = 0


def take_entry_ids(count: int) -> int:
    """Reserves `count` consecutive entry IDs, and returns the first."""
    global _next_id
    with _ids_lock:
        _next_id += count
        return _next_id - count


def _with_addresses(inputs: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """A program that reads an address fails if `inputs` is not a `Registers`."""
    if isinstance(inputs, Registers):
        return list(inputs), list(inputs.addresses), list(inputs.storages)
    return list(inputs), [], []


class LoadedEntry(Assembler):
    """A cache entry with its `record`, whose steps hold this process's kernels and ops.

    `on_compile` is called whenever one of its launches makes Triton compile a new variant. The
    methods that take `inputs` take a call's registers, as a Miss has them.
    """

    def __init__(self, entry: CacheEntry, on_compile: Callable[[], None]) -> None:
        self._on_compile = on_compile
        self.state = StateGuard(entry.reads)
        super().__init__(entry)
        self.id = take_entry_ids(1)
        self._tuned_for = _native.plan.key_set() if entry.tuning_key else None
        # The tuning keys that the entry serves.
        self.admitted: set[tuple[int, ...]] = set()
        self._captures = _native.plan.captures()
        self.record = tvm_ffi.convert(
            self.fields
            | {
                "id": self.id,
                "is_native": entry.plan is not None,
                "tuning_key": self._tuning_key,
                "tuned_for": self._tuned_for,
                "captures": self._captures,
            }
            | ({"state_holds": self.state.native_check} if entry.reads else {})
        )
        self.fields = {}

    def evaluate(self, inputs: Sequence[int]) -> Evaluator | None:
        """The values that C++ computes for the expressions, or None if a guard fails."""
        registers = _native.plan.evaluate(self.record, *_with_addresses(inputs))
        if registers is None:
            return None

        def value_of(expr: Expr) -> Number:
            bits = registers[self._program.registers[expr]]
            return bits_to_float(bits) if expr.type is float else expr.type(bits)  # type: ignore[no-any-return]

        return value_of

    def _key_of(self, inputs: Sequence[int]) -> tuple[int, ...] | None:
        registers = _native.plan.evaluate(self.record, *_with_addresses(inputs))
        return None if registers is None else tuple(registers[i] for i in self._tuning_key)

    def is_tuned_for(self, inputs: Sequence[int]) -> bool:
        return self._key_of(inputs) in self.admitted

    def admit(self, inputs: Sequence[int]) -> None:
        """Lets the entry serve the tuning key of this call.

        Note [Tuned plans]
        A plan holds one config for each autotuner, so its entry serves only the tuning keys for
        which Triton has been seen to choose those configs. A call with a new key runs once as
        Python. If Triton chooses the same configs, the key is admitted with no new trace.
        """
        key = self._key_of(inputs)
        if self._tuned_for and key and key not in self.admitted:
            self.admitted.add(key)
            _native.plan.admit(self._tuned_for, key)

    def failing_guard(self, inputs: Sequence[int]) -> tuple[int, Expr | None]:
        """How many registers are computed before a failure, and the guard that fails, if any."""
        reached = len(_native.plan.evaluate_until_failure(self.record, *_with_addresses(inputs)))
        return reached, self._guards.get(reached)

    def changes_since_trace(self, inputs: Sequence[int]) -> list[Read]:
        """The state that keeps this entry from serving the call. If there is any, it is stale.

        That includes the variables of a failing guard that tests nothing else.
        """
        if changed := self.state.changed_reads():
            return changed
        _, guard = self.failing_guard(inputs)
        leaves = leaves_of(guard) if guard else []
        if any(leaf.op == "input" for leaf in leaves):
            return []
        return list(map(self.state.read_of, leaves))

    def reasons_not_captured(self) -> Sequence[str]:
        """See `Reasons` in csrc/runtime/capture/plan_captures.h."""
        return _native.plan.reasons_not_captured(self._captures)

    def _variable(self, variable: Expr) -> Expr:
        return Expr("address", variable.type, value=self.state.address_of(variable))

    def _device(self, device: torch.device) -> Any:
        return dlpack.to_device(device)

    def _op_fields(self, name: str, overload: str, recipes: list[Any]) -> Record:
        return {"function": _native.torch.bind_op(name, overload, recipes)}

    def _kernel_fields(self, step: Launch) -> Record:
        kernel = native_kernel(step.kernel, step.form, step.device)
        return {"kernel": kernel.handle, "compile": kernel.compiler(self._on_compile)}

    def _load(self, step: Load) -> Record:
        function = _native.bridge().load_tensors([tensor for _, _, tensor in step.tensors])
        operands = [self._operand(slot) for slot, _, _ in step.tensors]
        return {"step": "call", "function": function, "operands": operands}

    def _range(self, step: Range) -> list[Record]:
        if step.name is None:
            return [{"step": "exit range"}]
        return [{"step": "enter range", "name": step.name}]

    def _foreign(self, step: Foreign) -> Record:
        operands: list[Record] = []

        def recipe(argument: Any) -> list[Any]:
            """Says how to build one argument, for FfiRecipe in csrc/torch/ffi/function_step.cc."""
            if isinstance(argument, list):
                return ["list", *map(recipe, argument)]
            if isinstance(argument, Constant):
                return ["constant", argument.value]
            return self._recipe(argument, operands)

        recipes = list(map(recipe, step.arguments))
        operands.append(self._operand(step.result))
        is_loaded = isinstance(step.function, tvm_ffi.Function)
        function = _native.torch.bind_function(
            step.function if is_loaded else step.function.loaded(),
            step.name,
            step.gives_none,
            recipes,
        )
        return {"step": "call", "function": function, "operands": operands}
