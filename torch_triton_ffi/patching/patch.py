"""`tff.patch` and `tff.unpatch`.

A module is patched by changing its class to a subclass that has the same name, which leaves the
module's own state untouched. Assigning a bound `forward` instead would not survive DataParallel,
and would make a reference cycle.
"""

import functools
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .._errors import TffTypeError
from ..runtime.options import RunOptions
from .causal_lm import DEFERS
from .layers.budget import budget
from .layers.planned_layer import GRAPHS, STATE
from .recipe import Recipe
from .recognition import verdict_on
from .report import Report

_OWN_FORWARD = "it has a forward of its own, which accelerate's unwrap_model may remove"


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
    recipe = verdict_on(original)
    is_known = isinstance(recipe, Recipe)
    return object.__new__(_subclass(original, recipe, original.forward) if is_known else original)


def _modules(function_name: str, model: Any) -> list[tuple[str, Any]]:
    if not isinstance(model, torch.nn.Module):
        raise TffTypeError(
            f"tff.{function_name}: expected 'model' to be a torch.nn.Module, but got a "
            f"{type(model).__name__}. Pass the model itself."
        )
    return list(model.named_modules())


def _bound_forwards(module: Any) -> list[str]:
    """The attributes in which `module` keeps its class's forward as a bound method.

    The hooks of a `device_map` call `_old_forward`. Removing them leaves that method as `forward`.
    """
    bound = types.MethodType(type(module).forward, module)
    return [name for name in ("forward", "_old_forward") if vars(module).get(name) == bound]


def _has_own_forward(module: Any) -> bool:
    return "forward" in vars(module) and not _bound_forwards(module)


def _change_class(module: Any, cls: Any) -> None:
    vars(module).update(
        dict.fromkeys(_bound_forwards(module), types.MethodType(cls.forward, module))
    )
    module.__class__ = cls


def patch(
    model: torch.nn.Module, *, defer_logits: bool = True, graphs: bool | None = None
) -> Report:
    """Makes `model` call the built-in ops, and run each of its layers as one plan.

    Modules are recognized by their code. Parameters, buffers, hooks and state-dict keys stay as
    they are, and so do other models. Print the result to see what was changed, and what was left
    alone and why.

    Args:
        model: Any module. Most is gained in the models of transformers.
        defer_logits: Compute the logits of a large training batch only if they are read.
        graphs: As for `tff.launcher`, for the layers' plans. True also captures their matmuls in
            CUDA graphs.
    """
    modules = _modules("patch", model)
    options = {DEFERS: defer_logits, GRAPHS: RunOptions.checked("tff.patch", False, graphs).graphs}
    budget.reset()
    report, verdict_once_on = Report("Patched"), functools.cache(verdict_on)
    for name, module in modules:
        original: Any = type(module)
        if hasattr(original, "_tff_recipe"):
            report._note(report.skipped, name, module, "it is patched already")
        elif isinstance(verdict := verdict_once_on(original), str):
            report._note(report.skipped, name, module, verdict)
        elif verdict is not None:
            if objection := _OWN_FORWARD if _has_own_forward(module) else verdict.objection(module):
                report._note(report.skipped, name, module, objection)
            else:
                _change_class(module, _subclass(original, verdict, original.forward))
                report._note(report.changed, name, module, verdict.ops(module))
        vars(module).update(item for item in options.items() if hasattr(type(module), item[0]))
    if not any(hasattr(type(module), "_tff_recipe") for _, module in modules):
        warnings.warn(
            f"tff.patch: expected modules that it can patch in the {type(model).__name__}, but "
            "found none, so the model runs as before. Print the result to see what was left alone.",
            RuntimeWarning,
            stacklevel=2,
        )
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
        elif _has_own_forward(module):  # That forward may go on calling the patched one.
            report._note(report.skipped, name, module, _OWN_FORWARD)
        else:
            report._note(report.changed, name, module, patched._tff_recipe.ops(module))
            _change_class(module, patched.__base__)
            for attribute in (DEFERS, GRAPHS, STATE):
                vars(module).pop(attribute, None)
    return report
