"""The C++ function being written (`Code`), and Triton's values within it (`Tensor` and `Node`)."""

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
    """One element of a tensor, as a C++ expression over other nodes.

    `element` is its C++ type. `template` is its text, with `{0}`, `{1}`... for the operands.
    """

    element: str
    template: str
    operands: tuple["Node", ...] = ()
    # The name of the IR operation. An integer comparison has (relation, is_signed) instead.
    kind: str | tuple[str, bool] = ""
    # The value of an integer constant, or the pointee's size in bytes for `tt.addptr`.
    number: int | None = None
    # The variable or array that this node reads. An array's index is the node's operands.
    variable: "Tensor | None" = None


Index = tuple[Node, ...]
ZERO = Node("i64", "0", kind="arith.constant", number=0)


def subexpressions(nodes: Iterable[Node], within: str | None = None) -> list[Node]:
    """`nodes` and their operands, recursively. With `within`, only that kind of node is entered."""
    found: dict[Node, None] = {}
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = None
            pending += node.operands if within in (None, node.kind) else ()
    return list(found)


class Tensor:
    """A Triton value, as a function `at` from an index to the `Node` of that element.

    A tensor with a `name` is materialized in a C++ variable or array. Any other tensor is a
    formula, and is computed wherever its elements are used.
    """

    def __init__(self, type_: Type, at: Callable[[Index], Node], name: str | None = None) -> None:
        self.type = type_
        self.element = c_type(type_.element)
        self.at = functools.cache(at)
        self.name = name
        # For an array that never changes, a C++ variable that holds a lane from which each row only
        # repeats one value. `materialize` in loops.py sets it.
        self.repeats_from: str | None = None

    @classmethod
    def named(cls, type_: Type, name: str) -> "Tensor":
        """The tensor that is held in the C++ variable or row-major array `name`."""
        shape = type_.shape
        terms = [f"{{{dim}}} * {math.prod(shape[dim + 1 :])}" for dim in range(len(shape))]
        template = f"{name}[{' + '.join(terms)}]" if shape else name

        def at(index: Index) -> Node:
            return Node(tensor.element, template, index, variable=tensor)

        tensor = cls(type_, at, name)
        return tensor

    def flat(self, position: str) -> str:
        """The C++ text of a materialized tensor's element at a row-major position."""
        return f"{self.name}[{position}]" if self.type.shape else str(self.name)

    @property
    def scalar(self) -> str:
        """The C++ text of a value that has no dimensions."""
        return self.at(()).template


class Code:
    """The declarations and statements of the C++ function being written.

    Arrays are carved from the arena, a buffer that the runtime passes to the function, because
    large blocks would overflow a thread's stack.
    """

    def __init__(self) -> None:
        # Variables are declared ahead of the body, because a `goto` may not skip an initialisation.
        self.declarations: list[str] = []
        self.body: list[str] = []
        # The small functions that come before this one, by their element type and template.
        self._functions: dict[tuple[str, str], str] = {}
        self.arena_bytes = 0
        # Roughly how many elements one program computes. It decides how many threads a launch uses.
        self.work = 1
        self._numbers = itertools.count()

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def binary_function(self, element: str, template: str) -> str:
        """The name of a function of two elements, which computes `template`."""
        return self._functions.setdefault((element, template), self.fresh("function"))

    def function_definitions(self) -> list[str]:
        return [
            f"INLINE {type_} {name}({type_} a, {type_} b) {{ return {template.format('a', 'b')}; }}"
            for (type_, template), name in self._functions.items()
        ]

    def line(self, text: str) -> None:
        self.body.append(text)

    def define(self, element: str, text: str) -> str:
        """Emits a constant, which is in scope until the enclosing brace, and returns its name."""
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
        """Emits a `for` loop, and yields the name of its counter.

        `independent` promises the compiler that no iteration reads or writes what another writes.
        """
        name = self.fresh("n")
        if independent:
            self.line("#pragma GCC ivdep")
        with self.braces(f"for (i64 {name} = {start}; {name} < {end}; ++{name})"):
            yield name

    def variable(self, type_: Type) -> Tensor:
        """Declares an uninitialised scalar variable, or an array in the arena."""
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
    """Emits nodes within one pair of braces, each at most once.

    Calling a scope with a node returns the node's C++ text. `known` holds the texts so far.
    """

    def __init__(self, code: Code, known: dict[Node, str]) -> None:
        self._code = code
        self.known = known

    def __call__(self, node: Node) -> str:
        if node not in self.known:
            text = node.template.format(*map(self, node.operands))
            self.known[node] = self._code.define(node.element, text) if node.operands else text
        return self.known[node]
