"""The public functions and modules of torchao that launch Triton kernels on one Hopper GPU.

Those for Blackwell, for several GPUs or for its compiled extension are left out, and so are the
integer matmuls of `torchao.kernel`, which launch Triton only if an environment variable says so.
"""

import pkgutil
from typing import Any

import torch

from . import Arguments, Case, Library, filled
from liger_cases import Inputs, Setting

FP8 = torch.float8_e4m3fn
BLOCK, WIDTH, GROUPS, HEADS, HEAD_WIDTH = 128, 256, 2, 2, 64

BLOCKWISE = "torchao.kernel.blockwise_quantization"
BLOCKWISE_TRAINING = "torchao.prototype.blockwise_fp8_training"
NO_COMPILE = "torchao.prototype.float8nocompile"
TENSORWISE = f"{NO_COMPILE}.kernels.fp8_dynamic_tensorwise"
MOE = "torchao.prototype.moe_training"
ATTENTION = "torchao.prototype.attention.quantization"
INT8_TRAINING = "torchao.prototype.quantized_training"
MX = "torchao.prototype.mx_formats.kernels"


def functions(module: str, arguments: Arguments, *names: str) -> list[Case]:
    return [Case(f"{module}:{name}", arguments) for name in names]


def matrix(t: Inputs) -> tuple[torch.Tensor]:
    return (t.data(t.rows, t.width),)


def fp8(t: Inputs, *shape: int) -> torch.Tensor:
    return t.data(*shape, dtype=FP8)


def scales(t: Inputs, *shape: int) -> torch.Tensor:
    return t.data(*shape, dtype=torch.float32).abs() + 0.5


