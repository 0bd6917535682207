"""Decides which elementwise results get an array. The rest are computed in their users' loops."""

import collections
import itertools
from dataclasses import dataclass, field

from . import atomics, elementwise
from .ir import Block, Operation, Value

_VIEWS = {"tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape"}
# Cheap to repeat, and what addresses and masks are made of: an array would hide their pattern.
_INDEXING = {
    *(*_VIEWS, "tt.addptr", "tt.bitcast", "arith.cmpi", "arith.andi", "arith.shli"),
    *("arith.addi", "arith.subi", "arith.muli", "arith.extsi", "arith.extui", "arith.trunci"),
}
_MAY_WRITE = {*atomics.NAMES, "tt.store", "tt.call"}
# Expressions are built and written out recursively.
_DEEPEST_EXPRESSION = 48


def is_view(operation: Operation) -> bool:
    """Whether it only adds, drops or repeats dimensions of size 1."""
    if operation.name != "tt.reshape":
        return operation.name in _VIEWS
    before, after = (
        [size for size in value.type.shape if size != 1]
        for value in (*operation.operands, *operation.results)
    )
    return before == after


@dataclass
class _Demand:
    # The operations in whose loops the value would be computed.
    loops: set[Operation] = field(default_factory=set)
    # It is read many times over, or while memory is being written.
    wants_array: bool = False
    depth: int = 0


class _Planner:
    def __init__(self) -> None:
        self.stored: set[Value] = set()
        self._demands: dict[Value, _Demand] = collections.defaultdict(_Demand)

    def visit(self, block: Block) -> None:
        """Goes backward, so that a value's uses are known before it is decided on."""
        writes = (any(op.name in _MAY_WRITE for op in outer.walk()) for outer in block.operations)
        counts = itertools.accumulate(writes, initial=0)
        writes_before = dict(zip(block.operations, counts, strict=False))
        for operation in reversed(block.operations):
            for inner in reversed(operation.blocks()):
                self.visit(inner)
            demand = _Demand({operation})
            if operation.name in elementwise.NAMES or is_view(operation):
                (result,) = operation.results
                if self._needs_array(operation, writes_before):
                    self.stored.add(result)
                else:
                    demand = self._demands[result]
            self._pass_on(operation, demand)

    def _needs_array(self, operation: Operation, writes_before: dict[Operation, int]) -> bool:
        (result,) = operation.results
        demand = self._demands[result]
        if not result.type.shape or demand.depth >= _DEEPEST_EXPRESSION:
            return True
        if operation.name in _INDEXING:
            return False
        if len(demand.loops) != 1 or demand.wants_array or operation.flag("isVolatile"):
            return True
        (loop,) = demand.loops
        if loop not in writes_before:  # in another block, which may run many times
            return True
        return operation.name == "tt.load" and writes_before[loop] != writes_before[operation]

    def _pass_on(self, operation: Operation, demand: _Demand) -> None:
        for position, operand in enumerate(operation.operands):
            theirs = self._demands[operand]
            theirs.loops |= demand.loops
            theirs.depth = max(theirs.depth, demand.depth + 1)
            theirs.wants_array |= (
                demand.wants_array
                or operation.name in ("tt.broadcast", *atomics.NAMES)
                # Only a store's value may load in its loop. See `store` in loops.py.
                or (operation.name == "tt.store" and position != 1)
            )


def stored_values(root: Operation) -> set[Value]:
    planner = _Planner()
    planner.visit(root.blocks()[0])
    return planner.stored
