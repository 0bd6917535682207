"""Finds the elements of a row that need neither masks nor gathers, so that they vectorise.

A row is a tensor's innermost dimension of size over 1, and a lane is one position in the row.

Addresses, and the offsets that masks compare, usually grow by a constant from lane to lane, as in
`tl.load(x + offsets, mask=offsets < n)`. A row then begins with a run of lanes whose masks are all
true, and whose addresses are `first + step * lane`. The generated code checks every assumption
behind this at run time, for example that an offset does not wrap around.

Such a row also ends with a run of lanes whose masks are all false. They all load `other`, so
whatever is computed from them has one value too, and needs computing only once.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .code import ZERO, Code, Node, Scope, subexpressions
from .scalars import unsigned_type

_LARGEST_STEP = 2**31
# Unrolling the loop over rows of this many lanes would only lengthen the compile.
_LONG_ROW = 16
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


@dataclass(frozen=True)
class Progression:
    """Says that a node equals `first + step * lane`.

    That holds only if no node in `unwrapped` overflows the C++ type that it is paired with.
    """

    step: int
    unwrapped: tuple[tuple[Node, str], ...] = ()


@dataclass(frozen=True)
class Prefix:
    """Says that a mask is true in its first `lanes` lanes, provided that `conditions` hold.

    Both are C++ expressions. `false_after` says that the mask is false in all later lanes.
    """

    lanes: str
    conditions: tuple[str, ...]
    false_after: bool


def conjuncts(mask: Node) -> list[Node]:
    """Splits a mask of the form `a & b & c` into `a`, `b` and `c`."""
    parts = subexpressions([mask], within="arith.andi")
    return [part for part in parts if part.kind != "arith.andi"]


def least(counts: Sequence[str]) -> str:
    """The C++ expression for the least of `counts`."""
    return functools.reduce("lesser<i64>({}, {})".format, dict.fromkeys(counts))


def _row_dimension(shape: Sequence[int]) -> int | None:
    return max((dim for dim, size in enumerate(shape) if size > 1), default=None)


class Row:
    """The loops over a tensor of one shape, and the analysis of nodes along its rows.

    `index` is the symbolic index to pass to `Tensor.at`. Enter `each` to loop over the rows, and
    then `over_lanes` to loop within a row. Inside `each`, `first(node)` gives a node's C++ text at
    lane 0.
    """

    def __init__(self, code: Code, shape: Sequence[int]) -> None:
        self._code = code
        self._shape = shape
        self._dim = _row_dimension(shape)
        self.lanes = 1 if self._dim is None else shape[self._dim]
        self._lane = Node("i64", "")
        self._outer = {
            dim: Node("i64", "") for dim, size in enumerate(shape) if size > 1 and dim != self._dim
        }
        self.index = tuple(
            self._lane if dim == self._dim else self._outer.get(dim, ZERO)
            for dim in range(len(shape))
        )
        self.is_only_row = not self._outer
        self._varies = functools.cache(self._find_varies)
        self.progression = functools.cache(self._find_progression)
        self.repeats_from = functools.cache(self._find_repeats)

    def _count_of(self, rows: int) -> int | str:
        """The bound of the loop over the rows. Hiding it keeps long rows from being unrolled."""
        hides_count = rows > 1 and self.lanes >= _LONG_ROW
        return self._code.define("i64", f"opaque({rows})") if hides_count else rows

    @contextlib.contextmanager
    def each(self, nodes: Sequence[Node]) -> Iterator[None]:
        """Emits the loop over the rows, and hoists the parts of `nodes` that all lanes share."""
        # One loop for all outer dimensions. The compiler takes minutes to unroll a nest of small
        # ones, such as tl.sort has.
        rows = math.prod(self._shape) // self.lanes
        # A `goto` may not skip the definition of the count, so that gets a block of its own.
        with self._code.braces(), self._code.loop(self._count_of(rows)) as row:
            counters = {}
            for dim, node in self._outer.items():
                rows //= self._shape[dim]
                counters[node] = self._code.define(
                    "i64", f"(u64){row} / {rows} % {self._shape[dim]}"
                )
            self._shared = Scope(self._code, counters)
            varying = self.varying(nodes)
            self._ranges = [
                node
                for node in varying
                if node.kind == "tt.make_range" and node.operands == (self._lane,)
            ]
            inputs = [part for node in varying for part in node.operands]
            for node in (*nodes, *inputs):
                if not self._varies(node):
                    self._shared(node)
            self.first = Scope(self._code, self._shared.known | {self._lane: "0"})
            self._code.work += math.prod(self._shape)
            yield

    @contextlib.contextmanager
    def over_lanes(
        self,
        start: str = "0",
        end: str | None = None,
        known: dict[Node, str] | None = None,
        *,
        independent: bool = False,
        is_rare: bool = False,
    ) -> Iterator[tuple[Scope, str]]:
        """Emits a loop over lanes `start` to `end`, and yields its scope and its counter.

        `known` gives simpler texts for some nodes, in which `{}` stands for the lane. A loop that
        `is_rare` is kept from the vectoriser, which would take long over it and gain nothing.
        """
        # `tl.arange` gets a 32-bit counter. Narrowing a vector of 64-bit ones takes five shuffles.
        counter = self._code.fresh("lane")
        if self._ranges:
            self._code.line(f"i32 {counter} = {start};")
        with self._code.loop(end or self.lanes, start, independent=independent) as lane:
            if is_rare:
                self._code.line('asm("");')
            narrow = self._code.define("i32", f"{counter}++") if self._ranges else ""
            texts = {node: f"({node.template.format(narrow)})" for node in self._ranges}
            texts |= {node: text.format(lane) for node, text in (known or {}).items()}
            yield Scope(self._code, self._shared.known | texts | {self._lane: lane}), lane

    def varying(self, nodes: Sequence[Node]) -> list[Node]:
        """The subexpressions of `nodes` whose values differ between lanes."""
        return list(filter(self._varies, subexpressions(nodes)))

    def _find_varies(self, node: Node) -> bool:
        return node is self._lane or any(map(self._varies, node.operands))

    def _find_progression(self, node: Node) -> Progression | None:
        if node is self._lane or not self._varies(node):
            return Progression(int(node is self._lane))
        parts = [part for operand in node.operands if (part := self.progression(operand))]
        if node.element == "i1" or len(parts) < len(node.operands):
            return None
        steps = [part.step for part in parts]
        unwrapped = [check for part in parts for check in part.unwrapped]
        last = node.operands[-1]
        match node.kind:
            case "tt.make_range" | "arith.trunci" | "arith.addi":
                step = sum(steps)
            case "tt.bitcast" if node.element == "ptr":
                step = steps[0]
            case "arith.subi":
                step = steps[0] - steps[1]
            case "arith.muli" if last.kind == "arith.constant" and last.number is not None:
                step = steps[0] * last.number
            case "arith.shli" if last.kind == "arith.constant" and last.number in range(32):
                step = steps[0] << (last.number or 0)
            case "arith.extsi" | "arith.extui" | "tt.addptr":
                step = sum(steps[:-1]) + steps[-1] * (node.number or 1)
                if steps[-1] and last.element != "i64":
                    is_signed = node.kind != "arith.extui"
                    unwrapped.append((last, self._read_as(last, is_signed)))
            case _:
                return None
        if abs(step) >= _LARGEST_STEP:
            return None
        return Progression(step, tuple(dict.fromkeys(unwrapped)))

    @staticmethod
    def _read_as(node: Node, is_signed: bool) -> str:
        return node.element if is_signed else unsigned_type(node.element)

    def conditions(self, unwrapped: Sequence[tuple[Node, str]]) -> tuple[str, ...]:
        """C++ conditions that are true if the nodes in `unwrapped` do not overflow in this row."""
        return tuple(
            f"never_wraps<{type_}>({self.first(node)}, {progression.step}, {self.lanes})"
            for node, type_ in unwrapped
            if (progression := self.progression(node))
        )

    def prefix(self, mask: Node) -> Prefix | None:
        """The first lanes in which `mask` is true, or None if its form is not recognised."""
        if not self._varies(mask):
            return Prefix(f"({self.first(mask)} ? {self.lanes} : 0)", (), True)
        if not isinstance(mask.kind, tuple) or mask.kind[0] not in _MIRRORED:
            return None
        (relation, is_signed), (rising, limit) = mask.kind, mask.operands
        if self._varies(limit):
            relation, rising, limit = _MIRRORED[relation], limit, rising
        progression = self.progression(rising)
        if progression is None or progression.step <= 0 or self._varies(limit):
            return None
        type_ = self._read_as(rising, is_signed)
        conditions = self.conditions([*progression.unwrapped, (rising, type_)])
        if relation in (">", ">="):
            return Prefix(f"({self.first(mask)} ? {self.lanes} : 0)", conditions, False)
        bound = f"(__int128)({type_}){self.first(limit)} + {int(relation == '<=')}"
        arguments = f"({type_}){self.first(rising)}, {bound}, {progression.step}, {self.lanes}"
        return Prefix(f"lanes_below({arguments})", conditions, True)

    def false_from(self, masks: Sequence[Node]) -> list[str]:
        """C++ expressions for lanes. From each of them on, one of `masks` is known to be false."""
        prefixes = (self.prefix(part) for mask in masks for part in conjuncts(mask))
        return [
            f"({' && '.join(prefix.conditions) or 'true'} ? {prefix.lanes} : {self.lanes})"
            for prefix in prefixes
            if prefix and prefix.false_after
        ]

    def _find_repeats(self, node: Node) -> tuple[str, ...] | None:
        """C++ expressions for lanes. From the last of them on, all lanes of `node` are the same.

        The result is None if no such lane is known.
        """
        if not self._varies(node):
            return ()
        if node is self._lane:
            return None
        if node.variable and node.variable.repeats_from:
            moving = {dim: at for dim, at in enumerate(node.operands) if self._varies(at)}
            if moving == {_row_dimension(node.variable.type.shape): self._lane}:
                return (node.variable.repeats_from,)
        lanes, operands = [], node.operands
        if node.kind == "tt.load" and (ends := self.false_from(operands[1:2])):
            lanes, operands = [least(ends)], operands[2:]
        elif node.element == "i1" and (ends := self.false_from([node])):
            lanes, operands = [least(ends)], ()
        for operand in operands:
            if (more := self.repeats_from(operand)) is None:
                return None
            lanes += more
        return tuple(dict.fromkeys(lanes))
