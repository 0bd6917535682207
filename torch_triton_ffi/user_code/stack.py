"""Works out where a running frame keeps the operands of each instruction.

Python evaluates bytecode on a stack. The depth of that stack before an instruction is the same on
every path, so it follows from the code alone. From Python 3.12 on a frame does not record it.
"""

import dis
import functools
import inspect
import sys
from types import CodeType

from .bytecode import BRANCHES, NEVER_CONTINUE, instructions_of

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def first_stack_slot(code: CodeType) -> int:
    """The number of a frame's slots that come before its stack: its locals and its cells."""
    cells = code.co_cellvars
    if sys.version_info >= (3, 11):  # An argument and its cell share one slot.
        cells = tuple(name for name in cells if name not in code.co_varnames)
    return code.co_nlocals + len(cells) + len(code.co_freevars)


def cell_slot(code: CodeType, instruction: dis.Instruction) -> int:
    """The slot of the cell that a LOAD_DEREF or a STORE_DEREF refers to."""
    return (instruction.arg or 0) + (code.co_nlocals if sys.version_info < (3, 11) else 0)


@functools.lru_cache(maxsize=1024)
def stack_depths(code: CodeType) -> dict[int, int]:
    """Maps the offset of each reachable instruction to the depth of the stack before it.

    Raises ValueError if the depths do not add up, because reading a wrong slot could crash.
    """
    instructions = instructions_of(code)
    following = dict(zip(instructions, list(instructions)[1:], strict=False))
    # A generator starts with the value that was sent to it.
    pending = [(0, int(bool(code.co_flags & _RESUMABLE) and sys.version_info < (3, 13)))]
    for handler in getattr(dis.Bytecode(code), "exception_entries", ()):
        pending.append((handler.target, handler.depth + 1 + handler.lasti))
    depths: dict[int, int] = {}
    while pending:
        offset, depth = pending.pop()
        if depths.get(offset, depth) != depth or not 0 <= depth <= max(code.co_stacksize, 1):
            raise ValueError(f"the bytecode of {code.co_name} does not balance its stack")
        if offset in depths:
            continue
        depths[offset] = depth
        step = instructions[offset]
        # END_ASYNC_FOR names an earlier instruction, but never jumps there.
        if step.opcode in BRANCHES and step.opname != "END_ASYNC_FOR":
            pending.append(
                (step.argval, depth + dis.stack_effect(step.opcode, step.arg, jump=True))
            )
        if step.opname not in NEVER_CONTINUE:
            effect = dis.stack_effect(step.opcode, step.arg, jump=False)
            pending.append((following[offset], depth + effect))
    return depths


@functools.lru_cache(maxsize=4096)
def is_updated_in_place(code: CodeType, offset: int) -> bool:
    """Whether the result of the instruction at `offset` only goes into a sum that is then stored.

    That is true of the read in `calls += 1` and in `self.total = self.total + n`.
    """
    depths = stack_depths(code)
    later = (step for step in instructions_of(code).values() if step.offset > offset)
    step = next(later)
    if step.opname == "CALL":  # Python 3.11 makes a call with two instructions.
        step = next(later)
    own_depth = depths[step.offset]
    for following in later:
        if depths.get(following.offset, 0) <= own_depth:
            break
        step = following
    else:
        return False
    if not (step.opname.endswith("_ADD") or step.argrepr in ("+", "+=")):
        return False
    while following.opname.startswith(("LOAD_", "SWAP", "ROT_", "EXTENDED_ARG")):
        following = next(later)
    return following.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "STORE_SUBSCR")
