"""Chooses and compiles the variants that a bundle holds of each kernel."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from .._frozen import FrozenError
from ..backends.base import Portable
from ..backends.variants import Arguments, NativeKernel, native_kernel
from ..kernel.arguments import ArgumentKind, constant_number, encode
from ..kernel.parameters import Record
from ..plan.assemble import kind_of
from ..plan.expr import Expr
from ..plan.steps import Constant, Launch
from . import targets

# Values on which Triton does not specialise.
_ANY_INT32, _ANY_INT64, _ANY_ADDRESS = 3, 2**32 + 3, 1
# The position of an argument, a test of csrc/runtime/bundle/bundled_kernel.cc, and its value.
Assumptions = tuple[tuple[int, str, int], ...]


def _is_wide(number: int) -> bool:
    return not -(2**31) <= number < 2**31


def _assumptions(kernel: NativeKernel, arguments: Arguments) -> Assumptions:
    """As ParameterRule in csrc/include/tff/detail/variant_cache.h."""
    found = []
    for i, (rule, (kind, _, bits)) in enumerate(zip(kernel.rules, arguments, strict=True)):
        if rule["is_constexpr"] and kind != ArgumentKind.CONSTANT:
            found.append((i, "equals float" if kind == ArgumentKind.FLOAT else "equals", bits))
        elif kind in (ArgumentKind.INT, ArgumentKind.POINTER):
            if kind == ArgumentKind.INT:
                found.append((i, "64 bits" if _is_wide(bits) else "32 bits", 0))
            if kind == ArgumentKind.INT and rule["on_value"] and bits == 1:
                found.append((i, "one", 0))
            if rule["on_value"] and rule["on_alignment"] and bits % 16 == 0:
                found.append((i, "multiple of 16", 0))
    return tuple(found)


def _types_of(step: Launch) -> Arguments:
    """What no call of the step changes, and the runtime therefore does not compare."""
    return tuple(
        (
            *map(int, kind_of(value)),
            constant_number(value.value) if isinstance(value, Constant) else 0,
        )
        for value in step.arguments.values()
    )


def _types_in(arguments: Arguments) -> Arguments:
    return tuple((k, t, bits if k == ArgumentKind.CONSTANT else 0) for k, t, bits in arguments)


def _examples(kernel: NativeKernel, target: str) -> Iterator[Arguments]:
    for place, examples in list(kernel.examples.items()):
        if target == (place if isinstance(place, str) else targets.target_of(place)):
            yield from examples


def _unaligned(arguments: Arguments) -> Arguments:
    return tuple(
        (k, t, _ANY_ADDRESS if k == ArgumentKind.POINTER else bits) for k, t, bits in arguments
    )


def _unspecialised(kernel: NativeKernel, step: Launch, example: Arguments) -> Iterator[Arguments]:
    """With the example's constexprs: at its integers' widths, and then at the other usual ones."""
    values = list(step.arguments.values())
    varying = [
        i
        for i, (value, rule) in enumerate(zip(values, kernel.rules, strict=True))
        if isinstance(value, Expr)
        and value.type is int
        and value.op != "const"
        and not rule["is_constexpr"]
    ]
    # A kernel that takes one size is elementwise, and the kind to be given 2^31 or more.
    is_flat = len({values[i] for i in varying}) == 1
    own = {i for i in varying if _is_wide(example[i][2])}
    for wide in (own, set(), *[set(varying)] * is_flat):
        arguments = list(example)
        for i in varying:
            arguments[i] = encode(_ANY_INT64 if i in wide else _ANY_INT32)
        yield _unaligned(tuple(arguments))


@dataclass
class _Kernel:
    name: str
    target: str
    arguments: list[str]
    variants: dict[Assumptions, Portable] = field(default_factory=dict)


class Kernels:
    """The manifest's list of kernels, and the code that follows it."""

    def __init__(self) -> None:
        self._kernels: dict[tuple[NativeKernel, str, Arguments], _Kernel] = {}

    def add(self, step: Launch, target: str) -> int:
        """Compiles what the step needs, and gives its kernel's position."""
        native, types = native_kernel(step.kernel, step.form, step.device), _types_of(step)
        key = native, target, types
        kernel = self._kernels.setdefault(
            key, _Kernel(step.kernel.__name__, target, list(step.arguments))
        )

        def include(arguments: Arguments) -> None:
            if (assumed := _assumptions(native, arguments)) not in kernel.variants:
                with targets.answering_for(target):
                    kernel.variants[assumed] = native.export(target, arguments, lambda: None)

        for seen in _examples(native, target):
            if _types_in(seen) != types:
                continue
            example = tuple(
                encode(value.value) if isinstance(value, Expr) and value.op == "const" else argument
                for value, argument in zip(step.arguments.values(), seen, strict=True)
            )
            pairs = zip(native.rules, example, seen, strict=True)
            if any(rule["is_constexpr"] and ours != theirs for rule, ours, theirs in pairs):
                continue
            # Otherwise it is another step's, and lends only its constexprs.
            is_own = _assumptions(native, example) == _assumptions(native, seen)
            if is_own:
                include(seen)
            for arguments in _unspecialised(native, step, example):
                try:
                    include(arguments)
                except FrozenError:
                    raise
                except Exception:
                    # A kernel may need an integer to be 1, or to have 32 bits.
                    if is_own:
                        include(_unaligned(seen))
        return list(self._kernels).index(key)

    def stored(self) -> tuple[list[Record], bytes]:
        code, places = bytearray(), dict[bytes, list[int]]()

        def store(assumptions: Assumptions, variant: Portable) -> Record:
            if variant.code not in places:
                places[variant.code] = [len(code), len(variant.code)]
                code.extend(variant.code)
            assumes = [
                {"argument": i, "test": test}
                | ({"value": value} if test.startswith("equals") else {})
                for i, test, value in assumptions
            ]
            return variant.record | {"code": places[variant.code], "assumes": assumes}

        records = [
            vars(kernel) | {"variants": [store(*pair) for pair in _best_first(kernel.variants)]}
            for kernel in self._kernels.values()
        ]
        return records, bytes(code)


def _best_first(variants: dict[Assumptions, Portable]) -> list[tuple[Assumptions, Portable]]:
    """Less those that assume more than another with the same code, as on the CPU most do."""
    needed = [
        (assumed, variant)
        for assumed, variant in variants.items()
        if not any(
            set(fewer) < set(assumed) and same == variant for fewer, same in variants.items()
        )
    ]
    return sorted(needed, key=lambda pair: (-len(pair[0]), pair[0]))
