"""The kinds of device that a bundle is built for."""

import contextlib
import re
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _compat, _native
from .._fork import ForkSafeLock

_GPU = re.compile(r"sm_([1-9]\d{1,2})a?")
# The multiprocessors, and a block's shared memory, of the largest common GPU of each.
_GPUS = {
    75: (40, 65536),
    80: (108, 166912),
    86: (84, 101376),
    89: (142, 101376),
    90: (132, 232448),
    100: (148, 232448),
    103: (148, 232448),
    120: (188, 101376),
}


def is_gpu(target: str) -> bool:
    return target.startswith("sm_")


def target_of(device: torch.device) -> str:
    if device.type == "cpu":
        return str(_native.bundle.cpu_target())
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}"


def parse(target: object) -> str:
    if target == "cpu":
        return target_of(torch.device("cpu"))
    if target == "x86-64" and target_of(torch.device("cpu")).startswith("x86-64"):
        return "x86-64"
    if isinstance(target, str) and (match := _GPU.fullmatch(target)):
        return f"sm_{match[1]}"
    got = "a tensor" if isinstance(target, torch.Tensor) else repr(target)
    raise ValueError(
        f"tff.precompile: expected a 'target' such as 'sm_90' or 'cpu', but got {got}. If it is an "
        "argument of the op, pass it by position."
    )


def local_device(target: str) -> torch.device | None:
    """A device of this machine that has the target: the current GPU, if that will do."""
    if not is_gpu(target):
        return torch.device("cpu")
    indices = (
        [torch.cuda.current_device(), *range(torch.cuda.device_count())]
        if torch.cuda.is_available()
        else []
    )
    devices = (torch.device("cuda", index) for index in indices)
    return next((device for device in devices if target_of(device) == target), None)


def most_shared_bytes(target: str) -> int | None:
    return _GPUS.get(int(target.removeprefix("sm_")), (None, None))[1] if is_gpu(target) else None


class _Properties:
    """As torch.cuda.get_device_properties gives them."""

    def __init__(self, architecture: int) -> None:
        self.name = f"sm_{architecture}"
        self.major, self.minor = divmod(architecture, 10)
        self.warp_size = 32
        if architecture in _GPUS:
            self.multi_processor_count, self.shared_memory_per_block_optin = _GPUS[architecture]

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"the {name} of an {self.name} GPU is not known. Precompile on that GPU."
        )

    def for_triton(self, index: int) -> dict[str, int]:
        return {
            "multiprocessor_count": self.multi_processor_count,
            "max_shared_mem": self.shared_memory_per_block_optin,
            "warpSize": self.warp_size,
        }


class _Pretence(threading.local):
    """The answers that this thread gets, by the attribute through which it asks."""

    answers: dict[tuple[Any, str], Any] | None = None


class _Questions:
    """Replaces the functions that tell of the GPU, for as long as any thread has a pretence.

    The lock is not held meanwhile, because a host function may wait for a lock of the user's.
    """

    def __init__(self) -> None:
        self._lock = ForkSafeLock()
        self._users = 0
        self._patches = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._patches = self._replace()
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._patches.close()

    def _replace(self) -> contextlib.ExitStack:
        from unittest import mock

        def answering(point: tuple[Any, str], real: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args, **kwargs: (
                _pretence.answers[point] if _pretence.answers else real(*args, **kwargs)
            )

        points = [(torch.cuda, "get_device_properties"), (torch.cuda, "get_device_capability")]
        with contextlib.ExitStack() as stack:
            if not torch.cuda.is_available():
                points += _device_index_points()
                was_pretending = _native.bridge().pretend_gpu(True)
                stack.callback(_native.bridge().pretend_gpu, was_pretending)
            for point in points:
                stack.enter_context(mock.patch.object(*point, answering(point, getattr(*point))))
            point = _compat.active_driver_point()
            active = property(answering(point, getattr(*point).fget))
            stack.enter_context(mock.patch.object(*point, active))
            return stack.pop_all()


_pretence, _questions = _Pretence(), _Questions()


def _device_index_points() -> list[tuple[Any, str]]:
    return [(torch.cuda, "current_device"), *_compat.device_switch_points()]


@contextlib.contextmanager
def answering_for(target: str) -> Iterator[None]:
    """Has this thread's questions about the GPU answered for a target other than the current."""
    if not is_gpu(target) or (
        torch.cuda.is_available() and target_of(torch.device("cuda")) == target
    ):
        yield
        return
    architecture = int(target.removeprefix("sm_"))
    properties = _Properties(architecture)
    driver = types.SimpleNamespace(
        get_current_target=lambda: _compat.gpu_target(architecture),
        get_current_device=lambda: 0,
        get_active_torch_device=lambda: torch.device("cuda", 0),
        utils=types.SimpleNamespace(get_device_properties=properties.for_triton),
    )
    answers: dict[tuple[Any, str], Any] = {
        (torch.cuda, "get_device_properties"): properties,
        (torch.cuda, "get_device_capability"): (properties.major, properties.minor),
        _compat.active_driver_point(): driver,
        **dict.fromkeys(_device_index_points(), 0),
    }
    with _questions:
        outer, _pretence.answers = _pretence.answers, answers
        try:
            yield
        finally:
            _pretence.answers = outer
