"""The C++ being written, and Triton's tensors as it sees them."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from .ir import Type
from .scalars import BYTES, c_type

_ALIGNMENT = 64


@dataclass(frozen=True, eq=False)
class Node:
    """One element of a tensor, as a C++ expression of other nodes."""

    element: str
    template: str
    operands: tuple["Node", ...] = ()
    # The name of the operation that it comes from, or a comparison's relation and signedness.
    kind: str | tuple[str, bool] = ""
    # An integer's value, or the size of what a pointer's offset counts.
    number: int | None = None


Index = tuple[Node, ...]
ZERO = Node("i64", "0", kind="arith.constant", number=0)


def parts_of(nodes: Iterable[Node], within: str | None = None) -> list[Node]:
    """`nodes`, and all that they are made of, looking into every kind of node or into one."""
    found: dict[Node, None] = {}
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = None
            pending += node.operands if within in (None, node.kind) else ()
    return list(found)


class Tensor:
    """A Triton value. One with a `name` is a C++ variable or array; any other is only a formula."""

    def __init__(self, type_: Type, at: Callable[[Index], Node], name: str | None = None) -> None:
        self.type = type_
        self.element = c_type(type_.element)
        self.at = functools.cache(at)
        self.name = name

    @classmethod
    def named(cls, type_: Type, name: str) -> "Tensor":
        shape = type_.shape
        terms = [f"{{{dim}}} * {math.prod(shape[dim + 1 :])}" for dim in range(len(shape))]
        template = f"{name}[{' + '.join(terms)}]" if shape else name
        return cls(type_, lambda index: Node(c_type(type_.element), template, index), name)

    @property
    def scalar(self) -> str:
        """The text of a value that has no shape."""
        return self.at(()).template


class Code:
    def __init__(self) -> None:
        # Every variable is declared ahead of the body, whose gotos must skip no initialisation.
        self.declarations: list[str] = []
        self.body: list[str] = []
        self.arena_bytes = 0
        # Roughly how many elements one program computes.
        self.work = 1
        self._numbers = itertools.count()

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def line(self, text: str) -> None:
        self.body.append(text)

    def define(self, element: str, text: str) -> str:
        """A constant that lasts until the enclosing brace closes."""
        name = self.fresh("t")
        self.line(f"const {element} {name} = {text};")
        return name

    @contextlib.contextmanager
    def braces(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{")
        yield
        self.line("}")

    @contextlib.contextmanager
    def loop(self, end: int | str, start: str = "0", *, independent: bool = False) -> Iterator[str]:
        """`independent` promises that no iteration reads or writes what another writes."""
        name = self.fresh("n")
        if independent:
            self.line("#pragma GCC ivdep")
        with self.braces(f"for (i64 {name} = {start}; {name} < {end}; ++{name})"):
            yield name

    def variable(self, type_: Type) -> Tensor:
        """Arrays live in the arena, never on the stack."""
        element, name = c_type(type_.element), self.fresh("v")
        if type_.shape:
            self.declarations.append(
                f"{element}* const {name} = ({element}*)(arena + {self.arena_bytes});"
            )
            self.arena_bytes += math.ceil(type_.size * BYTES[element] / _ALIGNMENT) * _ALIGNMENT
        else:
            self.declarations.append(f"{element} {name};")
        return Tensor.named(type_, name)


class Scope:
    """The nodes that have been computed within one pair of braces."""

    def __init__(self, code: Code, known: dict[Node, str]) -> None:
        self._code = code
        self.known = known

    def __call__(self, node: Node) -> str:
        if node not in self.known:
            text = node.template.format(*map(self, node.operands))
            self.known[node] = self._code.define(node.element, text) if node.operands else text
        return self.known[node]
