"""Splits the values on a `ctx` into tensors, numbers and a recipe that puts them together again.

A recipe is a JSON list that starts with its Kind. For example, `(x, 3, "mean")` becomes the tensor
`x`, the number 3, and `["tuple", ["tensor", 0], ["int"], ["constant", "mean"]]`. Bundles and
compiled graphs store recipes, so their form must not change.
"""

import collections
import dataclasses
import enum
import functools
import itertools
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from .. import _compat
from ..kernel.arguments import holds_tensors, is_number
from ..kernel.dlpack import TORCH_CONSTANTS
from ..trace.current import bits_of, float_of
from .aliases import copy_with_strides
from .context import ContextState

Recipe = list[Any]


class Kind(str, enum.Enum):
    """The first item of a recipe. Each comment gives the items that follow it."""

    TENSOR = "tensor"  # The index of a source.
    DETACHED = "detached"  # The recipe of the tensor to detach.
    RESHAPE = "reshape"  # The index of a source, and the recipe of a shape.
    STRIDED = "strided"  # The index of a source, and the recipe of a view's geometry.
    INT = "int"  # Nothing. The value is the next number.
    FLOAT = "float"  # Nothing. The next number is the value's bits.
    CONSTANT = "constant"  # The value.
    TUPLE = "tuple"  # The recipe of each item, as for the next four.
    LIST = "list"
    SIZE = "Size"
    DICT = "dict"
    SLICE = "slice"
    DEVICE = "device"  # The device's name.
    NAMED = "named"  # A module, and a dotted path in it.
    NAMEDTUPLE = "namedtuple"  # The module and path of a class, and the recipe of the items.
    DATACLASS = "dataclass"  # The module and path of a class, and the recipe of the attributes.
    OBJECT = "object"  # `[HOLDING_TENSORS]` if that applies. The value is the next Python object.
    HOLDING_TENSORS = "holding tensors"


_CONTAINER_OF = {Kind.TUPLE: tuple, Kind.LIST: list, Kind.SIZE: torch.Size, Kind.DICT: dict}
_KIND_OF: dict[type, Kind] = {cls: kind for kind, cls in _CONTAINER_OF.items()}
_TRITON_CONFIG = ["triton.runtime.autotuner", "Config"]
# Recipes are never freed. After this many constants an op's new ones count as Python objects, so
# that a new string on every call's ctx does not make a new recipe every time.
MAX_CONSTANTS = 1024
_constants_by_op: dict[str, set[int | str]] = collections.defaultdict(set)
# Bundles store this recipe for `Dropped`, so it must not change, although no such module exists.
_DROPPED_RECIPE = [Kind.NAMED, "torch_triton_ffi.library.autograd.layout", "_Dropped"]


class Dropped:
    """Stands for an object on `ctx` that the backward does not name."""


def find_named(module: str, path: str) -> Any:
    """The object at a dotted `path` in a module that is already imported, or None."""
    return functools.reduce(
        lambda holder, name: getattr(holder, name, None), path.split("."), sys.modules.get(module)
    )


def _name_of(value: Any) -> list[str] | None:
    """The module and path at which any process that runs this program finds `value`, if any."""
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
        place = [module, next((path for path in paths if find_named(module, path) is value), "")]
    return place if find_named(*place) is value else None


