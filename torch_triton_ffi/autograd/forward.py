"""Gives a forward its `ctx`, and packs what the forward leaves there. Every forward comes here."""

import contextlib
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from .. import _compat
from ..kernel.arguments import tensors_in
from ..trace.current import refuse_tracing
from ..user_code.reach import names_in
from .context import Context, flags_of
from .formula import Formula
from .layout import LayoutFields, PackedContext, layout_with
from .values import Dropped, Kind, Packer, kinds_in

_REFLECTION = {"vars", "dir", "__dict__"}


class ForwardCall:
    """One call of a formula's forward half. Pass `context` to the user's code, then call `pack`.

    `inputs` has a value for every argument. `needs` says which of its tensors need a gradient.
    """

    def __init__(
        self, op_name: str, formula: Formula, inputs: Sequence[Any], needs: Sequence[bool]
    ) -> None:
        self._formula = formula
        self._inputs = self._seen_by_autograd(inputs)
        self._input_flags = flags_of(self._inputs, needs)
        self.context = Context(op_name, formula.policy, self._input_flags)

    def _seen_by_autograd(self, values: Sequence[Any]) -> Sequence[Any]:
        """Only an op's autograd looks for tensors inside lists."""
        if self._formula.policy.forward_is_op:
            return values
        return [value if isinstance(value, torch.Tensor) else None for value in values]

    def pack(
        self, outputs: Sequence[Any], *, has_tangents: bool = False, is_watched: bool = False
    ) -> PackedContext:
        """Packs `context`. See Note [Packed context] in layout.py.

        `is_watched` says that the call is not inside a host function. Modes and transforms then see
        its torch calls, and its tensors may be subclasses.
        """
        with _compat.no_torch_function():
            return self._pack(self._seen_by_autograd(outputs), has_tangents, is_watched)

    def _pack(self, outputs: Sequence[Any], has_tangents: bool, is_watched: bool) -> PackedContext:
        context, state = self.context, self.context._tff_state
        is_op = state.policy.forward_is_op
        inputs, output_tensors = tensors_in(self._inputs), tensors_in(outputs)
        known = inputs + output_tensors
        finds_views = is_op and (not is_watched or all(map(_compat.is_plain, known)))
        aliased = _aliased_positions(inputs, is_watched) if finds_views else ()
        packer = Packer(state, list(known), finds_views, aliased)
        attributes = {
            name: value if packer.is_describable(value) or self._may_be_read(name) else Dropped
            for name, value in vars(context).items()
        }
        for_jvp = state.saved_for_forward if has_tangents else ()
        packer.add_bases(tensors_in((context.saved_tensors, for_jvp, attributes)))
        saved = [packer.pack(context.saved_tensors), packer.pack(for_jvp)]
        saved_count = len(packer.sources)
        recipe = [Kind.TUPLE, *saved, packer.pack(attributes)]
        if packer.objects:
            refuse_tracing(
                f"it keeps a {type(packer.objects[0]).__name__} on ctx; "
                "keep what that object is made from"
            )
        if Kind.HOLDING_TENSORS in kinds_in(recipe):
            packer.add_stand_in()
        intermediates = packer.tensors[len(known) :]
        if packer.objects:
            with _compat.unobserved() if is_watched else contextlib.nullcontext():
                intermediates.append(torch.empty(0, device=known[0].device))
            vars(intermediates[-1].untyped_storage())["objects"] = packer.objects
        differentiable = (
            (output.is_floating_point() or output.is_complex())
            and not any(output is marked for marked in state.non_differentiable)
            for output in output_tensors
        )
        fields = LayoutFields(
            inputs=self._input_flags,
            outputs=flags_of(outputs, differentiable),
            materializes_grads=state.materializes_grads,
            sources=packer.sources,
            recipe=recipe,
            has_tangents=has_tangents,
            dirty=[any(output is t for t in state.dirty) for output in output_tensors],
            saved_count=len(packer.sources) if is_op else saved_count,
        )
        layout = layout_with(state.op_name, self._formula, fields.text)
        return PackedContext(layout, intermediates, packer.numbers)

    def _may_be_read(self, attribute: str) -> bool:
        """Whether the backward or the jvp may read this attribute, which holds a Python object.

        A forward often leaves a grid function on `ctx` that nothing reads, and keeping it would
        make the call run as Python. No backward has run yet, so this has to go by the names in the
        code. A wrong guess cannot give a wrong gradient, because reading a dropped object raises.
        """
        readers = filter(None, (self._formula.backward, self._formula.jvp))
        mentioned = [names_in(reader) for reader in readers]
        return not all(mentioned) or any(names & {attribute, *_REFLECTION} for names in mentioned)


def _aliased_positions(inputs: list[torch.Tensor], is_watched: bool) -> set[int]:
    """The positions of the inputs that cannot be told apart by a view taken from one of them.

    Inside the hidden forward those are only the very same tensors, thanks to `told_apart`.
    """
    is_alias = _compat.shares_memory if is_watched else operator.is_
    pairs = itertools.combinations(range(len(inputs)), 2)
    return {i for pair in pairs if is_alias(inputs[pair[0]], inputs[pair[1]]) for i in pair}
