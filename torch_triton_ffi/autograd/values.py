"""Splits the values on a `ctx` into tensors, numbers and a recipe that puts them together again.

A recipe is JSON: a list that starts with its kind.
"""

import collections
import dataclasses
import enum
import functools
import gc
import inspect
import itertools
import sys
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from .. import _compat
from ..kernel.arguments import is_number
from ..kernel.dlpack import TORCH_CONSTANTS
from ..trace.current import bits_of, float_of
from .formula import Context

Recipe = list[Any]

_SEQUENCES: dict[str, type] = {"tuple": tuple, "list": list, "Size": torch.Size}
_TRITON_CONFIG = ["triton.runtime.autotuner", "Config"]
_SCOPES = ("__globals__", "__builtins__")
# Recipes are never dropped, so a new string on every call's ctx must not make a new one for ever.
MAX_CONSTANTS = 1024
_constants_by_op: dict[str, set[int | str]] = collections.defaultdict(set)
# Bundles store this recipe for `Dropped`, so it must not change, although no such module exists.
_DROPPED_RECIPE = ["named", "torch_triton_ffi.library.autograd.layout", "_Dropped"]


class Dropped:
    """Stands for an object on `ctx` that the backward does not name."""


def _lookup(module: str, path: str) -> Any:
    return functools.reduce(
        lambda holder, name: getattr(holder, name, None), path.split("."), sys.modules.get(module)
    )


def _name_of(value: Any) -> list[str] | None:
    """Where any process that runs this program finds `value`."""
    if isinstance(value, enum.Enum):
        cls = type(value)
        place = [cls.__module__, f"{cls.__qualname__}.{value.name}"]
    elif isinstance(value, TORCH_CONSTANTS):
        place = str(value).split(".")
    elif (language := sys.modules.get("triton.language")) and isinstance(value, language.dtype):
        names = (name for name, known in vars(language).items() if known is value)
        place = [language.__name__, next(names, "")]
    else:
        module = str(getattr(value, "__module__", ""))
        paths = (str(getattr(value, name, "")) for name in ("__qualname__", "__name__"))
        place = [module, next((path for path in paths if _lookup(module, path) is value), "")]
    return place if _lookup(*place) is value else None


def _holds_tensors(value: Any) -> bool:
    seen, pending = {}, [value]
    while pending:
        item = pending.pop()
        if isinstance(item, torch.Tensor):
            return True
        if id(item) not in seen and not isinstance(item, type | types.ModuleType):
            seen[id(item)] = item
            scopes = [id(getattr(item, name)) for name in _SCOPES if inspect.isfunction(item)]
            pending += [inner for inner in gc.get_referents(item) if id(inner) not in scopes]
    return False


def copy_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    """A kernel may be given strides that were taken from the original."""
    if _compat.is_dense(tensor):
        return tensor.clone()
    distinct = tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())]
    copy = tensor.new_empty_strided(distinct.shape, distinct.stride()).copy_(distinct)
    return copy.expand(tensor.shape)


