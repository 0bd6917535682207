"""Launches the add kernel straight from C."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import torch
import triton
from torch import Tensor

from plain import BLOCK, add_kernel
from timing import CALLS, Batch


def bare_batch(x: Tensor, y: Tensor, out: Tensor) -> Batch:
    count = out.numel()
    blocks = triton.cdiv(count, BLOCK)
    compiled = add_kernel[(blocks,)](x, y, torch.empty_like(out), count, BLOCK=BLOCK)
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), f"{folder}/bare_launch.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        launch_add = ctypes.CDLL(library).launch_add
    addresses = (torch.cuda.current_stream().cuda_stream, *(t.data_ptr() for t in (x, y, out)))
    arguments = (
        ctypes.CDLL("libcuda.so.1").cuLaunchKernel,
        ctypes.c_void_p(compiled.function),
        blocks,
        32 * compiled.metadata.num_warps,
        *map(ctypes.c_void_p, addresses),
        count,
        CALLS,
    )

    def batch() -> None:
        if status := launch_add(*arguments):
            raise RuntimeError(f"cuLaunchKernel failed with CUDA error {status}")

    return batch
