"""Translates operations whose results are formulas: constants, ranges, views, elementwise maths.

A formula emits no loop of its own. Its elements are computed in the loop that uses them.
"""

from collections.abc import Sequence

from . import elementwise
from .code import ZERO, Code, Index, Node, Tensor
from .ir import Operation, Type
from .scalars import BYTES, FLOATS, c_type, constant_bits, literal, pointee, unsigned_type


def constant(code: Code, operation: Operation) -> Tensor:
    """Translates `arith.constant`, and also `ub.poison`, for which any value will do."""
    type_ = operation.results[0].type
    element = c_type(type_.element)
    is_poison = operation.name == "ub.poison"
    items = [0] if is_poison else constant_bits(type_, operation.attributes["value"])
    if len(items) > 1:
        name, words = code.fresh("table"), ", ".join(f"{bits:#x}" for bits in items)
        code.declarations.append(
            f"static const {unsigned_type(element)} {name}_bits[] = {{{words}}};"
        )
        code.declarations.append(f"const {element}* const {name} = (const {element}*){name}_bits;")
        return Tensor.named(type_, name)
    width = 8 * BYTES[element]
    number = None if element in FLOATS else items[0] - (items[0] >> width - 1 << width)
    node = Node(element, literal(element, items[0]), kind="arith.constant", number=number)
    return Tensor(type_, lambda _: node)


def arange(operation: Operation) -> Tensor:
    template = f"{{0}} + {operation.integer('start')}"
    return Tensor(
        operation.results[0].type, lambda index: Node("i32", template, index, operation.name)
    )


def view(type_: Type, source: Tensor, *, broadcasts: bool) -> Tensor:
    """`source` with its dimensions of size 1 repeated if `broadcasts`, or else added or dropped."""

    def at(index: Index) -> Node:
        if broadcasts:
            pairs = zip(source.type.shape, index, strict=False)
            return source.at(tuple(ZERO if size == 1 else node for size, node in pairs))
        kept = (node for size, node in zip(type_.shape, index, strict=True) if size != 1)
        return source.at(tuple(ZERO if size == 1 else next(kept) for size in source.type.shape))

    return Tensor(type_, at)


def elementwise_result(operation: Operation, operands: Sequence[Tensor]) -> Tensor:
    type_ = operation.results[0].type
    element, template = c_type(type_.element), elementwise.expression(operation)
    kind: str | tuple[str, bool] = operation.name
    if kind == "arith.cmpi":
        kind = elementwise.INTEGER_PREDICATES[operation.integer("predicate")]
    number = BYTES[pointee(type_.element)] if kind == "tt.addptr" else None

    def at(index: Index) -> Node:
        # A select's condition may be a scalar.
        nodes = [operand.at(index if operand.type.shape else ()) for operand in operands]
        return Node(element, template, tuple(nodes), kind, number)

    return Tensor(type_, at)
