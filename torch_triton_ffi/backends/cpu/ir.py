"""Parses Triton's IR from MLIR's generic printed form, in which all operations have one syntax.

The classes mirror MLIR's: an operation has regions, a region has blocks, and a block has
operations.
"""

import math
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..._errors import TffValueError

_STRING = re.compile(r'"[^"]*"')
_ESCAPE = re.compile(rb"\\(\\|[0-9A-F]{2})")
_NAME = r"%[^\s,():]+"
_OPERATION = re.compile(
    rf'(?:(?P<result>{_NAME})(?::\d+)? = )?(?P<name>"\d+")\((?P<operands>[^)]*)\)'
    r"(?:\[(?P<successors>[^]]*)\])?(?: <\{(?P<attributes>.*)\}>)?(?P<rest>.*)"
)


@dataclass(frozen=True)
class Type:
    # The element type as MLIR spells it, such as "i32" or "!tt.ptr<f16>". Integers are signless.
    element: str
    shape: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Value:
    type: Type


@dataclass(eq=False)
class Block:
    label: str
    arguments: list[Value]
    operations: list["Operation"] = field(default_factory=list)


Region = list[Block]


@dataclass(eq=False)
class Operation:
    name: str
    operands: list[Value]
    results: list[Value] = field(default_factory=list)
    attributes: dict[str, str] = field(default_factory=dict)
    regions: list[Region] = field(default_factory=list)
    successors: list[str] = field(default_factory=list)
    location: str = ""

    def integers(self, attribute: str) -> list[int]:
        """The items of an attribute such as `array<i32: 1, 0>` or `3 : i64`."""
        return [int(text) for text in re.findall(r"(?<!\w)-?\d+", self.attributes[attribute])]

    def integer(self, attribute: str) -> int:
        return self.integers(attribute)[0]

    def flag(self, attribute: str) -> bool:
        return self.attributes.get(attribute, "false") != "false"

    def blocks(self) -> list[Block]:
        return [block for region in self.regions for block in region]

    def walk(self) -> Iterator["Operation"]:
        yield self
        for block in self.blocks():
            for operation in block.operations:
                yield from operation.walk()


def _split(text: str) -> list[str]:
    """Splits `text` at the commas that are outside all brackets."""
    items, depth, start = [], 0, 0
    for mark in re.finditer(r"->|[][<>(){},]", text):
        depth += (mark[0] in "[<({") - (mark[0] in "]>)}")
        if mark[0] == "," and depth == 0:
            items.append(text[start : mark.start()].strip())
            start = mark.end()
    return [item for item in (*items, text[start:].strip()) if item]


def _type(text: str) -> Type:
    if tensor := re.fullmatch(r"tensor<((?:\d+x)*)(.*)>", text):
        return Type(tensor[2], tuple(map(int, tensor[1].split("x")[:-1])))
    return Type(text)


def _unescape(text: str) -> str:
    def byte(escape: re.Match[bytes]) -> bytes:
        return b"\\" if escape[1] == b"\\" else bytes([int(escape[1], 16)])

    return _ESCAPE.sub(byte, text.encode()).decode(errors="replace")


class Module:
    """A parsed module. `root` is its top operation, and `functions` has its functions by name."""

    def __init__(self, text: str) -> None:
        # A string literal may contain anything, so each is replaced by its index in this list
        # before the rest is parsed.
        self._strings: list[str] = []
        lines = [line.strip() for line in _STRING.sub(self._set_aside, text).splitlines()]
        self._locations = dict(line.split(" = ", 1) for line in lines if line.startswith("#loc"))
        self._lines = (line for line in lines if line and not line.startswith("#"))
        self._values: dict[str, Value] = {}
        self.root = self._operation(next(self._lines))
        self.functions = {
            function.attributes["sym_name"]: function
            for function in self.root.blocks()[0].operations
        }

    def frames(self, operation: Operation) -> list[traceback.FrameSummary]:
        """The source lines that led to `operation`, outermost first."""
        text, expanded = operation.location, 1
        while expanded:
            text, expanded = re.subn(r"#loc\d*", lambda alias: self._locations[alias[0]], text)
        places = re.findall(r'("\d+"):(\d+)', text)[::-1]
        return [traceback.FrameSummary(self._text(file), int(line), "") for file, line in places]

    def _set_aside(self, string: re.Match[str]) -> str:
        self._strings.append(_unescape(string[0][1:-1]))
        return f'"{len(self._strings) - 1}"'

    def _text(self, text: str) -> str:
        """Puts back the string literals that `_set_aside` took out of `text`."""
        return _STRING.sub(lambda number: self._strings[int(number[0][1:-1])], text)

    def _operation(self, line: str) -> Operation:
        parts = _OPERATION.fullmatch(line)
        if parts is None:
            raise TffValueError(
                f"expected an operation in generic form, but got {self._text(line)}"
            )
        pairs = (item.partition(" = ") for item in _split(parts["attributes"] or ""))
        operation = Operation(
            self._text(parts["name"]),
            [self._values[name] for name in _split(parts["operands"])],
            attributes={name: self._text(value) for name, _, value in pairs},
            successors=_split(parts["successors"] or ""),
        )
        rest = parts["rest"]
        while rest.endswith(("({", "}, {")):
            region, rest = self._region()
            operation.regions.append(region)
        signature, _, operation.location = rest.partition(" loc(")
        results = _split(signature.rpartition(" -> ")[2].removeprefix("(").removesuffix(")"))
        operation.results = [Value(_type(text)) for text in results]
        for number, value in enumerate(operation.results):
            self._values[parts["result"] + (f"#{number}" if len(results) > 1 else "")] = value
        return operation

    def _region(self) -> tuple[Region, str]:
        """Parses a region, and returns it with the line that closes it."""
        region: Region = []
        while not (line := next(self._lines)).startswith("}"):
            if label := re.match(r"\^\w+", line):
                declared = re.findall(rf"({_NAME}): (.*?) loc\(", line)
                arguments = {name: Value(_type(text)) for name, text in declared}
                self._values |= arguments
                region.append(Block(label[0], list(arguments.values())))
            else:
                region = region or [Block("^bb0", [])]
                region[-1].operations.append(self._operation(line))
        return region, line
