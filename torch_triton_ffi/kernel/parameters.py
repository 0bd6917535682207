"""Maps a launch's arguments to the parameters that the compiled kernel takes.

The runtime sees a flat list of arguments. A tuple contributes its items, unless it is a constexpr,
and a tensor descriptor contributes its base, its sizes and its strides. Each flat argument has a
name such as "pair[0]" or "desc.shape[1]".
"""

import copy
import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypedDict

from .. import _compat
from .arguments import BoundLaunch, CallForm, constant_number, constant_of, leaves, sequence_of
from .dlpack import TRITON_FLOATS
from .intercept import LaunchRequest

# A dict that is passed to C++ or stored in a bundle. See csrc/runtime/record.h.
Record = dict[str, Any]

_INTEGER_TYPE = re.compile(r"([iu])(\d+)")
_LARGEST_HALF = 65504.0
_VARYING_FIELDS = ("base", "shape", "strides")
# The element types that Triton's metadata, which follows the GPU, numbers differently from the
# driver.
_DRIVER_TYPES = {8: 10, 9: 8, 10: 9}
_TF32 = 11


@dataclasses.dataclass(frozen=True)
class _Tuple:
    cls: type
    items: "tuple[Structure, ...]"


@dataclasses.dataclass(frozen=True)
class _Descriptor:
    cls: type
    rank: int
    fields: int  # the `constant_number` of a dict of the fields that are compiled in


# How one argument was flattened. None stands for an argument that is already flat.
Structure = _Tuple | _Descriptor | None


def _flatten(name: str, value: Any, flat: dict[str, Any], fix: Callable[[Any], Any]) -> Structure:
    if isinstance(value, tuple):
        items = (_flatten(f"{name}[{i}]", item, flat, fix) for i, item in enumerate(value))
        return _Tuple(type(value), tuple(items))
    if not isinstance(value, _compat.descriptor_classes()):
        flat[name] = value
        return None
    flat[f"{name}.base"] = value.base
    for field in _VARYING_FIELDS[1:]:
        flat |= {f"{name}.{field}[{i}]": n for i, n in enumerate(getattr(value, field))}
    # A config's pre_hook may change the block's shape in place later.
    fields = {k: copy.copy(fix(v)) for k, v in vars(value).items() if k not in _VARYING_FIELDS}
    return _Descriptor(type(value), len(value.shape), constant_number(fields))


class FlatLaunch(NamedTuple):
    """A launch's arguments as the runtime sees them, without its options."""

    form: CallForm
    # The flat arguments by name, in order.
    arguments: dict[str, Any]
    # For each of the kernel's parameters, the flat arguments that it was given.
    groups: dict[str, dict[str, Any]]


def flatten(bound: BoundLaunch, fix: Callable[[Any], Any] = lambda value: value) -> FlatLaunch:
    """Flattens the tuples and tensor descriptors among a launch's arguments.

    `fix` is applied to the fields of a descriptor that are compiled in, such as its block shape. A
    trace uses it to turn symbolic values into constants.
    """
    structure, groups = [], {}
    for parameter in bound.kernel.params:
        name, value = parameter.name, bound.parameters[parameter.name]
        groups[name] = group = {name: value} if parameter.is_constexpr else {}
        structure.append(None if group else _flatten(name, value, group, fix))
    form = dataclasses.replace(bound.form, structure=tuple(structure) if any(structure) else ())
    arguments = {name: value for group in groups.values() for name, value in group.items()}
    return FlatLaunch(form, arguments, groups)


def is_descriptor_size(flat_name: str) -> bool:
    """Whether a flat argument is a tensor descriptor's size, which a kernel takes as an int32."""
    return ".shape[" in flat_name


def rebuild(structure: Structure, values: Iterator[Any]) -> Any:
    """The inverse of flattening: builds one argument from the next of the flat `values`."""
    if isinstance(structure, _Tuple):
        items = [rebuild(item, values) for item in structure.items]
        return sequence_of(structure.cls, items)
    if structure is None:
        return next(values)
    descriptor: Any = object.__new__(structure.cls)
    vars(descriptor).update(constant_of(structure.fields), base=next(values))
    for field in _VARYING_FIELDS[1:]:
        setattr(descriptor, field, [next(values) for _ in range(structure.rank)])
    return descriptor


class ParameterRule(TypedDict):
    """How Triton specialises on one argument. See csrc/include/tff/detail/variant_cache.h."""

    is_constexpr: bool
    on_value: bool
    on_alignment: bool
    lowest: float
    highest: float


_PLAIN_RULE = ParameterRule(
    is_constexpr=False, on_value=False, on_alignment=False, lowest=-math.inf, highest=math.inf
)
OPTION_RULE: ParameterRule = _PLAIN_RULE | {"is_constexpr": True}
# Triton ignores `do_not_specialize` for a tuple's items.
_TUPLE_ITEM_RULE: ParameterRule = _PLAIN_RULE | {"on_value": True, "on_alignment": True}


