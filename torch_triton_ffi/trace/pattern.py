"""Describes the kind of call that a plan serves, in text that means the same in every process.

The key under which the runtime caches a plan has meaning in one process only. A precompiled plan
has a pattern instead, which spells each argument, as in "a 2-D float16 tensor on cuda". The runtime
spells a call in csrc/runtime/plan/pattern.cc and compares the two, so both files must use the same
words. Bundles store those words.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypedDict

import torch

from .. import _compat, _native
from ..kernel.dlpack import DTYPES, ENUMS, dtype_name
from ..plan.state import WeakHolder
from ..user_code.comparisons import may_test_identity_of_tensors
from ..user_code.reach import names_in
from .inputs import Contract, Inputs, RecordInput, ScalarInput, SizeStandIn, TensorInput, by_name

# A precompiled plan serves any state of these modes, unless its function reads the mode.
OptionalMode = Literal["grad mode", "inference mode", "requires_grad", "float16 accumulation"]
# The functions of torch's that read a mode.
GETTERS: dict[OptionalMode, str] = {
    "grad mode": "is_grad_enabled",
    "inference mode": "is_inference_mode_enabled",
}
_READERS: dict[OptionalMode, str] = GETTERS | {
    "requires_grad": "requires_grad",
    "float16 accumulation": "allow_fp16_accumulation",
}


@dataclass(frozen=True)
class ListOf:
    """The leaf that comes before the items of a container."""

    size: int


@dataclass(frozen=True)
class Token:
    """A value that the runtime only compares: an enum's number, or an object given a launcher."""

    value: Any


class Leaf(NamedTuple):
    """One entry of a call's flattened arguments. `name` is for messages, as in "sizes[0]"."""

    name: str
    value: Any


# "is" lists the spellings that match. "first_same" is the position of the first leaf that is the
# same tensor, or else the leaf's own position.
LeafPattern = TypedDict("LeafPattern", {"name": str, "is": list[str], "first_same": int})


class Pattern(TypedDict):
    """The record that `Pattern` in csrc/runtime/plan/pattern.cc reads."""

    arguments: list[LeafPattern]
    # Whether the function may tell one tensor that is passed twice from two tensors.
    compares_tensors: bool
    modes: dict[str, str]


class Difference(NamedTuple):
    """How two calls' keys differ. The least of several is the closest match."""

    parts: int  # The number of parts that differ.
    text: str  # The first of them, in words.


def current_modes() -> dict[str, str]:
    """The state of each of torch's global settings that is part of a call's key, by name."""
    return {str(name): str(value) for name, value in _native.torch.modes().items()}


def _schema_leaves(formal: torch.Argument, name: str, value: Any) -> Iterator[Leaf]:
    if isinstance(value, list | tuple):
        yield Leaf(name, ListOf(len(value)))
        for i, item in enumerate(value):
            yield from _schema_leaves(formal, f"{name}[{i}]", item)
    elif type(value) is int and _compat.is_enum(formal):
        is_dtype = _compat.is_dtype(formal)
        yield Leaf(name, _compat.dtype_numbered(value) if is_dtype else Token(value))
    else:
        is_enum = isinstance(value, torch.layout | torch.memory_format)
        yield Leaf(name, Token(ENUMS.get(value, -1)) if is_enum else value)


def _launcher_leaves(name: str, value: Any) -> Iterator[Leaf]:
    """Flattens an argument as `ArgumentReader` in csrc/torch/python/launcher_entry.cc does."""
    if isinstance(value, list | tuple | dict):
        yield Leaf(name, Token(torch.Size if type(value) is SizeStandIn else type(value)))
        yield Leaf(name, ListOf(len(value)))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(value, dict):
                yield Leaf(f"a key of {name}", key)
            yield from _launcher_leaves(f"{name}[{key!r}]", item)
    elif isinstance(value, RecordInput):
        yield Leaf(name, Token(value.cls))
        for key, item in value.fields.items():
            yield from _launcher_leaves(f"{name}.{key}", item)
    elif isinstance(value, WeakHolder):
        yield Leaf(name, Token(f"the object at {id(value()):#x}"))
    else:
        plain = TensorInput | ScalarInput | bool | str | torch.device | None
        yield Leaf(name, value if isinstance(value, plain) else Token(value))


def leaves_of(contract: Contract, args: Any, kwargs: dict[str, Any]) -> list[Leaf]:
    """A call's arguments, flattened in the order in which the runtime reads them."""
    if contract.names is None:
        given = by_name(contract.schema, args, kwargs)
        formals = contract.schema.arguments
        return [leaf for f in formals for leaf in _schema_leaves(f, f.name, given[f.name])]
    named = [*contract.named(args), *kwargs.items()]
    found = [Leaf("the keywords", ListOf(len(kwargs)))]
    found += (Leaf("a keyword", keyword) for keyword in kwargs)
    found += (leaf for pair in named[contract.is_class :] for leaf in _launcher_leaves(*pair))
    return found + [Leaf("whether it needs a gradient", flag) for flag in args[: contract.is_class]]


