"""`tff.geglu`: the GELU-gated activation of an MLP. gates.py has the implementation."""

import torch.nn.functional as F
from torch import Tensor

from ..library.define import op
from . import gates

_NAME = "tff::geglu"


def reference(gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate, approximate="tanh") * up


@op(_NAME, mutates_args=())
def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """`gelu(gate) * up` with the tanh form of GELU, for tensors of one shape."""
    return gates.activate(_NAME, gate, up, gelu=True)


gates.register_rules(geglu, _NAME, reference, gelu=True)
