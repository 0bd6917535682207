"""Tells whether a host function draws random numbers, which a plan would freeze.

Generators are shared by all threads, so one whose state has moved proves nothing by itself. A trace
sees this thread's draws from torch and from Python's `random`. It cannot see NumPy's.
"""

import random
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat
from .inputs import by_name
from .reach import nested_code, user_functions

REASON = "it draws random numbers, or uses their generator"


def generator_states() -> list[Any]:
    """Those of Python's global generator and of NumPy's."""
    states: list[Any] = [random.getstate()]
    if numpy_random := sys.modules.get("numpy.random"):
        parts = numpy_random.get_state()
        states += [bytes(memoryview(part)) if hasattr(part, "shape") else part for part in parts]
    return states


def is_likely_drawer(fn: Callable[..., Any]) -> bool:
    """Whether it is `fn`, and no other thread, that has moved one of those generators."""
    codes = (code for each in user_functions(fn) for code in nested_code(each.__code__))
    return threading.active_count() == 1 or any("random" in code.co_names for code in codes)


def names_numpy_random(code: types.CodeType, scope: dict[str, Any]) -> bool:
    numpy, numpy_random = sys.modules.get("numpy"), sys.modules.get("numpy.random")
    if numpy_random is None:
        return False
    for name in code.co_names:
        value = scope.get(name)
        if value is numpy_random or (value is numpy and "random" in code.co_names):
            return True
        is_drawing_function = callable(value) and value is vars(numpy_random).get(name)
        if is_drawing_function or name == "numpy.random":
            return True
    return False


def draws(op: _compat.OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this call of a torch op draws. Dropout and attention do so only when asked to."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    if not _compat.is_composite(op):
        return True
    given = by_name(_compat.schema_of(op), args, kwargs)
    is_training = given.get("train", given.get("training", True))
    return bool(is_training and given.get("dropout_p", given.get("dropout", given.get("p"))) != 0)
