"""Writes the notes of a trace as a tape's entries, which mention no fake and no symbol."""

from typing import Any

import torch

from .. import _compat
from .._errors import Untraceable
from ..autograd.backward_arguments import grad_name, saved_name
from ..kernel.arguments import map_leaves
from ..plan.expr import Expr, reinterpreted
from ..trace.inputs import by_name
from ..trace.symbolic_inputs import static_sizes_of
from ..trace.symbols import SYMBOLIC, Symbols
from .notes import FormulaCall, Note, OpCall
from .tape import Arithmetic, FormulaEntry, Given, NewTensor, OpEntry, Tape, Value

# Operands are shared, so a deeper formula could take exponential time to write and to read.
_DEEPEST_ARITHMETIC = 6


class Numbers:
    """Collects the numbers that the forward's plan must compute for its nodes."""

    def __init__(self, symbols: Symbols, needs_offsets: bool) -> None:
        self._symbols = symbols
        self._given: dict[Expr, Given] = {}
        self.exprs: list[Expr] = []
        # Each argument's offset is a number of its own, so offsets are left out where they can be.
        self.needs_offsets = needs_offsets

    def encode(self, value: Any) -> Any:
        """A symbolic number in a tape's terms. Any other value stays as it is."""
        if not isinstance(value, SYMBOLIC):
            return value
        if isinstance(value, torch.SymBool):
            return self._symbols.pin(value)
        return self._encode(self._symbols.lower(value), _DEEPEST_ARITHMETIC)

    def _encode(self, expr: Expr, depth: int) -> Any:
        if expr.op == "const":
            return expr.value
        is_polynomial = expr.op in ("add", "sub", "mul") and depth > 0
        if is_polynomial and all(operand.type is int for operand in expr.operands):
            return Arithmetic(expr.op, *(self._encode(each, depth - 1) for each in expr.operands))
        if expr not in self._given:
            self._given[expr] = Given(len(self.exprs), expr.type is float)
            self.exprs.append(reinterpreted(expr) if expr.type is float else expr)
        return self._given[expr]


class TapeWriter:
    """Writes one tape. Add its notes in order, and ask for it once every writer has its notes."""

    def __init__(self, numbers: Numbers) -> None:
        self._numbers = numbers
        self._values: dict[int, Value] = {}
        self._entries: list[OpEntry | FormulaEntry] = []
        # The tensors that come from before this tape, and their declarations by id.
        self.inputs: list[torch.Tensor] = []
        self._declared: dict[int, NewTensor] = {}
        # By their ids, the tensors that get their histories on this tape.
        self.changed: dict[int, torch.Tensor] = {}

    def add(self, note: Note) -> None:
        for tensor, requires_grad in note.used:
            if id(tensor) not in self._values:
                self._declared[id(tensor)] = self._new(tensor)
                self.inputs += [tensor] if requires_grad else []
                # A write through a view may give a constant its history.
                if tensor.requires_grad and not requires_grad:
                    self.changed[id(tensor)] = tensor
        call = note.call
        self._entries.append(self._op(call) if isinstance(call, OpCall) else self._formula(call))
        self.changed |= {id(tensor): tensor for tensor in (*note.made, *note.written)}

    def tape(
        self, inputs: list[torch.Tensor], outputs: list[torch.Tensor], saved: list[torch.Tensor]
    ) -> Tape:
        """`inputs` are those of `self.inputs` that the node is to have edges to."""
        with_edges, with_grad = set(map(id, inputs)), set(map(id, self.inputs))
        declared = self._declared.items()
        backward_arguments = {grad_name(i): output for i, output in enumerate(outputs)}
        backward_arguments |= {saved_name(i): tensor for i, tensor in enumerate(saved)}
        return Tape(
            inputs=tuple(self._declared[id(tensor)] for tensor in inputs),
            idle_inputs=tuple(
                new for key, new in declared if key in with_grad and key not in with_edges
            ),
            constants=tuple(new for key, new in declared if key not in with_grad),
            entries=tuple(self._entries),
            outputs=tuple(self._values[id(tensor)] for tensor in outputs),
            number_count=len(self._numbers.exprs),
            fixed_sizes=frozenset(
                size for pair in backward_arguments.items() for size in static_sizes_of(*pair)
            ),
        )

    def _value_of(self, tensor: torch.Tensor) -> Value:
        return self._values.setdefault(id(tensor), Value(len(self._values)))

    def _new(self, tensor: torch.Tensor) -> NewTensor:
        geometry = tensor.shape, tensor.stride()
        sizes, strides = (tuple(map(self._numbers.encode, each)) for each in geometry)
        offset = self._numbers.encode(tensor.storage_offset()) if self._numbers.needs_offsets else 0
        return NewTensor(
            self._value_of(tensor), tensor.dtype, tensor.device, sizes, strides, offset
        )

    def _leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return self._values.get(id(leaf)) or self._new(leaf)
        return self._numbers.encode(leaf)

    def _op(self, call: OpCall) -> OpEntry:
        schema = _compat.schema_of(call.op)
        values = by_name(schema, call.args, call.kwargs)
        for formal in schema.arguments:
            is_number = isinstance(values[formal.name], (int, float, complex, *SYMBOLIC))
            if (
                is_number
                and str(formal.type) == "Tensor"
                and not _compat.takes_numbers_as_tensors(call.op)
            ):
                raise Untraceable(f"it passes a number to {call.op}; pass a tensor")
        return OpEntry(
            call.op, *map_leaves(self._leaf, (tuple(call.args), call.kwargs, call.result))
        )

    def _formula(self, call: FormulaCall) -> FormulaEntry:
        inputs, outputs = (tuple(map(self._leaf, each)) for each in (call.inputs, call.outputs))
        # An intermediate's placeholder is only saved, so it needs neither a layout nor a value.
        intermediates = tuple(
            self._values[id(tensor)]
            if id(tensor) in self._values and tensor.requires_grad
            else NewTensor(Value(-1), tensor.dtype, tensor.device, (), (), 0)
            for tensor in call.packed.intermediates
        )
        return FormulaEntry(
            call.find_backward,
            call.packed.layout,
            inputs,
            outputs,
            tuple(map(self._value_of, call.results)),
            intermediates,
            tuple(map(self._numbers.encode, call.packed.numbers)),
        )
