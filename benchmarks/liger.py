"""How `tff.launcher` runs each `autograd.Function` of liger-kernel, and what a call costs."""

import importlib.metadata
import re
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import torch_triton_ffi as tff

import timing

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests/support"))

from liger_cases import BOTH, CASES, SETTINGS, Case, Inputs, Setting, differentiable, short_tuning

DEVICE = "cuda"
# The first table takes fewer than timing.py does, because it has some 150 figures.
BATCHES, CALLS = 7, 20
HEADLINE_CASES = ("rms_norm", "layer_norm", "swiglu", "softmax")
HEADLINE_SETTING = Setting(8, 4096, torch.bfloat16)
REASON_LENGTH = 70
FORWARD = "apply(*args)"
ROUND_TRIP = "grad(differentiable(apply(*args)), leaves, incoming)"


def print_row(*cells: object) -> None:
    print("|", " | ".join(str(cell) for cell in cells), "|", flush=True)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def shortened(reason: str) -> str:
    line = reason.strip().partition("\n")[0].replace("|", "/")
    return line if len(line) <= REASON_LENGTH else f"{line[: REASON_LENGTH - 1]}…"


def route(is_native: bool, lines: list[str]) -> str:
    """From the lines of `tff.explain`, or of warnings, that are about one direction."""
    text = "\n".join(lines)
    if is_native:
        exact = re.search(r"for these sizes only: (.*)", text)
        return f"exact: {shortened(exact[1])}" if exact else "symbolic"
    reason = re.search(r"runs as Python[^:\n]*: (.*)", text)
    return f"Python: {shortened(reason[1])}" if reason else "Python"


def routes(launcher: Any, args: tuple[Any, ...], incoming: list[torch.Tensor]) -> dict[str, str]:
    """How a repeated call runs in each direction."""
    warned: dict[str, list[str]] = {direction: [] for direction in BOTH}
    is_native = {}

    def run(direction: str, function: Any, *arguments: Any) -> Any:
        before = tff.stats(launcher)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = function(*arguments)
        after = tff.stats(launcher)
        warned[direction] += [str(warning.message) for warning in caught]
        is_native[direction] = (
            after.python_calls == before.python_calls and after.native_calls > before.native_calls
        )
        return result

    for _ in range(2):
        outputs = differentiable(run("forward", launcher, *args))
        run("backward", torch.autograd.grad, outputs, differentiable(args), incoming)
    first, *rest = tff.explain(launcher, *args).splitlines()
    headings = {
        "forward": [first],
        "backward": [line for line in rest if line.startswith("The backward of")],
    }
    return {name: route(is_native[name], headings[name] + warned[name]) for name in BOTH}


def measure(case: Case) -> tuple[dict[str, str], list[float]]:
    """The routes, and the microseconds of `apply` and the launcher: forward, then both ways."""
    if case.cls is None:
        raise LookupError("the installed Liger lacks this class")
    launcher, inputs = tff.launcher(case.cls), Inputs(SETTINGS[0], DEVICE)
    args = case.arguments(inputs)
    with short_tuning(), mock.patch.object(timing, "BATCHES", BATCHES):
        incoming = [inputs.gradient(output) for output in differentiable(case.cls.apply(*args))]
        found = routes(launcher, args, incoming)
        names = {"args": args, "leaves": differentiable(args), "incoming": incoming}
        names |= {"grad": torch.autograd.grad, "differentiable": differentiable}
        batches = {
            f"{statement} by {name}": timing.batch_of(statement, CALLS, apply=apply, **names)
            for statement in (FORWARD, ROUND_TRIP)
            for name, apply in (("apply", case.cls.apply), ("launcher", launcher))
        }
        seconds = timing.wall_seconds(batches)
    return found, [value / CALLS * 1e6 for value in seconds.values()]


def every_case() -> None:
    print_header(
        *("Case", "Forward", "Backward", "Forward, `apply` (µs)", "Forward, launcher (µs)"),
        *("Both, `apply` (µs)", "Both, launcher (µs)"),
    )
    native = set()
    for name, case in CASES.items():
        try:
            found, microseconds = measure(case)
        except Exception as error:
            print_row(name, f"{type(error).__name__}: {shortened(str(error))}", *[""] * 5)
            traceback.print_exc()
            continue
        print_row(name, *found.values(), *(f"{value:.1f}" for value in microseconds))
        native |= {(name, way) for way, text in found.items() if not text.startswith("Python")}

    print("\nNative, of the cases that read no tensor data on the host in that direction:\n")
    for directions in (BOTH[:1], BOTH[1:], BOTH):
        eligible = [name for name, case in CASES.items() if not {*directions} & {*case.reads_data}]
        count = sum(all((name, way) in native for way in directions) for name in eligible)
        share = f"{count} of {len(eligible)} ({count / len(eligible):.0%})"
        print(f"- {' and '.join(directions)}: {share}")


def headline() -> None:
    rows, width, dtype, _ = HEADLINE_SETTING
    print(f"\nThe forward with requires_grad, on {rows} x {width} of {dtype}:")
    print_header("Case", "`apply` (µs)", "Launcher (µs)", "Times as fast")
    for name in HEADLINE_CASES:
        case = CASES[name]
        args = case.arguments(Inputs(HEADLINE_SETTING, DEVICE))
        calls = {"apply": case.cls.apply, "launcher": tff.launcher(case.cls)}
        plain, ours = timing.host_microseconds(
            {key: timing.batch_of(FORWARD, apply=call, args=args) for key, call in calls.items()}
        ).values()
        print_row(name, f"{plain:.1f}", f"{ours:.1f}", f"{plain / ours:.1f}")


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device.")
    packages = ("torch", "triton", "liger-kernel")
    versions = [f"{name} {importlib.metadata.version(name)}" for name in packages]
    print(", ".join([*versions, torch.cuda.get_device_name()]))
    every_case()
    headline()


if __name__ == "__main__":
    main()
