"""The source of the user's functions in training.tff.xz, and the script that wrote that bundle.

The functions stay as they are, because the bundle holds digests of their text. Each one puts
something into the bundle that the others do not.
"""

import collections
import dataclasses
import enum
import lzma
import sys
import tempfile
from pathlib import Path

import torch
import triton
import triton.language as tl
from torch import Tensor

import torch_triton_ffi as tff


@triton.jit
def scale_kernel(x, out, factor, count, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < count) * factor, mask=i < count)


CONFIGS = [triton.Config({"BLOCK": block}) for block in (16, 64)]
tuned_kernel = triton.autotune(CONFIGS, key=["count"])(scale_kernel)


def scale_into(out, x, factor):
    scale_kernel[(triton.cdiv(x.numel(), 64),)](x, out, factor, x.numel(), 64)
    return out


def scaled(x, factor):
    return scale_into(x.new_empty(x.shape), x.contiguous(), factor)


@tff.op("training::scale", mutates_args=())
def scale(x: Tensor, factor: float = 2.0) -> Tensor:
    """Has a formula from `register_autograd`, and an autocast rule."""
    return scaled(x, factor)


def _keep_factor(ctx, inputs, output):
    ctx.factor = inputs[1]


scale.register_autograd(
    lambda ctx, grad: (scale(grad, ctx.factor), None), setup_context=_keep_factor
)
scale.register_autocast("cpu", torch.float32)


@tff.op("training::scale_", mutates_args=("x",))
def scale_(x: Tensor, *, factor: float) -> None:
    """Writes its argument, and returns nothing."""
    scale_into(x, x, factor)


@tff.op("training::triple", mutates_args=())
def triple(x: Tensor) -> Tensor:
    """Is called only by a backward, so the bundle holds it without listing it."""
    return scaled(x, 3.0)


@tff.op("training::nested", mutates_args=())
def nested(x: Tensor) -> Tensor:
    """Calls other ops, both directly and through `torch.ops`."""
    return torch.ops.training.scale(scale(x, 6.0), 0.5)


nested.register_autograd(lambda ctx, grad: triple(grad))


@tff.op("training::tuned", mutates_args=())
def tuned(x: Tensor) -> Tensor:
    """Is autotuned, and has a backward that works in the memory of its gradient."""
    out, count = torch.empty_like(x), x.numel()
    tuned_kernel[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](x, out, 4.0, count)
    return out


def _scale_in_place(ctx, grad):
    grad = grad.contiguous()
    return scale_into(grad, grad, 4.0)


tuned.register_autograd(_scale_in_place)


@tff.op("training::weighted_sum", mutates_args=())
def weighted_sum(terms: list[Tensor], bias: Tensor | None = None) -> Tensor:
    """Takes a list of tensors and an optional tensor."""
    total = terms[0] + scaled(terms[1], 2.0)
    return total if bias is None else total + bias


def _keep_has_bias(ctx, inputs, output):
    ctx.has_bias = inputs[1] is not None


def _weighted_sum_backward(ctx, grad):
    """Returns the incoming gradient itself, and so results that alias each other."""
    return [grad, scaled(grad, 2.0)], grad if ctx.has_bias else None


weighted_sum.register_autograd(_weighted_sum_backward, setup_context=_keep_has_bias)


@tff.op("training::gate", mutates_args=())
class Gate(torch.autograd.Function):
    """Saves an intermediate, and reads which arguments need a gradient."""

    @staticmethod
    def forward(ctx, x: Tensor, y: Tensor, sharpness: float = 2.0) -> Tensor:
        gate = scale(x, sharpness).sigmoid()
        ctx.save_for_backward(gate, y if ctx.needs_input_grad[0] else None)
        ctx.sharpness = sharpness
        return gate * y

    @staticmethod
    def backward(ctx, grad):
        gate, y = ctx.saved_tensors
        by_x = None if y is None else scale(grad * y * gate * (1 - gate), ctx.sharpness)
        return by_x, grad * gate if ctx.needs_input_grad[1] else None, None


@tff.op("training::three_results", mutates_args=())
class ThreeResults(torch.autograd.Function):
    """Has a `setup_context`, saves a result, and gets None for the gradient of an unused result."""

    @staticmethod
    def forward(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return scaled(x, 2.0), x.exp(), x.sign()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output[1])
        ctx.mark_non_differentiable(output[2])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx, by_double, by_exp, _):
        if by_exp is None:
            return scaled(by_double, 2.0)
        total = by_exp * ctx.saved_tensors[0]
        return total if by_double is None else total + scaled(by_double, 2.0)


