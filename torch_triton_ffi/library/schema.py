"""Infers and checks an op's schema, and fits a call's arguments and results to it."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat
from .._errors import TffNotImplementedError, TffRuntimeError, TffValueError, our_class_of
from ..trace.inputs import by_name

# Torch's dispatcher allows 64 arguments, and a hidden op has one more than its op.
MAX_ARGUMENTS = 63


def checked_schema(
    name: str, fn: Callable[..., Any], mutates_args: str | tuple[str, ...], schema: str | None
) -> str:
    """Returns the schema's text, inferred from `fn` if none is given, or raises if it is invalid.

    This runs before anything is registered, so that a failure leaves an earlier definition usable.
    """
    if isinstance(mutates_args, str) and mutates_args != "unknown":
        raise TffValueError(
            f"{name}: expected mutates_args to be a sequence of names or 'unknown', but got "
            f"{mutates_args!r}. Write mutates_args=({mutates_args!r},)."
        )
    try:
        text = schema or torch.library.infer_schema(fn, mutates_args=mutates_args)
        arguments = _compat.parse_schema(name + text).arguments
    except (ValueError, RuntimeError) as error:
        raise our_class_of(type(error))(f"{name}: {error}") from None
    if len(arguments) > MAX_ARGUMENTS:
        raise TffValueError(
            f"{name}: expected at most {MAX_ARGUMENTS} arguments, but it has {len(arguments)}. "
            "Pass some in a list, or use tff.launcher."
        )
    written = {argument.name for argument in arguments if _compat.is_written(argument)}
    if mutates_args != "unknown" and written != set(mutates_args):
        raise TffValueError(
            f"{name}: the schema marks {sorted(written)} as mutated, but mutates_args is "
            f"{sorted(mutates_args)}. Make them agree."
        )
    for argument in arguments:
        if argument.kwarg_only and "Tensor" in str(argument.type):
            raise TffNotImplementedError(
                f"{name}: argument '{argument.name}' is a keyword-only tensor, which torch's "
                "custom ops do not take. Move it before the *."
            )
    return text


def check_differentiable(name: str, text: str) -> None:
    """Raises unless an op with the schema `text` can have a backward."""
    schema = _compat.parse_schema(name + text)
    if written := [formal.name for formal in schema.arguments if _compat.is_written(formal)]:
        raise TffRuntimeError(
            f"{name}: expected an op that writes no argument, for a backward, but it writes "
            f"'{written[0]}'. Write to a clone of it, and return that."
        )
    for kind, formals in (("argument", schema.arguments), ("result", schema.returns)):
        if not any("Tensor" in str(formal.type) for formal in formals):
            raise TffRuntimeError(
                f"{name}: expected a tensor among its {kind}s, for a backward, but it has none. "
                "Correct its annotations."
            )


def split_schema(schema: torch.FunctionSchema) -> tuple[str, str]:
    """Returns the text of the schema's arguments and of its results, without parentheses."""
    # Torch prints a written list of optional tensors in a form that it cannot parse.
    text = re.sub(r"Tensor\?(\(\w+!\))", r"Tensor\1?", str(schema))
    head, _, results = text.rpartition(") -> ")
    if results.startswith("("):
        results = results[1:-1]
    return head.partition("(")[2], results


def complete_arguments(
    schema: torch.FunctionSchema, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns a call's positional and keyword-only arguments, with the defaults filled in.

    The dispatcher drops arguments that equal their defaults.
    """
    values = by_name(schema, args, kwargs)
    for formal in schema.arguments:
        # A schema holds a default dtype as an int.
        if _compat.is_enum(formal) and type(values[formal.name]) is int:
            values[formal.name] = inspect.signature(fn).parameters[formal.name].default
    keywords = {a.name: values.pop(a.name) for a in schema.arguments if a.kwarg_only}
    return tuple(values.values()), keywords


def as_results(schema: torch.FunctionSchema, output: Any) -> tuple[Any, ...]:
    """Turns what a function returned into a tuple with one value for each result of the schema."""
    count = len(schema.returns)
    if count == 1:
        return (output,)
    if not isinstance(output, tuple | list) or len(output) != count:
        raise TffRuntimeError(
            f"{schema.name}: expected {count} results, as its schema says, but got a "
            f"{type(output).__name__}. Correct the function or its annotations."
        )
    return tuple(output)
