"""TFF_CHECK=1: runs the host function beside a plan, and raises if the two disagree."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._errors import TffRuntimeError
from ..kernel.arguments import float_to_bits, leaves, tensors_in
from ..kernel.copies import with_copies
from .routes import MissedCall

# Python's run gets new tensors that are filled with this byte. An element that still has it was
# never written, and may hold anything after the plan's run.
_UNWRITTEN = 0xA5
_ALLOCATIONS = frozenset(
    ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
)
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Atomic additions round differently on each run. Floats may differ by this fraction of their own
# size plus the tensor's median size.
_TOLERANCES = {
    torch.float64: 1e-12,
    torch.float32: 1e-5,
    torch.float16: 1e-3,
    torch.bfloat16: 8e-3,
}
_ADVICE = (
    "It may read state that no guard covers: pass that as an argument, or call tff.reset() after "
    "changing it."
)


class _Thread(threading.local):
    is_in_reference = False


_thread = _Thread()


def is_in_reference() -> bool:
    """Whether this thread is making a check's Python run. Ops inside that run as Python too."""
    return _thread.is_in_reference


class _MarkingNewTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in _ALLOCATIONS and result.layout == torch.strided:
            result.untyped_storage().fill_(_UNWRITTEN)
        return result


@contextlib.contextmanager
def as_reference() -> Iterator[None]:
    """Wraps a host function's run for a check. It works as a decorator too."""
    previous, _thread.is_in_reference = _thread.is_in_reference, True
    try:
        with _MarkingNewTensors():
            yield
    finally:
        _thread.is_in_reference = previous


class Check:
    """Checks one call. Make it before the plan runs, and call `compare` afterwards."""

    def __init__(self, call: MissedCall) -> None:
        self._call, inputs = call, call.inputs()
        self._name = inputs.contract.name
        by_id = {id(tensor): tensor for tensor in tensors_in((call.args, call.kwargs))}
        self._written = {t.name: by_id[t.identity] for t in inputs.tensors if t.writable}
        args, kwargs, self._copies = with_copies(
            (call.args, call.kwargs, self._written), self._written.values()
        )
        self._on_copies = MissedCall(call.miss, inputs.contract, args, kwargs)
        self._generators = [torch.default_generator]
        if inputs.device and inputs.device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[inputs.device.index])
        self._random_states = [generator.get_state() for generator in self._generators]

    @staticmethod
    def is_possible() -> bool:
        """Comparing waits for the GPU, which is forbidden while a CUDA graph is being captured."""
        return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

    def compare(self, results: list[Any], run_python: Callable[[MissedCall], list[Any]]) -> None:
        """Raises unless `run_python`, on the copies, does what the plan did."""
        try:
            with self._rewound_generators():
                expected = run_python(self._on_copies)
        except Exception as error:
            raise self._error(f"its Python raises {type(error).__name__}: {error}") from error
        actual, wanted = self._named(results), self._named(expected)
        for ours, theirs in itertools.zip_longest(actual, wanted):
            if ours is None or theirs is None or ours[0] != theirs[0]:
                raise self._error(f"only one of the two has {(ours or theirs)[0]}")
            if difference := _difference(ours[1], theirs[1]):
                raise self._error(f"{ours[0]} {difference}")
        for name, tensor in self._written.items():
            if difference := _difference(tensor, self._copies[name]):
                raise self._error(f"argument '{name}' {difference}")

    def _named(self, results: list[Any]) -> list[tuple[str, Any]]:
        count = len(results) - 3 * self._call.inputs().contract.returns_context
        named = [(f"result {i}", leaf) for i, leaf in enumerate(leaves(results[:count]))]
        return named + [("a value on ctx", leaf) for leaf in leaves(results[count:])]

    @contextlib.contextmanager
    def _rewound_generators(self) -> Iterator[None]:
        """Gives the block the random state that the plan had, and then restores the later one."""
        with contextlib.ExitStack() as restore:
            for generator, before in zip(self._generators, self._random_states, strict=True):
                if not torch.equal(after := generator.get_state(), before):
                    restore.callback(generator.set_state, after)
                    generator.set_state(before)
            yield

    def _error(self, difference: str) -> TffRuntimeError:
        return TffRuntimeError(
            f"{self._name}: expected its plan and its Python to agree, for TFF_CHECK=1, but "
            f"{difference}. {_ADVICE}"
        )


def _difference(actual: Any, expected: Any) -> str | None:
    """How a plan's value differs from Python's, as the end of a sentence about that value."""
    if isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
        return _tensor_difference(actual.detach(), expected.detach())
    if isinstance(actual, float) and isinstance(expected, float):
        is_same = float_to_bits(actual) == float_to_bits(expected)
    else:
        has_tensor = bool(tensors_in((actual, expected)))
        is_same = not has_tensor and actual == expected
    return None if is_same else f"is {actual!r}, where Python gives {expected!r}"


def _tensor_difference(actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    ours, theirs = (f"{t.dtype} of shape {list(t.shape)} on {t.device}" for t in (actual, expected))
    if ours != theirs:
        return f"is {ours}, where Python gives {theirs}"
    if actual.is_complex():
        actual, expected = torch.view_as_real(actual), torch.view_as_real(expected)
    integer = _INTEGER_OF_SIZE[actual.element_size()]
    unwritten = torch.full([integer.itemsize], _UNWRITTEN, dtype=torch.uint8).view(integer).item()
    bits = expected.view(integer)
    differs = (actual.view(integer) != bits) & (bits != unwritten)
    if actual.dtype in _TOLERANCES and differs.any():
        wide, wanted = actual.double(), expected.double()
        tolerance = _TOLERANCES[actual.dtype]
        floor = tolerance * wanted.nan_to_num(0, 0, 0).abs().median().item()
        differs &= ~torch.isclose(wide, wanted, tolerance, floor, equal_nan=True)
    if not differs.any():
        return None
    first = tuple(differs.nonzero()[0].tolist())
    return (
        f"differs in {int(differs.sum())} of {differs.numel()} elements: at {list(first)} it is "
        f"{actual[first].item()}, where Python gives {expected[first].item()}"
    )
