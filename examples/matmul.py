"""An autotuned matmul with a fused activation, for operands of any size and strides."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

import torch_triton_ffi as tff

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
ACTIVATIONS = {"none": lambda x: x, "relu": F.relu, "gelu": F.gelu}
# A step along k is fixed in bytes, so that a config needs the same shared memory for every dtype.
STEP_BYTES = 128


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # tl.maximum would lose a NaN
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.5**0.5))
    return x


@triton.jit
def tile_corner(
    m: tl.tensor, n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first row and column of this program's tile of the result."""
    # Programs sweep a band of rows column by column, so those that run together share operands
    # in the L2 cache. The last band may be lower.
    BAND: tl.constexpr = 8
    tiles_in_band = BAND * tl.cdiv(n, BLOCK_N)
    top = tl.program_id(0) // tiles_in_band * BAND
    place = tl.program_id(0) % tiles_in_band
    height = tl.minimum(tl.cdiv(m, BLOCK_M) - top, BAND)
    return (top + place % height) * BLOCK_M, place // height * BLOCK_N


@triton.autotune(
    configs=[
        triton.Config({"BLOCK_M": 64, "BLOCK_N": 64}, num_warps=4, num_stages=4),
        triton.Config({"BLOCK_M": 64, "BLOCK_N": 128}, num_warps=4, num_stages=3),
        triton.Config({"BLOCK_M": 128, "BLOCK_N": 128}, num_warps=8, num_stages=4),
    ],
    key=["m", "n", "k"],
)
@triton.jit
def matmul_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    a_row_stride: tl.tensor,
    a_column_stride: tl.tensor,
    b_row_stride: tl.tensor,
    b_column_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    top, left = tile_corner(m, n, BLOCK_M, BLOCK_N)
    # An index times a stride can pass 2**31 even where both fit in 32 bits.
    rows = (top + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    columns = (left + tl.arange(0, BLOCK_N)).to(tl.int64)[None, :]
    a_rows = a + rows * a_row_stride
    b_columns = b + columns * b_column_stride

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        inner = (start + tl.arange(0, BLOCK_K)).to(tl.int64)
        across, down = inner[None, :], inner[:, None]
        a_tile = tl.load(a_rows + across * a_column_stride, (rows < m) & (across < k), other=0.0)
        b_tile = tl.load(b_columns + down * b_row_stride, (down < k) & (columns < n), other=0.0)
        # The default would round float32 to TF32. This has no effect on 16-bit operands.
        total = tl.dot(a_tile, b_tile, total, input_precision="ieee")
    tl.store(out + rows * n + columns, activate(total, ACTIVATION), (rows < m) & (columns < n))


def check_arguments(name: str, a: Tensor, b: Tensor, activation: str) -> None:
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(
            f"{name}: expected shapes [m, k] and [k, n], but got {list(a.shape)} and "
            f"{list(b.shape)}."
        )
    if a.dtype not in DTYPES or b.dtype != a.dtype:
        raise TypeError(
            f"{name}: expected 'a' and 'b' to share one of the dtypes {DTYPES}, but got "
            f"{a.dtype} and {b.dtype}. Convert them with .to()."
        )
    if activation not in ACTIVATIONS:
        raise ValueError(
            f"{name}: expected 'activation' to be one of {list(ACTIVATIONS)}, but got "
            f"{activation!r}."
        )


@tff.op("examples::matmul", mutates_args=())
def matmul(a: Tensor, b: Tensor, activation: str = "none") -> Tensor:
    """`activation(a @ b)`, summed in float32 and rounded once."""
    check_arguments("matmul", a, b, activation)
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)
    if out.numel() == 0:
        return out

    def grid(config: dict[str, int]) -> tuple[int]:
        return (triton.cdiv(m, config["BLOCK_M"]) * triton.cdiv(n, config["BLOCK_N"]),)

    step = STEP_BYTES // a.element_size()
    matmul_kernel[grid](a, b, out, m, n, k, *a.stride(), *b.stride(), activation, BLOCK_K=step)
    return out


def reference(a: Tensor, b: Tensor, activation: str = "none") -> Tensor:
    return ACTIVATIONS[activation](a.double() @ b.double())


def main() -> None:
    m, n, k = (2000, 3000, 1008) if DEVICE == "cuda" else (70, 90, 100)
    x = torch.randn(m, k, device=DEVICE, dtype=torch.float16)
    weight = torch.randn(n, k, device=DEVICE, dtype=torch.float16) / k**0.5
    arguments = (x, weight.t(), "gelu")
    ours = matmul(*arguments)
    torch.testing.assert_close(ours.double(), reference(*arguments), rtol=1e-3, atol=1e-3)
    print(f"examples::matmul on {DEVICE}: matches PyTorch\n")
    print(tff.explain(matmul, *arguments))


if __name__ == "__main__":
    main()
