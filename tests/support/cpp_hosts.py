"""The kernels of cpp_hosts.cc, and the function that it compiles to."""

from pathlib import Path

import triton
import triton.language as tl

import torch_triton_ffi as tff

from sample_kernels import affine_kernel


@tff.jit
@triton.autotune(
    [triton.Config({"BLOCK": 64}, num_warps=1), triton.Config({"BLOCK": 256}, num_warps=2)],
    key=["count"],
    restore_value=["total"],
)
@triton.jit
def _tuned_kernel(x, total, count, BLOCK: tl.constexpr, MODE: tl.constexpr = "plus"):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + index, index < count)
    if MODE == "minus, which is a long string":
        value = -value
    tl.store(total + index, tl.load(total + index, index < count) + value, index < count)


@tff.jit
@triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["count"])})
@triton.jit
def guessed_kernel(out, terms, count, TYPE: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(out + index, (index * terms[0] + terms[1]).to(TYPE), index < count)


affine = tff.jit(affine_kernel)


def wrapped(stub="_host", kernels=(affine, _tuned_kernel, guessed_kernel)):
    return tff.wrap(kernels, Path(__file__).with_suffix(".cc"), extra_cflags=["-O0"])(stub)


host = wrapped()
