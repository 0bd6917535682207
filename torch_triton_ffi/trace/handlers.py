"""Finds the code that would handle an error from one of a plan's steps.

A plan holds only the path on which nothing raised. If a launch or an allocation fails on a warm
call, the error goes straight to the caller. That is what Python does too, unless the step is inside
a `try`, or inside a `with` whose `__exit__` does more on an error than it does without one.
"""

import contextlib
import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FrameType

from .._errors import is_user_file

_BRANCHES = frozenset((*dis.hasjrel, *dis.hasjabs))
# In a handler, these show that it may do something other than clean up and raise again.
_CATCHES = ("POP_EXCEPT", "RAISE_VARARGS", "RETURN_VALUE", "RETURN_CONST")


@functools.lru_cache(maxsize=256)
def instructions_of(code: CodeType) -> dict[int, dis.Instruction]:
    """By offset, in order."""
    return {instruction.offset: instruction for instruction in dis.get_instructions(code)}


def _handlers_at(code: CodeType, offset: int) -> Iterator[int]:
    """The offset of the handler of each `try` around an instruction. A `with` does not count."""
    instructions = instructions_of(code)
    if sys.version_info < (3, 11):
        setups = (each for each in instructions.values() if each.opname == "SETUP_FINALLY")
        yield from (setup.argval for setup in setups if setup.offset < offset < setup.argval)
        return
    # The table gives only the innermost handler. That one's own code has the next, and so on.
    table = _exception_table(code)
    while (offset := table.get(offset, -1)) >= 0:
        is_written_by_user = instructions[offset].opname == "PUSH_EXC_INFO"
        if is_written_by_user and instructions[offset + 2].opname != "WITH_EXCEPT_START":
            yield offset


@functools.lru_cache(maxsize=256)
def _exception_table(code: CodeType) -> dict[int, int]:
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return {offset: each.target for each in entries for offset in range(each.start, each.end, 2)}


def is_inside_try(frame: FrameType) -> bool:
    return next(_handlers_at(frame.f_code, frame.f_lasti), None) is not None


def _only_cleans_up(code: CodeType, handler: int) -> bool:
    """Whether the handler is a `finally` that runs straight through and raises the error again."""
    for instruction in instructions_of(code).values():
        if instruction.offset >= handler:
            if instruction.opname == "RERAISE":
                return True
            if instruction.opcode in _BRANCHES or instruction.opname in _CATCHES:
                return False
    return False


def exit_may_handle_errors(frame: FrameType) -> bool:
    """Whether the `__exit__` that is starting in `frame` could swallow an error or react to one."""
    code = frame.f_code
    manager = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    if code.co_filename == contextlib.__file__:
        paused = getattr(getattr(manager, "gen", None), "gi_frame", None)
        if paused is None or not is_user_file(paused.f_code.co_filename):
            return isinstance(manager, contextlib.suppress)
        handlers = _handlers_at(paused.f_code, paused.f_lasti)
        return not all(_only_cleans_up(paused.f_code, handler) for handler in handlers)
    return is_user_file(code.co_filename) and not _ignores_errors(code)


def _ignores_errors(code: CodeType) -> bool:
    """Whether an `__exit__` method never looks at the error, and always lets it go on."""
    instructions = list(instructions_of(code).values())
    if "__exit__" in code.co_names and not any(each.opcode in _BRANCHES for each in instructions):
        return True  # It hands the error to another manager, which is examined in its turn.
    takes_star_args = bool(code.co_flags & inspect.CO_VARARGS)
    error_names = set(code.co_varnames[1 : code.co_argcount + takes_star_args])
    for before, instruction in zip([instructions[0], *instructions], instructions, strict=False):
        names = (
            instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
        )
        if instruction.opname.startswith("LOAD") and instruction.opname != "LOAD_CONST":
            if not error_names.isdisjoint(names) or instruction.argval in ("exc_info", "exception"):
                return False
        elif instruction.opname.startswith("RETURN"):
            value = instruction if instruction.opname == "RETURN_CONST" else before
            if not value.opname.endswith("_CONST") or value.argval:
                return False
    return True
