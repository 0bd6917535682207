"""TFF_CHECK=1: runs the host function beside a plan, and raises if the two disagree."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import _compat
from .._errors import TffRuntimeError
from ..kernel.arguments import float_to_bits, leaves, tensors_in
from ..trace.arguments import fields_of, map_arguments, tensor_arguments
from ..trace.copies import with_copies
from .routes import MissedCall

# Python's runs get new tensors that are filled with one of these bytes. An element that changes
# with that byte depends on memory which nothing has written, so the plan may give anything.
_FILLER, _OTHER_FILLER = 0xA5, 0x5A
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
    filler: int | None = None


_thread = _Thread()
# A call's results and written arguments, each with its name for messages.
Outcome = list[tuple[str, Any]]
RunPython = Callable[[MissedCall], list[Any]]


def is_in_reference() -> bool:
    """Whether this thread is making a check's Python run. Ops inside that run as Python too."""
    return _thread.filler is not None


class _FillingNewTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in _ALLOCATIONS and result.layout == torch.strided:
            result.untyped_storage().fill_(_thread.filler)
        return result


def as_reference(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a host function for a check's Python run."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with _FillingNewTensors():
            return fn(*args, **kwargs)

    return call


class Check:
    """Checks one call. Make it before the plan runs, and call `compare` afterwards."""

    def __init__(self, call: MissedCall, outside: list[torch.Tensor]) -> None:
        self._miss, inputs = call.miss, call.inputs()
        self._contract = inputs.contract
        by_id = {id(tensor): tensor for tensor in tensor_arguments((call.args, call.kwargs))}
        self._written = {t.name: by_id[t.identity] for t in inputs.tensors if t.writable}
        self._before = with_copies((call.args, call.kwargs, self._written), self._written.values())
        # The Python finds these for itself, so it cannot be given copies. `data` leaves their
        # versions alone.
        self._outside = [(tensor.data, tensor.data.clone()) for tensor in outside]
        self._generators = [torch.default_generator]
        if inputs.device and inputs.device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[inputs.device.index])
        self._random_states = [generator.get_state() for generator in self._generators]

    @staticmethod
    def is_possible() -> bool:
        """Comparing waits for the GPU, which is forbidden while a CUDA graph is being captured."""
        return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

    def compare(self, results: list[Any], run_python: RunPython) -> None:
        """Raises unless `run_python`, on copies of the arguments, does what the plan did."""
        actual, expected = self._outcome(results, self._written), self._run(run_python, _FILLER)
        for ours, theirs in itertools.zip_longest(actual, expected):
            if ours is None or theirs is None or ours[0] != theirs[0]:
                raise self._error(f"only one of the two has {(ours or theirs)[0]}")
        reruns: list[Outcome] = []
        for position, ((name, value), (_, wanted)) in enumerate(zip(actual, expected, strict=True)):
            if _difference(value, wanted) is None:
                continue
            reruns = reruns or [self._run(run_python, byte) for byte in (_FILLER, _OTHER_FILLER)]
            again = [rerun[position][1] for rerun in reruns if len(rerun) == len(expected)]
            if difference := _difference(value, wanted, *again):
                raise self._error(f"{name} {difference}")

    def _run(self, run_python: RunPython, filler: int) -> Outcome:
        args, kwargs, written = with_copies(self._before, self._before[2].values())
        _thread.filler = filler
        try:
            with self._rewound_generators(), self._rewound_outside_tensors():
                results = run_python(MissedCall(self._miss, self._contract, args, kwargs))
                outcome = self._outcome(results, written)
        except Exception as error:
            raise self._error(f"its Python raises {type(error).__name__}: {error}") from error
        finally:
            _thread.filler = None
        return outcome

    def _outcome(self, results: list[Any], written: dict[str, torch.Tensor]) -> Outcome:
        count = len(results) - 3 * self._contract.returns_context
        outside = {_compat.storage_id(tensor) for tensor, _ in self._outside}

        def kept(value: Any) -> Any:
            """An outside tensor is about to be rewound, so a result in its memory is copied."""
            is_outside = isinstance(value, torch.Tensor) and _compat.storage_id(value) in outside
            return with_copies(value, [value]) if is_outside else value

        results = map_arguments(kept, results) if outside else results
        return [
            *(("a tensor that is no argument", tensor.clone()) for tensor, _ in self._outside),
            *((f"argument '{name}'", tensor) for name, tensor in written.items()),
            *((f"result {i}", leaf) for i, leaf in enumerate(_leaves(results[:count]))),
            *(("a value on ctx", leaf) for leaf in leaves(results[count:])),
        ]

    @contextlib.contextmanager
    def _rewound_outside_tensors(self) -> Iterator[None]:
        """Gives the block the values that the plan found, and then restores those that it left."""
        changed = [
            (tensor, before, tensor.clone())
            for tensor, before in self._outside
            if not torch.equal(
                *(t.flatten().contiguous().view(torch.uint8) for t in (tensor, before))
            )
        ]
        with torch.inference_mode():
            for tensor, before, _ in changed:
                tensor.copy_(before)
        try:
            yield
        finally:
            with torch.inference_mode():
                for tensor, _, after in changed:
                    tensor.copy_(after)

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
            f"{self._contract.name}: expected its plan and its Python to agree, for TFF_CHECK=1, "
            f"but {difference}. {_ADVICE}"
        )


