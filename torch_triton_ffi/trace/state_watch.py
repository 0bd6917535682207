"""Follows a traced function's instructions, to find the Python state that it reads.

Before each instruction this file looks at the operands on the frame's stack, so it learns exactly
which object's attribute or which dict's item is read, however the function came by that object.
state_places.py turns each operation into places, and state_record.py collects those. See
plan/state.py for what becomes of them.

A number that has changed before is replaced on the stack by a traced number, and so becomes a
variable of the plan. The place itself keeps its value, so other threads notice nothing.
"""

import builtins
import collections
import collections.abc
import dis
import functools
import os
import sys
import sysconfig
import types
from collections.abc import Callable, Collection, Hashable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .. import _compat, _native
from .._errors import is_user_file, is_user_frame
from ..kernel.arguments import is_number
from ..plan.state import Kind, Place
from ..user_code.bytecode import first_argument_of, instructions_of
from ..user_code.stack import cell_slot, first_stack_slot, is_updated_in_place, stack_depths
from .builder import PlanBuilder
from .stand_ins import stand_in_for
from .state_calls import record_call
from .state_places import Found, StatePlaces, instance_dict, is_a
from .state_record import Access, variable_for

# The library code that looks up settings for its caller, as `os.environ.get` does.
_LOOKUP_FILES = (
    os.getenv.__code__.co_filename,
    collections.abc.Mapping.get.__code__.co_filename,
    collections.ChainMap.get.__code__.co_filename,
    os.path.join(sysconfig.get_path("stdlib"), "configparser.py"),
    *_compat.FILES_THAT_READ_SETTINGS,
)


def may_be_watched(path: str) -> bool:
    return is_user_file(path) or path.startswith((_compat.NN_MODULES_FOLDER, *_LOOKUP_FILES))


def is_watched(frame: FrameType | None) -> bool:
    """Whether `frame` runs the user's or torch.nn's code, or looks up a setting for such code."""
    while frame is not None and frame.f_code.co_filename.startswith(_LOOKUP_FILES):
        frame = frame.f_back
    if frame is None:
        return False
    # The constructor of a named tuple has no file, and so would pass for the user's code.
    if "_tuple_new" in frame.f_code.co_names:
        return False
    return is_user_frame(frame) or frame.f_code.co_filename.startswith(_compat.NN_MODULES_FOLDER)


def _has_users_lines(path: str) -> bool:
    return path != "<string>" and is_user_file(path)


class _Step(NamedTuple):
    """An instruction that is about to run in `frame`."""

    frame: FrameType
    instruction: dis.Instruction
    top: int  # The first of the frame's slots above its stack.

    def operands(self, count: int) -> list[Any]:
        """The objects in the stack's top `count` slots, with the topmost last."""
        return _native.bridge().read_frame_slots(self.frame, self.top - count, self.top)


class _LatestRead(NamedTuple):
    """The read that the last instruction made, whose result is now on the stack."""

    frame: int  # The id of the frame.
    instruction: dis.Instruction
    place: Place
    access: Access


Handler = Callable[["StateWatch", _Step], Found]
HANDLERS: dict[str, Handler] = {}


