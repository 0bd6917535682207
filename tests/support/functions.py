"""autograd.Function classes whose methods launch kernels, each beside its reference."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from helpers import DEVICE, define
from sample_kernels import affine


@triton.jit
def norm_kernel(x, weight, out, inverse, width, eps, BLOCK: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    inside = column < width
    values = tl.load(x + row * width + column, mask=inside, other=0).to(inverse.dtype.element_ty)
    scale = 1 / tl.sqrt(tl.sum(values * values) / width + eps)
    tl.store(inverse + row, scale)
    scaled = values * scale * tl.load(weight + column, mask=inside)
    tl.store(out + row * width + column, scaled, mask=inside)


@triton.jit
def norm_backward_kernel(grad, x, weight, inverse, by_x, width, BLOCK: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    inside, place = column < width, row * width + column
    scale = tl.load(inverse + row)
    normed = tl.load(x + place, mask=inside, other=0) * scale
    weighted = tl.load(grad + place, mask=inside, other=0) * tl.load(weight + column, inside, 0)
    result = (weighted - normed * tl.sum(weighted * normed) / width) * scale
    tl.store(by_x + place, result, mask=inside)


def norm_reference(x, weight, eps=1e-5):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


class Norm(torch.autograd.Function):
    """The older style. It saves a view of an input, an intermediate and numbers from sizes."""

    @staticmethod
    def forward(ctx, x: Tensor, weight: Tensor, eps: float = 1e-5) -> Tensor:
        rows = x.contiguous().view(-1, x.shape[-1])
        count, width = rows.shape
        out = torch.empty_like(rows)
        inverse = rows.new_empty(count, dtype=torch.promote_types(x.dtype, torch.float32))
        ctx.shape, ctx.block = x.shape, triton.next_power_of_2(width)
        norm_kernel[(count,)](rows, weight, out, inverse, width, eps, BLOCK=ctx.block)
        ctx.save_for_backward(rows, weight, inverse)
        return out.view(x.shape)

    @staticmethod
    def backward(ctx, grad):
        rows, weight, inverse = ctx.saved_tensors
        grad = grad.contiguous().view(rows.shape)
        by_x = by_weight = None
        if ctx.needs_input_grad[1]:
            by_weight = (grad * rows * inverse[:, None]).sum(0)
        if ctx.needs_input_grad[0]:
            by_x = torch.empty_like(rows)
            norm_backward_kernel[(rows.shape[0],)](
                grad, rows, weight, inverse, by_x, rows.shape[1], BLOCK=ctx.block
            )
            by_x = by_x.view(ctx.shape)
        return by_x, by_weight, None


class Scale(torch.autograd.Function):
    """The newer style, with a jvp."""

    @staticmethod
    def forward(x: Tensor, factor: float) -> Tensor:
        return affine(x, factor)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return affine(grad, ctx.factor), None

    @staticmethod
    def jvp(ctx, tangent, _):
        return affine(tangent, ctx.factor)


class Exp(torch.autograd.Function):
    """Its backward is differentiable."""

    @staticmethod
    def forward(ctx, x: Tensor) -> Tensor:
        out = x.exp()
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def _project(x: Tensor, weight: Tensor) -> Tensor:
    return affine(torch.nn.functional.linear(x, weight), 1.0)


def _project_backward(ctx, grad):
    x, weight = (tensor.to(grad.dtype) for tensor in ctx.saved_tensors)
    return grad @ weight, grad.t() @ x


class Project(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type=DEVICE, cast_inputs=torch.bfloat16)
    def forward(ctx, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _project(x, weight)

    backward = staticmethod(torch.amp.custom_bwd(_project_backward, device_type=DEVICE))


def projection(kind):
    """`linear`, which follows autocast by itself, by a rule, or by a class's decorators."""
    if kind == "class":
        return define(Project)
    op = define(_project)
    op.register_autograd(
        _project_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
    )
    if kind == "rule":
        op.register_autocast(DEVICE, torch.bfloat16)
    return op


def block(x, w):
    """A plain function that has a Function between torch's ops."""
    return (Norm.apply(x.sin(), w) * x).tanh()
