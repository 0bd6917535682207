"""`tff.nn.GatedMLP`. `tff.patch` also uses its parts for the MLPs of transformers."""

from typing import Any, Literal

import torch
from torch import Tensor

from .._errors import TffValueError
from ..inspection.stats import COUNTED_UNDER
from ..ops.gated_linear import gated_linear
from ..ops.geglu import geglu
from ..ops.rules import is_autocast_on
from ..ops.swiglu import swiglu
from .eligibility import are_ordinary, can_be_skipped, is_bare_linear
from .recomputation import as_in_forward

Gate = Literal["swiglu", "geglu"]
# The keys are a class's module and name, so that transformers need not be imported.
_GATES: dict[tuple[str, str], Gate] = {
    ("torch.nn.modules.activation", "SiLU"): "swiglu",
    ("transformers.activations", "SiLUActivation"): "swiglu",
    ("transformers.activations", "GELUTanh"): "geglu",
    ("transformers.activations", "PytorchGELUTanh"): "geglu",
    ("transformers.activations", "NewGELUActivation"): "geglu",
}


def gate_for(activation: Any) -> Gate | None:
    """The name of the built-in op that computes `activation(gate) * up`, if there is one."""
    kind = type(activation)
    if kind is torch.nn.GELU:
        return "geglu" if activation.approximate == "tanh" else None
    return _GATES.get((kind.__module__, kind.__name__))


def _saves_memory_with(down: Any, gate: Tensor, up: Tensor) -> bool:
    """Whether `down` would save its input for the backward, and `gated_linear` can avoid that."""
    return (
        torch.is_grad_enabled()
        and not torch.compiler.is_compiling()  # The compiler must see the matmul.
        and is_bare_linear(down)
        and down.weight.requires_grad
        and gate.dtype == up.dtype == down.weight.dtype
        and not is_autocast_on(gate.device)
    )


def gate_to_fuse(mlp: torch.nn.Module, activation: Any) -> Gate | None:
    """The op that may replace `activation` on this call of `mlp`."""
    name = gate_for(activation)
    return as_in_forward((mlp, "gate"), name if name and can_be_skipped(activation) else None)


def activate(name: Gate, activation: Any, gate: Tensor, up: Tensor) -> Tensor:
    """`activation(gate) * up`, by the op called `name` if that takes these tensors."""
    if not are_ordinary(gate, up):
        return activation(gate) * up
    return geglu(gate, up) if name == "geglu" else swiglu(gate, up)


def project_down(
    mlp: torch.nn.Module, name: Gate, activation: Any, down: Any, gate: Tensor, up: Tensor
) -> Tensor:
    """`down(activation(gate) * up)`, where the op called `name` computes the activation."""
    if as_in_forward((mlp, "fuses"), _saves_memory_with(down, gate, up)) and are_ordinary(gate, up):
        COUNTED_UNDER["tff::_gated_linear"].add("tff::" + name)
        return gated_linear(gate, up, down.weight, name == "geglu")
    return down(activate(name, activation, gate, up))


class GatedMLP(torch.nn.Module):
    """`down_proj(act_fn(gate_proj(x)) * up_proj(x))`, with the state-dict keys of Llama's MLP.

    `activation` is "silu", "gelu_tanh" or a module. A module that no built-in op matches is called
    as usual, without fusion.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        activation: str | torch.nn.Module = "silu",
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(activation, torch.nn.Module):
            if activation not in ("silu", "gelu_tanh"):
                raise TffValueError(
                    "tff.nn.GatedMLP: expected 'activation' to be 'silu', 'gelu_tanh' or a module, "
                    f"but got {activation!r}. Pass a module such as torch.nn.ReLU() for any other."
                )
            activation = torch.nn.SiLU() if activation == "silu" else torch.nn.GELU("tanh")
        self.gate_proj = torch.nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = torch.nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = torch.nn.Linear(intermediate_size, hidden_size, bias, device, dtype)
        self.act_fn = activation

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            name = gate_to_fuse(self, self.act_fn)
            if name is not None:
                gate, up = self.gate_proj(x), self.up_proj(x)
                return project_down(self, name, self.act_fn, self.down_proj, gate, up)
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