def leaves_of_inputs(inputs: Inputs) -> list[Leaf]:
    return leaves_of(inputs.contract, inputs.args, inputs.kwargs)


def spelling(value: Any, calls_device: torch.device | None = None) -> str:
    """The words for a leaf's value in a pattern. Sizes and numbers are left to a plan's guards."""

    def place(device: torch.device) -> str:
        if calls_device and device.type == "cuda":
            return "cuda" if device.index in (None, calls_device.index) else "another GPU"
        return device.type

    match value.value if isinstance(value, ScalarInput) else value:
        case TensorInput() | torch.Tensor():
            rank = len(value.sizes) if isinstance(value, TensorInput) else value.dim()
            return f"a {rank}-D {dtype_name(value.dtype)} tensor on {place(value.device)}"
        case None | bool() | torch.SymBool():
            return str(None if value is None else bool(value))
        case int() | torch.SymInt():
            return "an int"
        case float() | torch.SymFloat():
            return "a float"
        case str():
            return f"'{value}'"
        case ListOf(size):
            return f"a list of {size}"
        case torch.dtype() if value in DTYPES:
            return f"dtype {dtype_name(value)}"
        case torch.device():
            return f"device {place(value)}"
        case Token(token):
            return f"constant {token if type(token) is int else id(token)}"
    return repr(value)


def _first_same(leaves: list[Leaf]) -> list[int]:
    """For each leaf, the position of the first leaf that is the same tensor, or else its own."""
    firsts: dict[int, int] = {}
    return [
        firsts.setdefault(value.identity, i) if isinstance(value, TensorInput) else i
        for i, (_, value) in enumerate(leaves)
    ]


def pattern_of(
    inputs: Inputs,
    modes: dict[str, str],
    modes_read: Iterable[str],
    functions: list[Callable[..., Any]],
    spell: Callable[[int, Any], list[str] | None],
) -> Pattern:
    """The pattern of the calls that a plan traced from `inputs` can serve.

    `functions` are the host function and those of the ops inlined in it. `spell` gets the position
    and the value of each leaf, and may return spellings to use instead of the usual one.
    """
    leaves = leaves_of_inputs(inputs)
    mentioned = {name for function in functions for name in names_in(function)}
    unread = {mode for mode, name in _READERS.items() if name not in mentioned} - set(modes_read)
    flags = "".join(str(int(tensor.requires_grad)) for tensor in inputs.tensors)
    every_mode = sorted((modes | {"requires_grad": flags}).items())
    arguments: list[LeafPattern] = []
    for position, first in enumerate(_first_same(leaves)):
        name, value = leaves[position]
        spellings = spell(position, value) or [spelling(value, inputs.device)]
        arguments.append({"name": name, "is": spellings, "first_same": first})
    return {
        "arguments": arguments,
        "compares_tensors": any(map(may_test_identity_of_tensors, functions)),
        "modes": {mode: state for mode, state in every_mode if mode not in unread},
    }


def first_difference(
    new: Inputs, new_modes: dict[str, str], old: Inputs, old_modes: dict[str, str]
) -> Difference:
    """Compares the key of a new call with that of an earlier one."""

    def parts(inputs: Inputs, modes: dict[str, str]) -> dict[str, str]:
        leaves = leaves_of_inputs(inputs)
        found = {
            f"'{name}'": str(value.value) if isinstance(value, Token) else spelling(value)
            for name, value in leaves
        }
        repeated = [leaves[i].name for i, first in enumerate(_first_same(leaves)) if first != i]
        found["the list of repeated tensors"] = str(repeated)
        found["the device"] = str(inputs.device)
        for tensor in inputs.tensors:
            found[f"{tensor.name}.requires_grad"] = str(tensor.requires_grad)
        return found | modes

    def zeros_and_ones(tensor: TensorInput) -> list[int]:
        return [min(number, 2) for number in (*tensor.sizes, *tensor.strides)]

    ours, theirs = parts(new, new_modes), parts(old, old_modes)
    texts = [
        f"{k} is {v}, not {theirs.get(k, 'absent')}" for k, v in ours.items() if v != theirs.get(k)
    ]
    for one, other in zip(new.tensors, old.tensors, strict=False):
        if zeros_and_ones(one) != zeros_and_ones(other):
            texts.append(
                f"'{one.name}' has shape {list(one.sizes)} and strides {list(one.strides)}, with "
                f"0 or 1 in other places than {list(other.sizes)} and {list(other.strides)}"
            )
    return Difference(len(texts), next(iter(texts), "its arguments are of a new kind"))
