"""What the kernels need in order to run under TRITON_INTERPRET=1 as well.

The interpreter has no libdevice, skips device assertions, and leaves a float argument a Python
float. Nothing here changes the code that is compiled.
"""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl

from ..._errors import TffRuntimeError

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def _interpreted_loop(first: Any, end: Any, step: Any = 1, **hints: Any) -> Iterator[tl.tensor]:
    """A loop whose counter is a tensor, as it is in a compiled kernel.

    The interpreter's own `range` yields Python ints. In Triton 3.6 with NumPy 2.4 or later, it also
    refuses a bound that is a tensor.
    """
    index = tl.zeros_like(end) + first
    while index < end:
        yield index
        index += step


def _interpreted_assert(condition: tl.tensor, message: str) -> None:
    if tl.sum((~condition).to(tl.int32)) != 0:
        raise TffRuntimeError(message)


# Kernels use `loop` instead of `range` when the bounds are known only at run time.
loop: Any = _interpreted_loop if INTERPRETED else tl.range
device_assert: Any = _interpreted_assert if INTERPRETED else tl.device_assert
