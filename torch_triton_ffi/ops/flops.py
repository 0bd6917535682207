"""What `FlopCounterMode` counts for the built-in ops that multiply matrices.

Each op reports the matmuls of its PyTorch reference, in the pass (forward or backward) in which the
reference would run them. A model therefore has the same count with and without our ops. Each
formula receives the op's arguments, with tensors replaced by their shapes.
"""

import math
from collections.abc import Sequence
from typing import Any

Shape = Sequence[int]


def linear(x: Shape, weight: Shape, *rest: Any, **named: Any) -> int:
    return 2 * math.prod(x) * weight[0]


def unreduced_gradients(hidden: Shape, weight: Shape, *rest: Any, **named: Any) -> int:
    """The backward of `linear_cross_entropy` with no reduction: one matmul for each gradient.

    The mode sees the chunked op only in a backward. That op's last argument, `needs`, has a flag
    for each gradient.
    """
    return linear(hidden, weight) * int(sum(rest[-1]))


def reduced_gradient(grad: Shape, hidden: Shape, weight: Shape, *rest: Any, **named: Any) -> int:
    """One gradient of `linear_cross_entropy` with a reduction, which takes one matmul."""
    return linear(hidden, weight)


def gated_linear(gate: Shape, up: Shape, weight: Shape, *rest: Any, **named: Any) -> int:
    return linear(gate, weight)


def attention(q: Shape, k: Shape, v: Shape, *rest: Any, **named: Any) -> int:
    """The scores and the weighted values. As for torch's attention, masked keys count too."""
    return 2 * math.prod(q[:-1]) * k[-2] * (q[-1] + v[-1])