def _span(tensor: torch.Tensor) -> Any:
    """The number of elements from the tensor's first to its last, gaps included."""
    return 1 + sum(
        (n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


@dataclasses.dataclass
class Packer:
    """Makes the recipes for one `ctx`, and collects the tensors, numbers and objects that they use.

    `tensors` starts as the call's inputs and outputs, and gains each intermediate. With
    `finds_views`, a view is kept as its base and its geometry, because no op may return an alias.
    That takes plain or fake tensors, whose storage can be compared.

    A backward gets a copy of each source that it writes. So the views that a forward takes of a
    tensor share its source, and go on aliasing it, while a tensor that is saved twice has two.
    `aliased_inputs` are the positions of arguments that alias each other. A view does not show
    which of those it was taken from, so each view of them has a source of its own.
    """

    state: ContextState
    tensors: list[torch.Tensor]
    finds_views: bool = False
    aliased_inputs: Collection[int] = ()

    def __post_init__(self) -> None:
        self._saved_whole: set[int] = set()
        self.sources: list[int] = []  # The positions in `tensors` of those that must be saved.
        self.numbers: list[Any] = []
        self.objects: list[Any] = []  # The values that no recipe can describe.

    def is_describable(self, value: Any) -> bool:
        """Whether `value` can be packed with no Python object left over."""
        trial = Packer(self.state, list(self.tensors))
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
            return [Kind.INT]
        if isinstance(value, float | torch.SymFloat) and not isinstance(value, enum.Enum):
            self.numbers.append(bits_of(value))
            return [Kind.FLOAT]
        if type(value) in (bool, type(None)):
            return [Kind.CONSTANT, value]
        if type(value) in (int, str):
            known = _constants_by_op[self.state.op_name]
            if value not in known and len(known) >= MAX_CONSTANTS:
                return self._object(value)
            known.add(value)
            return [Kind.CONSTANT, value]
        if any(value is shared for shared in self.state.shared):
            return self._object(value)
        if kind := _KIND_OF.get(type(value)):
            return [kind, *map(self.pack, value.items() if kind is Kind.DICT else value)]
        if type(value) is slice:
            return [Kind.SLICE, *map(self.pack, (value.start, value.stop, value.step))]
        if type(value) is torch.device:
            return [Kind.DEVICE, str(value)]
        if name := _name_of(value):
            return [Kind.NAMED, *name]
        if name := _name_of(type(value)):
            if isinstance(value, tuple) and hasattr(value, "_make"):
                return [Kind.NAMEDTUPLE, *name, self.pack(tuple(value))]
            is_record = dataclasses.is_dataclass(value) or name == _TRITON_CONFIG
            if is_record and hasattr(value, "__dict__"):
                return [Kind.DATACLASS, *name, self.pack(vars(value))]
        return self._object(value)

    def add_bases(self, saved: Sequence[torch.Tensor]) -> None:
        """Saves the largest of intermediates that share memory, so the others can be its views."""
        for position, tensor in enumerate(saved if self.finds_views else ()):
            if not any(_compat.shares_memory(tensor, known) for known in self.tensors):
                aliases = [t for t in saved[position:] if _compat.shares_memory(t, tensor)]
                if (widest := max(aliases, key=torch.Tensor.numel)) is not tensor:
                    self.tensors.append(widest)

    def _object(self, value: Any) -> Recipe:
        self.objects.append(value)
        return [Kind.OBJECT, *[[Kind.HOLDING_TENSORS]] * holds_tensors(value)]

    def add_stand_in(self) -> None:
        """Adds an empty intermediate that stands for the tensors inside Python objects.

        A second derivative then raises, instead of treating those tensors as constants.
        """
        self._tensor(torch.empty(0, device=self.tensors[0].device))

    def _source(self, index: int, *, of_view: bool = False) -> int:
        """The index in `sources` for `tensors[index]`, which is added if it needs a new one."""
        is_repeated = not of_view and index in self._saved_whole
        if not of_view:
            self._saved_whole.add(index)
        if index in self.sources and not is_repeated and index not in self.aliased_inputs:
            return self.sources.index(index)
        self.sources.append(index)
        return len(self.sources) - 1

    def _tensor(self, tensor: torch.Tensor) -> Recipe:
        for index, known in enumerate(self.tensors):
            if known is tensor:
                return [Kind.TENSOR, self._source(index)]
        if self.finds_views:
            bases = [i for i, t in enumerate(self.tensors) if _compat.shares_memory(t, tensor)]
            # Arguments may share memory, so the one that the tensor was taken from comes first.
            is_detached = id(tensor) in self.state.detached
            origin = self.state.detached[id(tensor)][1] if is_detached else tensor
            own = [i for i in bases if _compat.base_id(origin) == _compat.base_id(self.tensors[i])]
            for index in own or bases:
                if view := self._view(tensor, self.tensors[index]):
                    recipe = [view[0], self._source(index, of_view=True), *view[1:]]
                    return [Kind.DETACHED, recipe] if is_detached else recipe
            tensor = copy_with_strides(tensor) if bases else tensor
        self.tensors.append(tensor)
        return [Kind.TENSOR, self._source(len(self.tensors) - 1)]

    def _view(self, view: torch.Tensor, base: torch.Tensor) -> Recipe | None:
        """The recipe that makes `view` from `base`, without the base's index. None if none can."""
        if any(t.is_conj() or t.is_neg() or t.dtype != base.dtype for t in (view, base)):
            return None
        start = view.storage_offset() - base.storage_offset()
        if start == 0:
            packed = view.is_contiguous() and base.is_contiguous()
            same_shape = view.dim() == base.dim() and view.shape == base.shape
            if same_shape and (packed or view.stride() == base.stride()):
                return [Kind.TENSOR]
            if packed and view.numel() == base.numel():
                return [Kind.RESHAPE, self.pack(view.shape)]
        can_stride = _compat.is_dense(base) and view.numel() != 0
        if can_stride and 0 <= start <= base.numel() - _span(view):
            return [Kind.STRIDED, self.pack((base.stride(), view.shape, view.stride(), start))]
        return None


def unpack(
    recipe: Recipe, tensors: Sequence[torch.Tensor], numbers: Iterator[Any], objects: Iterator[Any]
) -> Any:
    """Builds the value that `recipe` describes. `tensors` has one item for each source."""

    def part(inner: Recipe) -> Any:
        return unpack(inner, tensors, numbers, objects)

    match recipe:
        case [Kind.TENSOR, source]:
            return tensors[source]
        case [Kind.DETACHED, inner]:
            return part(inner).detach()
        case [Kind.RESHAPE, source, shape]:
            return tensors[source].reshape(part(shape))
        case [Kind.STRIDED, source, geometry]:
            base_strides, shape, strides, start = part(geometry)
            base = tensors[source]
            if base.stride() != base_strides:  # A saved-tensor hook or a compiler changed them.
                base = base.new_empty_strided(base.shape, base_strides).copy_(base)
            return base.as_strided(shape, strides, base.storage_offset() + start)
        case [Kind.INT]:
            return next(numbers)
        case [Kind.FLOAT]:
            return float_of(next(numbers))
        case [Kind.CONSTANT, value]:
            return value
        case [Kind.SLICE, *bounds]:
            return slice(*map(part, bounds))
        case [Kind.DEVICE, name]:
            return torch.device(name)
        case [Kind.NAMED, module, path]:
            return Dropped if recipe == _DROPPED_RECIPE else find_named(module, path)
        case [Kind.NAMEDTUPLE, module, path, items]:
            return find_named(module, path)._make(part(items))
        case [Kind.DATACLASS, module, path, fields]:
            instance = object.__new__(find_named(module, path))
            vars(instance).update(part(fields))
            return instance
        case [Kind.OBJECT, *_]:
            return next(objects)
    return _CONTAINER_OF[recipe[0]](map(part, recipe[1:]))


def kinds_in(recipe: Recipe) -> set[Kind]:
    parts = (kinds_in(item) for item in recipe if isinstance(item, list))
    return {Kind(recipe[0]), *itertools.chain(*parts)}
