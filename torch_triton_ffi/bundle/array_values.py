"""Computes a plan's expressions for many calls at once, each register being a NumPy array.

The operations are those of csrc/runtime/plan/program.cc, which computes them for one call.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends.variants import native_kernel
from ..kernel.arguments import bits_to_float
from ..plan.expr import MATH_FUNCTIONS, Expr, operands_first
from ..plan.loaded import LoadedEntry
from ..plan.steps import Allocate, Call, Launch, Pointer, Slot, View
from ..trace.inputs import Inputs


def _bit_length(value: Any) -> Any:
    return np.searchsorted(2 ** np.arange(63), np.abs(value), side="right")


def _whole(rounding: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: rounding(value).astype(np.int64)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in (*MATH_FUNCTIONS, "gcd", "mod")},
    **{name: _whole(getattr(np, name)) for name in ("floor", "ceil", "trunc", "round")},
    **dict.fromkeys(("add", "fadd"), np.add),
    **dict.fromkeys(("sub", "fsub"), np.subtract),
    **dict.fromkeys(("mul", "fmul"), np.multiply),
    **dict.fromkeys(("eq", "feq"), np.equal),
    **dict.fromkeys(("lt", "flt"), np.less),
    **dict.fromkeys(("le", "fle"), np.less_equal),
    "ne": np.not_equal,
    "not": np.logical_not,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "select": np.where,
    "min": np.minimum,
    "max": np.maximum,
    "floordiv": np.floor_divide,
    "pow": lambda base, exponent: np.power(base, np.maximum(exponent, 0)),
    "bit_length": _bit_length,
    "next_power_of_2": lambda value: np.where(value < 1, 0, 2 ** _bit_length(value - 1)),
    "float": lambda value: value.astype(np.float64),
    "bits": lambda value: value.view(np.int64 if value.dtype == np.float64 else np.float64),
    "fdiv": np.divide,
    "fpow": np.power,
    "fneg": np.negative,
    "fabs": np.abs,
}


class TensorValues(NamedTuple):
    """A tensor's layout in each of the calls."""

    sizes: Sequence[Any]
    strides: Sequence[Any]
    byte_offset: Any = 0

    @classmethod
    def read(cls, registers: Sequence[Any], first: int, rank: int) -> "TensorValues":
        own = registers[first : first + 2 * rank + 1]
        return cls(own[:rank], own[rank:-1], own[-1])

    def registers(self) -> list[Any]:
        return [*self.sizes, *self.strides, self.byte_offset]

    def plain(self) -> "TensorValues":
        """The layout of a new contiguous tensor of these sizes."""
        strides: list[Any] = [1]
        for size in reversed(self.sizes[1:]):
            strides.insert(0, strides[0] * np.maximum(size, 1))
        return TensorValues(self.sizes, strides[: len(self.sizes)])


class PlanValues:
    """One plan on many calls, which are like `inputs` but for their `registers`."""

    def __init__(self, loaded: LoadedEntry, inputs: Inputs, registers: Sequence[Any]) -> None:
        assert loaded.entry.plan is not None
        self.plan, self._loaded = loaded.entry.plan, loaded
        self._inputs, self._registers = inputs, registers
        self._values: dict[Expr, Any] = {}
        starts = ((tensor.register, len(tensor.sizes)) for tensor in inputs.tensors)
        self.arguments = [TensorValues.read(registers, *start) for start in starts]

    def of(self, root: Expr) -> Any:
        with np.errstate(all="ignore"):  # A guard rejects each call that divides by zero.
            for expr in operands_first(root, done=self._values):
                dtype = np.float64 if expr.type is float else np.int64
                self._values[expr] = np.asarray(self._compute(expr), dtype)
        return self._values[root]

    def _compute(self, expr: Expr) -> Any:
        match expr.op:
            case "const":
                return expr.value
            case "input":
                register = self._registers[int(expr.value)]
                return bits_to_float(register) if expr.type is float else register
            case "variable":
                return self._loaded.state.latest_value_of(expr)
            case "shares_storage":
                return self._inputs.shares_storage(self._inputs.tensors[int(expr.value)])
        return _OPERATIONS[expr.op](*(self._values[operand] for operand in expr.operands))

    def guards_hold(self) -> Any:
        holds = np.True_
        for guard in self._loaded.entry.guards:
            own = self.of(guard) != 0
            # Most guards hold everywhere, and skipping those keeps `holds` small.
            if not own.all() and not (holds := holds & own).any():
                break
        return holds

    @functools.cached_property
    def tensors(self) -> dict[int, TensorValues]:
        """The layout of the tensor in each slot, by the slot's index."""
        found = dict(enumerate(self.arguments))

        def add(slot: Slot, layout: Any, byte_offset: Any = 0) -> None:
            sizes, strides = (list(map(self.of, part)) for part in (layout.sizes, layout.strides))
            found[slot.index] = TensorValues(sizes, strides, byte_offset)

        for step in self.plan.steps:
            if isinstance(step, Allocate):
                add(step.slot, step.layout)
            elif isinstance(step, View):
                start = found[step.base.index].byte_offset
                add(step.slot, step.layout, start + self.of(step.byte_offset))
            elif isinstance(step, Call):
                for result in filter(None, step.results):
                    add(*result)
        return found

    def variant_choices(self) -> Iterator[Any]:
        """Yields all that chooses a kernel's variant or config. Calls that agree on it share those.

        This mirrors ParameterRule in csrc/include/tff/detail/variant_cache.h.
        """
        if self.plan.provenance.is_tuned_narrowly:
            yield from map(self.of, self._loaded.entry.tuning_key)
        for step in self.plan.steps:
            if not isinstance(step, Launch):
                continue
            rules = native_kernel(step.kernel, step.form, step.device).rules
            for rule, argument in zip(rules, step.arguments.values(), strict=True):
                if isinstance(argument, Pointer):
                    value = self.tensors[argument.base.index].byte_offset
                    value = value + self.of(argument.byte_offset)
                elif isinstance(argument, Expr) and rule["is_constexpr"]:
                    yield self.of(argument).view(np.int64)
                    continue
                elif isinstance(argument, Expr) and argument.type is int:
                    value = self.of(argument)
                    yield value != value.astype(np.int32)
                    yield (value == 1) & rule["on_value"]
                else:
                    continue
                if rule["on_value"] and rule["on_alignment"]:
                    yield value % 16 == 0
