"""Translates operations that are not elementwise: rearrangements, histograms and `dot`.

An element of their result depends on other positions of the operands, so they emit their own loops.
"""

from collections.abc import Callable, Sequence

from .code import ZERO, Code, Index, Node, Tensor
from .ir import Operation, Type
from .loops import copy, each_element, materialize
from .scalars import FLOATS, HALVES, as_element, as_number, unsigned_type


def _rearranged(
    code: Code, source: Tensor, type_: Type, place: Callable[[Index], Sequence[Node]]
) -> Tensor:
    """A new array whose element at `index` is the element of `source` at `place(index)`."""
    array = materialize(code, source)
    return copy(code, Tensor(type_, lambda index: array.at(tuple(place(index)))))


def reshape(code: Code, operation: Operation, source: Tensor) -> list[Tensor]:
    return [Tensor.named(operation.results[0].type, str(materialize(code, source).name))]


def unsplat(code: Code, operation: Operation, source: Tensor) -> list[Tensor]:
    result = code.variable(operation.results[0].type)
    with each_element(code, source) as (element,):
        code.line(f"{result.name} = {element};")
    return [result]


def transpose(code: Code, operation: Operation, source: Tensor) -> list[Tensor]:
    order = operation.integers("order")

    def place(index: Index) -> list[Node]:
        return [index[order.index(dim)] for dim in range(len(order))]

    return [_rearranged(code, source, operation.results[0].type, place)]


def split(code: Code, operation: Operation, source: Tensor) -> list[Tensor]:
    array, type_ = materialize(code, source), operation.results[0].type
    halves = [code.variable(type_) for _ in range(2)]
    with code.loop(type_.size, independent=True) as i:
        for side, half in enumerate(halves):
            code.line(f"{half.flat(i)} = {array.name}[2 * {i} + {side}];")
    return halves


def join(code: Code, operation: Operation, *sides: Tensor) -> list[Tensor]:
    """Translates `tt.join`, and also `tt.cat`, which may order its elements in any way."""
    arrays = [materialize(code, side) for side in sides]
    result, size = code.variable(operation.results[0].type), sides[0].type.size
    with code.loop(size, independent=True) as i:
        for side, array in enumerate(arrays):
            place = f"2 * {i} + {side}" if operation.name == "tt.join" else f"{side * size} + {i}"
            code.line(f"{result.name}[{place}] = {array.flat(i)};")
    return [result]


def gather(code: Code, operation: Operation, source: Tensor, indices: Tensor) -> list[Tensor]:
    axis = operation.integer("axis")
    # The modulo makes an out-of-range index read some element, and never memory outside the array.
    template = f"({unsigned_type(indices.element)}){{0}} % {source.type.shape[axis]}"

    def place(index: Index) -> list[Node]:
        return [*index[:axis], Node("i64", template, (indices.at(index),)), *index[axis + 1 :]]

    return [_rearranged(code, source, operation.results[0].type, place)]


def histogram(code: Code, operation: Operation, *values_and_mask: Tensor) -> list[Tensor]:
    type_ = operation.results[0].type
    bins = copy(code, Tensor(type_, lambda _: ZERO))
    with each_element(code, *values_and_mask) as (value, *mask):
        number = f"({unsigned_type(values_and_mask[0].element)}){value}"
        counted = " && ".join([f"{number} < {type_.size}", *mask])
        code.line(f"if ({counted}) ++{bins.name}[{number}];")
    return [bins]


def dot(code: Code, operation: Operation, *operands: Tensor) -> list[Tensor]:
    """Translates `tt.dot`. Like a GPU without Tensor Cores, it ignores `input_precision`."""
    type_ = operation.results[0].type
    wide = "f32" if type_.element in HALVES else type_.element

    def converted(tensor: Tensor, element: str, template: str) -> Tensor:
        return Tensor(
            Type(element, tensor.type.shape),
            lambda index: Node(element, template, (tensor.at(index),)),
        )

    left, right, total = (
        tensor
        if tensor.element == wide and tensor.name and position < 2
        else copy(code, converted(tensor, wide, as_number(tensor.element, "{0}")))
        for position, tensor in enumerate(operands)
    )
    *_, rows, depth = left.type.shape
    columns = type_.shape[-1]
    with code.loop(type_.size // columns) as row, code.loop(depth) as k:
        factor = code.define(wide, f"{left.name}[{row} * {depth} + {k}]")
        with code.loop(columns, independent=True) as column:
            other = f"{right.name}[({row} / {rows} * {depth} + {k}) * {columns} + {column}]"
            place = f"{total.name}[{row} * {columns} + {column}]"
            if wide in FLOATS:
                fma = "__builtin_fma" + "f" * (wide == "f32")
                code.line(f"{place} = {fma}({factor}, {other}, {place});")
            else:
                code.line(f"{place} += {factor} * {other};")
    code.work += type_.size * depth // 4
    if wide == type_.element:
        return [total]
    return [copy(code, converted(total, type_.element, as_element(type_.element, "{0}")))]


BY_NAME: dict[str, Callable[..., list[Tensor]]] = {
    "tt.reshape": reshape,
    "tt.unsplat": unsplat,
    "tt.trans": transpose,
    "tt.split": split,
    "tt.join": join,
    "tt.cat": join,
    "tt.gather": gather,
    "tt.histogram": histogram,
    "tt.dot": dot,
}
