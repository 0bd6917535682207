"""The classes that `tff.patch` knows, how it recognizes each, and what it replaces in each.

A class's name alone proves nothing: another library may have replaced its forward, and a later
transformers may have changed it. So we replace a forward only if it is the library's own, and
mentions no name that the version we know does not.

To support another class, write a `Recipe` and add it to `_table`.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from .._patches.in_transformers import ROPE_NAME, rope_global
from ..nn import GatedMLP, LayerNorm, RMSNorm
from ..nn.eligibility import are_ordinary
from ..nn.gated_mlp import gate_for
from ..ops import rope
from ..ops.rms_norm import model_rms_norm
from . import causal_lm
from .functions import globals_of, is_from, names_in_body, with_name_replaced

_REPLACED = "its class's forward has been replaced"
_UNKNOWN = "its code is not as in the releases of transformers that we know"


class Recipe:
    """How to patch one kind of module. An objection is the reason, for the report, not to do so."""

    # The packages that may define the forward. Transformers uses decorators from `kernels`.
    packages: tuple[str, ...] = ("transformers", "kernels")
    op_names = ""

    def ops(self, module: Any) -> str:
        """The names of the built-in ops that `module` calls once patched, for the report."""
        return self.op_names

    def objection_to_class(self, original: Any) -> str | None:
        if not is_from(original.forward, *self.packages):
            return _REPLACED
        return None if self.knows(original) else _UNKNOWN

    def knows(self, original: Any) -> bool:
        """Whether the code of the class `original` is the code that this recipe was written for."""
        return True

    def objection_to_instance(self, module: Any) -> str | None:
        return None

    def members(self, original: Any) -> dict[str, Any]:
        """The attributes that the patched subclass of `original` defines."""
        raise NotImplementedError


class _TorchNorm(Recipe):
    packages = ("torch",)

    def __init__(self, ours: Any, op_name: str) -> None:
        self._ours, self.op_names = ours, op_name

    def objection_to_instance(self, module: Any) -> str | None:
        return None if len(module.normalized_shape) == 1 else "it is over several dimensions"

    def members(self, original: Any) -> dict[str, Any]:
        return {"forward": self._ours.forward}


class _LlamaNorm(Recipe):
    op_names = "rms_norm"

    def knows(self, original: Any) -> bool:
        known = "dtype to torch float32 pow mean rsqrt variance_epsilon weight"
        return names_in_body(original.forward) == set(known.split())

    def members(self, original: Any) -> dict[str, Any]:
        def forward(self: Any, hidden_states: Tensor) -> Any:
            weight = self.weight
            if are_ordinary(hidden_states, weight):
                return model_rms_norm(hidden_states, weight, self.variance_epsilon, False)
            return original.forward(self, hidden_states)

        return {"forward": forward}


class _GemmaNorm(Recipe):
    op_names = "rms_norm"

    def knows(self, original: Any) -> bool:
        return (
            names_in_body(original.forward) == {"_norm", "float", "weight", "type_as"}
            and is_from(original._norm, *self.packages)
            and names_in_body(original._norm) == {"torch", "rsqrt", "pow", "mean", "eps"}
        )

    def members(self, original: Any) -> dict[str, Any]:
        def forward(self: Any, x: Tensor) -> Any:
            weight = self.weight
            if are_ordinary(x, weight):
                return model_rms_norm(x, weight, self.eps, True)
            return original.forward(self, x)

        return {"forward": forward}


class _MLP(Recipe):
    def ops(self, module: Any) -> str:
        return gate_for(module.act_fn) or "none"

    def knows(self, original: Any) -> bool:
        return names_in_body(original.forward) == {"down_proj", "act_fn", "gate_proj", "up_proj"}

    def objection_to_instance(self, module: Any) -> str | None:
        return None if gate_for(module.act_fn) else f"no op has its activation, {module.act_fn}"

    def members(self, original: Any) -> dict[str, Any]:
        return {"forward": GatedMLP.forward}


class _Attention(Recipe):
    op_names = "rope"
    _ROTATE = "apply_rotary_pos_emb"

    def knows(self, original: Any) -> bool:
        """Tests the rotation on numbers: with `kernels` installed, it has no bytecode to read."""
        if self._ROTATE not in names_in_body(original.forward):
            return False
        numbers = torch.arange(4 * 96, dtype=torch.float32, device="cpu").square().sin()
        q, k, cos, sin = numbers.view(4, 2, 2, 3, 8)
        arguments = (q, k, cos[:, 0], sin[:, 0])
        try:
            theirs = globals_of(original.forward)[self._ROTATE](*arguments)
            return all(map(torch.equal, theirs, rope.reference(*arguments)))
        except Exception:  # For example, another library's kernel may reject CPU tensors.
            return False

    def members(self, original: Any) -> dict[str, Any]:
        module = sys.modules[original.__module__]

        def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *more: Any, **named: Any) -> Any:
            # Our op also accepts angles for part of the width, or with no batch dimension.
            # Transformers' function does not, and such calls must behave as they did before.
            are_whole = cos.dim() == 3 and cos.size(-1) == q.size(-1)
            if are_whole and are_ordinary(q, k, cos, sin) and not more and not named:
                return rope.rope(q, k, cos, sin)
            return module.apply_rotary_pos_emb(q, k, cos, sin, *more, **named)

        rope_global.install(globals_of(original.forward), rotate)
        return {"forward": with_name_replaced(original.forward, self._ROTATE, ROPE_NAME)}


class _CausalLM(Recipe):
    op_names = "cross_entropy, linear_cross_entropy"

    def knows(self, original: Any) -> bool:
        return {"lm_head", "loss_function"} <= names_in_body(original.forward) and isinstance(
            getattr(original, "loss_function", None), property
        )

    def objection_to_instance(self, module: Any) -> str | None:
        is_known = causal_lm.is_known_loss(module.loss_function)
        return None if is_known else "its loss_function is not the one that we know"

    def members(self, original: Any) -> dict[str, Any]:
        return causal_lm.members(original)


def _table() -> dict[tuple[str, str], Recipe]:
    """Maps the module and the name of each known class to its recipe."""
    table: dict[tuple[str, str], Recipe] = {
        (torch.nn.RMSNorm.__module__, "RMSNorm"): _TorchNorm(RMSNorm, "rms_norm"),
        (torch.nn.LayerNorm.__module__, "LayerNorm"): _TorchNorm(LayerNorm, "layer_norm"),
    }
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3"):
        module = f"transformers.models.{family.lower()}.modeling_{family.lower()}"
        norm = _GemmaNorm() if family.startswith("Gemma") else _LlamaNorm()
        parts = {
            "RMSNorm": norm,
            "MLP": _MLP(),
            "Attention": _Attention(),
            "ForCausalLM": _CausalLM(),
        }
        table |= {(module, family + part): recipe for part, recipe in parts.items()}
    return table


_RECIPES = _table()


def recipe_for(cls: type) -> Recipe | None:
    """Looks `cls` up by name, so that transformers need not be imported, or even installed."""
    is_named_so = getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls
    return _RECIPES.get((cls.__module__, cls.__qualname__)) if is_named_so else None
