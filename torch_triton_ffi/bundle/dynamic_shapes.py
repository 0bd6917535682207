"""Reads the `dynamic_shapes` of `tff.precompile`, and makes a model's example at other sizes."""

import inspect
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .._errors import TffTypeError, TffValueError
from ..kernel.arguments import leaves, map_leaves, tensors_in
from ..patching.usual_calls import Arguments, Sizes

_FORM = "Write dynamic_shapes={'input_ids': {0: (1, 8), 1: (1, 512)}}."
# The guards are computed for every combination of sizes, and more than this would take hours.
_MOST_COMBINATIONS = 2**26


class DynamicExample:
    """A model's example arguments, with the range of each size that varies.

    A positional argument is known by its parameter's name if it can be passed by that, and
    otherwise by its position.
    """

    def __init__(self, model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> None:
        self._name = type(model).__name__
        self._positions = _positions_of(model)
        names = {position: name for name, position in self._positions.items()}
        is_by_name = all(position in names for position in range(len(args)))
        self.args = () if is_by_name else tuple(args)
        self.kwargs = dict(zip(self._positions, args, strict=False)) if is_by_name else {}
        if repeated := self.kwargs.keys() & kwargs.keys():
            raise TffTypeError(
                f"{self._name}: expected one value for '{repeated.pop()}', but got it by position "
                "and by keyword. Pass it once."
            )
        self.kwargs |= kwargs
        self._check_arguments()
        self.ranges: dict[str, range] = {}
        # By a tensor's id, the name of the size of each dimension that varies.
        self._dims: dict[int, dict[int, str]] = {}
        self._named: list[torch.Tensor] = []
        if dynamic_shapes is not None:
            for key, dims in self._items_of("dynamic_shapes", dynamic_shapes):
                tensor, label = self._tensor_called(key), f"dynamic_shapes[{key!r}]"
                for dim, bounds in self._items_of(label, dims):
                    self._add(tensor, key, dim, bounds)

    def _check_arguments(self) -> None:
        if any(tensor.is_meta for tensor in tensors_in((self.args, self.kwargs))):
            raise TffTypeError(
                f"{self._name}: expected real tensors as a model's example, because the model is "
                "run, but got one on the meta device. Pass one on the model's device."
            )
        if any(hasattr(leaf, "get_seq_length") for leaf in leaves((self.args, self.kwargs))):
            raise TffTypeError(
                f"{self._name}: expected an example with no cache, which the model would write, "
                "but got one. Leave it out: calls with a cache are precompiled anyway."
            )

    def _items_of(self, label: str, value: Any) -> Any:
        if not isinstance(value, Mapping):
            raise TffTypeError(
                f"{self._name}: expected {label} to be a dict, but got {value!r}. {_FORM}"
            )
        # As in `torch.export`, None says that an argument or a dimension does not vary.
        return [(key, item) for key, item in value.items() if item is not None]

    def _tensor_called(self, key: Any) -> torch.Tensor:
        given: dict[Any, Any] = {**dict(enumerate(self.args)), **self.kwargs}
        tensors = {key: value for key, value in given.items() if isinstance(value, torch.Tensor)}
        for name, position in self._positions.items():
            if key in (name, position) and key not in tensors:
                key = name if name in tensors else position if position in tensors else key
        if key not in tensors:
            raise TffValueError(
                f"{self._name}: expected each key of dynamic_shapes to be one of the example's "
                f"tensors, {list(tensors)}, but got {key!r}. Correct it, or pass that argument."
            )
        return tensors[key]

    def _add(self, tensor: torch.Tensor, key: Any, dim: Any, bounds: Any) -> None:
        label = f"dynamic_shapes[{key!r}][{dim!r}]"
        if type(dim) is not int or not -tensor.dim() <= dim < tensor.dim() or not tensor.size(dim):
            raise TffValueError(
                f"{self._name}: expected {label} to name a dimension that is not empty, but the "
                f"example has shape {list(tensor.shape)}. {_FORM}"
            )
        dim %= tensor.dim()
        name = f"{key}.size({dim})" if isinstance(key, str) else f"args[{key}].size({dim})"
        pair = bounds
        if isinstance(bounds, torch.export.Dim) and not hasattr(bounds, "root"):
            name, pair = bounds.__name__, (max(bounds.min, 1), bounds.max)
        is_pair = isinstance(pair, tuple | list) and [type(end) for end in pair] == [int, int]
        if not (is_pair and 1 <= pair[0] <= pair[1]):
            raise TffValueError(
                f"{self._name}: expected {label} to be (lowest, highest) with 1 <= lowest <= "
                f"highest, or a plain torch.export.Dim with a max, but got {bounds!r}. {_FORM}"
            )
        values = range(pair[0], pair[1] + 1)
        if self.ranges.setdefault(name, values) != values:
            raise TffValueError(
                f"{self._name}: expected one range for the size {name}, but {label} gives it a "
                "second. Use one Dim for both, or give them different names."
            )
        self._dims.setdefault(id(tensor), {})[dim] = name
        self._named.append(tensor)

    def name_of_size(self, key: str, dim: int) -> str:
        """The name of a size of an argument. One that does not vary gets a range of one value."""
        tensor = self.kwargs[key]
        self._dims[id(tensor)] = dict(self._dims_of(tensor))
        if dim not in self._dims[id(tensor)]:
            self._add(tensor, key, dim, (tensor.size(dim), tensor.size(dim)))
        return self._dims[id(tensor)][dim]

    def tie(self, keys: Iterable[str], to: str) -> None:
        """Makes those of the arguments `keys` that have the shape of `to` vary with that one."""
        leader = self.kwargs[to]
        for tensor in map(self.kwargs.get, keys):
            if isinstance(tensor, torch.Tensor) and tensor.shape == leader.shape:
                self._dims[id(tensor)] = self._dims[id(leader)]
        used = {name for dims in self._dims.values() for name in dims.values()}
        self.ranges = {name: values for name, values in self.ranges.items() if name in used}

    def check_combinations(self) -> None:
        count = math.prod(values.stop - values.start for values in self.ranges.values())
        if count > _MOST_COMBINATIONS:
            raise TffValueError(
                f"{self._name}: expected dynamic_shapes with at most {_MOST_COMBINATIONS:,} "
                f"combinations of sizes, but {list(self.ranges)} have {count:,}. Narrow the "
                "ranges, or give the sizes that are always equal one torch.export.Dim."
            )

    def _dims_of(self, tensor: torch.Tensor) -> dict[int, str]:
        """A tensor that is not named follows a named one of its shape, as labels follow tokens."""
        alike = (named for named in self._named if named.shape == tensor.shape)
        return self._dims.get(id(tensor)) or self._dims.get(id(next(alike, None)), {})

    def at(self, sizes: Sizes | None) -> Arguments:
        """Copies of the arguments, whose values are repeated or cut off to give any `sizes`."""

        def resized(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            copy = value.detach().clone()
            if sizes is not None and (dims := self._dims_of(value)):
                for dim, name in dims.items():
                    indices = torch.arange(sizes[name], device=value.device) % value.size(dim)
                    copy = copy.index_select(dim, indices)
                copy = _in_dim_order_of(value, copy)
            return copy.requires_grad_(value.requires_grad)

        return map_leaves(resized, self.args), map_leaves(resized, self.kwargs)


def _in_dim_order_of(example: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` with its dimensions in the example's order in memory, such as channels last."""
    if example.is_contiguous():
        return tensor
    options: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
    return torch.empty_permuted(tensor.shape, example.dim_order(), **options).copy_(tensor)


def _positions_of(model: torch.nn.Module) -> dict[str, int]:
    """The position of each parameter of the model that can be passed by position or by name."""
    parameters = enumerate(inspect.signature(model.forward).parameters.values())
    return {p.name: position for position, p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD}
