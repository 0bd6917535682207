"""Rewrites a layer's forward so that a residual add is fused into the norm that follows it.

Families write that step alike, whatever else their layers do:

    hidden = residual + hidden
    residual = hidden
    hidden = self.norm(hidden)

Those statements become `hidden, residual = add_and_norm(self.norm, residual, hidden)`.
"""

import ast
import inspect
import textwrap
import types
from typing import Any

from ..functions import copy_of, with_body_changed
from ..norms import NORM_OF_SUM

_HELPER = "_tff_add_and_norm"


def _add_and_norm(norm: Any, left: Any, right: Any) -> Any:
    norm_of_sum = getattr(type(norm), NORM_OF_SUM, None)
    if norm_of_sum and (fused := norm_of_sum(norm, left, right)):
        return fused
    total = left + right
    return norm(total), total


def _fused(statements: list[ast.stmt]) -> ast.stmt | None:
    """The statement that replaces these three, if they are an add and its norm."""
    match statements:
        case [
            ast.Assign([ast.Name(total)], ast.BinOp(ast.Name(left), ast.Add(), ast.Name(right))),
            ast.Assign([ast.Name(residual)], ast.Name(copied)),
            ast.Assign(
                [ast.Name(normed)],
                ast.Call(ast.Attribute(ast.Name("self"), norm), [ast.Name(argument)], []),
            ),
        ] if total == copied == argument == normed != residual:
            text = f"{normed}, {residual} = {_HELPER}(self.{norm}, {left}, {right})"
            statement = ast.parse(text).body[0]
            for node in ast.walk(statement):
                ast.copy_location(node, statements[0])
            return statement
    return None


def _compiled(definition: ast.FunctionDef, like: Any) -> types.CodeType:
    module = compile(ast.Module([definition], []), like.__code__.co_filename, "exec")
    codes = (code for code in module.co_consts if isinstance(code, types.CodeType))
    return next(code for code in codes if code.co_name == definition.name)


def _definition_of(forward: Any) -> ast.FunctionDef | None:
    """The syntax tree of an undecorated function, if its file still has the code that is loaded."""
    if forward.__closure__:
        return None
    try:
        lines, first_line = inspect.getsourcelines(forward)
        tree = ast.parse(textwrap.dedent("".join(lines)))
    except (OSError, SyntaxError):
        return None
    definition = ast.increment_lineno(tree, first_line - 1).body[0]
    if not isinstance(definition, ast.FunctionDef):
        return None
    code, loaded = _compiled(definition, forward), forward.__code__
    is_loaded = (code.co_code, code.co_names) == (loaded.co_code, loaded.co_names)
    return definition if is_loaded else None


def _fused_body(forward: Any) -> Any:
    definition = _definition_of(forward)
    if definition is None:
        return forward
    body = definition.body
    count = len(body)
    for position in reversed(range(count - 2)):
        if statement := _fused(body[position : position + 3]):
            body[position : position + 3] = [statement]
    if len(body) == count:
        return forward
    # The copy shares the globals of the model's module, so the helper is a default argument.
    definition.args.kwonlyargs.append(ast.copy_location(ast.arg(_HELPER), definition))
    definition.args.kw_defaults.append(None)
    code = _compiled(definition, forward)
    copy = copy_of(forward, code, None)
    copy.__kwdefaults__ = {**(forward.__kwdefaults__ or {}), _HELPER: _add_and_norm}
    return copy


def with_fused_residuals(forward: Any) -> Any:
    """`forward` with each such step fused, if it has any."""
    return with_body_changed(forward, _fused_body)
