"""`tff.patch` and `tff.unpatch`.

A module is patched by changing its class to a subclass that has the same name, which leaves the
module's own state untouched. Assigning a bound `forward` instead would not survive DataParallel,
and would make a reference cycle.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._errors import TffTypeError
from .causal_lm import DEFERS
from .recipes import Recipe, recipe_for
from .report import Report

_OWN_FORWARD = "it has a forward of its own, which accelerate.hooks or unwrap_model may remove"


@functools.cache
def _subclass(original: type, recipe: Recipe, forward: Callable[..., Any]) -> type:
    """Makes the patched subclass of `original`.

    `forward` only extends the cache's key. Recipes copy the forward, so a class whose forward has
    been replaced needs a new subclass.
    """

    def reduce(self: torch.nn.Module, protocol: int) -> tuple[Any, ...]:
        return new_patched, (original,), self.__getstate__()

    members = {
        **{name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")},
        **recipe.members(original),
        "__reduce_ex__": reduce,
        "_tff_recipe": recipe,
    }
    return type(original)(original.__name__, (original,), members)


def new_patched(original: Any) -> Any:
    """Makes the empty module into which a patched module is unpickled.

    Pickles name this function, so it can neither move nor change its arguments.
    """
    recipe = recipe_for(original)
    is_known = recipe is not None and recipe.objection_to_class(original) is None
    return object.__new__(_subclass(original, recipe, original.forward) if is_known else original)


def _modules(function_name: str, model: Any) -> list[tuple[str, Any]]:
    if not isinstance(model, torch.nn.Module):
        raise TffTypeError(
            f"tff.{function_name}: expected 'model' to be a torch.nn.Module, but got a "
            f"{type(model).__name__}. Pass the model itself."
        )
    return list(model.named_modules())


def _objection(module: Any, recipe: Recipe) -> str | None:
    """Why `module` must be left alone, or None if it can be patched."""
    if "forward" in vars(module):
        return _OWN_FORWARD
    return recipe.objection_to_class(type(module)) or recipe.objection_to_instance(module)


def patch(model: torch.nn.Module, *, defer_logits: bool = True) -> Report:
    """Makes the modules of `model` call the built-in ops, wherever their code is recognized.

    Parameters, buffers, hooks and state-dict keys stay as they are, and so do other models. Print
    the result to see what was changed, and what was left alone and why. With `defer_logits`, a
    causal language model computes the logits of a large training batch only if they are read.
    """
    report = Report("Patched")
    for name, module in _modules("patch", model):
        original: Any = type(module)
        if hasattr(original, "_tff_recipe"):
            report._note(report.skipped, name, module, "it is patched already")
        elif recipe := recipe_for(original):
            if objection := _objection(module, recipe):
                report._note(report.skipped, name, module, objection)
            else:
                module.__class__ = _subclass(original, recipe, original.forward)
                report._note(report.changed, name, module, recipe.ops(module))
        elif known := next((base for base in original.__mro__ if recipe_for(base)), None):
            report._note(report.skipped, name, module, f"it is a subclass of {known.__name__}")
        if hasattr(type(module), DEFERS):
            vars(module)[DEFERS] = defer_logits
    return report


def unpatch(model: torch.nn.Module) -> Report:
    """Gives each patched module of `model` its original class back, and reports what changed."""
    report = Report("Restored")
    for name, module in _modules("unpatch", model):
        patched = type(module)
        if not hasattr(patched, "_tff_recipe"):
            continue
        if "_tff_recipe" not in vars(patched):
            report._note(
                report.skipped, name, module, "its class has been changed again since, as FSDP does"
            )
        elif "forward" in vars(module):  # That forward may go on calling the patched one.
            report._note(report.skipped, name, module, _OWN_FORWARD)
        else:
            module.__class__ = patched.__base__
            vars(module).pop(DEFERS, None)
            report._note(report.changed, name, module, patched._tff_recipe.ops(module))
    return report
