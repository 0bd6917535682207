"""Emits the loops that compute tensors into arrays, and that store tensors to memory.

Each row gets up to two loops: a fast one for the first lanes, whose loads and stores need neither
masks nor gathers (see rows.py), and a general one for the remaining lanes.
"""

import contextlib
from collections.abc import Iterator, Sequence

from .code import Code, Node, Tensor, subexpressions
from .ir import Type
from .rows import Row, conjuncts
from .scalars import BYTES

# The address of a load or store, followed by its mask if it has one.
Access = Sequence[Node]


def _loads(row: Row, node: Node) -> list[Node]:
    return [part for part in row.varying([node]) if part.kind == "tt.load"]


def _least(code: Code, counts: Sequence[str]) -> str:
    least, *others = dict.fromkeys(counts)
    for other in others:
        least = f"lesser<i64>({least}, {other})"
    return code.define("i64", least) if others else least


def _fast_lanes(
    code: Code, row: Row, accesses: Sequence[Access], end: str, conditions: Sequence[str] = ()
) -> tuple[str, dict[Node, str]]:
    """Emits the number of lanes in the fast loop, and returns it with what is known in that loop.

    In those lanes an address becomes `first + step * lane`, and a mask becomes true, wherever
    rows.py can show that. The number is at most `end`, and is 0 if a run-time condition fails.
    """
    known: dict[Node, str] = {}
    counts, required = [end], list(conditions)
    for address, *masks in accesses:
        if progression := row.progression(address):
            known[address] = f"({row.first(address)} + {{}} * {progression.step})"
            required += row.conditions(progression.unwrapped)
        for part in (part for mask in masks for part in conjuncts(mask)):
            if prefix := row.prefix(part):
                known[part] = "1"
                counts.append(prefix.lanes)
                required += prefix.conditions
    count = _least(code, counts)
    if required:
        count = code.define("i64", f"{' && '.join(dict.fromkeys(required))} ? {count} : 0")
    return count, known


def fill(code: Code, target: Tensor, source: Tensor) -> None:
    """Emits code that computes `source` into `target`. `source` must not read `target`."""
    if not target.type.shape:
        node = source.at(())
        formula = node.template.format(*(operand.template for operand in node.operands))
        code.line(f"{target.name} = {formula};")
        return
    row = Row(code, target.type.shape)
    place, value = target.at(row.index), source.at(row.index)
    with row.each([value, *row.index]):
        accesses = [load.operands[:2] for load in _loads(row, value)]
        fast, known = _fast_lanes(code, row, accesses, end := str(row.lanes))
        for start, stop, facts in (("0", fast, known), (fast, end, None)):
            if start != stop:
                with row.over_lanes(start, stop, facts, independent=True) as (text, _):
                    code.line(f"{place.template.format(*map(text, row.index))} = {text(value)};")


def copy(code: Code, source: Tensor) -> Tensor:
    """Computes `source` into a new variable or array."""
    fill(code, target := code.variable(source.type), source)
    return target


def materialize(code: Code, source: Tensor) -> Tensor:
    """`source` itself if it is already in a variable or array, or else a copy in a new one."""
    return source if source.name else copy(code, source)


@contextlib.contextmanager
def each_element(code: Code, *tensors: Tensor) -> Iterator[list[str]]:
    """Emits a loop over the elements in row-major order, and yields each tensor's C++ text."""
    row = Row(code, tensors[0].type.shape)
    nodes = [tensor.at(row.index) for tensor in tensors]
    with row.each(nodes), row.over_lanes() as (text, _):
        yield [text(node) for node in nodes]


def _is_contiguous(row: Row, address: Node, element: str) -> bool:
    progression = row.progression(address)
    return progression is not None and progression.step == BYTES[element]


def _end_of_mask(code: Code, row: Row, masks: Sequence[Node]) -> str:
    """The first lane from which the mask is known to be false for the rest of the row."""
    counts = [str(row.lanes)]
    for part in (part for mask in masks for part in conjuncts(mask)):
        if (prefix := row.prefix(part)) and prefix.false_after:
            holds = " && ".join(prefix.conditions) or "true"
            counts.append(f"({holds} ? {prefix.lanes} : {row.lanes})")
    return _least(code, counts)


def store(code: Code, addresses: Tensor, values: Tensor, *masks: Tensor) -> None:
    """Translates `tt.store`, keeping the rule that Triton loads a whole block before storing it.

    Loads are fused into the store's loop only for lanes that provably read nothing that an earlier
    lane writes. The values of the other lanes are all computed before any of them is stored.
    """
    row, element = Row(code, values.type.shape), values.element
    access = [tensor.at(row.index) for tensor in (addresses, *masks)]
    value = values.at(row.index)
    loads = _loads(row, value)
    runs = [(access[0], element), *((load.operands[0], load.element) for load in loads)]
    may_fuse = row.is_only_row and all(_is_contiguous(row, *run) for run in runs)
    if not may_fuse and any(node.kind == "tt.load" for node in subexpressions([value])):
        value, loads = copy(code, values).at(row.index), []

    def write(texts: list[str], stored: str) -> None:
        guard = f"if ({texts[1]}) " if masks else ""
        code.line(f"{guard}*({element}*){texts[0]} = {stored};")

    with row.each([value, *access]):
        end = _end_of_mask(code, row, access[1:])
        spans = [f"{row.first(address)}, {BYTES[type_]}" for address, type_ in runs if loads]
        apart = [f"may_interleave({spans[0]}, {span}, {end})" for span in spans[1:]]
        accesses = [access, *(load.operands[:2] for load in loads)]
        fast, known = _fast_lanes(code, row, accesses, end, apart)
        independent = _is_contiguous(row, *runs[0])
        with row.over_lanes("0", fast, known, independent=independent) as (text, _):
            write([text(node) for node in access], text(value))
        if fast == end:
            return
        staged = code.variable(Type(element, (row.lanes,))).name if loads else None
        if staged:
            with row.over_lanes(fast, end, independent=True) as (text, lane):
                code.line(f"{staged}[{lane}] = {text(value)};")
        with row.over_lanes(fast, end) as (text, lane):
            write([text(node) for node in access], f"{staged}[{lane}]" if staged else text(value))
