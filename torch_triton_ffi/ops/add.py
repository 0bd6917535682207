"""`tff.add`: elementwise addition with torch's broadcasting and type promotion."""

import itertools
from typing import Any

import torch
from torch import Tensor

from .._errors import TffNotImplementedError, TffRuntimeError
from ..library.define import op
from ..library.lowering import lower_to
from .checks import FLOAT_DTYPES, check_one_device
from .rows import cdiv
from .rules import InDims, ShardingStrategies, VmapInfo, empty_sample, with_rank

_INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_DTYPES = (*FLOAT_DTYPES, *_INTEGER_DTYPES, torch.bool)
_BLOCK = 1024
# The most dimensions that `add_strided` can index. Operands that need more are copied first.
_KERNEL_RANK = 4


def reference(x: Tensor, y: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    total = x + y
    return total if out_dtype is None else total.to(out_dtype)


def _is_cpu_scalar(tensor: Tensor) -> bool:
    return tensor.dim() == 0 and tensor.device.type == "cpu"


def _broadcast_shape(x: Tensor, y: Tensor) -> list[int]:
    """The shape that `x` and `y` broadcast to.

    As in torch's own ops, a data-dependent size is assumed not to be 1.
    """
    from torch.fx.experimental.symbolic_shapes import expect_true, guard_or_false

    shape = []
    for x_size, y_size in itertools.zip_longest(x.shape[::-1], y.shape[::-1], fillvalue=1):
        if guard_or_false(x_size == 1):
            shape.append(y_size)
        elif guard_or_false(y_size == 1) or expect_true(x_size == y_size):
            shape.append(x_size)
        else:
            raise TffRuntimeError(
                f"tff::add: expected shapes that broadcast, but 'x' has shape {list(x.shape)} and "
                f"'y' has shape {list(y.shape)}. From the last dimension back, each pair of sizes "
                "must be equal or include a 1."
            )
    return shape[::-1]


def _has_shape(tensor: Tensor, shape: list[int]) -> bool:
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    sizes = zip(tensor.shape, shape, strict=False)
    return tensor.dim() == len(shape) and all(guard_or_false(a == b) for a, b in sizes)


def _empty_result(x: Tensor, y: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    """Checks the arguments and allocates the sum, laid out like an operand of the same shape."""
    for name, tensor in (("x", x), ("y", y)):
        if tensor.dtype not in _DTYPES or tensor.layout != torch.strided:
            raise TffNotImplementedError(
                f"tff::add: expected '{name}' to be a strided tensor of a real dtype, but got a "
                f"{tensor.layout} tensor of {tensor.dtype}. Convert it, or use torch.add."
            )
    if not (_is_cpu_scalar(x) or _is_cpu_scalar(y)):
        check_one_device("tff::add", x=x, y=y)
    promoted = torch.result_type(x, y)
    dtype = promoted if out_dtype is None else out_dtype
    if dtype not in _DTYPES or not torch.can_cast(promoted, dtype):
        raise TffRuntimeError(
            f"tff::add: expected an 'out_dtype' that the sum's {promoted} can be cast to, but got "
            f"{dtype}. Omit it, and convert the result with .to()."
        )
    shape = _broadcast_shape(x, y)
    device = y.device if _is_cpu_scalar(x) else x.device
    for operand in (x, y):
        if _has_shape(operand, shape):
            return torch.empty_like(operand, dtype=dtype, device=device)
    return torch.empty(shape, dtype=dtype, device=device)


def _merged_dims(out: Tensor, x: Tensor, y: Tensor) -> list[tuple[int, int, int]]:
    """The dimensions to loop over, as (size, x stride, y stride), with `out`'s innermost first.

    Neighbouring dimensions are merged where both operands allow it, so that contiguous operands of
    any rank give a single dimension.
    """
    dims = [dim for dim in range(out.dim()) if out.shape[dim] != 1]
    merged: list[tuple[int, int, int]] = []
    for dim in sorted(dims[::-1], key=out.stride):
        size, x_stride, y_stride = out.shape[dim], x.stride(dim), y.stride(dim)
        if merged:
            inner, inner_x, inner_y = merged[-1]
            if x_stride == inner * inner_x and y_stride == inner * inner_y:
                merged[-1] = (inner * size, inner_x, inner_y)
                continue
        merged.append((size, x_stride, y_stride))
    return merged


@op("tff::add", mutates_args=())
def add(x: Tensor, y: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    """`x + y`, converted to `out_dtype` if that is given."""
    out = _empty_result(x, y, out_dtype)
    count = out.numel()
    if count == 0:
        return out
    from .kernels import add as kernels

    options = {"SUM_DTYPE": kernels.triton_dtype(torch.result_type(x, y)), "BLOCK": _BLOCK}
    grid = (cdiv(count, _BLOCK),)
    x, y = (operand.to(out.device).expand(out.shape) for operand in (x, y))
    dims = _merged_dims(out, x, y)
    if len(dims) > _KERNEL_RANK:
        x, y = (torch.empty_like(out, dtype=operand.dtype).copy_(operand) for operand in (x, y))
        dims = []
    if not dims or (len(dims) == 1 and dims[0][1:] == (1, 1)):
        kernels.add_flat[grid](x, y, out, count, **options)
        return out
    largest_offset = sum((size - 1) * (x_stride + y_stride) for size, x_stride, y_stride in dims)
    wide = count + largest_offset + _BLOCK >= 2**31
    padded = (*dims, *[(1, 0, 0)] * (_KERNEL_RANK - len(dims)))
    kernels.add_strided[grid](x, y, out, count, padded, RANK=len(dims), WIDE=wide, **options)
    return out


add.register_fake(_empty_result)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.sum_dtype = torch.result_type(*inputs[:2])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    # Autograd sums each gradient to its operand's shape, and converts its dtype and device.
    grad = grad.to(ctx.sum_dtype)
    return grad, grad, None


def _vmap(info: VmapInfo, in_dims: InDims, x: Tensor, y: Tensor, *rest: Any) -> tuple[Tensor, int]:
    operands = list(zip((x, y), in_dims, strict=False))
    # Promote the dtypes of single samples. A 0-D tensor has a lower priority in type promotion,
    # but is no longer 0-D once it has a batch dimension.
    samples = [empty_sample(operand, dim) for operand, dim in operands]
    dtype = torch.result_type(*samples)
    rank = 1 + max(sample.dim() for sample in samples)
    x, y = (t if dim is None else with_rank(t.movedim(dim, 0), rank) for t, dim in operands)
    return add(x.to(dtype), y.to(dtype), *rest), 0


def _sharding(x: Any, y: Any, *rest: Any) -> ShardingStrategies:
    from torch.distributed.tensor import Replicate, Shard

    def placement(operand: Any, dim: int) -> Any:
        is_broadcast = -dim > operand.ndim or operand.shape[dim] == 1
        return Replicate() if is_broadcast else Shard(operand.ndim + dim)

    rank = max(x.ndim, y.ndim)
    choices: list[Any] = [([Replicate()], [Replicate(), Replicate()])]
    for dim in range(-rank, 0):
        operands = [placement(x, dim), placement(y, dim)]
        if any(chosen.is_shard() for chosen in operands):
            choices.append(([Shard(rank + dim)], operands))
    return choices


add.register_autograd(_backward, setup_context=_setup_context)
add.register_vmap(_vmap)
add.register_sharding(_sharding)
lower_to(add, reference)
