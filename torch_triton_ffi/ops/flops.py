"""What `FlopCounterMode` counts for the built-in ops that multiply matrices.

Each op counts the matmuls of its PyTorch reference, in the pass in which that would run them. So a
model has the same count with and without our ops.
"""

import math
from collections.abc import Sequence
from typing import Any

Shape = Sequence[int]


def linear(x: Shape, weight: Shape, *rest: Any, **named: Any) -> int:
    return 2 * math.prod(x) * weight[0]


def unreduced_gradients(hidden: Shape, weight: Shape, *rest: Any, **named: Any) -> int:
    """A mode sees the chunks only in a backward. Their last argument says what is needed."""
    return linear(hidden, weight) * int(sum(rest[-1]))


def reduced_gradients(
    grad: Shape, hidden: Shape, weight: Shape, *rest: Any, out_shape: list[Shape]
) -> int:
    return linear(hidden, weight) * len(out_shape)


def gated_linear(gate: Shape, up: Shape, weight: Shape, *rest: Any, **named: Any) -> int:
    return linear(gate, weight)