Shape = collections.namedtuple("Shape", "rows columns")


@dataclasses.dataclass
class Settings:
    factor: float
    name: str


class Sign(enum.Enum):
    PLUS = 1.0


@tff.op("training::rich_context", mutates_args=())
class RichContext(torch.autograd.Function):
    """Keeps every kind of value on `ctx` that a plan can keep."""

    @staticmethod
    def forward(ctx, x: Tensor, factor: float) -> Tensor:
        ctx.save_for_backward(x.view(-1), x.t(), x.detach())
        ctx.same = x
        ctx.shape, ctx.size = Shape(*x.shape), x.shape
        ctx.settings = Settings(factor, "square")
        ctx.options = {"dtype": x.dtype, "device": x.device, "columns": [slice(0, x.shape[1])]}
        ctx.sign, ctx.helper, ctx.config = Sign.PLUS, scaled, CONFIGS[0]
        ctx.unread = lambda: x
        return scaled(x * x, factor)

    @staticmethod
    def backward(ctx, grad):
        flat, transposed, detached = ctx.saved_tensors
        assert ctx.settings.name == "square" and ctx.config.kwargs == {"BLOCK": 16}
        four_x = flat.view(ctx.shape.rows, ctx.shape.columns) + transposed.t() + detached + ctx.same
        four_x = four_x[:, ctx.options["columns"][0]].view(ctx.size)
        product = (grad * four_x).to(ctx.options["device"], ctx.options["dtype"])
        return ctx.helper(product, ctx.settings.factor * ctx.sign.value / 2), None


@tff.launcher
class Product(torch.autograd.Function):
    """A launcher with a default, two differentiable results and a tensor attribute on `ctx`."""

    @staticmethod
    def forward(ctx, x, y, factor=2.0):
        ctx.save_for_backward(x)
        ctx.scaled_y = scaled(y, factor)
        ctx.factor = factor
        return x * ctx.scaled_y, x + y

    @staticmethod
    def backward(ctx, by_product, by_sum):
        (x,) = ctx.saved_tensors
        return by_product * ctx.scaled_y + by_sum, scaled(by_product * x, ctx.factor) + by_sum, None


@tff.launcher
class ScaleInPlace(torch.autograd.Function):
    """A launcher that writes its argument and marks it dirty."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.mark_dirty(x)
        ctx.factor = factor
        return scale_into(x, x, factor)

    @staticmethod
    def backward(ctx, grad):
        return scaled(grad, ctx.factor), None


@tff.launcher
def containers(pair, *, options):
    """A launcher that takes and returns containers, constants and a view of an argument."""
    doubled = scaled(pair[0], options["factor"]).to(options["dtype"])
    return {"tensors": [doubled, pair[1][1:]], "facts": (doubled.shape, doubled.dtype, None)}


def write(path):
    from torch_triton_ffi.ops.gated_linear import gated_linear
    from torch_triton_ffi.ops.rms_norm import model_rms_norm

    import training_calls

    own = [scale, scale_, nested, tuned, weighted_sum, Gate, ThreeResults, RichContext]
    functions = {op._name: op for op in (*own, gated_linear, model_rms_norm)}
    functions |= {f.__name__: f for f in (Product, ScaleInPlace, containers)}
    for call in training_calls.CALLS.values():
        function = functions.setdefault(call.function, getattr(tff, call.function, None))
        options = {"target": "x86-64"} | ({"config": CONFIGS[0]} if function is tuned else {})
        with torch.device("meta"):
            arguments = call.arguments()
        with call.context():
            tff.precompile(function, *arguments, **call.keywords, **options)
    tff.precompile(triple, torch.empty(4, 12, device="meta"), target="x86-64")
    with tempfile.TemporaryDirectory() as folder:
        tff.save(Path(folder, "training.tff"), list(functions.values()))
        Path(path).write_bytes(lzma.compress(Path(folder, "training.tff").read_bytes()))


if __name__ == "__main__":
    # The bundle names the classes on `ctx` by their module, which must not be `__main__`.
    import training_ops

    training_ops.write(sys.argv[1])
