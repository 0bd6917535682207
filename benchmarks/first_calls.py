"""First calls, in processes that have imported only torch, Triton and torch_triton_ffi."""

import os
import subprocess
import sys
import tempfile

import torch

import torch_triton_ffi as tff

from plain import plain_add
from timing import Figures, in_a_new_process, seconds_of


def ours(device: str) -> Figures:
    x = torch.randn(16, 100, device=device)
    first, later = (
        tff.op(f"bench::{name}", plain_add, mutates_args=(), strict=True) for name in "ab"
    )
    if device == "cuda":
        plain_add(x, x)  # leaves Triton nothing to compile
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["TFF_CACHE_DIR"] = empty_cache  # the native libraries are loaded already
        figures = {"the process's first op": seconds_of(first, x, x)}
        if device == "cuda":
            return figures | {"a later op": seconds_of(later, x, x)}
        return figures | {
            "tff.add, later": seconds_of(tff.add, x, x),
            "tff.softmax, later": seconds_of(tff.softmax, x),
        }


def torchs_own() -> Figures:
    """A custom op that does next to nothing. Its first call imports Dynamo, as ours does."""
    op = torch.library.custom_op(
        "bench::clone", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    return {"a first custom_op": seconds_of(op, torch.randn(16))}


def measure(device: str) -> Figures:
    build = [sys.executable, "-m", "torch_triton_ffi", "build"]
    subprocess.run(build, check=True, capture_output=True)
    calls = (f"ours({device!r})", "torchs_own()")
    return {
        name: value for call in calls for name, value in in_a_new_process(__name__, call).items()
    }
