"""Translates atomic operations.

All of them are sequentially consistent, which is strong enough for every `sem` and `scope`.
"""

from .code import Code, Tensor
from .ir import Operation, Type
from .loops import each_element
from .scalars import as_element, as_number, pointee, unsigned_type

NAMES = frozenset({"tt.atomic_rmw", "tt.atomic_cas", "tt.atomic_load", "tt.atomic_store"})
# The new value in memory, keyed by the number of Triton's RMWOp.
_UPDATES = {
    1: "{old} & {new}",
    2: "{old} | {new}",
    3: "{old} ^ {new}",
    4: "{old} + {new}",
    5: "{old} + {new}",
    6: "greater({old}, {new})",
    7: "lesser({old}, {new})",
    8: "greater<{unsigned}>({old}, {new})",
    9: "lesser<{unsigned}>({old}, {new})",
}
_EXCHANGE = 10


def _updated(kind: int, element: str, new: str) -> str:
    if kind == _EXCHANGE:
        return new
    old, new = as_number(element, "old"), as_number(element, new)
    return as_element(
        element, _UPDATES[kind].format(old=old, new=new, unsigned=unsigned_type(element))
    )


def _access(operation: Operation, element: str, address: str, rest: list[str]) -> str:
    """A C++ expression that performs the operation, and gives the value that was in memory."""
    if operation.name == "tt.atomic_cas":
        return f"compare_and_swap<{element}>({address}, {rest[0]}, {rest[1]})"
    if operation.name == "tt.atomic_load":
        text, mask = f"load_atomically<{element}>({address})", rest
    else:
        is_store = operation.name == "tt.atomic_store"
        kind = _EXCHANGE if is_store else operation.integer("atomic_rmw_op")
        update = f"[=]({element} old) {{ return {_updated(kind, element, rest[0])}; }}"
        text, mask = f"update_atomically<{element}>({address}, {update})", rest[1:]
    return f"{mask[0]} ? {text} : 0" if mask else text


def atomic(code: Code, operation: Operation, *operands: Tensor) -> list[Tensor]:
    """Emits an atomic operation on each element in turn. Its result is the old values."""
    addresses = operands[0].type
    element, cursor = pointee(addresses.element), code.fresh("cursor")
    old = code.variable(
        operation.results[0].type if operation.results else Type(element, addresses.shape)
    )
    with code.braces():
        code.line(f"{element}* {cursor} = {'' if addresses.shape else '&'}{old.name};")
        with each_element(code, *operands) as (address, *rest):
            code.line(f"*{cursor}++ = {_access(operation, element, address, rest)};")
    return [old] if operation.results else []
