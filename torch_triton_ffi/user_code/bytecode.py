"""Reads the bytecode of one function, without following it into the functions that it calls."""

import dis
import functools
import importlib.util
import itertools
from collections.abc import Iterator
from pathlib import Path
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any, NamedTuple, TypeGuard

from .._errors import is_user_file

BRANCHES = frozenset((*dis.hasjrel, *dis.hasjabs))
# After one of these, the next instruction in the code is not the next to run.
NEVER_CONTINUE = frozenset(
    (
        *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"),
        *("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
    )
)


class Named(NamedTuple):
    """An object, with the name by which some code refers to it."""

    name: str
    value: Any


def is_user_function(item: object) -> TypeGuard[FunctionType]:
    return isinstance(item, FunctionType) and is_user_file(item.__code__.co_filename)


def first_argument_of(frame: FrameType) -> Any:
    """The `self` of the method that is starting in `frame`."""
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yields `code`, and the code of the functions, lambdas and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.lru_cache(maxsize=1024)
def instructions_of(code: CodeType) -> dict[int, dis.Instruction]:
    """Maps each offset in `code` to its instruction, in order."""
    return {instruction.offset: instruction for instruction in dis.get_instructions(code)}


def last_operands(code: CodeType, opname: str) -> Iterator[dis.Instruction]:
    """Yields the instruction before each `opname`, such as the load of `b` for `a is b`."""
    pairs = itertools.pairwise(instructions_of(code).values())
    return (before for before, instruction in pairs if instruction.opname == opname)


def names_of(function: FunctionType) -> set[str]:
    """The names of the globals and attributes that `function` mentions."""
    return {name for code in nested_code(function.__code__) for name in code.co_names}


def names_and_strings_of(function: FunctionType) -> set[str]:
    """Like `names_of`, with string constants too, because they may be passed to `getattr`."""
    constants = (constant for code in nested_code(function.__code__) for constant in code.co_consts)
    return names_of(function) | {constant for constant in constants if isinstance(constant, str)}


def closure_of(function: FunctionType) -> list[Named]:
    """The name and value of each closure variable that has been assigned."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [Named(name, cell.cell_contents) for name, cell in cells if cell != CellType()]


def variables_of(function: FunctionType) -> list[Named]:
    """The name and value of each global that `function` mentions, and then of its closure."""
    scope = function.__globals__
    # Pytest rewrites an assert to call into itself, through globals such as "@pytest_ar".
    names = [name for name in sorted(names_of(function)) if name in scope and name.isidentifier()]
    return [Named(name, scope[name]) for name in names] + closure_of(function)


def imported_sources(function: FunctionType) -> Iterator[Named]:
    """Yields the name and source text of each of the user's modules that `function` imports.

    An import inside a function may not have run yet, so the module's file is read instead.
    """
    for name in itertools.chain.from_iterable(map(_imports, nested_code(function.__code__))):
        try:
            spec = importlib.util.find_spec(name, function.__globals__.get("__package__"))
        except (ImportError, ValueError):
            continue
        if spec and spec.origin and spec.origin.endswith(".py") and is_user_file(spec.origin):
            yield Named(name, Path(spec.origin).read_bytes())


def _imports(code: CodeType) -> Iterator[str]:
    """For `from .a import b`, yields ".a" and also ".a.b", which may be a module too."""
    steps = [step for step in instructions_of(code).values() if step.opname != "EXTENDED_ARG"]
    for level, members, module in zip(steps, steps[1:], steps[2:], strict=False):
        if module.opname == "IMPORT_NAME":
            yield (name := "." * level.argval + module.argval)
            prefix = f"{name}." if module.argval else name
            yield from (prefix + member for member in members.argval or ())
