"""Finds the recipe for a module's class, or the reason why the class has none.

A class's name proves nothing: families share code under different names, a later transformers may
change a class, and another library may replace its forward. So each recipe recognizes code, and
names only decide what the report mentions.

To support other code, add its expression to norms.py or gates.py, or write a `Recipe` and add its
module to `_RECIPES`.
"""

import re
from typing import Any

import torch

from . import attention, causal_lm, gates, norms
from .functions import is_from, is_importable
from .layers import planned_layer
from .recipe import METHOD_PACKAGES, MODEL_PACKAGES, REPLACED, Recipe, Verdict

_RECIPES = (planned_layer, causal_lm, attention, norms, gates)
# For each kind of class that a user would expect to be patched, how its names end and what we lack.
_EXPECTED = {
    r"Norm(Gated|PerHead|1P)?": "no op computes its variant of the norm",
    r"MLP|Mlp|FeedForward|Experts": "it is not a gated MLP that our ops compute",
    r"Attention": "it neither calls a known rotation nor uses transformers' attention functions",
    r"DecoderLayer|(?<!Mo[eE])Block": "it is not a GradientCheckpointingLayer of transformers",
    r"ForCausalLM|LMHeadModel|ForConditionalGeneration": "it does not use `loss_function`",
}


def _why_left_alone(cls: type) -> str | None:
    reasons = (why for ends, why in _EXPECTED.items() if re.search(f"({ends})$", cls.__name__))
    return next(reasons, None)


def _verdict_on_own_code(cls: Any) -> Verdict:
    if cls in norms.TORCH_NORMS:
        return norms.TORCH_NORMS[cls] if is_from(cls.forward, "torch") else REPLACED
    # A pickle of a patched module names its original class, so that class must be importable.
    if cls.__module__.partition(".")[0] not in MODEL_PACKAGES or not is_importable(cls):
        return None
    if not is_from(cls.forward, *METHOD_PACKAGES):
        return REPLACED if _why_left_alone(cls) and "forward" in vars(cls) else None
    verdicts = (recipes.recognize(cls) for recipes in _RECIPES)
    return next(filter(None, verdicts), None) or _why_left_alone(cls)


def verdict_on(cls: type) -> Verdict:
    """This needs transformers to be neither imported nor installed."""
    if verdict := _verdict_on_own_code(cls):
        return verdict
    bases = (base for base in cls.__mro__[1:] if issubclass(base, torch.nn.Module))
    known = (base for base in bases if isinstance(_verdict_on_own_code(base), Recipe))
    return next((f"it is a subclass of {base.__name__}" for base in known), None)
