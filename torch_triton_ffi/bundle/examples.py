"""Turns the example arguments of `tff.precompile` into those that the function would get.

An example may be on the meta device or on another GPU, and an op's arguments are converted by the
dispatcher and by autocast before they reach its host function.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _compat
from ..kernel.arguments import leaves, map_leaves
from ..library.op import Op
from ..trace.copies import with_copies


def mapped(value: Any, change: Callable[[Any], Any], share: bool = True) -> Any:
    """Applies `change` to each tensor and device in nested lists, tuples and dicts.

    With `share`, a tensor that occurs twice is changed once, so that it is still one tensor.
    """
    changed: dict[int, Any] = {}

    def visit(item: Any) -> Any:
        if not isinstance(item, torch.Tensor | torch.device):
            return item
        if not share or id(item) not in changed:
            changed[id(item)] = change(item)
        return changed[id(item)]

    return map_leaves(visit, value)


def devices_in(value: Any) -> list[torch.device]:
    found = (leaf.device if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves(value))
    return [device for device in found if isinstance(device, torch.device)]


def _device_mapping(example: Any, device: torch.device) -> Callable[[torch.device], torch.device]:
    """Returns a function that maps each device of the example to `device`.

    If the example mixes the CPU with another device, its CPU tensors stay on the CPU, because they
    are meant as CPU scalars.
    """
    is_mixed = any(found.type != "cpu" for found in devices_in(example))
    return lambda found: found if is_mixed and found.type == "cpu" else device


def as_fakes(example: Any, device: torch.device, share: bool) -> Any:
    """Returns the example with fake tensors on `device`. `share` is as for `mapped`."""
    mode, place = _compat.new_fake_mode(_compat.new_shape_env()), _device_mapping(example, device)

    def fake(value: Any) -> Any:
        if isinstance(value, torch.device):
            return place(value)
        # A fake tensor has no address, so its storage offset must carry the alignment. The real
        # offset may not, because the storage of foreign memory can start at any address.
        start = value.storage_offset() if value.is_meta else value.data_ptr() % 16 // value.itemsize
        offset = value.storage_offset() + (start - value.storage_offset()) % (16 // value.itemsize)
        layout = value.shape, value.stride(), offset, value.dtype, place(value.device)
        return _compat.new_fake_tensor(mode, *layout, value.requires_grad)

    return mapped(example, fake, share)


def as_real(example: Any, device: torch.device, written: list[torch.Tensor]) -> Any:
    """Returns the example with tensors on `device` that a real call can safely use.

    The tensors in `written` are copied. Those on another device, such as meta, become zeros.
    """
    place = _device_mapping(example, device)

    def real(value: Any) -> Any:
        if isinstance(value, torch.device):
            return place(value)
        if value.device != place(value.device):
            count = value.untyped_storage().nbytes() // value.itemsize
            zeros = torch.zeros(count, dtype=value.dtype, device=device)
            copy = zeros.as_strided(value.shape, value.stride(), value.storage_offset())
        else:
            copy = with_copies(value, [value]) if any(value is t for t in written) else value
        return copy.detach().requires_grad_(value.requires_grad)

    return mapped(example, real)


def _with_defaults(op: Op, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Puts back the default values that the dispatcher drops from a call.

    A plan that was traced without an argument would serve only that argument's default.
    """
    parameters = inspect.signature(op._host_function).parameters
    for position, formal in enumerate(op._contract.schema.arguments):
        if formal.name in kwargs or formal.name not in parameters or position < len(args):
            continue
        default = parameters[formal.name].default
        if not (_compat.is_enum(formal) or repr(default) == repr(formal.default_value)):
            continue
        if formal.kwarg_only:
            kwargs = kwargs | {formal.name: default}
        elif position == len(args):
            args = (*args, default)
    return args, kwargs


class _CallStopped(Exception):
    """Carries the `args` and `kwargs` of a call that _ArgumentCapture has stopped."""


class _ArgumentCapture(_compat.TorchDispatchMode):
    """Finds the arguments with which the dispatcher calls an op, and does not run the op.

    It ends the call with an exception, because it has no results of the op's types to return.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return func(*args)
        raise _CallStopped(args, kwargs or {})


@contextlib.contextmanager
def as_dispatched(
    op: Op, args: Any, kwargs: Any, device: torch.device
) -> Iterator[tuple[Any, Any]]:
    """Yields the fake arguments as the op's host function would get them.

    They have been through the dispatcher's conversions and the op's autocast rule. If that rule
    applies, autocast is off inside the block, as it is inside the op.
    """
    try:
        with _compat.below_autograd(), _compat.without_autocast(), _ArgumentCapture():
            op._overload(*args, **kwargs)
    except _CallStopped as stopped:
        dispatched = _with_defaults(op, *stopped.args)

    def off_meta(value: Any) -> Any:
        return device if isinstance(value, torch.device) and value.type == "meta" else value

    args, kwargs = mapped(dispatched, off_meta)
    with op._under_autocast_rule(args, device.type) as args:
        yield args, kwargs