def _handles(*opnames: str) -> Callable[[Handler], Handler]:
    """Registers a handler. The names are those of every supported version of Python."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(opnames, handler))
        return handler

    return register


_MADE_BY_CALLS = (
    *(list, dict, set, types.SimpleNamespace),
    *(collections.deque, collections.defaultdict, collections.OrderedDict),
)
_ARITHMETIC = [name for name in dis.opname if name.startswith(("BINARY_", "INPLACE_"))]
_TRUTH_TESTS = [name for name in dis.opname if "_IF_TRUE" in name or "_IF_FALSE" in name]
# Python 3.11 may make the call in a PRECALL, which has the same operands as its CALL.
_CALLS = ("PRECALL",) if "PRECALL" in dis.opmap else ("CALL", "CALL_FUNCTION", "CALL_METHOD")


@functools.lru_cache(maxsize=1024)
def _steps_of(code: CodeType) -> dict[int, tuple[dis.Instruction, int]]:
    """Maps each offset that Python reports to its instruction, and to the top of its stack."""
    base, depths = first_stack_slot(code), stack_depths(code)
    steps, prefix = {}, None
    for offset, instruction in instructions_of(code).items():
        if instruction.opname == "EXTENDED_ARG":
            prefix = offset if prefix is None else prefix
        elif offset in depths:
            # Before Python 3.12, an instruction with a long argument is reported by its prefix.
            reported = prefix if prefix is not None and sys.version_info < (3, 12) else offset
            steps[reported], prefix = (instruction, base + depths[offset]), None
    return steps


class StateWatch:
    """Records the state that one trace reads. `varying` has the identities of the places whose
    numbers become variables.
    """

    def __init__(self, builder: PlanBuilder, varying: Collection[Hashable]) -> None:
        self._builder = builder
        self._record = builder.state
        self._varying = varying if builder.symbolic else ()
        self.places = StatePlaces(self._record, lambda code: may_be_watched(code.co_filename))
        self._latest: _LatestRead | None = None
        # The id of the frame whose last instruction leaves a new object on its stack.
        self._maker: int | None = None
        # The reads that may be the first half of an update such as `calls += 1`.
        self._being_updated: list[Access] = []

    def on_frame(self, frame: FrameType) -> None:
        """Call this when a watched frame starts."""
        self._note_line(frame)
        code, first_argument = frame.f_code, first_argument_of(frame)
        self.places.method(first_argument, code)
        if code.co_name == "__init__":
            self._note_new(first_argument)

    def _note_new(self, value: Any) -> None:
        self._record.note_new(value)
        if (members := instance_dict(value)) is not None:
            self._record.note_new(members)

    def on_instruction(self, frame: FrameType, offset: int) -> None:
        """Call this before each instruction of a watched frame."""
        known = _steps_of(frame.f_code).get(offset)
        if known is None or (known[0].opname == "CALL" and "CALL" not in HANDLERS):
            return
        step = _Step(frame, *known)
        latest, self._latest = self._latest, None
        if latest and latest.frame == id(frame):
            self._after_read(step, latest)
        if self._maker == id(frame):
            self._maker = None
            for value in step.operands(1):
                self._note_new(value)
        if handler := HANDLERS.get(step.instruction.opname):
            self._note_line(frame)
            if found := handler(self, step):
                self._latest = _LatestRead(id(frame), step.instruction, *found)

    def close(self) -> None:
        self._note_line(None)
        self._latest = None
        self._being_updated.clear()

    def _note_line(self, frame: FrameType | None) -> None:
        while frame is not None and not _has_users_lines(frame.f_code.co_filename):
            frame = frame.f_back
        self._builder.symbols.attribute_new_guards(self._record.line)
        self._record.line = frame and (frame.f_code.co_filename, frame.f_lineno)

    def _after_read(self, step: _Step, latest: _LatestRead) -> None:
        place, access = latest.place, latest.access
        self._record.check_again(place, access)
        if type(access.value) not in (int, float):
            if type(access.value) in (list, str) or access.value is _native.bridge().ABSENT:
                self._note_update(step, latest)
            return
        if (
            self._note_update(step, latest)
            or self._record.is_in_fake
            or not is_number(access.value)
        ):
            return
        if place.identity in self._varying and _is_just(step.operands(1), place.fetch()):
            variable = variable_for(place, access)
            number = self._builder.variable(variable)
            _native.bridge().write_frame_slot(step.frame, step.top - 1, number)

    def _note_update(self, step: _Step, latest: _LatestRead) -> bool:
        is_update = is_updated_in_place(step.frame.f_code, latest.instruction.offset)
        if is_update:
            self._being_updated.append(latest.access)
        return is_update

    def _after_write(self, access: Access | None) -> None:
        """A read that only fed the new value of its own place does not count as a use."""
        if access in self._being_updated:
            access.uses -= 1
        self._being_updated.clear()

    @_handles("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
    def _load_global(self, step: _Step) -> Found:
        found = self.places.global_(step.frame.f_globals, step.instruction.argval)
        return found if step.instruction.opname == "LOAD_GLOBAL" else None

    @_handles("STORE_GLOBAL", "DELETE_GLOBAL")
    def _store_global(self, step: _Step) -> None:
        name = step.instruction.argval
        self._after_write(self._record.write(Place(Kind.ITEM, step.frame.f_globals, name), name))

    def _cell_of(self, step: _Step) -> types.CellType | None:
        """The cell that an instruction refers to, unless its own frame has made it."""
        code = step.frame.f_code
        if step.instruction.argval not in code.co_freevars:
            return None
        slot = cell_slot(code, step.instruction)
        (cell,) = _native.bridge().read_frame_slots(step.frame, slot, slot + 1)
        return cell if type(cell) is types.CellType else None

    @_handles("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
    def _load_cell(self, step: _Step) -> Found:
        cell = self._cell_of(step)
        return None if cell is None else self.places.cell(cell, step.instruction.argval)

    @_handles("STORE_DEREF", "DELETE_DEREF")
    def _store_cell(self, step: _Step) -> None:
        if (cell := self._cell_of(step)) is not None:
            place = Place(Kind.FIELD, cell, "cell_contents")
            self._after_write(self._record.write(place, step.instruction.argval))

    @_handles("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    def _load_attribute(self, step: _Step) -> Found:
        return self.places.attribute(step.operands(1)[0], step.instruction.argval)

    @_handles("LOAD_SUPER_ATTR")
    def _load_attribute_of_super(self, step: _Step) -> None:
        function, cls, instance = step.operands(3)
        if function is builtins.super:
            self.places.attribute(super(cls, instance), step.instruction.argval)

    @_handles("STORE_ATTR", "DELETE_ATTR")
    def _store_attribute(self, step: _Step) -> None:
        *value, owner = step.operands(2 if step.instruction.opname == "STORE_ATTR" else 1)
        self._after_write(self.places.assign_attribute(owner, step.instruction.argval, *value))

    @_handles(*_ARITHMETIC, "COMPARE_OP")
    def _binary(self, step: _Step) -> Found:
        name, symbol = step.instruction.opname, step.instruction.argrepr
        if name == "BINARY_SLICE":
            self.places.contents(step.operands(3)[0])
            return None
        left, right = step.operands(2)
        if name == "BINARY_SUBSCR" or symbol == "[]":
            return self.places.item(left, right)
        if name.startswith("INPLACE_") or (name == "BINARY_OP" and symbol.endswith("=")):
            self.places.mutate(left)
            self.places.deeply([right])
        else:
            self.places.deeply([left, right])
        return None

    @_handles("STORE_SUBSCR", "DELETE_SUBSCR")
    def _store_item(self, step: _Step) -> None:
        self._after_write(self.places.assign_item(*step.operands(2)))

    @_handles("STORE_SLICE")
    def _store_slice(self, step: _Step) -> None:
        values, container, *_ = step.operands(4)
        self.places.contents(values)
        self.places.mutate(container)

    @_handles("BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "BUILD_SET")
    def _build(self, step: _Step) -> None:
        self._maker = id(step.frame)

    @_handles("MAKE_FUNCTION")
    def _make_function(self, step: _Step) -> None:
        """A function that is made here can share this frame's cells, which are new as well."""
        code = step.frame.f_code
        own_slots = first_stack_slot(code) - len(code.co_freevars)
        for value in _native.bridge().read_frame_slots(step.frame, 0, own_slots):
            if type(value) is types.CellType:
                self._record.note_new(value)

    @_handles("IMPORT_NAME")
    def _import(self, step: _Step) -> None:
        name = step.instruction.argval
        self.places.read(Kind.ITEM, sys.modules, name, f"sys.modules[{name!r}]")

    @_handles("CONTAINS_OP")
    def _contains(self, step: _Step) -> None:
        self.places.membership(*step.operands(2))

    @_handles(*_TRUTH_TESTS, "TO_BOOL", "UNARY_NOT")
    def _test_truth(self, step: _Step) -> None:
        self.places.measure(step.operands(1)[0], bool)

    @_handles(
        *("GET_ITER", "GET_YIELD_FROM_ITER", "GET_LEN", "UNPACK_SEQUENCE", "UNPACK_EX"),
        *("LIST_EXTEND", "SET_UPDATE", "DICT_UPDATE", "DICT_MERGE"),
        *("MATCH_MAPPING", "MATCH_SEQUENCE"),
    )
    def _iterate(self, step: _Step) -> None:
        self.places.contents(*step.operands(1))

    @_handles("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE", "MATCH_CLASS")
    def _take_apart(self, step: _Step) -> None:
        """Formatting and class patterns read their subject in C."""
        instruction = step.instruction
        count = 1 - dis.stack_effect(instruction.opcode, instruction.arg)
        self.places.deeply(step.operands(3 if instruction.opname == "MATCH_CLASS" else count)[:1])

    @_handles(*_CALLS, "CALL_KW", "CALL_FUNCTION_KW")
    def _call(self, step: _Step) -> Found:
        instruction = step.instruction
        count = 1 - dis.stack_effect(instruction.opcode, instruction.arg)
        count += instruction.opname == "PRECALL"
        callee, *args = step.operands(count)
        if is_a(callee, type) and any(callee is cls for cls in _MADE_BY_CALLS):
            self._maker = id(step.frame)
        args = args[:-1] if instruction.opname.endswith("_KW") else args
        return self._record_call(step, count, callee, args)

    def _record_call(self, step: _Step, count: int, callee: Any, args: list[Any]) -> Found:
        """`count` is the number of slots that the call takes from the stack."""
        if stand_in := stand_in_for(callee, args):
            # CPython leaves an empty slot before or after the callee, depending on its version.
            first = step.top - count
            is_first = _native.bridge().read_frame_slots(step.frame, first, first + 1)
            _native.bridge().write_frame_slot(step.frame, first + (not is_first), stand_in)
        return record_call(self.places, callee, args)

    @_handles("CALL_FUNCTION_EX")
    def _call_with_star(self, step: _Step) -> Found:
        count = 1 - dis.stack_effect(step.instruction.opcode, step.instruction.arg)
        callee, positional, *keywords = step.operands(count)
        for container in (positional, *keywords):
            self.places.contents(container)
        args = list(positional) if type(positional) in (tuple, list) else []
        args += (value for each in keywords if type(each) is dict for value in each.values())
        return self._record_call(step, count, callee, args)

    @_handles("RETURN_VALUE", "YIELD_VALUE")
    def _return(self, step: _Step) -> None:
        if not is_watched(step.frame.f_back):
            self.places.deeply(step.operands(1))


def _is_just(operands: list[Any], value: Any) -> bool:
    return len(operands) == 1 and operands[0] is value
