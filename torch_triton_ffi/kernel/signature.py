"""Parses the signature given to `tff.build_kernel`, and checks each launch against it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .._errors import TffTypeError, TffValueError
from . import dlpack
from .arguments import without_constexpr
from .parameters import range_of

_INTEGERS = re.compile(r"[iu](1|8|16|32|64)")


@dataclass(frozen=True)
class Signature:
    """Everything that a user has stated about one compilation of a kernel."""

    kernel: Any
    # The type of every parameter, such as "*fp32". A constant's type is "constexpr".
    types: dict[str, str]
    constants: dict[str, Any]
    # The parameters that were promised, with ":16", to be multiples of 16.
    aligned: frozenset[str]
    options: dict[str, Any]

    @classmethod
    def parse(
        cls, kernel: Any, text: str, given: Mapping[str, Any], options: dict[str, Any]
    ) -> "Signature":
        where = f"tff.build_kernel, kernel {kernel.__name__}"
        defaults = {p.name: p.default for p in kernel.params if p.is_constexpr and p.has_default}
        constants = {name: without_constexpr(v) for name, v in (defaults | dict(given)).items()}
        if unknown := [name for name in constants if name not in kernel.arg_names]:
            raise TffValueError(
                f"{where}: expected 'constants' to name its parameters, but got {unknown[0]!r}. "
                f"Choose from {kernel.arg_names}."
            )
        if unset := [p.name for p in kernel.params if p.is_constexpr and p.name not in constants]:
            raise TffValueError(
                f"{where}: expected a value for the constexpr '{unset[0]}'. Add it to 'constants'."
            )
        names = [name for name in kernel.arg_names if name not in constants]
        words = [word.strip() for word in str(text).split(",")] if text else []
        if not isinstance(text, str) or len(words) != len(names):
            raise TffValueError(
                f"{where}: expected 'signature' to be {len(names)} types, for {names}, but got "
                f"{text!r}. Write them as in '*fp32,i32'."
            )
        types = dict.fromkeys(kernel.arg_names, "constexpr")
        stated = dict(zip(names, words, strict=True))
        for name, word in stated.items():
            types[name] = _checked_type(f"{where}, parameter '{name}'", word)
        aligned = frozenset(name for name, word in stated.items() if word.endswith(":16"))
        return cls(kernel, types, constants, aligned, options)

    @property
    def passed(self) -> list[str]:
        """The parameters that are passed at launch, and not compiled in."""
        return [name for name in self.types if name not in self.constants]

    def bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Checks a launch's arguments, and returns every parameter's value. C++ checks ":16"."""
        fixed = self.options | self.constants
        for name, value in arguments.items():
            if name not in self.types and name not in fixed:
                raise TffTypeError(
                    f"kernel {self.kernel.__name__}: expected arguments among {list(self.types)}, "
                    f"but got '{name}'. Remove it."
                )
            if name not in self.passed and not _is_same(without_constexpr(value), fixed[name]):
                raise self._misfit(ValueError, name, f"{fixed[name]!r}, as it was built", value)
        values = dict(self.constants)
        for parameter in (p for p in self.kernel.params if p.name not in self.constants):
            name = parameter.name
            if name not in arguments and not parameter.has_default:
                raise TffTypeError(
                    f"kernel {self.kernel.__name__}: expected the argument '{name}', of type "
                    f"{self.types[name]}. Pass it by name."
                )
            value = without_constexpr(arguments.get(name, parameter.default))
            values[name] = self._fitted(name, value)
        return values

    def _misfit(self, kind: type[Exception], name: str, expected: str, value: Any) -> Exception:
        got = f"a {value.dtype} tensor" if isinstance(value, torch.Tensor) else repr(value)
        return kind(
            f"kernel {self.kernel.__name__}: expected '{name}' to be {expected}, but got {got}. "
            "Convert it, or build the kernel for it."
        )

    def _fitted(self, name: str, value: Any) -> Any:
        type_ = self.types[name]
        if type_.startswith("*"):
            dtype = dlpack.dtype_named(type_[1:])
            if not isinstance(value, torch.Tensor) or value.dtype != dtype:
                raise self._misfit(TypeError, name, f"a {dtype} tensor, for {type_}", value)
            return value
        is_float = type_ in dlpack.TRITON_FLOATS
        classes: Any = int | torch.SymInt
        if not isinstance(value, classes | float | torch.SymFloat if is_float else classes):
            raise self._misfit(TypeError, name, f"a number of type {type_}", value)
        lowest, highest = range_of("u1" if type_ == "i1" else type_)
        is_bounded = not is_float or (type_ == "fp16" and abs(value) != float("inf"))
        if is_bounded and (value < lowest or value > highest):
            raise self._misfit(OverflowError, name, f"within the range of {type_}", value)
        return value * 1.0 if is_float else value


def _is_same(value: Any, built: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return False
    return bool(value == built) and isinstance(value, float) == isinstance(built, float)


def _checked_type(where: str, word: str) -> str:
    type_ = word.removesuffix(":16")
    is_pointer = type_.startswith("*") and type_[1:] in dlpack.TRITON_NAMES
    if is_pointer or _INTEGERS.fullmatch(type_) or word in dlpack.TRITON_FLOATS:
        return type_
    raise TffValueError(
        f"{where}: expected a type such as *fp32, *bf16:16, i32 or fp32, but got {word!r}. "
        "Correct 'signature'."
    )
