"""A call's key in words that mean the same in every process, as csrc/runtime/plan/pattern.cc has it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .. import _compat, _native
from ..kernel.dlpack import DTYPES, ENUMS, dtype_name
from ..user_code.reach import names_in
from .host_code import may_test_identity_of_tensors
from .inputs import Contract, Inputs, ScalarInput, SizeStandIn, TensorInput, by_name

# A plan serves either state of these modes, unless its function calls torch's getter.
GETTERS = {"grad mode": "is_grad_enabled", "inference mode": "is_inference_mode_enabled"}
_OPEN_MODES = GETTERS | {
    "requires_grad": "requires_grad",
    "float16 accumulation": "allow_fp16_accumulation",
}


@dataclass(frozen=True)
class ListOf:
    size: int


@dataclass(frozen=True)
class Token:
    """What the runtime only compares: an enum's number, or an object that a launcher gets."""

    value: Any


def current_modes() -> dict[str, str]:
    return {str(name): str(value) for name, value in _native.function("torch.modes")().items()}


def _schema_leaves(formal: Any, name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        yield name, ListOf(len(value))
        for i, item in enumerate(value):
            yield from _schema_leaves(formal, f"{name}[{i}]", item)
    elif type(value) is int and _compat.is_enum(formal):
        is_dtype = _compat.is_dtype(formal)
        yield name, _compat.dtype_numbered(value) if is_dtype else Token(value)
    else:
        is_enum = isinstance(value, torch.layout | torch.memory_format)
        yield name, Token(ENUMS.get(value, -1)) if is_enum else value


def _launcher_leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """As ArgumentReader in csrc/torch/python/launcher_entry.cc."""
    if isinstance(value, list | tuple | dict):
        yield name, Token(torch.Size if type(value) is SizeStandIn else type(value))
        yield name, ListOf(len(value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from [(f"a key of {name}", key)] * isinstance(value, dict)
            yield from _launcher_leaves(f"{name}[{key!r}]", item)
    else:
        plain = TensorInput | ScalarInput | bool | str | torch.device | None
        yield name, value if isinstance(value, plain) else Token(value)


def leaves_of(contract: Contract, args: Any, kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    """The arguments that the runtime gets, each with its name."""
    if contract.names is None:
        pairs = zip(
            contract.schema.arguments, by_name(contract.schema, args, kwargs).items(), strict=True
        )
        return [leaf for formal, named in pairs for leaf in _schema_leaves(formal, *named)]
    names = [*contract.names, *(f"args[{i}]" for i in range(len(args)))]
    named = [*zip(names, args, strict=False), *kwargs.items()]
    found: list[tuple[str, Any]] = [("the keywords", ListOf(len(kwargs)))]
    found += (("a keyword", keyword) for keyword in kwargs)
    found += (leaf for pair in named[contract.is_class :] for leaf in _launcher_leaves(*pair))
    return found + [("whether it needs a gradient", flag) for flag in args[: contract.is_class]]


def leaves_of_inputs(inputs: Inputs) -> list[tuple[str, Any]]:
    return leaves_of(inputs.contract, *inputs.described())


def spelling(value: Any, calls_device: torch.device | None = None) -> str:
    def place(device: torch.device) -> str:
        is_other = (
            calls_device
            and device.type == "cuda"
            and device.index not in (None, calls_device.index)
        )
        return "another GPU" if is_other else device.type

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


def _with_flags(modes: dict[str, str], inputs: Inputs) -> dict[str, str]:
    return modes | {"requires_grad": "".join(str(int(t.requires_grad)) for t in inputs.tensors)}


def _first_same(values: list[Any]) -> list[int]:
    firsts: dict[int, int] = {}
    return [
        firsts.setdefault(value.identity, i) if isinstance(value, TensorInput) else i
        for i, value in enumerate(values)
    ]


def pattern_of(
    inputs: Inputs,
    modes: dict[str, str],
    modes_read: Iterable[str],
    functions: list[Callable[..., Any]],
    spell: Callable[[int, Any], list[str] | None],
) -> dict[str, Any]:
    """What a Pattern reads. `functions` are all that ran, and `spell` may respell an argument."""
    leaves = leaves_of_inputs(inputs)
    names, values = [name for name, _ in leaves], [value for _, value in leaves]
    mentioned = {name for function in functions for name in names_in(function)}
    unread = {m for m, getter in _OPEN_MODES.items() if getter not in mentioned} - set(modes_read)
    return {
        "arguments": [
            {
                "name": names[i],
                "is": spell(i, values[i]) or [spelling(values[i], inputs.device)],
                "first_same": first,
            }
            for i, first in enumerate(_first_same(values))
        ],
        "compares_tensors": any(map(may_test_identity_of_tensors, functions)),
        "modes": {k: v for k, v in sorted(_with_flags(modes, inputs).items()) if k not in unread},
    }


def first_difference(
    new: Inputs, new_modes: dict[str, str], old: Inputs, old_modes: dict[str, str]
) -> tuple[int, str]:
    """How many parts of two calls' keys differ, and the first in words."""

    def parts(inputs: Inputs, modes: dict[str, str]) -> dict[str, str]:
        leaves = leaves_of_inputs(inputs)
        found = {
            f"'{name}'": str(value.value) if isinstance(value, Token) else spelling(value)
            for name, value in leaves
        }
        firsts = _first_same([value for _, value in leaves])
        repeated = [leaves[i][0] for i, first in enumerate(firsts) if first != i]
        found["the list of repeated tensors"] = str(repeated)
        found["the device"] = str(inputs.device)
        for tensor in inputs.tensors:
            found[f"{tensor.name}.requires_grad"] = str(tensor.requires_grad)
        return found | modes

    ours, theirs = parts(new, new_modes), parts(old, old_modes)
    texts = [
        f"{k} is {v}, not {theirs.get(k, 'absent')}" for k, v in ours.items() if v != theirs.get(k)
    ]
    for one, other in zip(new.tensors, old.tensors, strict=False):
        if [min(n, 2) for n in (*one.sizes, *one.strides)] != [
            min(n, 2) for n in (*other.sizes, *other.strides)
        ]:
            texts.append(
                f"'{one.name}' has shape {list(one.sizes)} and strides {list(one.strides)}, with "
                f"0 or 1 in other places than {list(other.sizes)} and {list(other.strides)}"
            )
    return len(texts), next(iter(texts), "its arguments are of a new kind")
