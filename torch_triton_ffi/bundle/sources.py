"""Digests of the source behind a function, to tell whether a bundle was made from that source.

Every function, constant and container that the host function reaches gets a digest of its own,
under a label made of the names that lead to it, such as "host function > CONFIG.block". Two sets of
digests disagree only where they share a label, so a later release that searches further still
accepts older bundles. Bundles store the labels and the digests, so neither may change with Python's
version or with this package's.
"""

import collections
import dataclasses
import enum
import functools
import hashlib
import inspect
import numbers
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import Path, PurePath
from typing import Any

import numpy
import torch

from .. import _compat
from ..launchers.define import Launcher
from ..library.op import Op
from ..user_code import bytecode, reach
from ..user_code.bytecode import Named, is_user_function
from ..user_code.walk import Walk
from .state import MutableState, source_text

BUILT_IN = "the built-in ops"
_PACKAGE = Path(__file__).parent.parent
_LITERALS = (
    *(numbers.Number, str, bytes, type(None), enum.Enum, range, slice, PurePath),
    *(torch.dtype, torch.layout, torch.memory_format),
)
_SEQUENCES = (list, tuple, collections.deque)
# The members that define a kernel, an autotuner, a config, a constexpr or a decorated function.
_WRAPPED = ("fn", "value", "values", "configs", "keys", "kwargs", "num_warps", "__wrapped__")
# Methods that run although no code mentions their names.
_IMPLICIT = ("__call__", "__init__", "__post_init__", "__getitem__", "__getattr__", "forward")
# A longer container gets one digest as a whole, and its items get no labels.
_LONGEST_CONTAINER = 1000


def _digest(text: str | bytes) -> str:
    data = text if isinstance(text, bytes) else text.encode(errors="backslashreplace")
    return hashlib.sha256(data).hexdigest()[:16]


@functools.cache
def _built_in_digest() -> str:
    return _digest(b"".join(map(Path.read_bytes, sorted((_PACKAGE / "ops").rglob("*.py")))))


def _is_built_in(function: Op | Launcher) -> bool:
    module = function._defined_in if isinstance(function, Op) else function.__module__
    return str(module).startswith(f"{_PACKAGE.name}.ops.")


def _is_generated_init(item: object, owner: object) -> bool:
    """Whether `item` is the `__init__` that `dataclasses` wrote for `owner` or its class."""
    is_generated = isinstance(item, types.FunctionType) and item.__code__.co_filename == "<string>"
    return dataclasses.is_dataclass(owner) and is_generated


def _text_of(function: types.FunctionType) -> str:
    """The source of `function`, or its bytecode if it has none, as when typed at a prompt."""
    return source_text(function) or repr(
        [
            (c.co_code, c.co_names, [k for k in c.co_consts if isinstance(k, _LITERALS)])
            for c in bytecode.nested_code(function.__code__)
        ]
    )


def _plain_text(item: Any) -> str:
    """The text for a dict's key, or for an item that gets no label of its own."""
    if type(item) is tuple:
        return f"({', '.join(map(_plain_text, item))})"
    return repr(item) if isinstance(item, _LITERALS) else _name_of(item)


def _name_of(item: Any) -> str:
    """The text for an object that is known by its name, such as `torch.relu` or `tl.float16`."""
    language = sys.modules.get("triton.language")
    if (language and isinstance(item, language.dtype)) or isinstance(item, numpy.dtype):
        return str(item)
    if isinstance(item, torch.device):
        return item.type
    if isinstance(item, torch.nn.Module):
        return type(item).__name__
    if isinstance(item, Op):
        return item._handler.name
    if isinstance(item, types.ModuleType) and not reach.is_library_object(item):
        return "a module"  # Its name may be __main__ in only one of the processes.
    is_named = callable(item) or reach.is_library_object(item)
    name = getattr(item, "__name__", None) if is_named else None
    return name if isinstance(name, str) else "an object"


def _own_text(item: Any) -> str | bytes:
    """The text that is digested for `item`, without the parts that have labels of their own."""
    if isinstance(item, numpy.generic | numpy.ndarray):
        return repr(item.tolist()) if item.size <= _LONGEST_CONTAINER else item.tobytes()
    if isinstance(item, _LITERALS):
        return item if isinstance(item, bytes) else repr(item)
    if is_user_function(item):
        return _text_of(item)
    if isinstance(item, Set):
        return f"a set of {sorted(map(_plain_text, item))}"
    if isinstance(item, Mapping):
        values = map(_plain_text, item.values()) if len(item) > _LONGEST_CONTAINER else ()
        return f"a dict of {list(map(_plain_text, item))} {list(values)}"
    if isinstance(item, _SEQUENCES):
        items = map(_plain_text, item) if len(item) > _LONGEST_CONTAINER else ()
        return f"a list of {len(item)} {list(items)}"
    return _name_of(item)


