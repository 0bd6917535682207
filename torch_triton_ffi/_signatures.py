"""The type variables with which our decorators keep a function's signature for type checkers."""

from typing import Any

from typing_extensions import ParamSpec, TypeVar

P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any)
