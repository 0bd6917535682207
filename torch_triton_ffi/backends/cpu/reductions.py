"""Translates reductions and scans."""

import math
from collections.abc import Callable, Sequence

from . import elementwise
from .code import ZERO, Code, Index, Node, Tensor, subexpressions
from .ir import Block, Operation, Type
from .loops import copy, materialize
from .scalars import Unsupported

# Emits the combine function of a reduction or scan. It takes the C++ texts of the arguments, and
# returns those of the results.
Combine = Callable[[Sequence[str]], list[str]]

_COMMUTATIVE = {
    *("arith.addf", "arith.mulf", "arith.addi", "arith.muli"),
    *("arith.andi", "arith.ori", "arith.xori"),
    *("arith.maxnumf", "arith.minnumf", "arith.maximumf", "arith.minimumf"),
    *("arith.maxsi", "arith.minsi", "arith.maxui", "arith.minui"),
}
# A fold's first pass has eight copies of its operand's formula. One with more nodes than this goes
# to an array first, so that the kernel compiles quickly.
_LARGEST_REPEATED = 8


def _axis(operation: Operation) -> tuple[int, int]:
    """The length of the axis to combine along, and its stride in elements."""
    shape, axis = operation.operands[0].type.shape, operation.integer("axis")
    if shape[axis] & (shape[axis] - 1):
        raise Unsupported(f"over {shape[axis]} elements, which is no power of 2")
    return shape[axis], math.prod(shape[axis + 1 :])


def _commutative_steps(combine: Block) -> list[Operation]:
    """For each operand of a reduction, the one commutative operation that combines its elements.

    The list is empty if the combine function does anything else.
    """
    *steps, exit_ = combine.operations
    by_result = {step.results[0]: step for step in steps if step.name in _COMMUTATIVE}
    count = len(combine.arguments) // 2
    if not len(steps) == len(by_result) == count or set(exit_.operands) != set(by_result):
        return []
    ordered = [by_result[result] for result in exit_.operands]
    pairs = (set(combine.arguments[position::count]) for position in range(count))
    return ordered if [set(step.operands) for step in ordered] == list(pairs) else []


def _folded(source: Tensor, axis: int, size: int, function: str) -> Tensor:
    """The formula that cuts `source` along `axis` into pieces of `size`, and combines them."""
    shape = source.type.shape

    def at(index: Index) -> Node:
        starts = range(0, shape[axis], size)
        places = [Node("i64", f"{{0}} + {start}", (index[axis],)) for start in starts]
        nodes = [source.at((*index[:axis], place, *index[axis + 1 :])) for place in places]
        while half := len(nodes) // 2:
            pairs = zip(nodes[:half], nodes[half:], strict=True)
            nodes = [Node(source.element, function + "({0}, {1})", pair) for pair in pairs]
        return nodes[0]

    return Tensor(Type(source.type.element, (*shape[:axis], size, *shape[axis + 1 :])), at)


def _is_cheap_to_repeat(source: Tensor) -> bool:
    nodes = subexpressions([source.at((ZERO,) * len(source.type.shape))])
    return len(nodes) <= _LARGEST_REPEATED and all(node.kind != "tt.load" for node in nodes)


def _fold(code: Code, operation: Operation, step: Operation, source: Tensor, type_: Type) -> Tensor:
    """Reduces as a binary tree, combining the first half of the axis with the second, and so on.

    Whole vectors then combine with no shuffles. The first pass does up to three levels of the tree,
    and `fold_rows` in prelude.h does the rest.
    """
    (length, inner), axis = _axis(operation), operation.integer("axis")
    element, rows = source.element, source.type.size // (length * inner)
    function = code.binary_function(element, elementwise.expression(step))
    if inner > 1 or not _is_cheap_to_repeat(source):
        matrix = Type(source.type.element, (rows, length * inner))
        source, axis = Tensor.named(matrix, str(materialize(code, source).name)), 1
    size = max(length // 8, 1) * inner
    partial = copy(code, _folded(source, axis, size, function))
    if size == inner and type_.shape:
        return Tensor.named(type_, str(partial.name))
    total = code.variable(type_)
    arguments = f"{partial.name}, {rows}, &{total.flat('0')}"
    code.line(f"fold_rows<{element}, {function}, {size}, {inner}>({arguments});")
    return total


def reduce(code: Code, operation: Operation, combine: Combine, *sources: Tensor) -> list[Tensor]:
    """Reduces as a binary tree, combining neighbours level by level.

    That is as accurate as a GPU's reduction, and keeps the operands in order, so the combine
    function need not be commutative. One that is known to be gets the faster tree of `_fold`.
    """
    (length, inner), size = _axis(operation), sources[0].type.size
    if length > 1 and (steps := _commutative_steps(operation.blocks()[0])):
        return [
            _fold(code, operation, step, source, result.type)
            for step, source, result in zip(steps, sources, operation.results, strict=True)
        ]
    arrays = [materialize(code, source) for source in sources]
    levels = [code.variable(source.type) for source in sources]
    with code.braces():
        below = [code.fresh("below") for _ in sources]
        for name, array in zip(below, arrays, strict=True):
            code.line(f"const {array.element}* {name} = {array.name};")
        count = code.fresh("count")
        halving = f"i64 {count} = {size // 2}; {count} >= {size // length}; {count} /= 2"
        with code.braces(f"for ({halving})"):
            # All levels of the tree share one array, each level after the one before.
            start = code.define("i64", f"{size} - 2 * {count}")
            with (
                code.loop(f"{count} / {inner}", independent=True) as pair,
                code.loop(inner, independent=True) as k,
            ):
                places = [f"(2 * {pair} + {side}) * {inner} + {k}" for side in range(2)]
                results = combine([f"{name}[{place}]" for place in places for name in below])
                for level, result in zip(levels, results, strict=True):
                    code.line(f"{level.name}[{start} + {pair} * {inner} + {k}] = {result};")
            for name, level in zip(below, levels, strict=True):
                code.line(f"{name} = {level.name} + {start};")
        totals = [code.variable(result.type) for result in operation.results]
        with code.loop(size // length, independent=True) as i:
            for total, name in zip(totals, below, strict=True):
                code.line(f"{total.flat(i)} = {name}[{i}];")
    code.work += size
    return totals


def scan(code: Code, operation: Operation, combine: Combine, *sources: Tensor) -> list[Tensor]:
    """Scans by merging runs that are already scanned in pairs, doubling their length each round.

    A simple running total would stop growing in a 16-bit float, once it dwarfs each new element.
    """
    (length, inner), size = _axis(operation), sources[0].type.size
    arrays = [copy(code, source) for source in sources]
    run = code.fresh("run")
    with (
        code.braces(f"for (i64 {run} = 1; {run} < {length}; {run} *= 2)"),
        code.loop(f"{size // inner // 2} / {run}") as pair,
        code.loop(run, independent=True) as i,
        code.loop(inner, independent=True) as k,
    ):
        middle = f"(2 * {pair} + 1) * {run}"
        if operation.flag("reverse"):
            total, member = middle, f"{middle} - {run} + {i}"
        else:
            total, member = f"{middle} - 1", f"{middle} + {i}"
        places = [
            f"{array.name}[({position}) * {inner} + {k}]"
            for position in (total, member)
            for array in arrays
        ]
        for place, result in zip(places[len(arrays) :], combine(places), strict=True):
            code.line(f"{place} = {result};")
    code.work += size * length.bit_length() // 2
    return arrays
