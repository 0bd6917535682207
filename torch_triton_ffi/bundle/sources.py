"""Digests of the source behind a function, to tell whether a bundle was made from it.

Each has a label: the names that lead to it from the function. Two sets disagree only where they
share a label, so a later release that looks further refuses nothing. Bundles store them, so neither
a label nor a digest may change with Python's version or ours.
"""

import collections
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
from .._errors import is_user_file
from ..launchers.define import Launcher
from ..library.op import Op
from ..user_code.fingerprint import imported_sources
from ..user_code.reach import is_machinery, is_users, nested_code
from .state import State, source_text

BUILT_IN = "the built-in ops"
_PACKAGE = Path(__file__).parent.parent
_LITERALS = (
    *(numbers.Number, str, bytes, type(None), enum.Enum, range, slice, PurePath),
    *(torch.dtype, torch.layout, torch.memory_format),
)
_SEQUENCES = (list, tuple, collections.deque)
# Of kernels, their wrappers and configs, constexprs and decorated functions.
_WRAPPED = ("fn", "value", "values", "configs", "keys", "kwargs", "num_warps", "__wrapped__")
# Methods that run without being named.
_IMPLICIT = ("__call__", "__init__", "__post_init__", "__getitem__", "__getattr__", "forward")
_LONGEST_CONTAINER = 1000


def _digest(text: str | bytes) -> str:
    data = text if isinstance(text, bytes) else text.encode(errors="backslashreplace")
    return hashlib.sha256(data).hexdigest()[:16]


@functools.cache
def _built_in_digest() -> str:
    return _digest(b"".join(map(Path.read_bytes, sorted((_PACKAGE / "ops").rglob("*.py")))))


def _is_built_in(op: Op) -> bool:
    return op._defined_in.startswith(f"{_PACKAGE.name}.ops.")


def _is_users_function(item: Any) -> bool:
    return isinstance(item, types.FunctionType) and is_user_file(item.__code__.co_filename)


def _text_of(function: types.FunctionType) -> str:
    return source_text(function) or repr(
        [  # it was typed in
            (c.co_code, c.co_names, [k for k in c.co_consts if isinstance(k, _LITERALS)])
            for c in nested_code(function.__code__)
        ]
    )


def _plain_text(item: Any) -> str:
    """Of a key, or of an item that gets no label."""
    if type(item) is tuple:
        return f"({', '.join(map(_plain_text, item))})"
    return repr(item) if isinstance(item, _LITERALS) else _name_of(item)


def _name_of(item: Any) -> str:
    """Of what is known by name, such as a library's function or a dtype of Triton's."""
    language = sys.modules.get("triton.language")
    if (language and isinstance(item, language.dtype)) or isinstance(item, numpy.dtype):
        return str(item)
    if isinstance(item, torch.device):
        return item.type
    if isinstance(item, torch.nn.Module):
        return type(item).__name__
    if isinstance(item, Op):
        return item._runner.name
    if isinstance(item, types.ModuleType) and not is_machinery(item):
        return "a module"  # it may be __main__ in one process
    name = getattr(item, "__name__", None) if callable(item) or is_machinery(item) else None
    return name if isinstance(name, str) else "an object"


def _own_text(item: Any) -> str | bytes:
    """What there is to `item` besides its parts."""
    if isinstance(item, numpy.generic | numpy.ndarray):
        return repr(item.tolist()) if item.size <= _LONGEST_CONTAINER else item.tobytes()
    if isinstance(item, _LITERALS):
        return item if isinstance(item, bytes) else repr(item)
    if _is_users_function(item):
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


def _names_in(function: types.FunctionType) -> list[str]:
    """With strings, which may be for getattr."""
    words = (
        w for code in nested_code(function.__code__) for w in (*code.co_names, *code.co_consts)
    )
    return sorted({word for word in words if isinstance(word, str) and word.isidentifier()})


