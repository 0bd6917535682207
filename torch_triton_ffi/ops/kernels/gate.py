"""Kernels of `tff.swiglu` and `tff.geglu`. The inputs are matrices whose last stride is 1.

Both activations have the form `x * sigmoid(inner(x))`. For SiLU, `inner` is the identity. For the
tanh form of GELU it is a cubic, and this form is more accurate than `tanh` for negative x.
"""

import triton
import triton.language as tl

from .arithmetic import divide, exp, load, tile_of_program

_GELU_LINEAR = tl.constexpr(1.5957691216057308)  # 2 * sqrt(2 / pi)
_GELU_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def _odds_against(x: tl.tensor, GELU: tl.constexpr, RESULT: tl.constexpr) -> tl.tensor:
    """Returns `exp(-inner(x))`, so that the sigmoid is `1 / (1 + odds)`."""
    if GELU:
        x *= _GELU_LINEAR + _GELU_CUBIC * (x * x)
    return exp(-x, RESULT)


@triton.jit
def gate_forward(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    count: tl.tensor,
    width: tl.tensor,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    RESULT: tl.constexpr = out.dtype.element_ty
    row, start = tile_of_program(width, ROWS, BLOCK)
    column = start + tl.arange(0, BLOCK)[None, :]
    inside = (row < count) & (column < width)
    x = load(gate + row * strides[0] + column, inside, RESULT)
    factor = load(up + row * strides[1] + column, inside, RESULT)
    activated = divide(x, 1 + _odds_against(x, GELU, RESULT), RESULT)
    tl.store(out + row * width + column, activated * factor, mask=inside)


@triton.jit
def gate_backward(
    grad: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    by_gate: tl.tensor,
    by_up: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    count: tl.tensor,
    width: tl.tensor,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes the gradients of `gate` and `up`, and the forward's result to `out` unless None."""
    RESULT: tl.constexpr = grad.dtype.element_ty
    row, start = tile_of_program(width, ROWS, BLOCK)
    column = start + tl.arange(0, BLOCK)[None, :]
    inside = (row < count) & (column < width)
    incoming = load(grad + row * strides[0] + column, inside, RESULT)
    x = load(gate + row * strides[1] + column, inside, RESULT)
    factor = load(up + row * strides[2] + column, inside, RESULT)
    odds = _odds_against(x, GELU, RESULT)
    sigmoid, activated = divide(1.0, 1 + odds, RESULT), divide(x, 1 + odds, RESULT)
    # Both branches equal 1 - sigmoid. The first loses precision for large x, and the second
    # overflows for very negative x.
    slope = activated * tl.where(x < 0, 1 - sigmoid, odds * sigmoid)
    if GELU:
        slope *= _GELU_LINEAR + 3 * _GELU_CUBIC * (x * x)
    offsets = row * width + column
    tl.store(by_gate + offsets, incoming * factor * (sigmoid + slope), mask=inside)
    tl.store(by_up + offsets, incoming * activated, mask=inside)
    if out is not None:
        tl.store(out + offsets, activated * factor, mask=inside)
