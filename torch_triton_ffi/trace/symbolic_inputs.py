"""Chooses a symbol or a guarded constant for each number that a trace starts from."""

import functools
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from .. import _compat
from ..plan import expr
from .inputs import TensorInput
from .symbols import Symbols


def static_sizes_of(name: str, fake: torch.Tensor) -> list[str]:
    """The names of those sizes of the argument `name` that are no symbols in `fake`."""
    sizes = () if fake.is_nested else fake.shape
    return [f"{name}.size({dim})" for dim, size in enumerate(sizes) if _compat.is_static(size)]


class SymbolicInputs:
    """The sizes, strides and scalars of one trace's arguments.

    With `symbolic`, every number is a symbol unless `symbols` keeps it constant. Without it, the
    trace is exact: sizes, strides and scalars are constants, and a guard checks each of them.

    With `shares_sizes`, the arguments' sizes that are equal in this call get one symbol, and guards
    that they are equal. A symbol costs milliseconds, and a model has few distinct sizes.

    The sizes that `fixed` names are known not to vary. They are guarded constants in any trace.
    """

    def __init__(
        self, symbols: Symbols, symbolic: bool, shares_sizes: bool, fixed: Collection[str]
    ) -> None:
        self._symbols = symbols
        self._symbolic = symbolic
        self._shares_sizes = shares_sizes
        self._fixed = fixed
        # The first of the arguments' numbers with each value, as its source and its symbol.
        self._shared: dict[tuple[int, bool], tuple[expr.Expr, Any]] = {}
        self.coincidences: set[expr.Expr] = set()  # The guards that sharing has added.

    def number(self, source: expr.Expr, hint: Any, is_size: bool = False) -> Any:
        """A SymInt or SymFloat for `source`. A number that is fixed gets `hint` and a guard."""
        if self._symbolic and source.name not in self._fixed:
            return self._symbols.define(source, hint, is_size=is_size)
        self._symbols.require_same(source, expr.const(hint))
        return hint

    def size(self, source: expr.Expr, hint: Any, is_offset: bool = False) -> Any:
        """The number for a size, stride or offset of an argument."""
        # Even an exact plan serves every offset, unless the function reads it.
        define = self._symbols.define if is_offset else functools.partial(self.number, is_size=True)
        has_symbol = is_offset or (self._symbolic and hint >= 2 and source.name not in self._fixed)
        if not (self._shares_sizes and has_symbol):
            return define(source, hint)
        if (hint, is_offset) not in self._shared:
            self._shared[hint, is_offset] = source, define(source, hint)
        first, number = self._shared[hint, is_offset]
        if first is not source:
            self.coincidences.add(guard := expr.apply("eq", source, first))
            self._symbols.require(guard)
        return number

    def layout(self, tensor: TensorInput) -> tuple[list[Any], list[Any], Any]:
        """The sizes, the strides and the storage offset of an argument's fake."""
        rank = len(tensor.sizes)

        def field(index: int, name: str) -> expr.Expr:
            return expr.input_(tensor.register + index, f"{tensor.name}.{name}")

        sizes = [
            self.size(field(dim, f"size({dim})"), size) for dim, size in enumerate(tensor.sizes)
        ]
        # A stride that spans a whole inner dimension is written as that product, as torch does.
        strides: list[Any] = [None] * rank
        spans: dict[int, Any] = {}
        for dim in sorted(range(rank), key=lambda dim: (tensor.strides[dim], -dim)):
            source, hint = field(rank + dim, f"stride({dim})"), tensor.strides[dim]
            if hint > 1 and hint in spans:
                strides[dim] = spans[hint]
                self._symbols.require_same(source, self._symbols.lower(strides[dim]))
            else:
                strides[dim] = self.size(source, hint)
            extent = sizes[dim] if tensor.sizes[dim] else 1
            spans[hint * max(tensor.sizes[dim], 1)] = strides[dim] * extent
        in_elements = expr.apply("floordiv", field(2 * rank, "byte_offset"), tensor.dtype.itemsize)
        named = replace(in_elements, name=f"{tensor.name}.storage_offset()")
        return sizes, strides, self.size(named, tensor.offset, is_offset=True)
