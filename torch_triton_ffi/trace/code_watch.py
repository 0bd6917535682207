"""Watches the Python that a traced function runs, for what neither of torch's modes can see.

The calls come from a profile function on the tracing thread: see csrc/torch/call_watch.cc.
"""

import contextlib
import functools
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from .. import _compat, _native
from .._errors import Refusal, Untraceable, is_called_by_user, is_user_file
from . import handlers, randomness
from .builder import PlanBuilder
from .current import refuse_tracing
from .host_code import tests_identity_of_bools
from .pattern import GETTERS
from .symbols import COMPARISONS
from .tensors import TracedTensor
from .type_tests import TypeTests

_SYNCHRONISES = "it uses CUDA streams, events or synchronisation"
_MODE_OF_GETTER = {getattr(torch, name): mode for mode, name in GETTERS.items()}
_ENTERS_INFERENCE_MODE = torch.inference_mode.__enter__.__code__
_CHECKS_FOR_PARAMETER = type(torch.nn.Parameter).__instancecheck__.__code__


@functools.cache
def _refused_functions() -> dict[Any, str]:
    """The reason for each, by its code object if it is Python and by its name if it is C++."""
    reasons = dict.fromkeys(_compat.cuda_synchronisations(), _SYNCHRONISES)
    reasons |= dict.fromkeys(_compat.random_state_accesses(), randomness.REASON)
    launch = getattr(*_compat.compiled_launch_point())
    return reasons | {launch.__code__: "it launches a compiled kernel directly"}


class _WatchedFiles(dict[str, bool]):
    """Whether calls in a file are reported. Leaving out torch's other files keeps a trace quick."""

    def __missing__(self, path: str) -> bool:
        codes = (_ENTERS_INFERENCE_MODE, _CHECKS_FOR_PARAMETER, *_refused_functions())
        files = {code.co_filename for code in codes if not isinstance(code, str)}
        files |= {contextlib.__file__, random.__file__, *_compat.files_that_synchronise()}
        self[path] = path in files or is_user_file(path)
        return self[path]


_watched_files = _WatchedFiles()


class CodeWatch:
    """Runs one traced call. `note` takes a refusal that is to fail the trace when the call ends."""

    def __init__(
        self, builder: PlanBuilder, note: Callable[[Refusal], None], generator_moved: bool
    ) -> None:
        self._builder = builder
        self._note = note
        self._generator_moved = generator_moved
        self._type_tests = TypeTests(builder.fake_inputs, note)
        self._outermost: FrameType | None = None
        self._is_paused = False
        # The number of steps that the plan had when each open `with` began, by its manager's id.
        self._steps_at_entry: dict[int, int] = {}

    def call(self, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        run = functools.partial(self._type_tests.with_stand_ins(fn), *args, **kwargs)
        self._outermost = sys._getframe()
        try:
            return _native.bridge().call_watched(run, self._on_call, _watched_files)
        finally:
            self._outermost = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For another op's fake implementation, which is no part of the traced function."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def before_step(self) -> None:
        """Refuses a step whose error Python would handle, or that runs to clean up after one."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame is self._outermost:
                return
            if frame.f_code.co_name == "__exit__" and self._builder.steps:
                if not _compat.is_profiler_exit(frame.f_code):
                    raise Untraceable("it launches a kernel or calls torch on leaving a `with`")
            elif is_user_file(frame.f_code.co_filename) and handlers.is_inside_try(frame):
                raise Untraceable(
                    "it launches a kernel or calls torch inside a `try`, whose `except` or "
                    "`finally` a plan cannot run"
                )

    def _on_call(self, frame: FrameType, builtin: Any) -> None:
        if self._is_paused:
            return
        if builtin is None:
            self._on_frame(frame)
        else:
            self._on_builtin(frame, builtin)

    def _on_builtin(self, caller: FrameType, builtin: Any) -> None:
        owner = builtin.__self__
        if why := _refused_functions().get(builtin.__name__):
            refuse_tracing(why)
        elif isinstance(owner, torch.Generator | random.Random) and is_called_by_user(caller):
            refuse_tracing(randomness.REASON)
        elif isinstance(owner, torch.Stream | torch.Event) and is_called_by_user(caller):
            if not builtin.__name__.startswith("__"):  # The tracer notices a `with stream`.
                refuse_tracing(_SYNCHRONISES)
        elif builtin in _MODE_OF_GETTER and is_called_by_user(caller):
            self._builder.note_read(_MODE_OF_GETTER[builtin])

    def _on_frame(self, frame: FrameType) -> None:
        code = frame.f_code
        if why := _refused_functions().get(code):
            refuse_tracing(why)
        elif code is _ENTERS_INFERENCE_MODE:
            self._builder.note_read("inference mode")
        elif code is _CHECKS_FOR_PARAMETER:
            self._on_parameter_check(frame)
        elif code.co_filename == random.__file__ and is_called_by_user(frame):
            refuse_tracing(randomness.REASON)
        elif code.co_name in ("__enter__", "__exit__"):
            self._on_with(frame)
        if is_user_file(code.co_filename):
            self._on_users_frame(frame)

    def _on_parameter_check(self, frame: FrameType) -> None:
        cls, value = map(frame.f_locals.get, frame.f_code.co_varnames[:2])
        caller = frame.f_back
        if caller is not None and TypeTests.is_stand_in(caller.f_code):
            caller = caller.f_back
        if cls is torch.nn.Parameter and type(value) is TracedTensor and is_called_by_user(caller):
            refuse_tracing("it asks whether a tensor is a Parameter")

    def _on_with(self, frame: FrameType) -> None:
        code, steps = frame.f_code, len(self._builder.steps)
        manager = id(frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None)
        if code.co_name == "__enter__":
            self._steps_at_entry.setdefault(manager, steps)
        elif self._steps_at_entry.pop(manager, 0) < steps and handlers.exit_may_handle_errors(
            frame
        ):
            why = "it launches a kernel or calls torch inside a `with` that may handle errors"
            self._note(Untraceable(why))

    def _on_users_frame(self, frame: FrameType) -> None:
        symbols = self._builder.symbols
        if self._generator_moved and randomness.names_numpy_random(frame.f_code, frame.f_globals):
            refuse_tracing(randomness.REASON)
        self._type_tests.check_frame(frame, self._builder.symbolic)
        if not symbols.decides_bools and tests_identity_of_bools(frame.f_code):
            symbols.decides_bools = True
            if symbols.has_undecided_bools:
                symbols.needed_constants.add(COMPARISONS)
                self._note(Refusal("it tests with `is` what may be a comparison of sizes"))
