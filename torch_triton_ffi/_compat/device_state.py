"""The functions of torch that use a CUDA stream or a generator without calling an op.

Torch's modes cannot see these calls, so trace/code_watch.py looks out for them.
"""

import inspect
from types import CodeType
from typing import Any

import torch

# The files whose Python calls C++ to synchronise, or to read a GPU's generator.
FILES_THAT_USE_CUDA_STATE = (torch.cuda.__file__, torch.accelerator.__file__)


def cuda_synchronisations() -> list[Any]:
    """The functions through which Python orders, waits for or asks about CUDA work.

    One written in Python is given by its code object, and one written in C++ by its name.
    """
    builtins = ["_cuda_synchronize", "_cuda_getCurrentStream", "_accelerator_synchronizeDevice"]
    methods = {
        torch.cuda.Stream: ("wait_event", "wait_stream", "record_event", "synchronize", "query"),
        torch.cuda.Event: ("record", "wait", "synchronize", "query"),
    }
    codes = [getattr(cls, name).__code__ for cls, names in methods.items() for name in names]
    return [*builtins, *codes, torch.cuda.is_current_stream_capturing.__code__]


def random_state_accesses() -> list[CodeType]:
    """The functions through which Python reads or sets a generator of torch's."""
    seeding = ("initial_seed", "manual_seed", "manual_seed_all", "seed")
    names = (*seeding, "get_rng_state", "set_rng_state")
    owners = (torch, torch.random, torch.cuda)
    functions = (getattr(owner, name, None) for owner in owners for name in names)
    return [inspect.unwrap(function).__code__ for function in functions if function]
