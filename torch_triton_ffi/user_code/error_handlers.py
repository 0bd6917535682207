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
from .bytecode import BRANCHES, NEVER_CONTINUE, first_argument_of, instructions_of

# In a handler, these show that it may do something other than clean up and raise again.
_CATCHES = ("POP_EXCEPT", "RAISE_VARARGS", "RETURN_VALUE", "RETURN_CONST")


def _handlers_at(code: CodeType, offset: int) -> Iterator[int]:
    """Yields the offset of the handler of each `try`, but not each `with`, around `offset`."""
    instructions = instructions_of(code)
    if sys.version_info < (3, 11):
        setups = _open_blocks(code).get(offset, ())
        yield from (setup.argval for setup in setups if setup.opname == "SETUP_FINALLY")
        return
    # The table gives only the innermost handler. Looking up that handler gives the next one out.
    table = _exception_table(code)
    while (offset := table.get(offset, -1)) >= 0:
        is_written_by_user = instructions[offset].opname == "PUSH_EXC_INFO"
        if is_written_by_user and instructions[offset + 2].opname != "WITH_EXCEPT_START":
            yield offset


@functools.lru_cache(maxsize=256)
def _open_blocks(code: CodeType) -> dict[int, tuple[dis.Instruction, ...]]:
    """For Python 3.10: maps each offset to the instructions that opened the blocks around it."""
    instructions = instructions_of(code)
    blocks: dict[int, tuple[dis.Instruction, ...]] = {}
    pending: list[tuple[int, tuple[dis.Instruction, ...]]] = [(0, ())]
    while pending:
        offset, around = pending.pop()
        if offset in blocks:
            continue
        blocks[offset], step = around, instructions[offset]
        if step.opcode in BRANCHES:
            pending.append((step.argval, around))
        if step.opname in ("SETUP_FINALLY", "SETUP_WITH", "SETUP_ASYNC_WITH"):
            around = (*around, step)
        if step.opname not in NEVER_CONTINUE:
            pending.append((offset + 2, around[:-1] if step.opname == "POP_BLOCK" else around))
    return blocks


@functools.lru_cache(maxsize=256)
def _exception_table(code: CodeType) -> dict[int, int]:
    """Maps the offset of each protected instruction to the offset of its innermost handler."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return {offset: each.target for each in entries for offset in range(each.start, each.end, 2)}


def is_inside_try(frame: FrameType) -> bool:
    """Whether the instruction that `frame` is running is inside a `try`.

    In a generator, a `try` anywhere counts, because a generator's `finally` also runs when the loop
    that consumes the generator raises.
    """
    code = frame.f_code
    is_generator = code.co_flags & inspect.CO_GENERATOR
    offsets = instructions_of(code) if is_generator else [frame.f_lasti]
    return any(True for offset in offsets for _ in _handlers_at(code, offset))


def exit_may_handle_errors(frame: FrameType) -> bool:
    """Whether the `__exit__` that is starting in `frame` could swallow an error or react to one."""
    code, manager = frame.f_code, first_argument_of(frame)
    if code.co_filename != contextlib.__file__:
        return is_user_file(code.co_filename) and not _ignores_errors(code)
    generator = getattr(manager, "gen", None)
    while paused := getattr(generator, "gi_frame", None):
        if is_user_file(paused.f_code.co_filename) and not _only_cleans_up(paused):
            return True
        generator = generator.gi_yieldfrom  # type: ignore[union-attr]
    return isinstance(manager, contextlib.suppress)


def _only_cleans_up(paused: FrameType) -> bool:
    """Whether a generator at its `yield` would do the same after an error as after none."""
    instructions = list(instructions_of(paused.f_code).values())
    for handler in _handlers_at(paused.f_code, paused.f_lasti):
        last_target, has_branch = handler, False
        for instruction in instructions:
            if instruction.offset < handler:
                continue
            if instruction.opname in _CATCHES:
                return False
            if instruction.opcode in BRANCHES:
                last_target, has_branch = max(last_target, instruction.argval), True
            elif instruction.opname == "RERAISE" and instruction.offset >= last_target:
                break
        if has_branch and _may_know_of_success(paused, handler):
            return False
    return True


def _may_know_of_success(paused: FrameType, handler: int) -> bool:
    """Whether a `finally` could test a flag that is set after the `yield`, or on what it yields."""
    instructions = instructions_of(paused.f_code).values()
    yielded = [each for each in instructions if each.offset < paused.f_lasti]
    while yielded[-1].opname == "YIELD_VALUE":
        yielded.pop()
    if (yielded[-1].opname, yielded[-1].argval) != ("LOAD_CONST", None):
        return True
    return any(
        each.opname.startswith(("STORE", "CALL"))
        and handler in _handlers_at(paused.f_code, each.offset)
        for each in instructions
        if each.offset > paused.f_lasti
    )


def _ignores_errors(code: CodeType) -> bool:
    """Whether an `__exit__` method never looks at the error, and always lets the error propagate.

    The method may pass the error to another manager's `__exit__`, which is checked when it runs.
    """
    takes_star_args = bool(code.co_flags & inspect.CO_VARARGS)
    error_names = {*code.co_varnames[1 : code.co_argcount + takes_star_args], "exc_info"}
    is_handing_on = has_false_result = False
    for instruction in instructions_of(code).values():
        name, operand = instruction.opname, instruction.argval
        if name == "RETURN_VALUE" and (instruction.is_jump_target or not has_false_result):
            return False
        if name == "RETURN_CONST" and operand:
            return False
        if "LOAD" in name and name != "LOAD_CONST":
            is_handing_on |= operand == "__exit__"
            # Python 3.13 names two variables in one instruction.
            loaded = operand if isinstance(operand, tuple) else (operand,)
            if not is_handing_on and not error_names.isdisjoint(loaded):
                return False
        has_handed_on = is_handing_on and name.startswith("CALL") and "INTRINSIC" not in name
        is_handing_on &= not has_handed_on
        has_false_result = has_handed_on or (name == "LOAD_CONST" and not operand)
    return True
