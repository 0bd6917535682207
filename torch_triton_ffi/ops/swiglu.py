"""`tff.swiglu`: the SiLU-gated activation of an MLP. gates.py has the implementation."""

import torch.nn.functional as F
from torch import Tensor

from ..library.define import op
from . import gates

_NAME = "tff::swiglu"


def reference(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


@op(_NAME, mutates_args=())
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, for tensors of one shape."""
    return gates.activate(_NAME, gate, up, gelu=False)


gates.register_rules(swiglu, _NAME, reference, gelu=False)