def _identifiers_in(function: types.FunctionType) -> list[str]:
    return sorted(filter(str.isidentifier, bytecode.names_and_strings_of(function)))


def _parts(item: Any) -> Iterator[tuple[str, Any]]:
    """Yields the objects that are always followed from `item`, each with its part of a label."""
    match item:
        case Op() if not _is_built_in(item):
            formula = item._gradient.formula if item._gradient else None
            yield "host function", item._host_function
            for name in ("backward", "setup_context", "forward"):
                yield name, getattr(formula, name, None)
        case Launcher() if not _is_built_in(item):
            yield "host function", item._definition
        case Op() | Launcher() | torch.Tensor() | types.ModuleType():
            pass
        case types.FunctionType() if is_user_function(item):
            variables = bytecode.variables_of(item)
            variables.append(Named("defaults", item.__defaults__))
            variables.append(Named("keyword defaults", item.__kwdefaults__))
            yield from reach.with_attributes(variables, _identifiers_in(item), types.ModuleType)
            yield from bytecode.imported_sources(item)
            yield "wrapped", getattr(item, "__wrapped__", None)
        case Mapping() if len(item) <= _LONGEST_CONTAINER:
            yield from ((f"[{_plain_text(key)}]", value) for key, value in item.items())
        case list() | tuple() | collections.deque() if len(item) <= _LONGEST_CONTAINER:
            yield from ((f"[{index}]", value) for index, value in enumerate(item))
        case type() if issubclass(item, torch.autograd.Function):
            yield from ((n, getattr(item, n)) for n in ("forward", "backward", "setup_context"))
        case torch.nn.Module():
            yield from item.named_children()
            yield from reach.attributes_of(item, getattr(item, "__constants__", ()))
        case _ if parts := reach.parts_of_callable(item):
            yield from parts.items()
        case functools.cached_property():
            yield "function", item.func
        case _:
            yield from reach.attributes_of(item, _WRAPPED)


def _members(item: Any) -> Iterator[tuple[str, Any]]:
    """Yields the attributes of a namespace, or of one of the user's classes or objects.

    None of the user's code is run. An attribute is followed only if some function names it.
    """
    cls = item if isinstance(item, type) else type(item)
    if isinstance(item, Op | Launcher | types.ModuleType | types.FunctionType | enum.Enum):
        return
    if not reach.is_user_class(cls) and (reach.is_library_object(item) or callable(item)):
        return
    own: dict[str, Any] = {} if item is cls else dict(getattr(item, "__dict__", {}))
    for depth, base in enumerate(filter(reach.is_user_class, cls.__mro__)):
        for name, member in vars(base).items():
            if isinstance(member, functools.cached_property):
                own[name] = member  # Use the property, even if it has stored its value.
            elif inspect.ismemberdescriptor(member) and item is not cls:
                own[name] = getattr(item, name, None)
            elif name in own and depth and is_user_function(member):
                yield f"{base.__name__}.{name}", member  # `super()` can reach it.
            own.setdefault(name, member)
    yield from own.items()


def sources_of(function: Op | Launcher, inlined: Iterable[str] = ()) -> dict[str, str]:
    """Maps a label to a digest for everything that `function` reaches.

    `inlined` names the ops that are inlined in its plans. The function may call those through
    `torch.ops`, which the walk does not follow.
    """
    if _is_built_in(function):
        return {BUILT_IN: _built_in_digest()}
    reached, state = dict[str, object](), MutableState()
    # The order of the walk decides which label an object's parts get, so it must not change.
    walk = Walk(_parts(function), _IMPLICIT, breadth_first=True)
    for name in inlined:
        inner = _compat.find_custom_op(name)
        if isinstance(inner, Op) and inner._handler.has_source:
            walk.add([(f"callee {name}", inner)])
    for label, item in walk:
        if _is_generated_init(item, reached.get(label.removesuffix(".__init__"))):
            # Its bytecode depends on Python's version, so only the order of the fields counts.
            reached.setdefault(f"{label} > parameters", ", ".join(item.__code__.co_varnames))
        else:
            reached.setdefault(label, item)
        if isinstance(item, _LITERALS) or not walk.is_first_visit(item):
            continue
        if is_user_function(item):
            walk.names.update(_identifiers_in(item))
            state.note_writes_of(item)
        walk.add((f"{label} > {name}", part) for name, part in _parts(item))
        members = ((f"{label}.{name}", member) for name, member in _members(item))
        walk.add_when_named((entry[0].rpartition(".")[2], entry) for entry in members)
    return {k: _digest(_own_text(item)) for k, item in reached.items() if not state.includes(k)}


def first_change(bundled: dict[str, str], ours: dict[str, str]) -> str | None:
    """The label of the first digest that differs between a bundle and this process, or None."""
    if not bundled.keys() & ours.keys():
        return "host function"
    changed = (label for label in bundled if label in ours and ours[label] != bundled[label])
    return next(changed, None)