def _span(tensor: torch.Tensor) -> Any:
    return 1 + sum(
        (n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


class Packer:
    """`tensors` starts as the op's inputs and outputs, and gains each intermediate.

    A view is kept as its base and its geometry, because no op may return an alias. That takes
    `sees_memory`, which only plain and fake tensors can have.

    A backward gets a copy of each source that it writes. So the views that a forward takes of a
    tensor share its source, and go on aliasing it, while a tensor that is saved twice has two.
    `aliased_inputs` are the positions of arguments that alias each other. A view does not show
    which of those it was taken from, so each view of them has a source of its own.
    """

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        sees_memory: bool,
        context: Context,
        aliased_inputs: Collection[int] = (),
    ) -> None:
        self._context = context
        self._aliased_inputs = aliased_inputs
        self._saved_whole: set[int] = set()
        self.tensors = list(tensors)
        self._sees_memory = sees_memory
        self.sources: list[int] = []  # the positions in `tensors` of those that must be saved
        self.numbers: list[Any] = []
        self.objects: list[Any] = []  # whatever no recipe describes

    def is_describable(self, value: Any) -> bool:
        trial = Packer(self.tensors, False, self._context)
        trial.pack(value)
        return not trial.objects

    def pack(self, value: Any) -> Recipe:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if value is Dropped:
            return _DROPPED_RECIPE
        if isinstance(value, torch.SymBool):
            value = bool(value)
        if isinstance(value, torch.SymInt) or (type(value) is int and is_number(value)):
            self.numbers.append(value)
            return ["int"]
        if isinstance(value, float | torch.SymFloat) and not isinstance(value, enum.Enum):
            self.numbers.append(bits_of(value))
            return ["float"]
        if type(value) in (bool, type(None)):
            return ["constant", value]
        if type(value) in (int, str):
            known = _constants_by_op[self._context._op_name]
            if value not in known and len(known) >= MAX_CONSTANTS:
                return self._object(value)
            known.add(value)
            return ["constant", value]
        if any(value is shared for shared in self._context._shared):
            return self._object(value)
        if type(value) in _SEQUENCES.values():
            return [type(value).__name__, *map(self.pack, value)]
        if type(value) is dict:
            return ["dict", *map(self.pack, value.items())]
        if type(value) is slice:
            return ["slice", *map(self.pack, (value.start, value.stop, value.step))]
        if type(value) is torch.device:
            return ["device", str(value)]
        if name := _name_of(value):
            return ["named", *name]
        if name := _name_of(type(value)):
            if isinstance(value, tuple) and hasattr(value, "_make"):
                return ["namedtuple", *name, self.pack(tuple(value))]
            is_record = dataclasses.is_dataclass(value) or name == _TRITON_CONFIG
            if is_record and hasattr(value, "__dict__"):
                return ["dataclass", *name, self.pack(vars(value))]
        return self._object(value)

    def add_bases(self, saved: Sequence[torch.Tensor]) -> None:
        """Adds each intermediate that an earlier one is a part of, so that the part is its view."""
        for position, tensor in enumerate(saved if self._sees_memory else ()):
            if not any(_compat.shares_memory(tensor, known) for known in self.tensors):
                aliases = [t for t in saved[position:] if _compat.shares_memory(t, tensor)]
                if (widest := max(aliases, key=torch.Tensor.numel)) is not tensor:
                    self.tensors.append(widest)

    def _object(self, value: Any) -> Recipe:
        self.objects.append(value)
        return ["object", *[["holding tensors"]] * _holds_tensors(value)]

    def add_stand_in(self) -> None:
        """An intermediate for the tensors inside objects, so that none passes for a constant."""
        self._tensor(torch.empty(0, device=self.tensors[0].device))

    def _source(self, index: int, *, of_view: bool = False) -> int:
        is_repeated = not of_view and index in self._saved_whole
        if not of_view:
            self._saved_whole.add(index)
        if index in self.sources and not is_repeated and index not in self._aliased_inputs:
            return self.sources.index(index)
        self.sources.append(index)
        return len(self.sources) - 1

    def _tensor(self, tensor: torch.Tensor) -> Recipe:
        for index, known in enumerate(self.tensors):
            if known is tensor:
                return ["tensor", self._source(index)]
        if self._sees_memory:
            bases = [i for i, t in enumerate(self.tensors) if _compat.shares_memory(t, tensor)]
            # Arguments may share memory, so the one that the tensor was taken from comes first.
            is_detached = id(tensor) in self._context._detached
            origin = self._context._detached[id(tensor)][1] if is_detached else tensor
            own = [i for i in bases if _compat.base_id(origin) == _compat.base_id(self.tensors[i])]
            for index in own or bases:
                if view := self._view(tensor, self.tensors[index]):
                    recipe = [view[0], self._source(index, of_view=True), *view[1:]]
                    return ["detached", recipe] if is_detached else recipe
            tensor = copy_with_strides(tensor) if bases else tensor
        self.tensors.append(tensor)
        return ["tensor", self._source(len(self.tensors) - 1)]

    def _view(self, view: torch.Tensor, base: torch.Tensor) -> Recipe | None:
        if any(t.is_conj() or t.is_neg() or t.dtype != base.dtype for t in (view, base)):
            return None
        start = view.storage_offset() - base.storage_offset()
        if start == 0:
            packed = view.is_contiguous() and base.is_contiguous()
            same_rank = view.dim() == base.dim()
            if (
                same_rank
                and view.shape == base.shape
                and (packed or view.stride() == base.stride())
            ):
                return ["tensor"]
            if packed and view.numel() == base.numel():
                return ["reshape", self.pack(view.shape)]
        if (
            _compat.is_dense(base)
            and view.numel() != 0
            and 0 <= start <= base.numel() - _span(view)
        ):
            return ["strided", self.pack((base.stride(), view.shape, view.stride(), start))]
        return None


def unpack(
    recipe: Recipe, tensors: Sequence[torch.Tensor], numbers: Iterator[Any], objects: Iterator[Any]
) -> Any:
    def part(inner: Recipe) -> Any:
        return unpack(inner, tensors, numbers, objects)

    match recipe:
        case ["tensor", source]:
            return tensors[source]
        case ["detached", inner]:
            return part(inner).detach()
        case ["reshape", source, shape]:
            return tensors[source].reshape(part(shape))
        case ["strided", source, geometry]:
            base_strides, shape, strides, start = part(geometry)
            base = tensors[source]
            if base.stride() != base_strides:  # a saved-tensor hook or the compiler changed them
                base = base.new_empty_strided(base.shape, base_strides).copy_(base)
            return base.as_strided(shape, strides, base.storage_offset() + start)
        case ["int"]:
            return next(numbers)
        case ["float"]:
            return float_of(next(numbers))
        case ["constant", value]:
            return value
        case ["dict", *items]:
            return dict(map(part, items))
        case ["slice", *bounds]:
            return slice(*map(part, bounds))
        case ["device", name]:
            return torch.device(name)
        case ["named", module, path]:
            return Dropped if recipe == _DROPPED_RECIPE else _lookup(module, path)
        case ["namedtuple", module, path, items]:
            return _lookup(module, path)._make(part(items))
        case ["dataclass", module, path, fields]:
            instance = object.__new__(_lookup(module, path))
            vars(instance).update(part(fields))
            return instance
        case ["object", *_]:
            return next(objects)
    return _SEQUENCES[recipe[0]](map(part, recipe[1:]))


def kinds_in(recipe: Recipe) -> set[str]:
    parts = (kinds_in(item) for item in recipe if isinstance(item, list))
    return {recipe[0], *itertools.chain(*parts)}
