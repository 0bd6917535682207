"""Calls of the public functions and modules of Triton libraries, for libraries.py.

A case names its entry point by a path, so listing the cases imports no library.
"""

import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests/support"))

from liger_cases import Inputs, Setting

Arguments = Callable[[Inputs], tuple[Any, ...]]


@dataclass(frozen=True)
class Case:
    """It is also run with gradients if an argument or a parameter requires one."""

    # As `module:name`.
    path: str
    arguments: Arguments
    keywords: dict[str, Any] = field(default_factory=dict)
    # Makes a module from the class at `path`.
    construct: Callable[[Any, Inputs], torch.nn.Module] | None = None

    @property
    def name(self) -> str:
        return self.path.partition(":")[2]

    def entry_point(self, inputs: Inputs) -> Callable[..., Any]:
        found = pkgutil.resolve_name(self.path)
        return self.construct(found, inputs).to(inputs.device) if self.construct else found


@dataclass(frozen=True)
class Library:
    name: str
    package: str
    requirement: str
    sizes: tuple[Setting, Setting]
    cases: list[Case]
    runs_on_cpu: bool = False


def filled(module: torch.nn.Module, inputs: Inputs) -> torch.nn.Module:
    """Gives `module` random parameters, since the usual ones and zeros would hide mistakes."""
    for parameter in module.parameters():
        fan_in = parameter.shape[-1] if parameter.dim() > 1 else 1
        parameter.data = (inputs.normal(*parameter.shape) / fan_in**0.5).to(inputs.dtype)
    return module
