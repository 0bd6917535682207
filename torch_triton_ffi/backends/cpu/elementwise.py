"""The C++ expression of each elementwise operation, with `{0}`, `{1}`... for its operands."""

from . import libdevice
from .ir import Operation
from .scalars import (
    BYTES,
    FLOATS,
    Unsupported,
    as_element,
    as_number,
    c_type,
    pointee,
    unsigned_type,
)

# The three tables differ in how operands are read: as signed integers, unsigned ones, or floats.
# `$` stands for the suffix of a libm function, which is "f" for float and empty for double.
_SIGNED = {
    "arith.addi": "{0} + {1}",
    "arith.subi": "{0} - {1}",
    "arith.muli": "{0} * {1}",
    "arith.andi": "{0} & {1}",
    "arith.ori": "{0} | {1}",
    "arith.xori": "{0} ^ {1}",
    "arith.divsi": "divide({0}, {1})",
    "arith.remsi": "modulo({0}, {1})",
    "arith.minsi": "lesser({0}, {1})",
    "arith.maxsi": "greater({0}, {1})",
    "arith.extsi": "{0}",
    "arith.trunci": "{0}",
    "arith.sitofp": "{0}",
    "math.absi": "{0} < 0 ? -{0} : {0}",
}
_UNSIGNED = {
    "arith.divui": "divide({0}, {1})",
    "arith.remui": "modulo({0}, {1})",
    "arith.minui": "lesser({0}, {1})",
    "arith.maxui": "greater({0}, {1})",
    "arith.shli": "shift_left({0}, {1})",
    "arith.shrui": "shift_right({0}, {1})",
    "arith.extui": "{0}",
    "arith.uitofp": "{0}",
    "tt.mulhiui": "high_product({0}, {1})",
}
_FLOAT = {
    "arith.addf": "{0} + {1}",
    "arith.subf": "{0} - {1}",
    "arith.mulf": "{0} * {1}",
    "arith.divf": "{0} / {1}",
    "arith.remf": "__builtin_fmod$({0}, {1})",
    "arith.negf": "-{0}",
    "arith.maxnumf": "max_number({0}, {1})",
    "arith.minnumf": "min_number({0}, {1})",
    "arith.maximumf": "max_or_nan({0}, {1})",
    "arith.minimumf": "min_or_nan({0}, {1})",
    "arith.extf": "{0}",
    "arith.truncf": "{0}",
    "tt.precise_divf": "{0} / {1}",
    "tt.precise_sqrt": "__builtin_sqrt$({0})",
    "math.absf": "__builtin_fabs$({0})",
    "math.rsqrt": "1 / __builtin_sqrt$({0})",
    "math.fma": "__builtin_fma$({0}, {1}, {2})",
    **{
        f"math.{name}": f"__builtin_{name}$({{0}})"
        for name in ("ceil", "cos", "floor", "sin", "sqrt")
    },
    **{f"math.{name}": template for name, template in libdevice.ELEMENTARY.items()},
}
# (relation, is_signed), in the order in which MLIR numbers its integer predicates.
INTEGER_PREDICATES = (
    *((relation, True) for relation in ("==", "!=", "<", "<=", ">", ">=")),
    *((relation, False) for relation in ("<", "<=", ">", ">=")),
)
_ORDERED = (
    *("0", "{0} == {1}", "{0} > {1}", "{0} >= {1}", "{0} < {1}", "{0} <= {1}"),
    *("({0} < {1}) | ({0} > {1})", "({0} == {0}) & ({1} == {1})"),
)
# MLIR's unordered predicates follow the ordered ones, and each is the negation of one of those.
_FLOAT_PREDICATES = (*_ORDERED, *(f"!({_ORDERED[i]})" for i in (6, 5, 4, 3, 2, 1, 7, 0)))
# Operations that `expression` handles one by one, and not through a table.
_SPECIAL = {
    *("arith.cmpi", "arith.cmpf", "arith.shrsi", "arith.fptosi", "arith.fptoui", "arith.select"),
    *("arith.bitcast", "tt.bitcast", "tt.int_to_ptr", "tt.ptr_to_int", "tt.addptr", "tt.load"),
    *("tt.clampf", "tt.fp_to_fp", "tt.extern_elementwise"),
}
NAMES = frozenset({*_SIGNED, *_UNSIGNED, *_FLOAT, *_SPECIAL})

_TOWARD_ZERO = 0


def _signed(element: str, text: str) -> str:
    return f"(i8)-{text}" if element == "i1" else text


def _unsigned(element: str, text: str) -> str:
    return f"({unsigned_type(element)}){text}"


def _load(operation: Operation, element: str) -> str:
    qualifier = "const volatile" if operation.flag("isVolatile") else "const"
    read = f"*({qualifier} {element}*){{0}}"
    count = len(operation.operands)
    return read if count == 1 else f"{{1}} ? {read} : {'{2}' if count == 3 else f'({element})0'}"


def expression(operation: Operation) -> str:
    """The template for one element of `operation`'s result."""
    name, result = operation.name, c_type(operation.results[0].type.element)
    types = [c_type(operand.type.element) for operand in operation.operands]
    signed, unsigned, numbers = (
        [read(element, f"{{{i}}}") for i, element in enumerate(types)]
        for read in (_signed, _unsigned, as_number)
    )

    def formatted(template: str, operands: list[str]) -> str:
        text = template.format(*(f"({operand})" for operand in operands))
        text = text.replace("$", "" if "f64" in types else "f")
        if result in FLOATS and BYTES[result] == 2 and types[0] not in FLOATS:
            text = f"(f64){text}"  # by way of f32, a large integer would be rounded twice
        return as_element(result, text)

    for table, operands in ((_SIGNED, signed), (_UNSIGNED, unsigned), (_FLOAT, numbers)):
        if name in table:
            return formatted(table[name], operands)
    match name:
        case "arith.cmpi":
            relation, is_signed = INTEGER_PREDICATES[operation.integer("predicate")]
            return f" {relation} ".join(signed if is_signed else unsigned)
        case "arith.cmpf":
            return _FLOAT_PREDICATES[operation.integer("predicate")].format(*numbers)
        case "arith.shrsi":
            return formatted("shift_right({0}, {1})", [signed[0], unsigned[1]])
        case "arith.fptosi" | "arith.fptoui":
            # A GPU has no conversion to 8 bits. It saturates at 16 bits, and then wraps.
            sign = "i" if name == "arith.fptosi" else "u"
            return formatted(f"to_integer<{sign}{max(8 * BYTES[result], 16)}>({{0}})", numbers)
        case "arith.select":
            return "{0} ? {1} : {2}"
        case "tt.addptr":
            return f"{{0}} + (i64){signed[1]} * {BYTES[pointee(operation.results[0].type.element)]}"
        case "tt.load":
            return _load(operation, result)
        case "tt.clampf":
            kind = "or_nan" if operation.integer("propagateNan") else "number"
            return formatted(f"min_{kind}(max_{kind}({{0}}, {{1}}), {{2}})", numbers)
        case "tt.fp_to_fp":
            if "rounding" in operation.attributes and operation.integer("rounding") == _TOWARD_ZERO:
                return f"{result}_toward_zero({numbers[0]})"
            return formatted("{0}", numbers)
        case "tt.extern_elementwise":
            symbol = operation.attributes["symbol"]
            if template := libdevice.expression(symbol):
                return formatted(template, numbers)
            raise Unsupported(f"of {symbol}")
    return f"bits<{result}>({{0}})"
