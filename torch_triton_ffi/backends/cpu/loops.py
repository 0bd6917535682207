"""Emits the loops that compute tensors into arrays, and that store tensors to memory.

Each row gets up to two loops: a fast one for the first lanes, whose loads and stores need neither
masks nor gathers (see rows.py), and a general one for the remaining lanes. Both stop where the rest
of the row is masked off.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from .code import Code, Node, Tensor, subexpressions
from .ir import Type
from .rows import Row, conjuncts, least
from .scalars import BYTES

# The address of a load or store, followed by its mask if it has one.
Access = Sequence[Node]
# A loop whose length is known to be a multiple of this needs no scalar loop after its vector one.
_WHOLE_VECTORS = 32


def _loads(row: Row, node: Node) -> list[Node]:
    return [part for part in row.varying([node]) if part.kind == "tt.load"]


def _least(code: Code, counts: Sequence[str]) -> str:
    return code.define("i64", least(counts)) if len(set(counts)) > 1 else counts[0]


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


def _mask_parts(access: Access) -> set[Node]:
    return {part for mask in access[1:] for part in conjuncts(mask)}


def _are_fast_while(row: Row, accesses: Sequence[Access], parts: set[Node]) -> bool:
    """Whether the fast loop normally takes every lane in which all the masks `parts` are true."""
    prefixes = [row.prefix(part) for part in parts]
    return all(prefix and prefix.false_after for prefix in prefixes) and all(
        row.progression(access[0]) and _mask_parts(access) <= parts for access in accesses
    )


def fill(code: Code, target: Tensor, source: Tensor) -> str | None:
    """Emits code that computes `source` into `target`, and returns a value for `repeats_from`.

    Of `target`, `source` may read only the element that is being computed.
    """
    if not target.type.shape:
        node = source.at(())
        formula = node.template.format(*(operand.template for operand in node.operands))
        code.line(f"{target.name} = {formula};")
        return None
    row = Row(code, target.type.shape)
    place, value = target.at(row.index), source.at(row.index)
    repeats_from = code.variable(Type("i64")).name
    code.line(f"{repeats_from} = 0;")
    with row.each([value, *row.index]):
        accesses = [load.operands[:2] for load in _loads(row, value)]
        starts = row.repeats_from(value) if row.lanes % (2 * _WHOLE_VECTORS) == 0 else None
        end, ends_with_masks = str(row.lanes), set[Node]()
        if starts:
            start = code.define("i64", functools.reduce("greater<i64>({}, {})".format, starts))
            code.line(f"{repeats_from} = greater({repeats_from}, {start});")
            # Lanes whose loads are masked off take the general loop, so one of them is enough.
            unit = 1 if accesses else _WHOLE_VECTORS
            end = code.define("i64", f"lesser<i64>({start} / {unit} + 1, {end} / {unit}) * {unit}")
            if accesses and len(starts) == 1:
                ends_with_masks = set.intersection(*map(_mask_parts, accesses))
        fast, known = _fast_lanes(code, row, accesses, end)
        loops = [row.over_lanes("0", fast, known, independent=True)]
        if fast != end:
            is_rare = _are_fast_while(row, accesses, ends_with_masks)
            loops.append(row.over_lanes(fast, end, independent=True, is_rare=is_rare))
        for loop in loops:
            with loop as (text, _):
                code.line(f"{place.template.format(*map(text, row.index))} = {text(value)};")
        if starts:
            first = place.template.format(*map(row.first, row.index))
            code.line(f"repeat_last(&{first}, {end}, {row.lanes});")
    return repeats_from if starts else None


def copy(code: Code, source: Tensor) -> Tensor:
    """Computes `source` into a new variable or array, which the caller may change."""
    fill(code, target := code.variable(source.type), source)
    return target


def materialize(code: Code, source: Tensor) -> Tensor:
    """`source` itself if it is already in a variable or array, or else a constant copy."""
    if source.name:
        return source
    target = code.variable(source.type)
    target.repeats_from = fill(code, target, source)
    return target


def assign(code: Code, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Emits a parallel assignment, like `a, b = b, a`: a source may read any target."""
    names = {target.name for target in targets}

    def is_overwritten(target: Tensor, source: Tensor) -> bool:
        index = Row(code, target.type.shape).index
        own = target.at(index)
        nodes = subexpressions([source.at(index)])
        return any(
            node.variable.name in names for node in nodes if node.variable and node is not own
        )

    pairs = [
        (target, copy(code, source) if is_overwritten(target, source) else source)
        for target, source in zip(targets, sources, strict=True)
        if source is not target
    ]
    for target, source in pairs:
        fill(code, target, source)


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
        end = _least(code, [str(row.lanes), *row.false_from(access[1:])])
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
        is_rare = _are_fast_while(row, accesses, _mask_parts(access))
        if staged:
            with row.over_lanes(fast, end, independent=True, is_rare=is_rare) as (text, lane):
                code.line(f"{staged}[{lane}] = {text(value)};")
        with row.over_lanes(fast, end, is_rare=is_rare) as (text, lane):
            write([text(node) for node in access], f"{staged}[{lane}]" if staged else text(value))
