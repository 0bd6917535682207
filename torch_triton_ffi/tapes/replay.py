"""Runs a tape's backward, by building eager mode's graph again and having autograd run it.

Each entry is called once more with autograd on, but nothing is computed. Its tensors are
placeholders, which have a layout and no memory. Autograd makes the same node as in the forward, and
saves the same tensors in the same order. A pack hook replaces each by the real saved
tensor, which the node gets when it runs.
"""

import collections
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from .. import _compat
from .._errors import TffRuntimeError
from ..autograd.backward_arguments import Grads
from ..autograd.layout import PackedContext
from ..autograd.native import CONTEXT_CHANGED
from ..kernel.arguments import leaves, map_leaves, tensors_in
from ..trace.current import float_of
from .function_nodes import Backward, RealSaved, derive_from, with_node
from .tape import Arithmetic, FormulaEntry, Given, NewTensor, OpEntry, Tape, Value


def differentiate(tape: Tape, grads: Grads, saved: list[Any], numbers: Sequence[Any]) -> list[Any]:
    """Returns a gradient or None for each of the tape's inputs.

    csrc/torch/autograd/tape_node.h adds to two of the arguments. After the tape's `numbers` come
    the positions of the inputs that need no gradient this time. With `create_graph=True`, `grads`
    ends with a tensor for each input that has that input's history.

    It empties `saved`, so that autograd can free each of those tensors as early as in eager mode.
    """
    grads, histories = grads[: len(tape.outputs)], grads[len(tape.outputs) :]
    unneeded = {int(position) for position in numbers[tape.number_count :]}
    with _compat.no_torch_function():
        with_history = [tensor for tensor in tensors_in((grads, saved)) if tensor.requires_grad]
        replay = _Replay(tensors_in(grads)[0], saved, numbers)
        saved.clear()
        inputs, outputs = replay.build_graph(tape, histories)
    roots = [pair for pair in zip(outputs, grads, strict=True) if pair[1] is not None]
    needed = {i: tensor for i, tensor in enumerate(inputs) if i not in unneeded}
    used_outputs, their_grads = zip(*roots, strict=True)
    found = _compat.run_autograd_engine(used_outputs, their_grads, list(needed.values()))
    if not histories:
        given = set(map(id, with_history))
        found = tuple(_without_history(gradient, given) for gradient in found)
    by_position = dict(zip(needed, found, strict=True))
    results = [by_position.get(position) for position in range(len(inputs))]
    return [*results, *CONTEXT_CHANGED] if replay.changed_contexts else results


def _without_history(gradient: torch.Tensor | None, given: set[int]) -> torch.Tensor | None:
    """A view of an unpacked tensor would keep the replayed graph alive."""
    with _compat.no_torch_function():
        is_from_replay = (
            gradient is not None and gradient.requires_grad and id(gradient) not in given
        )
        return gradient.detach() if gradient is not None and is_from_replay else gradient


def _unpack(saved: RealSaved | None) -> torch.Tensor:
    if saved is None:
        raise TffRuntimeError(
            "a second derivative needs a tensor that a launcher's forward has saved, but it was "
            "freed or overwritten before the first. Pass retain_graph=True to earlier backward "
            "calls, and write to a clone."
        )
    # Autograd checks no version behind a hook, and a second derivative may run much later.
    with _compat.no_torch_function():
        if _compat.version_of(saved.tensor) != saved.version:
            raise TffRuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation, after a launcher's backward read it. Write to a clone of it."
            )
    return saved.tensor


class _Replay(_compat.ThreadLocalDispatchMode):
    """Builds one graph. As a mode, it answers the op of the running entry with placeholders."""

    def __init__(self, grad: torch.Tensor, saved: Sequence[Any], numbers: Sequence[Any]) -> None:
        super().__init__()
        self._fake_mode = _compat.fake_mode_of(grad) or _compat.new_fake_mode(
            _compat.new_shape_env()
        )
        self._saved = collections.deque(
            None if tensor is None else RealSaved(tensor, _compat.version_of(tensor))
            for tensor in saved
        )
        self._numbers = numbers
        self._values: dict[Any, Any] = {}
        # The running entry, and the first tensor that its op is given.
        self._expected: tuple[OpEntry, torch.Tensor] | None = None
        self.changed_contexts: list[bool] = []

    def build_graph(self, tape: Tape, histories: Grads) -> tuple[list[Any], list[Any]]:
        """Returns the placeholders of the tape's inputs and outputs."""
        hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)
        with (
            _compat.outside_transforms(),
            _compat.unobserved(),
            _compat.recording_gradients(),
            _compat.without_autocast(),
            hooks,
            self,
        ):
            self._resolved(tape.constants)
            for idle in self._resolved(tape.idle_inputs):
                idle.requires_grad_()
            inputs = self._resolved(tape.inputs)
            for tensor, history in itertools.zip_longest(inputs, histories):
                tensor.requires_grad_() if history is None else derive_from(history, tensor)
            for entry in tape.entries:
                self._call_op(entry) if isinstance(entry, OpEntry) else self._call_formula(entry)
        outputs = self._resolved(tape.outputs)
        self._values.clear()
        return list(inputs), list(outputs)

    def _pack(self, placeholder: torch.Tensor) -> Any:
        return self._saved.popleft()

    def _resolved(self, value: Any) -> Any:
        return map_leaves(self._leaf, value)

    def _leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, Value):
            return self._values[leaf]
        if isinstance(leaf, NewTensor):
            sizes, strides, offset = self._resolved((leaf.sizes, leaf.strides, leaf.offset))
            with _compat.without_dispatch_modes():
                tensor = _compat.new_fake_tensor(
                    self._fake_mode, sizes, strides, offset, leaf.dtype, leaf.device, False
                )
            self._values[leaf.value] = tensor
            return tensor
        if isinstance(leaf, Given):
            number = self._numbers[leaf.index]
            return float_of(number) if leaf.is_float else number
        if isinstance(leaf, Arithmetic):
            if leaf not in self._values:
                operands = map(self._leaf, (leaf.left, leaf.right))
                self._values[leaf] = getattr(operator, leaf.operator)(*operands)
            return self._values[leaf]
        return leaf

    def _call_op(self, entry: OpEntry) -> None:
        args, kwargs = self._resolved((entry.args, entry.kwargs))
        self._expected = entry, tensors_in((args, kwargs))[0]
        result = entry.op(*args, **kwargs)
        for recorded, tensor in zip(leaves(entry.result), leaves(result), strict=True):
            if isinstance(recorded, NewTensor):
                self._values[recorded.value] = tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Autograd makes calls of its own too, as when it brings the history of a view up to date.
        if self._expected and func is self._expected[0].op:
            entry, first = self._expected
            if tensors_in((args, kwargs))[0] is first:
                self._expected = None
                return self._resolved(entry.result)
        return func(*args, **(kwargs or {}))

    def _call_formula(self, entry: FormulaEntry) -> None:
        def run() -> tuple[list[torch.Tensor], PackedContext]:
            outputs, intermediates, numbers = map(
                list, self._resolved((entry.outputs, entry.intermediates, entry.numbers))
            )
            return outputs, PackedContext(entry.layout, intermediates, numbers)

        note_change = functools.partial(self.changed_contexts.append, True)
        backward = entry.find_backward and Backward(entry.find_backward, note_change)
        results = with_node(entry.layout.op_name, backward, self._resolved(entry.inputs), run)
        self._values.update(zip(entry.results, results, strict=True))
