"""Tries one entry point of a library through `tff.launcher`, beside the undecorated code."""

import contextlib
import dataclasses
import enum
import functools
import itertools
import re
import statistics
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton.testing
from triton.runtime import Autotuner

import torch_triton_ffi as tff
from torch_triton_ffi.autograd.cpu_nodes import differentiable_on_cpu

from library_cases import Case, Inputs, Library, Setting, flaggems
from timing import seconds_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WARM_UP_CALLS, TIMED_CALLS = 4, 11
# Atomics can add in the same order many times running, so one more run would prove little.
RUNS_TO_SEE_VARIATION = 200
# As a share of a tensor's largest magnitude. Most inputs are in bfloat16.
TOLERANCE = 0.02
READS_DATA = "reads a tensor's data"

# Everything that a call returned or may have written, by name, with tensors copied to the CPU.
Outcome = dict[str, Any]


class Verdict(enum.Enum):
    NATIVE = "native"
    PYTHON = "Python"
    READS_DATA = "reads data"
    WRONG = "WRONG"
    DOES_NOT_RUN = "does not run"


class Row(NamedTuple):
    library: str
    name: str
    with_gradients: bool
    verdict: Verdict
    note: str = ""
    # Undecorated, and through the launcher.
    microseconds: tuple[float, float] | None = None


class UndecoratedError(Exception):
    """The library's own code raised the cause of this error."""


class Mismatch(Exception):
    """The launcher's outcome is not that of the undecorated code."""


def shorten_tuning() -> None:
    """Leaves two configs to each autotuner made from now on, some of which would have hundreds."""
    initialise = Autotuner.__init__

    def initialise_with_two(tuner: Any, *args: Any, **kwargs: Any) -> None:
        initialise(tuner, *args, **kwargs)
        tuner.configs = [*filter(flaggems.is_sound, tuner.configs)][:2] or tuner.configs[:2]

    Autotuner.__init__ = initialise_with_two
    # Every worker waits for the GPU while one of them times a config.
    triton.testing.do_bench = functools.partial(triton.testing.do_bench, warmup=1, rep=2)


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def device_is_usable() -> bool:
    """A kernel's fault makes every later CUDA call of the process fail."""
    try:
        synchronize()
    except RuntimeError:
        return False
    return True


