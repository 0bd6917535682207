"""Describes a layer without its tensors, and builds twins of the layer from that description.

A description consists of tuples, so layers that are built alike have equal ones, and a plan needs
no guard on what it reads from one.
"""

import functools
import inspect
import operator
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ... import _compat
from ..functions import is_from, is_importable
from ..recipe import METHOD_PACKAGES
from .snapshot import tensor_places

# A warm call runs none of a module's Python. These packages' modules are known to have no side
# effects that a user relies on, such as logging, whereas a user's own modules may have.
KNOWN_PACKAGES = (*METHOD_PACKAGES, "torch", "peft", "torch_triton_ffi")
# The attribute in which a layer differs from the others. A plan takes it as an argument.
_LAYER_INDEX = "layer_idx"
# The attribute in which the `kernels` package keeps a module for each function that it may replace.
_KERNEL_FUNCTIONS = "_kernel_funcs"
# The attribute in which an adapter of PEFT keeps its constructor's options, which no forward reads.
# They include the adapter's path in the model, which would make every layer's description differ.
_ADAPTER_OPTIONS = "kwargs"
_OUR_PREFIX = "_tff_"
_PRIMITIVES = (type(None), bool, int, float, str, torch.dtype, torch.device)
_COLLECTIONS = (tuple, list, set, frozenset)


class NotPlannable(Exception):
    """The layer must call its modules one by one. The message is the reason, for the report."""


class _Shared:
    """Holds an object, such as a config, that a twin shares with its layer. It compares by `is`."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Shared) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def _hashable(value: Any) -> tuple[Any, Any]:
    """An attribute's value as a hashable pair of its type and its contents."""
    kind = type(value)
    if kind in _PRIMITIVES:
        return kind, value
    if kind in _COLLECTIONS:
        return kind, tuple(map(_hashable, value))
    if kind is dict:
        return kind, tuple(map(_hashable, value.items()))
    if kind is functools.partial:
        return kind, _hashable((value.func, value.args, value.keywords))
    if isinstance(value, torch.Tensor | torch.nn.Module | types.MethodType):
        raise NotPlannable(f"one of its modules' attributes holds a {kind.__name__}")
    return _Shared, _Shared(value)


def _rebuilt(hashable: tuple[Any, Any]) -> Any:
    kind, contents = hashable
    if kind is _Shared:
        return contents.value
    if kind is functools.partial:
        function, args, keywords = _rebuilt(contents)
        return functools.partial(function, *args, **keywords)
    if kind is dict or kind in _COLLECTIONS:
        return kind([_rebuilt(item) for item in contents])
    return contents


def _with_constant_sizes(weight: torch.Tensor | None) -> torch.Tensor | None:
    """Makes a trace take a weight's sizes as constants, which is much quicker than as symbols."""
    for size in () if weight is None else weight.shape:
        operator.index(size)
    return weight


class Description(NamedTuple):
    """One module and its descendants."""

    cls: type
    forward: Any
    # Attributes with primitive values, which are most of them, need no rebuilding.
    primitives: tuple[tuple[str, Any], ...]
    others: tuple[tuple[str, tuple[Any, Any]], ...]
    # Python takes 1, 1.0 and True as equal, so the primitives' types are compared too.
    primitive_types: tuple[type, ...]
    has_layer_index: bool
    tensor_places: tuple[tuple[str | None, str], ...]
    children: tuple[tuple[str, "Description | None"], ...]

    def build(self, tensors: Iterator[Any], layer_index: int | None) -> Any:
        """A twin of the described module, which takes its tensors from `tensors`."""
        twin = _compat.new_bare_module(self.cls)
        state = vars(twin)
        state.update(self.primitives)
        for name, hashable in self.others:
            state[name] = _rebuilt(hashable)
        if self.has_layer_index:
            state[_LAYER_INDEX] = layer_index
        for table, name in self.tensor_places:
            if table is None:
                state[name] = next(tensors)
            else:
                state[table][name] = _with_constant_sizes(next(tensors))
        for name, child in self.children:
            state[_compat.MODULE_CHILDREN][name] = child and child.build(tensors, layer_index)
        return twin


def is_outside_forward(name: str) -> bool:
    """Whether this attribute of a layer concerns only what wraps its forward, such as its hooks."""
    is_for_hooks = name in _compat.MODULE_BOOKKEEPING and "hook" in name
    return (
        is_for_hooks
        or name in ("forward", "_old_forward", "_hf_hook", _compat.MODULE_COMPILED_CALL)
        # Some releases checkpoint in a decorator of the forward, which a twin must not do again.
        or name in ("gradient_checkpointing", "_gradient_checkpointing_func")
        or name.startswith((_OUR_PREFIX, _compat.MODULE_WRAPPER_STATE_PREFIX))
    )


