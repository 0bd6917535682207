"""Targets: the kinds of device that a bundle is built for, such as "sm_90" or "x86-64".

A host function may choose its launch by the GPU that it runs on. `answering_for` lets it run for a
GPU that this machine does not have.
"""

import contextlib
import re
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .. import _compat, _native
from .._errors import TffValueError
from .._patches import in_torch, in_triton
from .._patches.registry import Wrap

_GPU = re.compile(r"sm_([1-9]\d{1,2})a?")
# For the largest common GPU of each architecture: its number of multiprocessors, and the most bytes
# of shared memory that a block can have.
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
    """The canonical name of a target that a user gave. For example, "sm_90a" becomes "sm_90"."""
    if target == "cpu":
        return target_of(torch.device("cpu"))
    if target == "x86-64" and target_of(torch.device("cpu")).startswith("x86-64"):
        return "x86-64"
    if isinstance(target, str) and (match := _GPU.fullmatch(target)):
        return f"sm_{match[1]}"
    got = "a tensor" if isinstance(target, torch.Tensor) else repr(target)
    raise TffValueError(
        f"tff.precompile: expected a 'target' such as 'sm_90' or 'cpu', but got {got}. If it is an "
        "argument of the op, pass it by position."
    )


def local_device(target: str) -> torch.device | None:
    """A device of this machine that matches the target, preferably the current GPU, or None."""
    if not is_gpu(target):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        return None
    indices = [torch.cuda.current_device(), *range(torch.cuda.device_count())]
    devices = (torch.device("cuda", index) for index in indices)
    return next((device for device in devices if target_of(device) == target), None)


def most_shared_bytes(target: str) -> int | None:
    """The most shared memory that a block can have on the target, or None if that is unknown."""
    return _GPUS.get(int(target.removeprefix("sm_")), (None, None))[1] if is_gpu(target) else None


class _Properties:
    """Stands in for the result of `torch.cuda.get_device_properties`."""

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


class _Answers(NamedTuple):
    """What a thread that precompiles for another GPU gets when it asks about the current one."""

    properties: _Properties
    driver: types.SimpleNamespace
    device_index: int = 0


class _Thread(threading.local):
    answers: _Answers | None = None


_thread = _Thread()


def _answering(question: str) -> Wrap:
    """Gives a precompiling thread that field of its answers, and any other the real answer."""

    def wrap(real: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (
            getattr(_thread.answers, question) if _thread.answers else real(*args, **kwargs)
        )

    return wrap


@contextlib.contextmanager
def answering_for(target: str) -> Iterator[None]:
    """Makes torch and Triton tell this thread that its GPU is a `target`, if it is not one."""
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
    with contextlib.ExitStack() as patches:
        if not torch.cuda.is_available():
            index, pretend_gpu = _answering("device_index"), _native.bridge().pretend_gpu
            patches.enter_context(in_torch.current_device.applied(index, pretend_gpu))
        patches.enter_context(in_torch.device_properties.applied(_answering("properties")))
        patches.enter_context(in_triton.active_driver.applied(_answering("driver")))
        outer, _thread.answers = _thread.answers, _Answers(properties, driver)
        try:
            yield
        finally:
            _thread.answers = outer
