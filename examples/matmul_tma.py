"""The op of matmul.py, with tensor descriptors that the host makes.

On Hopper and later GPUs, the Tensor Memory Accelerator (TMA) then moves whole tiles. It reads zeros
and drops writes beyond a tensor's edge, so the kernel needs no offsets and no masks.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from matmul import DEVICE, STEP_BYTES, activate, check_arguments, reference, tile_corner
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_triton_ffi as tff

ALIGNMENT = 16  # bytes


def set_block_shapes(arguments: dict[str, Any]) -> None:
    """A descriptor holds its tile's shape, which is known only once a config is chosen."""
    rows, columns, step = arguments["BLOCK_M"], arguments["BLOCK_N"], arguments["BLOCK_K"]
    arguments["a"].block_shape = [rows, step]
    arguments["b"].block_shape = [step, columns]
    arguments["out"].block_shape = [rows, columns]


@triton.autotune(
    configs=[
        triton.Config(
            {"BLOCK_M": rows, "BLOCK_N": columns},
            num_warps=warps,
            num_stages=stages,
            pre_hook=set_block_shapes,
        )
        for rows, columns, warps, stages in [(64, 64, 4, 4), (128, 128, 8, 4), (128, 256, 8, 3)]
    ],
    # Triton adds the dtypes of tensors to the key, but not of descriptors. BLOCK_K stands in.
    key=["m", "n", "k", "BLOCK_K"],
)
@triton.jit
def matmul_tma_kernel(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    top, left = tile_corner(m, n, BLOCK_M, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        total = tl.dot(a.load([top, start]), b.load([start, left]), total, input_precision="ieee")
    out.store([top, left], activate(total, ACTIVATION).to(out.dtype))


def describe(name: str, x: Tensor) -> TensorDescriptor:
    multiple = ALIGNMENT // x.element_size()
    if x.stride(1) != 1:
        raise ValueError(
            f"matmul_tma: expected {name} to have contiguous rows, but its strides are "
            f"{x.stride()}. Call .contiguous(), or use matmul."
        )
    if x.stride(0) % multiple != 0:
        raise ValueError(
            f"matmul_tma: expected the row stride of {name} to be a multiple of {multiple} "
            f"elements, but got {x.stride(0)}. Pad its rows, or use matmul."
        )
    # Torch aligns what it allocates, and a plan can guard an offset but not data_ptr().
    if x.storage_offset() % multiple != 0:
        raise ValueError(
            f"matmul_tma: expected the storage offset of {name} to be a multiple of {multiple} "
            f"elements, but got {x.storage_offset()}. Call .clone(), or use matmul."
        )
    return TensorDescriptor.from_tensor(x, block_shape=[1, 1])  # until set_block_shapes runs


@tff.op("examples::matmul_tma", mutates_args=())
def matmul_tma(a: Tensor, b: Tensor, activation: str = "none") -> Tensor:
    """`activation(a @ b)`. Rows, the result's too, must be contiguous and 16-byte aligned."""
    check_arguments("matmul_tma", a, b, activation)
    (m, k), n = a.shape, b.shape[1]
    if a.numel() == 0 or b.numel() == 0:  # a descriptor cannot be empty
        return a.new_zeros(m, n)
    out = a.new_empty(m, n)
    descriptors = describe("'a'", a), describe("'b'", b), describe("the result", out)

    def grid(config: dict[str, int]) -> tuple[int]:
        return (triton.cdiv(m, config["BLOCK_M"]) * triton.cdiv(n, config["BLOCK_N"]),)

    step = STEP_BYTES // a.element_size()
    matmul_tma_kernel[grid](*descriptors, m, n, k, activation, BLOCK_K=step)
    return out


def main() -> None:
    m, n, k = (2000, 3000, 1008) if DEVICE == "cuda" else (70, 88, 104)
    a = torch.randn(m, k, device=DEVICE, dtype=torch.float16)
    b = torch.randn(k, n, device=DEVICE, dtype=torch.float16) / k**0.5
    ours = matmul_tma(a, b, "gelu")
    torch.testing.assert_close(ours.double(), reference(a, b, "gelu"), rtol=1e-3, atol=1e-3)
    print(f"examples::matmul_tma on {DEVICE}: matches PyTorch\n")
    print(tff.explain(matmul_tma, a, b, "gelu"))


if __name__ == "__main__":
    main()
