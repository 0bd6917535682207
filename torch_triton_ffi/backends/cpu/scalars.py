"""Element types and constants, spelled as prelude.h defines them."""

import re
import struct

from .ir import Type

BYTES = {"i1": 1, "i8": 1, "i16": 2, "i32": 4, "i64": 8}
BYTES |= {"f16": 2, "bf16": 2, "f32": 4, "f64": 8, "ptr": 8}
HALVES = ("f16", "bf16")
FLOATS = (*HALVES, "f32", "f64")

_POINTER = re.compile(r"!tt\.ptr<(.*?)(, .*)?>")


class Unsupported(Exception):
    """The operation being translated is not supported.

    The message, if any, follows the operation's name in the user's error, as in "on f8E5M2".
    """


def c_type(element: str) -> str:
    """The C++ type for an element type of the IR."""
    if _POINTER.fullmatch(element):
        return "ptr"
    if element not in BYTES:
        raise Unsupported(f"on {element}")
    return element


def pointee(element: str) -> str:
    match = _POINTER.fullmatch(element)
    assert match is not None
    return c_type(match[1])


def unsigned_type(element: str) -> str:
    return f"u{8 * BYTES[element]}"


def as_number(element: str, text: str) -> str:
    """Converts `text` to a type that C++ can compute with. The 16-bit floats are held as bits."""
    return f"from_{element}({text})" if element in HALVES else text


def as_element(element: str, text: str) -> str:
    """Converts the number `text` to the type `element`, by rounding or truncating it."""
    if element in HALVES:
        return f"to_{element}({text})"
    return f"(({text}) & 1)" if element == "i1" else f"({element})({text})"


def float_bits(element: str, value: float) -> int:
    """The bit pattern of a value of type `element` that was parsed from its decimal form."""
    if element == "bf16":
        word = float_bits("f32", value)
        return (word + 0x7FFF + (word >> 16 & 1)) >> 16
    code = {"f16": "<e", "f32": "<f", "f64": "<d"}[element]
    return int.from_bytes(struct.pack(code, value), "little")


def _bits(element: str, text: str) -> int:
    if text in ("true", "false"):
        return text == "true"
    if element in FLOATS and not text.startswith("0x"):
        return float_bits(element, float(text))
    return int(text, 0) % (2 if element == "i1" else 1 << 8 * BYTES[element])


def constant_bits(type_: Type, attribute: str) -> list[int]:
    """The bit patterns of an `arith.constant`'s elements, or just one if they are all equal."""
    element = c_type(type_.element)
    text = attribute.partition(" : ")[0].removeprefix("dense<").removesuffix(">")
    width = BYTES[element]
    # MLIR prints a long list as a hex dump of its memory, in which bools may be packed as bits.
    if text.startswith("0x") and len(text) > 2 + 2 * width:
        data = bytes.fromhex(text[2:])
        if len(data) < type_.size:
            return [data[i // 8] >> i % 8 & 1 for i in range(type_.size)]
        return [int.from_bytes(data[i : i + width], "little") for i in range(0, len(data), width)]
    return [_bits(element, item) for item in re.findall(r"[^][, ]+", text)]


def literal(element: str, bits: int) -> str:
    return f"bits<{element}>(({unsigned_type(element)}){bits:#x}ull)"