def parts(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The plain tensors and other values in `value`, and the type of each container."""
    if hasattr(value, "__tensor_flatten__"):
        members = {key: getattr(value, key) for key in value.__tensor_flatten__()[0]}
    elif dataclasses.is_dataclass(value):
        members = vars(value)
    elif isinstance(value, dict):
        members = value
    elif isinstance(value, tuple | list):
        members = dict(enumerate(value))
    else:
        yield name, value
        return
    yield f"the type of {name}", type(value)
    for key, member in members.items():
        yield from parts(member, f"{name}[{key}]")


def differentiable(value: Any) -> list[torch.Tensor]:
    return [part for _, part in parts(value) if torch.is_tensor(part) and part.requires_grad]


def snapshot(value: Any, name: str) -> Outcome:
    outcome = {}
    for key, part in parts(value, name):
        if torch.is_tensor(part):
            strides = [
                step for step, size in zip(part.stride(), part.shape, strict=True) if size > 1
            ]
            traits = part.dtype, part.device, part.shape, strides, part.requires_grad
            outcome[f"the dtype, device, shape, strides and requires_grad of {key}"] = traits
            part = part.detach().cpu().clone(memory_format=torch.contiguous_format)
        outcome[key] = part
    return outcome


def is_identical(actual: Any, expected: Any) -> bool:
    if not (torch.is_tensor(actual) and torch.is_tensor(expected)):
        return type(actual) is type(expected) and actual == expected
    return torch.equal(*(tensor.view(-1).view(torch.uint8) for tensor in (actual, expected)))


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    actual, expected = (tensor.to(torch.float64) for tensor in (actual, expected))
    errors = torch.where(actual.isclose(expected, 0, 0, equal_nan=True), 0, actual - expected)
    return (errors.abs().max() / expected.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-30)).item()


def place_of(file: str, line: int | None) -> str:
    """From the package's folder on."""
    path = Path(file)
    roots = [root for root in sys.path if root and path.is_relative_to(root)]
    # FlagGems puts folders of its own on the path.
    roots = [root for root in roots if "flag_gems" not in Path(root).parts]
    return f"{path.relative_to(max(roots, key=len)) if roots else path.name}:{line}"


def summary(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{place_of(frame.filename, frame.lineno)}: {type(error).__name__}: {error}"


def reason_of(warning: warnings.WarningMessage) -> str:
    """Its place and its cause, without the remedy."""
    cause = re.sub(r"^\S+ runs as Python[^:]*: ", "", str(warning.message)).partition("; ")[0]
    return f"{place_of(warning.filename, warning.lineno)}: {cause}" if warning.lineno else cause


@contextlib.contextmanager
def blaming_the_library() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UndecoratedError from error


class Trial:
    """The calls of one case, either all with gradients or all without."""

    def __init__(self, library: Library, case: Case, with_gradients: bool) -> None:
        self.case, self.sizes, self.with_gradients = case, library.sizes, with_gradients
        torch.manual_seed(0)
        self.entry_point = entry = case.entry_point(Inputs(self.sizes[0], DEVICE))
        self.parameters = list(entry.parameters()) if isinstance(entry, torch.nn.Module) else []
        # Triton alone takes no CPU tensors.
        self.undecorated = entry if DEVICE == "cuda" else differentiable_on_cpu(entry.__call__)
        self.seed = 0
        self.caveats: dict[str, str] = {}

    def inputs(self, size: Setting) -> tuple[Inputs, tuple[Any, ...]]:
        """New tensors, whose values depend only on `self.seed`."""
        inputs = Inputs(size, DEVICE)
        inputs.generator.manual_seed(self.seed)
        args = self.case.arguments(inputs)
        if not self.with_gradients:
            for tensor in differentiable(args):
                tensor.requires_grad_(False)
        return inputs, args

    def leaves(self, args: tuple[Any, ...]) -> list[torch.Tensor]:
        return differentiable((args, self.parameters))

    def outcome(self, function: Callable[..., Any], size: Setting) -> Outcome:
        inputs, args = self.inputs(size)
        leaves = self.leaves(args)
        torch.manual_seed(self.seed)
        with torch.set_grad_enabled(self.with_gradients):
            result = function(*args, **self.case.keywords)
        outcome = snapshot(result, "result") | snapshot(args, "arguments")
        if self.with_gradients:
            outputs = differentiable(result)
            incoming = [inputs.gradient(output) for output in outputs]
            gradients = torch.autograd.grad(outputs, leaves, incoming, allow_unused=True)
            # Some backwards accumulate into the `grad` of a parameter themselves.
            outcome |= snapshot([leaf.grad for leaf in leaves], "accumulated gradients")
            # In eager mode, one that is written over a saved input requires grad by accident.
            outcome |= snapshot([g if g is None else g.detach() for g in gradients], "gradients")
            for leaf in leaves:
                leaf.grad = None
        return outcome | snapshot(torch.rand(4, device=DEVICE), "the next random numbers")

    def expected(self, size: Setting) -> Outcome:
        with blaming_the_library():
            return self.outcome(self.undecorated, size)

    def compare(self, actual: Outcome, size: Setting) -> None:
        expected = self.expected(size)
        if unmatched := actual.keys() ^ expected.keys():
            raise Mismatch(f"only one of the two calls has {min(unmatched)}")
        for name, value in expected.items():
            if is_identical(actual[name], value):
                continue
            if not (torch.is_tensor(value) and torch.is_tensor(actual[name])):
                raise Mismatch(f"{name}: expected {value}, but got {actual[name]}")
            error = relative_error(actual[name], value)
            reruns = (self.expected(size)[name] for _ in range(RUNS_TO_SEE_VARIATION))
            differing = (rerun for rerun in reruns if not is_identical(rerun, value))
            others = [relative_error(rerun, value) for rerun in itertools.islice(differing, 5)]
            # Atomic additions in bfloat16 vary by more than the tolerance.
            if others and error <= max(TOLERANCE, 2 * max(others)):
                self.caveats[name] = f"{name} varies from run to run"
            elif not all(other <= TOLERANCE for other in others):
                self.caveats[name] = f"{name} is not compared, as undecorated runs disagree on it"
            else:
                raise Mismatch(
                    f"{name} is off by {error:.2g} of its largest value, at {size.rows} rows; "
                    f"undecorated runs {'differ by less' if others else 'are identical'}"
                )

    def checked_call_is_native(self, launcher: Any, size: Setting) -> bool:
        """Each call has values of its own, so a plan that kept an earlier one is caught."""
        self.seed += 1
        before = tff.stats(launcher)
        try:
            actual = self.outcome(launcher, size)
        except Exception:
            # The library may refuse this size too, and then the launcher is not to blame.
            if device_is_usable():
                self.expected(size)
            raise
        after = tff.stats(launcher)
        self.compare(actual, size)
        native_calls = after.native_calls - before.native_calls
        directions = 2 if self.with_gradients else 1
        return after.python_calls == before.python_calls and native_calls >= directions

    def host_microseconds(self, function: Callable[..., Any]) -> float:
        """The median call on new tensors. With gradients, it includes the backward."""
        keywords, size = self.case.keywords, self.sizes[-1]
        calls = [self.inputs(size)[1] for _ in range(TIMED_CALLS)]
        with torch.set_grad_enabled(self.with_gradients):
            outputs = differentiable(function(*self.inputs(size)[1], **keywords))

            def seconds(args: tuple[Any, ...]) -> float:
                if not self.with_gradients:
                    return seconds_of(lambda: function(*args, **keywords))
                leaves, incoming = self.leaves(args), [torch.rand_like(x) for x in outputs]
                results = []
                forward = seconds_of(lambda: results.append(function(*args, **keywords)))
                roots = differentiable(results)
                return forward + seconds_of(
                    lambda: torch.autograd.grad(roots, leaves, incoming, allow_unused=True)
                )

            synchronize()
            median = statistics.median(map(seconds, calls))
        for parameter in self.parameters:
            parameter.grad = None
        return median * 1e6

    def run(self) -> tuple[Verdict, str, tuple[float, float]]:
        launcher, is_native = tff.launcher(self.entry_point), True
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", tff.FallbackWarning)
            for size in self.sizes:
                for _ in range(WARM_UP_CALLS):
                    if self.checked_call_is_native(launcher, size):
                        break
                is_native &= self.checked_call_is_native(launcher, size)
            with blaming_the_library():
                undecorated_time = self.host_microseconds(self.undecorated)
            times = undecorated_time, self.host_microseconds(launcher)
            # By now the call is hot, and may be replayed as a CUDA graph.
            is_native &= self.checked_call_is_native(launcher, self.sizes[-1])
        if is_native:
            return Verdict.NATIVE, "; ".join(self.caveats.values()), times
        reads_data = [warning for warning in caught if READS_DATA in str(warning.message)]
        reasons = dict.fromkeys(map(reason_of, reads_data or caught))
        verdict = Verdict.READS_DATA if reads_data else Verdict.PYTHON
        return (
            verdict,
            "; ".join([*(reasons or ["there was no warning"]), *self.caveats.values()]),
            times,
        )


def try_case(
    library: Library, case: Case, with_gradients: bool, on_launcher: Callable[[], None]
) -> Row | None:
    """None if there is nothing to differentiate. `on_launcher` is called once the library works."""
    key = library.name, case.name, with_gradients
    try:
        with blaming_the_library(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            trial = Trial(library, case, with_gradients)
            if with_gradients and not trial.leaves(trial.inputs(library.sizes[0])[1]):
                return None
            # The second size is left for the launcher, which should meet cold caches too.
            trial.outcome(trial.undecorated, library.sizes[0])
        on_launcher()
        return Row(*key, *trial.run())
    except UndecoratedError as error:
        return Row(*key, Verdict.DOES_NOT_RUN, summary(error.__cause__ or error))
    except Mismatch as error:
        return Row(*key, Verdict.WRONG, str(error))
    except Exception as error:
        print(
            f"{library.name} {case.name}:\n{traceback.format_exc(-8)}", file=sys.stderr, flush=True
        )
        return Row(*key, Verdict.WRONG, summary(error))
