"""Precompiles examples of a family of calls until every call in its ranges is served.

Nothing is sampled. After each example, its plans' guards and its kernels' variants are computed for
every combination of sizes, and the next example is a combination that is still left out.
"""

import collections
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from .. import _compat
from ..kernel.arguments import leaves, tensors_in, with_tensors
from ..library.plain_layouts import is_built_in
from ..patching.usual_calls import Sizes
from ..plan.steps import Slot
from ..trace.inputs import ScalarInput, TensorInput
from . import targets
from .array_values import PlanValues, TensorValues
from .families import Family, Ranges
from .passes import Pass
from .probes import SeenCall, meta_tensor

# Takes an op, its `args` and `kwargs`, the target and the incoming gradients.
PrecompileCall = Callable[..., list[Pass]]

# How many combinations of sizes are computed at a time.
_BLOCK = 2**20
_MOST_EXAMPLES = 1024


class TooManyExamples(Exception):
    """An op's plans or kernels serve so few sizes each that they cannot cover the ranges."""


@dataclasses.dataclass(frozen=True)
class _Form:
    """A way in which the calls of a family can reach their op."""

    # Whether the arguments are contiguous copies, as in library/plain_layouts.py.
    is_plain: bool
    # A compiled graph has its casts written out, and runs with autocast off.
    is_without_autocast: bool


@dataclasses.dataclass
class _Examples:
    """The examples that have the same plans, and the kernel variants that each has compiled."""

    passes: list[Pass]
    choices: list[list[int]] = dataclasses.field(default_factory=list)


