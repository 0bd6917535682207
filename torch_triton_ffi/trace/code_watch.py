"""Watches the Python calls of a traced function, for what a plan could not reproduce.

Torch's function and dispatch modes see only calls into torch. They miss a stream synchronisation,
a draw from `random`, or a `with` that swallows errors. A profile function on the tracing thread
reports those calls to this file: see csrc/torch/python/call_watch.cc. This file also passes the
function's instructions on to state_watch.py.
"""

import contextlib
import functools
import itertools
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint

from .. import _compat, _native
from .._errors import TraceError, Untraceable, is_called_by_user, is_user_file, is_user_frame
from .._fork import IMPORT_SYSTEM
from ..user_code import error_handlers
from ..user_code.bytecode import first_argument_of
from ..user_code.comparisons import tests_identity_of_bools, tests_identity_of_objects
from . import randomness, state_watch
from .builder import PlanBuilder
from .current import refuse_on_return, refuse_tracing
from .instruction_events import InstructionEvents
from .pattern import GETTERS
from .symbols import COMPARISONS
from .type_tests import give_stand_ins

_SYNCHRONISES = "it uses CUDA streams, events or synchronisation; do that around the call"
_LAUNCHES_DIRECTLY = "it calls a compiled kernel's own launch code; launch it as kernel[grid](...)"
_HANDLES_ERRORS = (
    "it launches a kernel or calls torch inside a `with` that may handle errors; put the `with` "
    "around the call instead"
)
_CHECKPOINTS = "it calls checkpoint; put that around the call"
_MODE_OF_GETTER = {getattr(torch, name): mode for mode, name in GETTERS.items()}
_ENTERS_INFERENCE_MODE = torch.inference_mode.__enter__.__code__
# After either of these, an ExitStack may do one thing on an error and another without one.
_CHANGES_EXIT_STACK = (contextlib.ExitStack.push.__code__, contextlib.ExitStack.pop_all.__code__)


@functools.cache
def _refused_functions() -> dict[Any, str]:
    """Maps each function that ends a trace to the reason why.

    The key is the code object of a Python function, or the name of a C++ function.
    """
    reasons = dict.fromkeys(_compat.cuda_synchronisations(), _SYNCHRONISES)
    reasons |= dict.fromkeys(_compat.random_state_accesses(), randomness.REASON)
    return reasons | {_compat.compiled_launch_code(): _LAUNCHES_DIRECTLY}


class _WatchedFiles(dict[str, bool]):
    """Whether calls in a file are reported. Leaving out torch's other files keeps a trace quick."""

    def __missing__(self, path: str) -> bool:
        codes = (_ENTERS_INFERENCE_MODE, *_refused_functions())
        files = {code.co_filename for code in codes if not isinstance(code, str)}
        files |= {contextlib.__file__, random.__file__, IMPORT_SYSTEM}
        files |= set(_compat.FILES_THAT_USE_CUDA_STATE)
        self[path] = path in files or state_watch.may_be_watched(path)
        return self[path]


_watched_files = _WatchedFiles()


def _is_inner_call_of_library(frame: FrameType, builtin: Any) -> bool:
    """Whether a call is part of an `import` of a loaded module, or of a function of `random`.

    Sympy makes thousands of these in a trace, and the watch can skip them. Such an import loads no
    code, and the outer function of `random` has been checked already.
    """
    code, caller = frame.f_code, frame.f_back if builtin is None else frame
    if code.co_filename == IMPORT_SYSTEM:
        return code.co_name in ("parent", "_handle_fromlist")
    return caller is not None and code.co_filename == caller.f_code.co_filename == random.__file__


class _OpenWith(NamedTuple):
    """A `with` block that the function has entered and not yet left."""

    steps_before: int  # The number of steps that the plan had when the block began.
    manager: object  # Kept alive, so that no later context manager can get the same id.


