"""Reduces a module's method to the expression that it computes, so that code can be recognized.

The method runs on torch.fx proxies. The result is one expression, which does not depend on the
names of its variables, the order of its statements or how it is divided into methods. For Llama's
MLP it is `self.down_proj(mul(self.act_fn(self.gate_proj(x)), self.up_proj(x)))`.
"""

import inspect
import types
from typing import Any

from torch import fx
from torch.fx.proxy import GraphAppendingTracer

from .functions import count_branches, is_from
from .recipe import METHOD_PACKAGES


class _UnknownCode(Exception):
    """The method calls code whose effect an expression might not show."""


class _Run:
    """One run of a class's method on proxies."""

    def __init__(self, cls: type, flags: dict[str, bool]) -> None:
        self.cls, self.flags = cls, flags
        self.graph = fx.Graph()
        self.unexplained_branches = 0

    def proxy(self, name: str) -> fx.Proxy:
        return fx.Proxy(self.graph.create_node("get_attr", name), GraphAppendingTracer(self.graph))

    def attribute(self, module: object, name: str) -> Any:
        if name in self.flags:
            self.unexplained_branches -= 1
            return self.flags[name]
        member = inspect.getattr_static(self.cls, name, None)
        if not isinstance(member, types.FunctionType):
            return self.proxy(f"self.{name}")
        # A run sees one side of each branch, so only a flag may decide one.
        self.unexplained_branches += count_branches(member)
        if self.unexplained_branches > len(self.flags) or not is_from(member, *METHOD_PACKAGES):
            raise _UnknownCode
        return types.MethodType(inspect.unwrap(member), module)


def _stand_in_for_module(run: _Run) -> Any:
    """An object with the class's methods, and proxies for other attributes. It is read-only."""

    def attribute(self: object, name: str) -> Any:
        return run.attribute(self, name)

    return type("Module", (), {"__slots__": (), "__getattr__": attribute})()


def _text(value: Any, reached: set[fx.Node]) -> str:
    if isinstance(value, tuple | list):
        return f"[{', '.join(_text(item, reached) for item in value)}]"
    if not isinstance(value, fx.Node):
        return repr(value)
    reached.add(value)
    if value.op == "get_attr":
        return str(value.target)
    arguments = [_text(argument, reached) for argument in value.args]
    arguments += (f"{name}={_text(item, reached)}" for name, item in value.kwargs.items())
    if value.target is getattr:
        return f"{arguments[0]}.{value.args[1]}"
    if value.target == "__call__":
        return f"{arguments[0]}({', '.join(arguments[1:])})"
    # `x.pow(2)`, `torch.pow(x, 2)` and `x ** 2` all give `pow(x, 2)`.
    return f"{getattr(value.target, '__name__', value.target)}({', '.join(arguments)})"


def expression_of(cls: type, method: str, **flags: bool) -> str:
    """What a method of `cls` returns for its one argument `x`, if the module has these `flags`.

    The text is empty if the method does something that an expression cannot show, such as
    branching, assigning an attribute, or making a call that its result does not depend on.
    """
    run, reached = _Run(cls, flags), set[fx.Node]()
    try:
        result = getattr(_stand_in_for_module(run), method)(run.proxy("x"))
        text = _text(result.node, reached)
    except Exception:  # Code that was not written for proxies may raise anything.
        return ""
    return text if reached == set(run.graph.nodes) and run.unexplained_branches == 0 else ""
