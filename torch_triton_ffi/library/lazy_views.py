"""Lets an op write to a conjugated or negated view, such as `z.conj()` or `z.conj().imag`.

Torch's fallback for these views assumes that any op which writes is like an ATen in-place op, and
returns the written tensor. With any other schema the fallback reads past the end of the stack.
"""

from typing import Any

import torch

from .. import _compat
from .._errors import TffRuntimeError
from ..kernel.arguments import tensors_in, with_tensors
from ..trace.torch_writes import written_by


def resolve_written_views(library: torch.library.Library, op: _compat.OpOverload) -> None:
    """Registers kernels that give `op` plain copies of such views, and copy written ones back."""
    schema = _compat.schema_of(op)
    if not any(map(_compat.is_written, schema.arguments)):
        return

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        # One copy serves all the arguments that are the same view, so that they still alias.
        copies = {_identity(t): t for t in tensors_in(args) if t.is_conj() or t.is_neg()}
        written = {_identity(t): t for t in written_by(op, args, kwargs)}
        views = [written[identity] for identity in written if identity in copies]
        _refuse_overlaps(schema.name, views, list(written.values()))
        copies = {identity: view.clone() for identity, view in copies.items()}
        plain_args = with_tensors(args, (copies.get(_identity(t), t) for t in tensors_in(args)))
        result = _compat.redispatch_below_lazy_views(op, keys, plain_args, kwargs)
        originals = {id(copies[_identity(view)]): view for view in views}
        for view in views:
            view.copy_(copies[_identity(view)])
        return with_tensors(result, (originals.get(id(t), t) for t in tensors_in(result)))

    for key in ("Conjugate", "Negative"):
        name = schema.name.partition("::")[2]
        library.impl(name, _compat.without_dynamo(kernel), key, with_keyset=True)


def _has_memory(tensor: torch.Tensor) -> bool:
    return _compat.is_plain(tensor) and tensor.layout == torch.strided and not tensor.is_meta


def _identity(tensor: torch.Tensor) -> object:
    """Returns a key that is equal for two tensors that read the same memory in the same way."""
    if not _has_memory(tensor):
        return id(tensor)
    place = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
    return *place, tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _refuse_overlaps(name: str, views: list[torch.Tensor], written: list[torch.Tensor]) -> None:
    """Raises if copying a view back would undo a write that the op makes to another argument."""
    for view in filter(_has_memory, views):
        others = (t for t in written if t is not view and _compat.shares_memory(t, view))
        if any(_overlap(view, other) for other in others):
            raise TffRuntimeError(
                f"{name}: expected a conjugated or negated view that it writes to overlap no other "
                "written argument, but one does. Call resolve_conj() and resolve_neg() on it first."
            )


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two views of one storage share a byte.

    Comparing address ranges would wrongly refuse interleaved views such as `z.real` and
    `z.conj().imag`.
    """
    marks = torch.zeros(first.untyped_storage().nbytes(), dtype=torch.bool, device="cpu")

    def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
        size = tensor.element_size()
        strides = [stride * size for stride in tensor.stride()]
        return marks.as_strided(
            [*tensor.shape, size], [*strides, 1], tensor.storage_offset() * size
        )

    bytes_of(first).fill_(True)
    return bool(bytes_of(second).any())
