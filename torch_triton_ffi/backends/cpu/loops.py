"""The loops that compute tensors into arrays, and store them to memory."""

import contextlib
from collections.abc import Iterator, Sequence

from .code import Code, Node, Tensor, parts_of
from .ir import Type
from .rows import Row, conjuncts
from .scalars import BYTES

# A load's or a store's address, and its mask if it has one.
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
    """How many lanes come first in which `accesses` are plain, and what is known in them."""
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
    """Computes `source`, which must not read `target`, into it."""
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
    fill(code, target := code.variable(source.type), source)
    return target


def computed(code: Code, source: Tensor) -> Tensor:
    """`source` as a variable or an array."""
    return source if source.name else copy(code, source)


@contextlib.contextmanager
def each_element(code: Code, *tensors: Tensor) -> Iterator[list[str]]:
    """Gives the tensors' elements, one place at a time and in order."""
    row = Row(code, tensors[0].type.shape)
    nodes = [tensor.at(row.index) for tensor in tensors]
    with row.each(nodes), row.over_lanes() as (text, _):
        yield [text(node) for node in nodes]


def _is_contiguous(row: Row, address: Node, element: str) -> bool:
    progression = row.progression(address)
    return progression is not None and progression.step == BYTES[element]


def _end_of(code: Code, row: Row, masks: Sequence[Node]) -> str:
    """The lane from which on a mask is known to be false."""
    counts = [str(row.lanes)]
    for part in (part for mask in masks for part in conjuncts(mask)):
        if (prefix := row.prefix(part)) and prefix.false_after:
            holds = " && ".join(prefix.conditions) or "true"
            counts.append(f"({holds} ? {prefix.lanes} : {row.lanes})")
    return _least(code, counts)


def store(code: Code, addresses: Tensor, values: Tensor, *masks: Tensor) -> None:
    """Triton loads a whole block before it stores any of it.

    So loads share the store's loop only in lanes where it is proved that they read nothing that
    an earlier lane writes. The other lanes' values are all computed first.
    """
    row, element = Row(code, values.type.shape), values.element
    access = [tensor.at(row.index) for tensor in (addresses, *masks)]
    loads = _loads(row, values.at(row.index))
    runs = [(access[0], element), *((load.operands[0], load.element) for load in loads)]
    may_fuse = row.is_only_row and all(_is_contiguous(row, *run) for run in runs)
    if not may_fuse and any(node.kind == "tt.load" for node in parts_of([values.at(row.index)])):
        values, loads = copy(code, values), []
    value = values.at(row.index)

    def write(texts: list[str], stored: str) -> None:
        guard = f"if ({texts[1]}) " if masks else ""
        code.line(f"{guard}*({element}*){texts[0]} = {stored};")

    with row.each([value, *access]):
        end = _end_of(code, row, access[1:])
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
