"""Runs the methods of an unmodified autograd.Function with a `ctx` of ours.

A launcher of such a class does that, and so does a tape on which the class's `apply` is recorded.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _compat
from .._errors import TffTypeError
from ..trace.containers import containers_in, identities, left_alone
from ..trace.current import guarded_attribute
from ..user_code.reach import names_in
from .backward_arguments import Grads
from .formula import Formula, overridden
from .forward import ForwardCall
from .layout import ContextLayout, PackedContext
from .run_formula import call_formula


def signature_of(cls: Any) -> inspect.Signature:
    """The signature of `cls.apply`, which is that of `forward` without any `ctx`."""
    signature = inspect.signature(cls.forward)
    parameters = list(signature.parameters.values())
    if not overridden(cls, "setup_context") and parameters[0].kind != parameters[0].VAR_POSITIONAL:
        del parameters[0]
    return signature.replace(parameters=parameters)


def as_positional(name: str, signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> Any:
    """Binds keywords and defaults, because a Function's backward returns gradients by position."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TffTypeError(f"{name}: {error}") from None
    bound.apply_defaults()
    if bound.kwargs:
        raise TffTypeError(
            f"{name}: expected arguments that forward takes by position, but got "
            f"'{next(iter(bound.kwargs))}'. Move it before the * in forward."
        )
    return bound.args


@functools.lru_cache(maxsize=1024)
def _backward_names(formula: Formula, names: frozenset[str]) -> bool:
    """Whether the code of the backward mentions one of `names`.

    The questions below concern backwards that have not run yet, so only the code can answer them.
    """
    return not names.isdisjoint(names_in(formula.backward))


# Always keeping a list that was passed would make every Function that saves one, such as a shape,
# run as Python.
_CHANGING_LISTS = frozenset(("append", "extend", "insert", "pop", "clear"))
_ASKING_FOR_ATTRIBUTES = frozenset(("hasattr", "getattr", "AttributeError"))


def run_forward(
    name: str, cls: Any, formula: Formula, args: Sequence[Any], needs_gradient: bool
) -> tuple[Any, PackedContext]:
    """Returns the output of the class's forward, and the context that it has left."""
    needs = [value.requires_grad for value in args if isinstance(value, torch.Tensor)]
    call = ForwardCall(name, formula, args, needs)
    context = call.context
    with _compat.forward_mode(False), left_alone(tuple(args)) as results:
        method = guarded_attribute(cls, "forward")
        if overridden(cls, "setup_context"):
            guarded_attribute(cls, "setup_context")(context, tuple(args), output := method(*args))
        else:
            output = method(context, *args)
        results.append(output)
    # The caller may read or change these containers around the backward, so no copy will do.
    context._tff_state.shared = [
        container
        for container in containers_in(args)
        if type(container) is dict or _backward_names(formula, _CHANGING_LISTS)
    ]
    if not needs_gradient:
        context.saved_tensors = ()
        vars(context).clear()
    return output, call.pack(output if isinstance(output, tuple) else [output])


def backward_of(cls: Any) -> Callable[..., Any]:
    """As in torch, the class may have been given another method since the forward."""
    return guarded_attribute(cls, "vjp" if overridden(cls, "vjp") else "backward")  # type: ignore[no-any-return]


def run_backward(
    method: Callable[..., Any], layout: ContextLayout, grads: Grads, saved: Any, numbers: Any
) -> tuple[list[torch.Tensor | None], bool]:
    """Returns a gradient for each input tensor, and whether `method` has changed its `ctx`."""
    context = layout.context(saved, numbers)
    before = {name: identities(value) for name, value in vars(context).items()}
    results = call_formula(layout, context, grads, method=method)
    # A new attribute matters only to a backward that asks whether it is there.
    after = {
        name: identities(value)
        for name, value in vars(context).items()
        if name in before
        or name in context._tff_state.absent
        or _backward_names(layout.formula, _ASKING_FOR_ATTRIBUTES)
    }
    return results, after != before
