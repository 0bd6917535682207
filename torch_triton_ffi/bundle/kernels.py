"""Chooses and compiles the variants of each kernel that go into a bundle.

Triton specialises a kernel on its arguments, for example on a size that is a multiple of 16. A
process that loads a bundle may be unable to compile. So besides the variants that the examples
used, a bundle gets variants that assume nothing of sizes and addresses.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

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


class Assumption(NamedTuple):
    """Something that a variant assumes of the kernel's argument at a position."""

    argument: int
    # One of the tests in csrc/runtime/bundle/bundled_kernel.cc, such as "multiple of 16".
    test: str
    # What "equals" and "equals float" compare with.
    value: int = 0

    def stored(self) -> Record:
        record = {"argument": self.argument, "test": self.test}
        return record | {"value": self.value} if self.test.startswith("equals") else record


Assumptions = tuple[Assumption, ...]


def _is_wide(number: int) -> bool:
    return not -(2**31) <= number < 2**31


def _assumptions(kernel: NativeKernel, arguments: Arguments) -> Assumptions:
    """Returns what the variant for `arguments` assumes.

    This mirrors ParameterRule in csrc/include/tff/detail/variant_cache.h.
    """
    found = []
    for i, (rule, (kind, _, bits)) in enumerate(zip(kernel.rules, arguments, strict=True)):
        if rule["is_constexpr"] and kind != ArgumentKind.CONSTANT:
            test = "equals float" if kind == ArgumentKind.FLOAT else "equals"
            found.append(Assumption(i, test, bits))
        elif kind in (ArgumentKind.INT, ArgumentKind.POINTER):
            if kind == ArgumentKind.INT:
                found.append(Assumption(i, "64 bits" if _is_wide(bits) else "32 bits"))
            if kind == ArgumentKind.INT and rule["on_value"] and bits == 1:
                found.append(Assumption(i, "one"))
            if rule["on_value"] and rule["on_alignment"] and bits % 16 == 0:
                found.append(Assumption(i, "multiple of 16"))
    return tuple(found)


def _types_of(step: Launch) -> Arguments:
    """Returns the step's argument types and constants.

    They are the same in every call of the step, so the runtime does not compare them.
    """
    types = []
    for value in step.arguments.values():
        number = constant_number(value.value) if isinstance(value, Constant) else 0
        types.append((*map(int, kind_of(value)), number))
    return tuple(types)


def _types_in(arguments: Arguments) -> Arguments:
    """Reduces a launch's arguments to the form that `_types_of` gives."""
    return tuple((k, t, bits if k == ArgumentKind.CONSTANT else 0) for k, t, bits in arguments)


def _examples(kernel: NativeKernel, target: str) -> Iterator[Arguments]:
    """Yields the arguments of each real or dry launch that was compiled for `target`."""
    for place, examples in list(kernel.examples.items()):
        if target == (place if isinstance(place, str) else targets.target_of(place)):
            yield from examples


def _unaligned(arguments: Arguments) -> Arguments:
    return tuple(
        (k, t, _ANY_ADDRESS if k == ArgumentKind.POINTER else bits) for k, t, bits in arguments
    )


def _is_computed_int(value: object) -> bool:
    return isinstance(value, Expr) and value.type is int and value.op != "const"


def _unspecialised(kernel: NativeKernel, step: Launch, example: Arguments) -> Iterator[Arguments]:
    """Yields arguments that have the example's constexprs, and on which Triton assumes nothing.

    An integer's width is part of its type. The first result keeps the example's widths, the second
    has only 32-bit integers, and an elementwise kernel gets a third with 64-bit ones.
    """
    varying = {
        i: value
        for i, (value, rule) in enumerate(zip(step.arguments.values(), kernel.rules, strict=True))
        if _is_computed_int(value) and not rule["is_constexpr"]
    }
    # A kernel that takes a single size is elementwise, and may well get 2^31 elements or more.
    is_elementwise = len(set(varying.values())) == 1
    wide_in_example = {i for i in varying if _is_wide(example[i][2])}
    for wide in (wide_in_example, set(), *[set(varying)] * is_elementwise):
        arguments = list(example)
        for i in varying:
            arguments[i] = encode(_ANY_INT64 if i in wide else _ANY_INT32)
        yield _unaligned(tuple(arguments))


@dataclass
class _Kernel:
    """A kernel with fixed argument types, for one target. Its fields go into the manifest."""

    name: str
    target: str
    arguments: list[str]
    variants: dict[Assumptions, Portable] = field(default_factory=dict)


class Kernels:
    """Collects the kernels that a bundle's plans launch, and their compiled variants."""

    def __init__(self) -> None:
        self._kernels: dict[tuple[NativeKernel, str, Arguments], _Kernel] = {}

    def add(self, step: Launch, target: str) -> int:
        """Compiles the variants that the step needs, and returns its kernel's index in the list."""
        native, types = native_kernel(step.kernel, step.form, step.device), _types_of(step)
        key = native, target, types
        new = _Kernel(step.kernel.__name__, target, list(step.arguments))
        kernel = self._kernels.setdefault(key, new)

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
            # A launch that disagrees with this step's constant arguments came from another step.
            # Only its constexprs are of use.
            is_this_step = _assumptions(native, example) == _assumptions(native, seen)
            if is_this_step:
                include(seen)
            for arguments in _unspecialised(native, step, example):
                try:
                    include(arguments)
                except FrozenError:
                    raise
                except Exception:
                    # Some kernels compile only if an integer is 1, or has 32 bits.
                    if is_this_step:
                        include(_unaligned(seen))
        return list(self._kernels).index(key)

    def stored(self) -> tuple[list[Record], bytes]:
        """Returns the manifest's `kernels`, and the code that follows the manifest in the file."""
        code, places = bytearray(), dict[bytes, list[int]]()

        def store(assumptions: Assumptions, variant: Portable) -> Record:
            if variant.code not in places:
                places[variant.code] = [len(code), len(variant.code)]
                code.extend(variant.code)
            assumes = [assumption.stored() for assumption in assumptions]
            return variant.record | {"code": places[variant.code], "assumes": assumes}

        records = [
            vars(kernel) | {"variants": [store(*pair) for pair in _best_first(kernel.variants)]}
            for kernel in self._kernels.values()
        ]
        return records, bytes(code)


def _best_first(variants: dict[Assumptions, Portable]) -> list[tuple[Assumptions, Portable]]:
    """Sorts the variants from the most specialised to the least, and drops needless ones.

    A variant is needless if another has the same code and assumes less. On the CPU most are.
    """

    def is_needless(assumed: Assumptions, variant: Portable) -> bool:
        return any(set(fewer) < set(assumed) for fewer in variants if variants[fewer] == variant)

    needed = [pair for pair in variants.items() if not is_needless(*pair)]
    return sorted(needed, key=lambda pair: (-len(pair[0]), pair[0]))