class CodeWatch:
    """Runs one traced call, and fails the trace if the call does something that no plan can."""

    def __init__(self, builder: PlanBuilder, state: state_watch.StateWatch) -> None:
        self._builder = builder
        self.tests_identity = False  # Whether code that has run may have compared objects by `is`.
        self._state = state
        self._outermost: FrameType | None = None
        # The outermost frame of the last import. Code that runs on import is not watched.
        self._import: FrameType | None = None
        self._open_withs: dict[int, _OpenWith] = {}  # The key is the id of the context manager.
        # The code of each `__exit__` that goes by another name, as after `__exit__ = close`.
        self._other_exits: set[CodeType] = set()

    def call(self, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._outermost = sys._getframe()
        self._state.places.callable(fn)
        try:
            with InstructionEvents(self._on_instruction) as self._events:
                run = functools.partial(fn, *args, **kwargs)
                on_instruction = self._events.from_trace_function
                return _native.bridge().call_watched(
                    run, self._on_call, on_instruction, _watched_files
                )
        finally:
            self._outermost = self._import = None
            self._state.close()
            self._open_withs.clear()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Allows everything during another op's fake implementation, which a plan never runs.

        The state that the fake reads is still recorded, because the plan has the shapes it gave.
        """
        record = self._builder.state
        was_paused, record.is_in_fake = record.is_in_fake, True
        try:
            yield
        finally:
            record.is_in_fake = was_paused

    def _frames(self, innermost: FrameType) -> Iterator[FrameType]:
        frames = (frame for frame, _ in traceback.walk_stack(innermost))
        return itertools.takewhile(lambda frame: frame is not self._outermost, frames)

    def _is_exit(self, code: CodeType) -> bool:
        return code.co_name == "__exit__" or code in self._other_exits

    def before_step(self) -> None:
        """Raises Untraceable if the next step is inside a `try` or an `__exit__`.

        A plan can neither run the handler of an error nor clean up after one.
        """
        for frame in self._frames(sys._getframe()):
            if self._is_exit(frame.f_code) and self._builder.steps:
                raise Untraceable(
                    "it launches a kernel or calls torch on leaving a `with`; "
                    "do that after the `with`"
                )
            if is_user_file(frame.f_code.co_filename) and error_handlers.is_inside_try(frame):
                raise Untraceable(
                    "it launches a kernel or calls torch inside a `try`, whose handler a plan "
                    "cannot run; put the `try` around the call instead"
                )

    def _on_call(self, frame: FrameType, builtin: Any) -> None:
        """`frame` is starting if `builtin` is None, and otherwise is about to call `builtin`."""
        if _is_inner_call_of_library(frame, builtin) or self._is_importing(frame):
            return
        self._import = frame if frame.f_code.co_filename == IMPORT_SYSTEM else None
        if builtin is None and state_watch.is_watched(frame):
            self._events.add(frame)
            self._state.on_frame(frame)
        if self._builder.state.is_in_fake:
            return
        if builtin is None:
            self._on_frame(frame)
        else:
            self._on_builtin(frame, builtin)

    def _is_importing(self, frame: FrameType) -> bool:
        return self._import is not None and self._import in self._frames(frame)

    def _on_instruction(self, frame: FrameType, offset: int) -> None:
        # From Python 3.12 on, events come by code object, and some code is watched only at times.
        if state_watch.is_watched(frame) and not self._is_importing(frame):
            try:
                self._state.on_instruction(frame, offset)
            except Exception as error:  # The function must not get an error that it did not cause.
                refuse_on_return(error)

    def _on_builtin(self, caller: FrameType, builtin: Any) -> None:
        owner = builtin.__self__
        if why := _refused_functions().get(builtin.__name__):
            refuse_tracing(why)
        elif isinstance(owner, torch.Generator) or (
            isinstance(owner, random.Random) and is_called_by_user(caller)
        ):
            refuse_tracing(randomness.REASON)
        elif isinstance(owner, torch.Stream | torch.Event) and is_called_by_user(caller):
            if not builtin.__name__.startswith("__"):  # The tracer notices a `with stream`.
                refuse_tracing(_SYNCHRONISES)
        elif builtin in _MODE_OF_GETTER and is_called_by_user(caller):
            self._builder.note_read(_MODE_OF_GETTER[builtin])

    def _on_frame(self, frame: FrameType) -> None:
        code = frame.f_code
        if why := _refused_functions().get(code):
            # A checkpoint saves the generator's state, although its function may draw nothing.
            caller = frame.f_back
            is_checkpoint = caller and caller.f_code.co_filename == torch.utils.checkpoint.__file__
            refuse_tracing(_CHECKPOINTS if is_checkpoint else why)
        elif code is _ENTERS_INFERENCE_MODE:
            self._builder.note_read("inference mode")
        elif code.co_filename == random.__file__ and is_called_by_user(frame):
            refuse_tracing(randomness.REASON)
        elif code in _CHANGES_EXIT_STACK and is_called_by_user(frame):
            refuse_on_return(Untraceable(_HANDLES_ERRORS))
        elif code.co_name == "__enter__":
            self._on_enter(first_argument_of(frame))
        elif self._is_exit(code):
            block = self._open_withs.pop(id(first_argument_of(frame)), _OpenWith(0, None))
            has_steps = block.steps_before < len(self._builder.steps)
            if has_steps and error_handlers.exit_may_handle_errors(frame):
                refuse_on_return(Untraceable(_HANDLES_ERRORS))
        if is_user_frame(frame):
            give_stand_ins(frame)
            self._decide_bools_for(code)
            self.tests_identity |= tests_identity_of_objects(code)

    def _on_enter(self, manager: Any) -> None:
        self._open_withs.setdefault(id(manager), _OpenWith(len(self._builder.steps), manager))
        code = getattr(getattr(type(manager), "__exit__", None), "__code__", None)
        if code is not None and code.co_name != "__exit__":
            self._other_exits.add(code)

    def _decide_bools_for(self, code: CodeType) -> None:
        """Makes comparisons give plain bools from here on, if `code` may test one with `is`."""
        symbols = self._builder.symbols
        if not symbols.decides_bools and tests_identity_of_bools(code):
            symbols.decides_bools = True
            if symbols.has_undecided_bools:  # This code may get one of them, so trace again.
                symbols.needed_constants.add(COMPARISONS)
                refuse_on_return(
                    TraceError(
                        "it tests with `is` what may be a comparison of sizes; "
                        "use the comparison without `is`"
                    )
                )