def integers(t: Inputs, *shape: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    return t.indices(128, *shape).to(dtype)


def group_ends(t: Inputs, length: int) -> torch.Tensor:
    return torch.tensor([length // 2, length], dtype=torch.int32, device=t.device)


def expert_weights(t: Inputs) -> tuple[torch.Tensor]:
    return (t.data(GROUPS, t.rows, t.width).transpose(1, 2),)


def blockwise_gemm(t: Inputs) -> tuple[torch.Tensor, ...]:
    blocks = t.width // BLOCK
    left = fp8(t, t.rows, t.width), scales(t, t.rows, blocks)
    return *left, fp8(t, BLOCK, t.width), scales(t, 1, blocks)


def training_gemm(t: Inputs, right_scales: torch.Tensor) -> tuple[torch.Tensor, ...]:
    left_scales = scales(t, t.width // BLOCK, t.rows).t()
    return fp8(t, t.rows, t.width), fp8(t, WIDTH, t.width).t(), left_scales, right_scales


def tensorwise(t: Inputs) -> tuple[Any, ...]:
    config = pkgutil.resolve_name("torchao.float8.float8_training_tensor:LinearMMConfig")
    return *matrix(t), FP8, config()


def heads(t: Inputs, count: int = 3) -> tuple[torch.Tensor, ...]:
    return tuple(t.data(1, HEADS, t.rows, HEAD_WIDTH) for _ in range(count))


def heads_and_angles(t: Inputs) -> tuple[torch.Tensor, ...]:
    angles = t.data(t.rows, HEAD_WIDTH)
    return *(t.data(1, t.rows, HEADS, HEAD_WIDTH) for _ in range(3)), angles.cos(), angles.sin()


def int8_mm(t: Inputs) -> tuple[torch.Tensor, ...]:
    left, right = (integers(t, rows, t.width, dtype=torch.int8) for rows in (t.rows, BLOCK))
    return left, right.t(), t.data(t.rows, 1), t.data(1, BLOCK)


def tokens_per_expert(t: Inputs) -> torch.Tensor:
    return torch.tensor([t.rows - 40, 40], dtype=torch.int32, device=t.device)


def tokens(t: Inputs) -> tuple[torch.Tensor]:
    return (t.matrix(),)


def blockwise_inference_linear(cls: Any, t: Inputs) -> torch.nn.Module:
    layer = cls(t.width, BLOCK).requires_grad_(False)
    layer.weight.copy_(t.normal(*layer.weight.shape))
    layer.scale.fill_(0.5)
    # The constructor does not store its dtype, and the forward refuses the class's default.
    layer.dtype = FP8
    return layer


def blockwise_training_linear(cls: Any, t: Inputs) -> torch.nn.Module:
    return filled(cls(t.width, WIDTH, bias=False, use_triton=True), t)


def tensorwise_linear(cls: Any, t: Inputs) -> torch.nn.Module:
    config = pkgutil.resolve_name("torchao.float8:Float8LinearConfig")
    return cls.from_float(filled(torch.nn.Linear(t.width, BLOCK, bias=False), t), config())


def int8_linear(cls: Any, t: Inputs) -> torch.nn.Module:
    config = pkgutil.resolve_name(f"{INT8_TRAINING}:Int8MixedPrecisionTrainingConfig")
    return filled(cls(t.width, BLOCK, config=config()), t)


MODULES = [
    Case(
        f"{BLOCKWISE_TRAINING}.linear:Float8BlockwiseLinear",
        tokens,
        construct=blockwise_training_linear,
    ),
    Case(
        f"{NO_COMPILE}.float8nocompile_linear:Float8LinearNoCompile",
        tokens,
        construct=tensorwise_linear,
    ),
    Case(
        f"{INT8_TRAINING}.int8_mixed_precision:Int8MixedPrecisionTrainingLinear",
        tokens,
        construct=int8_linear,
    ),
    Case(
        "torchao.prototype.blockwise_fp8_inference.blockwise_linear:BlockwiseQuantLinear",
        matrix,
        construct=blockwise_inference_linear,
    ),
]
PRODUCTS = [
    Case(f"{BLOCKWISE}:blockwise_fp8_gemm", blockwise_gemm),
    Case(
        f"{BLOCKWISE_TRAINING}.kernels:triton_fp8_gemm_1x128_128x128",
        lambda t: training_gemm(t, scales(t, WIDTH // BLOCK, t.width // BLOCK).t()),
    ),
    Case(
        f"{BLOCKWISE_TRAINING}.kernels:triton_fp8_gemm_1x128_128x1",
        lambda t: training_gemm(t, scales(t, t.width // BLOCK, WIDTH)),
    ),
    Case(f"{INT8_TRAINING}.int8_mm:scaled_int8_mm", int8_mm),
    # `triton_mixed_mm` is left out. It reads past the end of its scales, so its result varies.
    Case(
        "torchao.prototype.common.triton.matmul:matmul",
        lambda t: (*matrix(t), t.data(t.width, BLOCK)),
    ),
]
CASTS = [
    *functions(BLOCKWISE, matrix, "fp8_blockwise_act_quant", "fp8_blockwise_weight_quant"),
    Case(
        f"{BLOCKWISE}:fp8_blockwise_weight_dequant",
        lambda t: (fp8(t, t.rows, t.width), scales(t, t.rows // BLOCK, t.width // BLOCK)),
    ),
    *functions(
        f"{BLOCKWISE_TRAINING}.kernels",
        matrix,
        "triton_fp8_blockwise_act_quant_lhs",
        "triton_fp8_blockwise_act_quant_rhs",
        "triton_fp8_blockwise_act_quant_transposed_lhs",
        "triton_fp8_blockwise_weight_quant_rhs",
        "triton_fp8_blockwise_weight_quant_transposed_rhs",
    ),
    *functions(
        TENSORWISE,
        tensorwise,
        "hp_to_fp8_row_major",
        "hp_to_fp8_col_major",
        "hp_to_fp8_col_major_t",
        "hp_to_fp8_row_and_col_major",
        "hp_to_fp8_row_major_t_and_non_t",
        "hp_to_fp8_col_major_t_and_non_t",
    ),
    # Its kernel has the mask of its store transposed, so only a square result is fully written.
    Case(
        f"{TENSORWISE}:hp_to_fp8_row_major_t",
        lambda t: (t.data(t.rows, t.rows), *tensorwise(t)[1:]),
    ),
    Case(f"{MX}:triton_mx_block_rearrange", lambda t: (integers(t, t.rows, 8),)),
    Case(
        f"{MX}:triton_mxfp8_dequant_dim0",
        lambda t: (fp8(t, t.rows, t.width), integers(t, t.rows, t.width // 32), t.dtype),
    ),
]
EXPERTS = [
    *functions(
        f"{BLOCKWISE_TRAINING}.deepgemm_quant",
        expert_weights,
        "triton_fp8_blockwise_weight_quant_grouped_rhs_deepgemm",
        "triton_fp8_blockwise_weight_quant_grouped_transposed_rhs_deepgemm",
    ),
    Case(
        f"{BLOCKWISE_TRAINING}.deepgemm_quant:triton_fp8_blockwise_act_quant_k_grouped_deepgemm",
        lambda t: (*matrix(t), group_ends(t, t.rows)),
    ),
    *functions(
        f"{MOE}.kernels.float8_rowwise",
        expert_weights,
        "triton_fp8_rowwise_3d_transpose_rhs",
        "triton_fp8_rowwise_3d_transpose_rhs_fused_reduction",
        "triton_fp8_colwise_3d_scale_and_cast",
    ),
    Case(f"{MOE}.kernels.float8_rowwise:triton_fp8_rowwise_2d_scale_and_cast", matrix),
    Case(
        f"{MOE}.kernels.jagged_float8_scales:triton_fp8_per_group_rowwise_scales",
        lambda t: (*matrix(t), group_ends(t, t.width)),
    ),
    Case(
        f"{MOE}.kernels.jagged_float8_scales:triton_fp8_per_group_colwise_scales",
        lambda t: (*matrix(t), group_ends(t, t.rows)),
    ),
    Case(
        f"{MOE}.kernels.jagged_float8_scales:triton_fp8_per_group_colwise_scales_dual",
        lambda t: (*matrix(t), *matrix(t), group_ends(t, t.rows)),
    ),
    Case(
        f"{MOE}.kernels.mxfp8.quant:triton_mx_block_rearrange_2d_M_groups",
        lambda t: (integers(t, t.rows, 8), group_ends(t, t.rows)),
    ),
    Case(
        f"{MOE}.kernels.mxfp8.quant:triton_mx_block_rearrange_2d_K_groups",
        lambda t: (integers(t, t.rows, 8), group_ends(t, 8)),
    ),
    Case(
        f"{MOE}.kernels.mxfp8.quant:triton_mx_block_rearrange_per_group_3d",
        lambda t: (integers(t, GROUPS, t.rows, 8),),
    ),
    Case(
        f"{MOE}.ep.kernels:generate_permute_indices",
        lambda t: (tokens_per_expert(t), GROUPS, 1, t.rows + GROUPS * 16, 16),
    ),
    Case(
        f"{MOE}.ep.permute:permute_and_pad",
        lambda t: (t.matrix(), tokens_per_expert(t), 1, GROUPS, 16),
    ),
]
ATTENTION_CASTS = [
    Case(f"{ATTENTION}.triton_qkv_quantization:triton_fp8_sdpa_quantize", heads),
    Case(
        f"{ATTENTION}.triton_rope_qkv_quantization:triton_fp8_rope_sdpa_quantize", heads_and_angles
    ),
    Case(f"{ATTENTION}.triton_hadamard_qkv_quantization:triton_fp8_hadamard_sdpa_quantize", heads),
    Case(
        f"{ATTENTION}.triton_hadamard_rope_qkv_quantization:triton_fp8_hadamard_rope_sdpa_quantize",
        heads_and_angles,
    ),
    Case(f"{ATTENTION}.triton_hadamard_utils:inverse_hadamard_transform", lambda t: heads(t, 1)),
    Case(
        "torchao.prototype.fp8_sdpa_inference.fp8_sdpa_quantization:fp8_sdpa_quantize_func", heads
    ),
]

LIBRARY = Library(
    "torchao",
    "torchao",
    "torchao",
    (Setting(2 * BLOCK, WIDTH, torch.bfloat16), Setting(4 * BLOCK, WIDTH, torch.bfloat16)),
    [*MODULES, *PRODUCTS, *ATTENTION_CASTS, *CASTS, *EXPERTS],
)