class Coverage:
    """Remembers what has been precompiled, because many families need the same plans."""

    def __init__(self, target: str | None, precompile_call: PrecompileCall) -> None:
        self._target, self._precompile_call = target, precompile_call
        self._examples: dict[Hashable, dict[Hashable, _Examples]] = collections.defaultdict(dict)

    def cover(self, family: Family, ranges: Ranges, applies: Callable[[Sizes], Any]) -> None:
        call = family.call
        plain = (False, True) if is_built_in(call.op._overload) else (False,)
        is_cast = call.autocast and call.gradients is None
        for flags in itertools.product(plain, (False, True) if is_cast else (False,)):
            for block in _blocks(ranges):
                self._cover_block(family, _Form(*flags), block, applies)

    def _cover_block(
        self, family: Family, form: _Form, block: Ranges, applies: Callable[[Sizes], Any]
    ) -> None:
        call, shape = family.call, tuple(map(len, block.values()))
        sizes = dict(zip(block, np.ix_(*block.values()), strict=True))
        numbers = family.numbers_at(sizes)
        left = np.broadcast_to(applies(sizes), shape).copy()
        # A family that was fitted to a part of the ranges may be meaningless in the rest.
        for layout in _layouts(call, numbers):
            for number in layout.registers():
                if np.any(is_negative := number < 0):
                    left &= ~is_negative
        if form.is_plain:
            numbers = _with_plain_layouts(call, numbers)
        known = self._examples[family.kind, form.is_without_autocast]
        served: dict[Hashable, _Served] = {}

        def served_by(key: Hashable) -> _Served:
            if key not in served:
                served[key] = _Served(known[key].passes, call, numbers)
            return served[key]

        for key, examples in known.items():
            for choices in examples.choices:
                if left.any():
                    left &= ~served_by(key).with_variants(choices)
        while (positions := np.flatnonzero(left)).size:
            if sum(len(examples.choices) for examples in known.values()) >= _MOST_EXAMPLES:
                raise TooManyExamples(call.op._handler.name)
            # A plan that is traced with two equal sizes may require them to be equal. The ends and
            # the middle of a range are often a model's other sizes, so the example avoids those.
            position = positions[len(positions) * 5 // 8]
            index = np.unravel_index(position, shape or (1,))[: len(shape)]
            passes = self._precompile(call, _at(numbers, shape, index), form)
            key = tuple(one.loaded.id for one in passes)
            examples = known.setdefault(key, _Examples(passes))
            examples.choices.append(_at(served_by(key).choices, shape, index))
            left &= ~served_by(key).with_variants(examples.choices[-1])
            left[index] = False

    def _precompile(self, call: SeenCall, numbers: list[int], form: _Form) -> list[Pass]:
        device = call.inputs.device or torch.device("cpu")
        layouts = iter(_layouts(call, numbers))
        tensors: dict[int, torch.Tensor] = {}

        def next_tensor(dtype: torch.dtype) -> torch.Tensor:
            sizes, strides, byte_offset = next(layouts)
            return meta_tensor(sizes, strides, byte_offset // dtype.itemsize, dtype)

        for given in call.inputs.tensors:
            tensor = next_tensor(given.dtype)
            if given.device != device:  # It is a CPU scalar beside tensors on a GPU.
                tensor = torch.zeros_like(tensor, device=given.device)
            tensors.setdefault(given.identity, tensor.requires_grad_(given.requires_grad))

        def argument(leaf: TensorInput | ScalarInput) -> Any:
            if isinstance(leaf, TensorInput):
                return tensors[leaf.identity]
            return numbers[leaf.register] if isinstance(leaf.value, int) else leaf.value

        seen = (next_tensor(grad.dtype) for grad in tensors_in(call.gradients))
        gradients = with_tensors(call.gradients, seen)
        target = self._target or (targets.target_of(device) if device.type == "cuda" else "cpu")
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch.cuda.device(device if device.type == "cuda" else -1))
            modes.enter_context(torch.set_grad_enabled(gradients is not None))
            if form.is_without_autocast or not call.autocast:
                modes.enter_context(_compat.without_autocast())
            else:
                modes.enter_context(call.autocast.entered())
            return self._precompile_call(call.op, call.inputs.rebuild(argument), target, gradients)


def _blocks(ranges: Ranges) -> Iterator[Ranges]:
    if math.prod(map(len, ranges.values())) <= _BLOCK:
        yield ranges
        return
    name = max(ranges, key=lambda name: len(ranges[name]))
    half = len(ranges[name]) // 2
    for part in (ranges[name][:half], ranges[name][half:]):
        yield from _blocks(ranges | {name: part})


def _at(arrays: Sequence[Any], shape: tuple[int, ...], index: Any) -> list[int]:
    return [int(np.broadcast_to(a, shape)[index] if np.ndim(a) else a) for a in arrays]


def _starts(call: SeenCall) -> Iterator[tuple[int, int]]:
    """For each argument and then each gradient, its first place among the numbers, and its rank."""
    yield from ((tensor.register, len(tensor.sizes)) for tensor in call.inputs.tensors)
    first = call.inputs.register_count
    for grad in tensors_in(call.gradients):
        yield first, grad.dim()
        first += 2 * grad.dim() + 1


def _layouts(call: SeenCall, numbers: Sequence[Any]) -> list[TensorValues]:
    return [TensorValues.read(numbers, *start) for start in _starts(call)]


def _with_plain_layouts(call: SeenCall, numbers: Sequence[Any]) -> list[Any]:
    changed = list(numbers)
    for first, rank in _starts(call):
        plain = TensorValues.read(numbers, first, rank).plain().registers()
        changed[first : first + len(plain)] = plain
    return changed


class _Served:
    """Which of many calls the plans of one example serve, in every pass."""

    def __init__(self, passes: list[Pass], call: SeenCall, numbers: Sequence[Any]) -> None:
        self._holds: Any = np.True_
        self.choices: list[Any] = []
        # The dispatcher may have turned an int into a float, so those come from the example.
        registers = list(numbers[: call.inputs.register_count])
        for scalar in passes[0].inputs.scalars:
            if isinstance(scalar.value, float):
                registers[scalar.register] = passes[0].inputs.registers[scalar.register]
        layouts = iter(_layouts(call, numbers)[len(call.inputs.tensors) :])
        seen = [None if grad is None else next(layouts) for grad in call.gradients or ()]
        forward = None
        for one in passes:
            if forward is None or one.context is None:
                values = forward = PlanValues(one.loaded, one.inputs, registers)
            else:
                values = PlanValues(one.loaded, one.inputs, _backward_registers(one, forward, seen))
            self._holds = self._holds & values.guards_hold()
            if not self._holds.any():
                return
            self.choices += values.variant_choices()

    def with_variants(self, choices: list[int]) -> Any:
        """Which calls pass the guards, and use the kernel variants that `choices` stands for."""
        holds = self._holds
        for ours, theirs in zip(self.choices, choices, strict=False):
            if np.ndim(ours) and not (same := ours == theirs).all():
                holds = holds & same
            elif not np.ndim(ours) and ours != theirs:
                return np.False_
        return holds


def _backward_registers(
    backward: Pass, forward: PlanValues, seen: list[TensorValues | None]
) -> list[Any]:
    """The registers of a backward, in the order of autograd/backward_arguments.py."""
    assert backward.context is not None
    *results, intermediates, _, numbers = forward.plan.results
    outputs, others = (
        [forward.tensors[slot.index] for slot in leaves(part) if isinstance(slot, Slot)]
        for part in (results, intermediates)
    )
    sources = [*forward.arguments, *outputs, *others]
    given = zip(backward.inputs.args[0], seen, outputs, strict=True)
    tensors = [
        layout if layout and backward.has_seen_gradients else out.plain()
        for grad, layout, out in given
        if grad is not None
    ]
    tensors += [sources[source] for source in backward.context.sources]
    return [*(n for tensor in tensors for n in tensor.registers()), *map(forward.of, numbers)]