def own_attributes(module: Any) -> dict[str, Any]:
    """The entries of a module's `__dict__` that neither `torch.nn.Module` nor we manage."""
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _compat.MODULE_BOOKKEEPING and not name.startswith(_OUR_PREFIX)
    }


class Survey:
    """Describes one layer, and collects what that layer's calls must check.

    It raises NotPlannable if a plan could not do all that the layer's modules do.
    """

    def __init__(self, layer: Any, original: Any) -> None:
        if not is_from(original.forward, *KNOWN_PACKAGES):
            raise NotPlannable("its class's forward has been replaced")
        self.layer_index: int | None = None
        # The configs of transformers that the modules hold, by their ids.
        self.configs: dict[int, Any] = {}
        # The outputs, such as "attentions", that hooks inside the layer collect on request.
        self.collected_outputs: set[str] = set()
        attributes = {k: v for k, v in own_attributes(layer).items() if not is_outside_forward(k)}
        self.description = self._describe(layer, original, attributes)

    def _describe(self, module: Any, cls: Any, attributes: dict[str, Any]) -> Description:
        has_layer_index = self._take_layer_index(attributes)
        if "config" in attributes:
            self.configs[id(attributes["config"])] = attributes["config"]
        primitives = {k: v for k, v in attributes.items() if type(v) in _PRIMITIVES}
        others = {
            name: _hashable(value)
            for name, value in attributes.items()
            if name not in primitives and not isinstance(value, torch.Tensor)
        }
        children = vars(module)[_compat.MODULE_CHILDREN].items()
        return Description(
            cls,
            cls.forward,
            tuple(primitives.items()),
            tuple(others.items()),
            tuple(map(type, primitives.values())),
            has_layer_index,
            tuple(tensor_places(module)),
            tuple((name, self._describe_child(child)) for name, child in children),
        )

    def _take_layer_index(self, attributes: dict[str, Any]) -> bool:
        """Removes a module's `layer_idx` from `attributes`, if that is the index of this layer."""
        index = attributes.get(_LAYER_INDEX)
        if type(index) is not int or self.layer_index not in (None, index):
            return False
        self.layer_index = attributes.pop(_LAYER_INDEX)
        return True

    def _describe_child(self, module: Any) -> Description | None:
        if module is None:
            return None
        cls: Any = type(module)
        original = cls.__base__ if "_tff_recipe" in vars(cls) else cls
        is_known = cls.__module__.partition(".")[0] in KNOWN_PACKAGES and is_importable(original)
        if not is_known or not is_from(original.forward, *KNOWN_PACKAGES):
            raise NotPlannable(
                f"its {cls.__name__} has code from outside torch, transformers or PEFT"
            )
        if "forward" in vars(module) or vars(module).get(_compat.MODULE_COMPILED_CALL):
            raise NotPlannable(f"its {cls.__name__} has a forward of its own")
        for table in _compat.MODULE_HOOKS:
            for hook in vars(module)[table].values():
                if not (output := _output_collected_by(hook)):
                    raise NotPlannable(f"its {cls.__name__} has a hook")
                self.collected_outputs.add(output)
        attributes = own_attributes(module)
        if cls.__module__.startswith("peft."):
            attributes.pop(_ADAPTER_OPTIONS, None)
        if functions := attributes.pop(_KERNEL_FUNCTIONS, {}).values():
            if any("forward" in vars(each) or _compat.has_hooks(each) for each in functions):
                raise NotPlannable(f"its {cls.__name__} has been given a kernel from the Hub")
            cls = _without_kernel_choice(cls, cls.forward)
        return self._describe(module, cls, attributes)


@functools.cache
def _without_kernel_choice(cls: type, forward: Any) -> type:
    """A subclass whose forward lacks the decorator with which `kernels` switches functions.

    That decorator has no effect until the model is kernelized, and a plan cannot run its `try`.
    """
    if forward.__globals__["__name__"].partition(".")[0] != "kernels":
        return cls
    return type(
        cls.__name__, (cls,), {"forward": forward.__wrapped__, "__module__": cls.__module__}
    )


def _output_collected_by(hook: Any) -> str | None:
    """The output that `hook` collects, if it is one of transformers' own hooks.

    The first call with `output_hidden_states=True` or the like installs those hooks for good. Each
    does nothing unless a call asks for its output.
    """
    is_theirs = getattr(hook, "__module__", "") == "transformers.utils.output_capturing"
    if not is_theirs or not is_from(hook, "transformers"):
        return None
    return inspect.getclosurevars(hook).nonlocals.get("key")  # type: ignore[no-any-return]