def _leaves(value: Any) -> Iterator[Any]:
    """As `leaves`, but it looks inside records too."""
    for leaf in leaves(value):
        fields = fields_of(leaf)
        yield from [leaf] if fields is None else _leaves(fields)


def _difference(actual: Any, expected: Any, *reruns: Any) -> str | None:
    """How a plan's value differs from Python's, as the end of a sentence about that value.

    `reruns` are Python's values with the same filler again, and with the other filler.
    """
    if isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor):
        return _tensor_difference(actual, expected, reruns)
    if isinstance(actual, float) and isinstance(expected, float):
        is_same = float_to_bits(actual) == float_to_bits(expected)
    else:
        has_tensor = bool(tensors_in((actual, expected)))
        is_same = not has_tensor and actual == expected
    return None if is_same else f"is {actual!r}, where Python gives {expected!r}"


def _layout_of(value: Any) -> str | None:
    if not isinstance(value, torch.Tensor):
        return None
    dims = zip(value.shape, value.stride(), strict=True)
    strides = [stride if size > 1 and value.numel() else 1 for size, stride in dims]
    return f"{value.dtype} of shape {list(value.shape)} and strides {strides} on {value.device}"


def _tensor_difference(actual: torch.Tensor, expected: torch.Tensor, reruns: Any) -> str | None:
    if _layout_of(actual) != _layout_of(expected):
        return f"is {_layout_of(actual)}, where Python gives {_layout_of(expected)}"
    differs = _differing_elements(actual, expected)
    if list(map(_layout_of, reruns)) == [_layout_of(expected)] * 2:
        is_unsteady, follows_filler = (_differing_elements(each, expected) for each in reruns)
        differs &= is_unsteady | ~follows_filler
    if not differs.any():
        return None
    first = tuple(differs.nonzero()[0].tolist())
    return (
        f"differs in {int(differs.sum())} of {differs.numel()} elements: at {list(first)} it is "
        f"{actual[first].item()}, where Python gives {expected[first].item()}"
    )


def _differing_elements(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    actual, expected = actual.detach(), expected.detach()
    if actual.is_complex():
        return _differing_elements(*map(torch.view_as_real, (actual, expected))).any(-1)
    integer = _INTEGER_OF_SIZE[actual.element_size()]
    differs = actual.view(integer) != expected.view(integer)
    if actual.dtype in _TOLERANCES and differs.any():
        wide, wanted = actual.double(), expected.double()
        tolerance = _TOLERANCES[actual.dtype]
        floor = tolerance * wanted.nan_to_num(0, 0, 0).abs().median().item()
        differs &= ~torch.isclose(wide, wanted, tolerance, floor, equal_nan=True)
    return differs
