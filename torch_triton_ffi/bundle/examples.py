"""A user's example arguments, as the function would get them on the target."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _compat
from ..inspection.explain import copy_with_layout
from ..kernel.arguments import leaves, sequence_of, tensors_in
from ..library.op import Op


def mapped(value: Any, change: Callable[[Any], Any], share: bool = True) -> Any:
    """With `share`, a tensor that occurs twice is changed once."""
    changed: dict[int, Any] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, dict):
            return {name: visit(inner) for name, inner in item.items()}
        if isinstance(item, list | tuple):
            return sequence_of(type(item), map(visit, item))
        if not isinstance(item, torch.Tensor | torch.device):
            return item
        if not share or id(item) not in changed:
            changed[id(item)] = change(item)
        return changed[id(item)]

    return visit(value)


def devices_in(value: Any) -> list[torch.device]:
    found = (leaf.device if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves(value))
    return [device for device in found if isinstance(device, torch.device)]


def _mover(example: Any, device: torch.device) -> Callable[[torch.device], torch.device]:
    """CPU tensors stay where they are if others are elsewhere, as a CPU scalar does."""
    is_mixed = any(found.type != "cpu" for found in devices_in(example))
    return lambda found: found if is_mixed and found.type == "cpu" else device


def as_fakes(example: Any, device: torch.device, share: bool) -> Any:
    mode, place = _compat.new_fake_mode(_compat.new_shape_env()), _mover(example, device)

    def fake(value: Any) -> Any:
        if isinstance(value, torch.device):
            return place(value)
        # Only its alignment matters, which a view of foreign memory has in its address alone.
        start = value.storage_offset() if value.is_meta else value.data_ptr() % 16 // value.itemsize
        offset = value.storage_offset() + (start - value.storage_offset()) % (16 // value.itemsize)
        layout = value.shape, value.stride(), offset, value.dtype, place(value.device)
        return _compat.new_fake_tensor(mode, *layout, value.requires_grad)

    return mapped(example, fake, share)


def as_real(example: Any, device: torch.device, written: list[torch.Tensor]) -> Any:
    """Tensors that a real call may use as it likes. Those with no data are filled with zeros."""
    place = _mover(example, device)

    def real(value: Any) -> Any:
        if isinstance(value, torch.device):
            return place(value)
        if value.device != place(value.device):
            count = value.untyped_storage().nbytes() // value.itemsize
            zeros = torch.zeros(count, dtype=value.dtype, device=device)
            copy = zeros.as_strided(value.shape, value.stride(), value.storage_offset())
        else:
            copy = copy_with_layout(value) if any(value is t for t in written) else value
        return copy.detach().requires_grad_(value.requires_grad)

    return mapped(example, real)


def _with_defaults(op: Op, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The dispatcher drops them, and a plan that is traced without one serves only that value."""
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


class _Dispatched(BaseException):
    pass


class _Catch(_compat.TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return func(*args)
        raise _Dispatched(args, kwargs or {})


@contextlib.contextmanager
def as_dispatched(
    op: Op, args: Any, kwargs: Any, device: torch.device
) -> Iterator[tuple[Any, Any]]:
    """The fake arguments after the dispatcher's conversions, and after the op's autocast rule."""
    try:
        with _compat.below_autograd(), _compat.without_autocast(), _Catch():
            op._overload(*args, **kwargs)
    except _Dispatched as dispatched:
        args, kwargs = mapped(
            _with_defaults(op, *dispatched.args),
            lambda value: (
                device if isinstance(value, torch.device) and value.type == "meta" else value
            ),
        )
    dtype = _compat.autocast_rules_of(op).get(device.type)
    if dtype is None or not torch.is_autocast_enabled(device.type):
        yield args, kwargs
        return
    cast = {id(t) for t in tensors_in(args) if t.is_floating_point() and t.dtype != torch.float64}
    with _compat.without_autocast():
        with _compat.below_autograd():
            args = mapped(
                args,
                lambda t: t.to(dtype).requires_grad_(t.requires_grad) if id(t) in cast else t,
                share=False,
            )
        yield args, kwargs
