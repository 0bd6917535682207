"""The kinds of device that a bundle is built for."""

import contextlib
import re
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _compat, _native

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
_one_pretence = threading.RLock()


def is_gpu(target: str) -> bool:
    return target.startswith("sm_")


def target_of(device: torch.device) -> str:
    if device.type == "cpu":
        return str(_native.function("bundle.cpu_target")())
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


@contextlib.contextmanager
def answering_for(target: str) -> Iterator[None]:
    """Has this thread's questions about the GPU answered for a target other than the current."""
    if not is_gpu(target) or (
        torch.cuda.is_available() and target_of(torch.device("cuda")) == target
    ):
        yield
        return
    from unittest import mock

    architecture = int(target.removeprefix("sm_"))
    properties, thread = _Properties(architecture), threading.get_ident()
    driver = types.SimpleNamespace(
        get_current_target=lambda: _compat.gpu_target(architecture),
        get_current_device=lambda: 0,
        get_active_torch_device=lambda: torch.device("cuda", 0),
        utils=types.SimpleNamespace(get_device_properties=properties.for_triton),
    )

    def here(answer: Any, elsewhere: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (
            answer if threading.get_ident() == thread else elsewhere(*args, **kwargs)
        )

    answers: dict[tuple[Any, str], Any] = {
        (torch.cuda, "get_device_properties"): properties,
        (torch.cuda, "get_device_capability"): (properties.major, properties.minor),
    }
    with _one_pretence, contextlib.ExitStack() as stack:
        if not torch.cuda.is_available():
            answers |= dict.fromkeys(
                [(torch.cuda, "current_device"), *_compat.device_switch_points()], 0
            )
            was_pretending = _native.bridge().pretend_gpu(True)
            stack.callback(_native.bridge().pretend_gpu, was_pretending)
        for (owner, name), answer in answers.items():
            stack.enter_context(mock.patch.object(owner, name, here(answer, getattr(owner, name))))
        owner, name = _compat.active_driver_point()
        active = property(here(driver, getattr(owner, name).fget))
        stack.enter_context(mock.patch.object(owner, name, active))
        yield