def rule_of(parameter: Any, is_tuning_key: bool = False) -> ParameterRule:
    """The rule for a parameter. A tuning key's whole value matters, as a constexpr's does."""
    lowest, highest = range_of(parameter.annotation_type)
    return ParameterRule(
        is_constexpr=parameter.is_constexpr or is_tuning_key,
        on_value=not parameter.do_not_specialize,
        on_alignment=not parameter.do_not_specialize_on_alignment,
        lowest=float(lowest),
        highest=float(highest),
    )


def rules_of(parameter: Any, structure: Structure) -> list[ParameterRule]:
    """One rule for each of the flat arguments that `parameter` was given."""
    if structure is None:
        return [rule_of(parameter)]
    if isinstance(structure, _Descriptor):
        return [_PLAIN_RULE] * (1 + 2 * structure.rank)
    nested = (rules_of(parameter, item) if item else [_TUPLE_ITEM_RULE] for item in structure.items)
    return [rule for rules in nested for rule in rules]


def range_of(annotation: str) -> tuple[float, float]:
    """The lowest and highest number that a type such as "i8" or "fp16" can hold.

    Beyond that range Triton raises or wraps around, depending on its version, so such a launch is
    left to Triton.
    """
    if integer := _INTEGER_TYPE.fullmatch(annotation):
        signed, bits = integer[1] == "i", int(integer[2])
        span = 2 ** (bits - signed)
        return -span if signed else 0, min(span, 2**63) - 1
    return (-_LARGEST_HALF, _LARGEST_HALF) if annotation == "fp16" else (-math.inf, math.inf)


def descriptors_of(request: LaunchRequest | None) -> list[Any]:
    values = leaves(request.bind().parameters) if request else ()
    return [value for value in values if isinstance(value, _compat.descriptor_classes())]


def _record(type_name: str, argument: int, conversion: str = "") -> Record:
    conversion = type_name if type_name in TRITON_FLOATS else conversion
    return {"type": type_name, "argument": argument, "conversion": conversion}


def parameter_records(
    signature: dict[str, Any], descriptors: Iterable[Any] = (), maps: Sequence[Record] | None = None
) -> list[Record]:
    """Describes each parameter of a compiled kernel, for csrc/runtime/kernel/parameters.h.

    A record says which flat argument or constant the parameter takes, and how to convert it.
    `descriptors` are the launch's tensor descriptors, and `maps` the compiler's metadata for them.
    """
    records: list[Record] = []
    position, descriptors, formats = 0, iter(descriptors), iter(maps or ())
    for type_name in leaves(signature):
        if type_name.startswith("tensordesc"):
            descriptor = next(descriptors)
            records += _descriptor_records(descriptor, position, next(formats, None))
            position += 2 * len(descriptor.shape)
        elif type_name != "constexpr":
            records.append(_record(type_name, position))
        position += 1
    return records


def _descriptor_records(descriptor: Any, base: int, map_: Record | None) -> list[Record]:
    rank = len(descriptor.shape)
    sizes = [_record("i32", base + 1 + i) for i in range(rank)]
    strides = [_record("i64", base + 1 + rank + i) for i in range(rank)]
    rounds_to_tf32 = getattr(descriptor, "round_f32_to_tf32", None)
    if map_ is None:  # without TMA, Triton has rewritten the kernel to use pointers
        flags = [descriptor.padding == "nan", *([] if rounds_to_tf32 is None else [rounds_to_tf32])]
        return [
            _record("*", base),
            *(size | {"type": "i64"} for size in sizes),
            *strides,
            *({"type": "u1", "constant": [1, 0, int(flag)], "conversion": ""} for flag in flags),
            *sizes,
            *strides,
        ]
    if map_.get("is_im2col"):
        return [_record("*", base) | {"is_im2col": True}, *sizes, *strides]
    # Triton 3.7 added `round_f32_to_tf32`. It also began to patch small tensor maps, and to pass
    # the size of padded fp4 data without doubling it.
    is_recent = rounds_to_tf32 is not None
    scale = 2 if map_["fp4_padded"] else 1
    if scale == 2 and not is_recent:
        sizes[-1]["conversion"], scale = "twice", 1
    element_type = _TF32 if rounds_to_tf32 else map_["elem_type"]
    tensor_map = {
        "box": list(reversed(map_["block_size"])),
        "element_type": _DRIVER_TYPES.get(element_type, element_type),
        "element_bytes": map_["elem_size"],
        "swizzle": map_["swizzle"],
        "fills_with_nan": descriptor.padding == "nan",
        "innermost_scale": scale,
        "patches_small_maps": is_recent,
    }
    return [_record("*", base) | {"tensor_map": tensor_map}, *sizes, *strides]
