"""Fuses `a * b + c` into one `fma`, so that the result is rounded once, as on a GPU.

If the C++ compiler chose what to fuse, results would differ between machines, and even between the
elements of one block.
"""

import collections

from .ir import Operation, Value


def contract(root: Operation) -> None:
    """Rewrites each product whose only use is an addition or subtraction in the same IR block."""
    operations = list(root.walk())
    uses = collections.Counter(value for operation in operations for value in operation.operands)
    for block in (block for operation in operations for block in operation.blocks()):
        products: dict[Value, Operation] = {}
        absorbed: set[Operation] = set()
        rewritten: list[Operation] = []
        for operation in block.operations:
            if operation.name == "arith.mulf" and uses[operation.results[0]] == 1:
                products[operation.results[0]] = operation
            sides = [i for i, value in enumerate(operation.operands) if value in products]
            if operation.name in ("arith.addf", "arith.subf") and sides:
                absorbed.add(product := products[operation.operands[sides[0]]])
                operands = [*product.operands, operation.operands[1 - sides[0]]]
                if operation.name == "arith.subf":
                    subtracted = 2 if sides[0] == 0 else 0
                    negated = Value(operands[subtracted].type)
                    rewritten.append(Operation("arith.negf", [operands[subtracted]], [negated]))
                    rewritten[-1].location, operands[subtracted] = operation.location, negated
                operation.name, operation.operands = "math.fma", operands
            rewritten.append(operation)
        block.operations = [operation for operation in rewritten if operation not in absorbed]