def _named_by(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    codes, names, scope = (
        list(nested_code(function.__code__)),
        _names_in(function),
        function.__globals__,
    )
    loaded = {name for code in codes for name in code.co_names}
    named = [(name, scope[name]) for name in names if name in loaded and name in scope]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        named += [(name, cell.cell_contents)] if cell != types.CellType() else []
    named += [("defaults", function.__defaults__), ("keyword defaults", function.__kwdefaults__)]
    seen = set()
    for label, holder in named:  # it grows
        if isinstance(holder, types.ModuleType) and not is_machinery(holder) and holder not in seen:
            seen.add(holder)
            named += [(f"{label}.{n}", vars(holder)[n]) for n in names if n in vars(holder)]
    yield from named
    for code in codes:
        yield from imported_sources(code, scope.get("__package__"))


def _parts(item: Any) -> Iterator[tuple[str, Any]]:
    match item:
        case Op() if not _is_built_in(item):
            formula = item._gradient.formula if item._gradient else None
            yield "host function", item._host_function
            for name in ("backward", "setup_context", "forward"):
                yield name, getattr(formula, name, None)
        case Op() | torch.Tensor() | types.ModuleType():
            pass
        case Launcher():
            yield "host function", item._definition
        case types.FunctionType() if _is_users_function(item):
            yield from _named_by(item)
            yield "wrapped", getattr(item, "__wrapped__", None)
        case Mapping() if len(item) <= _LONGEST_CONTAINER:
            yield from ((f"[{_plain_text(key)}]", value) for key, value in item.items())
        case list() | tuple() | collections.deque() if len(item) <= _LONGEST_CONTAINER:
            yield from ((f"[{index}]", value) for index, value in enumerate(item))
        case type() if issubclass(item, torch.autograd.Function):
            yield from ((n, getattr(item, n)) for n in ("forward", "backward", "setup_context"))
        case torch.nn.Module():
            yield from item.named_children()
            options = getattr(item, "__constants__", ())
            yield from ((name, vars(item)[name]) for name in options if name in vars(item))
        case functools.partial():
            yield from {"function": item.func, "args": item.args, "keywords": item.keywords}.items()
        case types.MethodType():
            yield from {"function": item.__func__, "self": item.__self__}.items()
        case staticmethod() | classmethod():
            yield "function", item.__func__
        case property():
            yield "function", item.fget
        case functools.cached_property():
            yield "function", item.func
        case _:
            members = getattr(item, "__dict__", {})
            yield from ((name, members[name]) for name in _WRAPPED if name in members)


def _members(item: Any) -> Iterator[tuple[str, Any]]:
    """Of a namespace, or of one of the user's classes or objects. It runs none of their code."""
    cls = item if isinstance(item, type) else type(item)
    if isinstance(item, Op | Launcher | types.ModuleType | types.FunctionType | enum.Enum):
        return
    if not is_users(cls) and (is_machinery(item) or callable(item)):
        return
    own: dict[str, Any] = {} if item is cls else dict(getattr(item, "__dict__", {}))
    for depth, base in enumerate(filter(is_users, cls.__mro__)):
        for name, member in vars(base).items():
            if isinstance(member, functools.cached_property):
                own[name] = member  # whether or not it has run
            elif inspect.ismemberdescriptor(member) and item is not cls:
                own[name] = getattr(item, name, None)
            elif name in own and depth and _is_users_function(member):
                yield f"{base.__name__}.{name}", member  # for super()
            own.setdefault(name, member)
    yield from own.items()


def sources_of(function: Op | Launcher, inlined: Iterable[str] = ()) -> dict[str, str]:
    """`inlined` names the ops in its plans, which it may reach through torch.ops."""
    if isinstance(function, Op) and _is_built_in(function):
        return {BUILT_IN: _built_in_digest()}
    reached, seen, state = dict[str, Any](), dict[int, Any](), State()
    # A member counts once any function names it, because objects are passed around.
    names, unnamed = set(_IMPLICIT), list[tuple[str, Any]]()
    pending = collections.deque(_parts(function))
    for name in inlined:
        inner = _compat.find_custom_op(name)
        if isinstance(inner, Op) and inner._runner.has_source:
            pending.append((f"callee {name}", inner))
    while pending:
        label, item = pending.popleft()
        reached.setdefault(label, item)
        if not isinstance(item, _LITERALS) and id(item) not in seen:
            seen[id(item)] = item
            if _is_users_function(item):
                names.update(_names_in(item))
                state.note_writes_of(item)
            pending += ((f"{label} > {name}", part) for name, part in _parts(item))
            unnamed += ((f"{label}.{name}", member) for name, member in _members(item))
        if not pending:
            pending += (pair for pair in unnamed if pair[0].rpartition(".")[2] in names)
            unnamed = [pair for pair in unnamed if pair[0].rpartition(".")[2] not in names]
    return {k: _digest(_own_text(item)) for k, item in reached.items() if not state.includes(k)}


def first_change(bundled: dict[str, str], ours: dict[str, str]) -> str | None:
    if not bundled.keys() & ours.keys():
        return "host function"
    return next(
        (label for label in bundled if ours.get(label, bundled[label]) != bundled[label]), None
    )
