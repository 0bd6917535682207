"""Decides which elementwise results are materialized in arrays.

The others are fused: they are computed inside the loops of the operations that use them.
"""

import collections
import itertools
from dataclasses import dataclass, field

from . import atomics, elementwise
from .ir import Block, Operation, Value

_VIEWS = {"tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reshape"}
# Addresses and masks are built from these operations. They are cheap to recompute, and an array
# would hide the patterns that rows.py looks for.
_INDEXING = {
    *(*_VIEWS, "tt.addptr", "tt.bitcast", "arith.cmpi", "arith.andi", "arith.shli"),
    *("arith.addi", "arith.subi", "arith.muli", "arith.extsi", "arith.extui", "arith.trunci"),
}
_MAY_WRITE = {*atomics.NAMES, "tt.store", "tt.call"}
# Expressions are built and emitted recursively, so their depth must stay within Python's stack.
_DEEPEST_EXPRESSION = 48


def is_view(operation: Operation) -> bool:
    """Whether `operation` only adds, drops or repeats dimensions of size 1."""
    if operation.name != "tt.reshape":
        return operation.name in _VIEWS
    before, after = (
        [size for size in value.type.shape if size != 1]
        for value in (*operation.operands, *operation.results)
    )
    return before == after


@dataclass
class _Uses:
    """How the operations that come later use one value."""

    # The operations in whose loops the value would be computed, if it were fused.
    loops: set[Operation] = field(default_factory=set)
    # Whether each element is read many times, or is read while memory is being written.
    wants_array: bool = False
    # How deep the value would lie in a fused expression.
    depth: int = 0


class _FusionPass:
    def __init__(self) -> None:
        self.materialized: set[Value] = set()
        self._uses: dict[Value, _Uses] = collections.defaultdict(_Uses)

    def visit(self, block: Block) -> None:
        """Walks `block` backward, so that all uses of a value are known before it is decided."""
        writes = (any(op.name in _MAY_WRITE for op in outer.walk()) for outer in block.operations)
        counts = itertools.accumulate(writes, initial=0)
        writes_before = dict(zip(block.operations, counts, strict=False))
        for operation in reversed(block.operations):
            for inner in reversed(operation.blocks()):
                self.visit(inner)
            uses = _Uses({operation})
            if operation.name in elementwise.NAMES or is_view(operation):
                (result,) = operation.results
                if self._needs_array(operation, writes_before):
                    self.materialized.add(result)
                else:
                    uses = self._uses[result]
            self._pass_on(operation, uses)

    def _needs_array(self, operation: Operation, writes_before: dict[Operation, int]) -> bool:
        (result,) = operation.results
        uses = self._uses[result]
        if not result.type.shape or uses.depth >= _DEEPEST_EXPRESSION:
            return True
        if operation.name in _INDEXING:
            return False
        if len(uses.loops) != 1 or uses.wants_array or operation.flag("isVolatile"):
            return True
        (loop,) = uses.loops
        if loop not in writes_before:  # the use is in another block, which may run many times
            return True
        # A load must not be delayed past a write.
        return operation.name == "tt.load" and writes_before[loop] != writes_before[operation]

    def _pass_on(self, operation: Operation, uses: _Uses) -> None:
        """Adds the uses of `operation`'s result to those of its operands."""
        for position, operand in enumerate(operation.operands):
            operand_uses = self._uses[operand]
            operand_uses.loops |= uses.loops
            operand_uses.depth = max(operand_uses.depth, uses.depth + 1)
            operand_uses.wants_array |= (
                uses.wants_array
                or operation.name in ("tt.broadcast", *atomics.NAMES)
                # A store's loop may load only for the stored value. See `store` in loops.py.
                or (operation.name == "tt.store" and position != 1)
            )


def materialized_values(root: Operation) -> set[Value]:
    """The elementwise results and views under `root` that need a variable or an array."""
    fusion = _FusionPass()
    fusion.visit(root.blocks()[0])
    return fusion.materialized
