"""Names that a bundle uses for values which differ from one process to the next.

A plan may depend on the number of a context's layout, the number of a result's shape, or the
address of a constant. The bundle stores a name in its place, and `tff.load` binds that name to this
process's value. A name that begins with @ is bound to the spellings that an argument may have (see
trace/pattern.py), and any other name to a number.
"""

import functools
from typing import Any

import torch

from ..kernel.arguments import sequence_of
from ..kernel.dlpack import TORCH_CONSTANTS
from ..launchers.results import Shapes, dict_with

_CLASSES = {"list": list, "tuple": tuple, "dict": dict, "Size": torch.Size}


def context_number(index: int) -> str:
    """Names the number of the layout at this index of a function's `contexts`."""
    return f"context {index}"


def context_argument(index: int, returns_new_tensors: bool) -> str:
    """Names the `layout` strings that a backward's plan for that layout serves."""
    return f"@context {index}" + ", with new results" * returns_new_tensors


def needs_argument(request: str) -> str:
    """Names the spellings of an encoded GradRequest, whatever it expects of `ctx`."""
    return f"@needs {request}"


def shape_number(index: int) -> str:
    """Names the number of the shape at this index of a launcher's `shapes`."""
    return f"shape {index}"


def object_name(value: Any) -> str | None:
    """Names a constant that a launcher takes or returns. None unless every process has it."""
    if isinstance(value, TORCH_CONSTANTS):
        return f"@{value}"
    return next((f"@{name}" for name, cls in _CLASSES.items() if cls is value), None)


def object_named(name: str) -> Any:
    """The inverse of `object_name`. It raises KeyError for any other name."""
    found = _CLASSES.get(name[1:]) or vars(torch).get(name.removeprefix("@torch."))
    if object_name(found) is None:
        raise KeyError(name)
    return found


def stored_shape(shape: Any) -> Any:
    """A shape of launchers/results.py, as JSON. Raises LookupError for a user's class."""
    match shape:
        case None:
            return None
        case (str() as text,):
            return {"text": text}
        case (constant,) if object_name(constant):
            return {"constant": object_name(constant)}
        case (functools.partial() as make, items) if make.func is dict_with:
            return {"keys": list(make.args[0]), "items": list(map(stored_shape, items))}
        case (make, items) if name := object_name(getattr(make, "args", [make])[0]):
            return {"class": name, "items": list(map(stored_shape, items))}
    raise LookupError(shape[0])


def _loaded_shape(stored: Any) -> Any:
    """The inverse of `stored_shape`."""
    if stored is None:
        return None
    if "items" not in stored:
        return (stored["text"] if "text" in stored else object_named(stored["constant"]),)
    items = tuple(map(_loaded_shape, stored["items"]))
    if "keys" in stored:
        return functools.partial(dict_with, tuple(stored["keys"])), items
    cls = object_named(stored["class"])
    return cls if cls in (tuple, list) else functools.partial(sequence_of, cls), items


def number_of_shape(shapes: Shapes, stored: Any) -> int:
    return shapes.number_of(("bundled", repr(stored)), _loaded_shape(stored))
