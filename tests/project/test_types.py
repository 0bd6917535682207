"""What type checkers are told: of users' decorated functions, and of the native functions."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from torch_triton_ffi import _native

ROOT = Path(__file__).parents[2]
GROUPS = {
    "BundleFunctions": _native.bundle,
    "KernelFunctions": _native.kernel,
    "PlanFunctions": _native.plan,
    "PlanRunnerFunctions": _native.plan_runner,
    "TorchFunctions": _native.torch,
}

USERS_CODE = """\
import torch
import torch_triton_ffi as tff

@tff.op("mylib::scale", mutates_args=())
def scale(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x * factor

@tff.launcher
def pair(x: torch.Tensor) -> tuple[torch.Tensor, int]:
    return x, 1

@tff.launcher(strict=True)
def count(x: torch.Tensor, *, start: int = 0) -> int:
    return start

@tff.launcher
class Double(torch.autograd.Function):
    pass

x = torch.ones(3)
scale.register_fake(scale)
total: torch.Tensor = scale(x, 2.0) + pair(x)[0] + count(x, start=1) + tff.softmax(x)
tff.launcher(Double).apply(x, "anything")
scale(x, "2")  # wrong
scale(x)  # wrong
pair(x)[1].shape  # wrong
count(x, stop=1)  # wrong
tff.softmax(x, dim=1.5)  # wrong
tff.op("mylib::again", count, mutates_args=())(x, 1)  # wrong
"""


def declared_names(class_name):
    tree = ast.parse((ROOT / "torch_triton_ffi/_native/api.py").read_text())
    [cls] = [node for node in tree.body if getattr(node, "name", None) == class_name]
    members = (node for node in cls.body if isinstance(node, ast.FunctionDef | ast.AnnAssign))
    return {getattr(node, "name", None) or node.target.id for node in members}


@pytest.mark.parametrize("class_name", GROUPS)
def test_each_declared_native_function_is_registered(class_name):
    names = declared_names(class_name)
    assert names and all(callable(getattr(GROUPS[class_name], name)) for name in names)


def test_the_bridge_has_exactly_the_declared_functions():
    public = {name for name in vars(_native.bridge()) if not name.startswith("_")}
    assert public == declared_names("Bridge")


def test_mypy_checks_calls_against_the_decorated_signature(tmp_path):
    (script := tmp_path / "user.py").write_text(USERS_CODE)
    command = [sys.executable, "-m", "mypy", str(script)]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    flagged = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    lines = enumerate(USERS_CODE.splitlines(), 1)
    assert flagged == {number for number, line in lines if line.endswith("# wrong")}, report
