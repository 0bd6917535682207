"""Liger's functional API, and the modules and functions that `liger_kernel.transformers` exports.

What needs a process group is left out.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

from . import Arguments, Case, Library, filled
from liger_cases import CASES, EXPERTS, SETTINGS, STREAMS, VOCABULARY, Inputs

PACKAGE = "liger_kernel.transformers"
WIDTH = SETTINGS[0].width
# Sinkhorn's iterations are unrolled, and the default of 20 takes long to compile.
SINKHORN = {"tmax": 2}


def arguments_of(name: str, *positions: int) -> Arguments:
    """The arguments of the Function that the tests call `name`, or those at `positions`."""

    def arguments(t: Inputs) -> tuple[Any, ...]:
        every = CASES[name].arguments(t)
        return tuple(every[position] for position in positions) if positions else every

    return arguments


def function(name: str, arguments: Arguments | None = None, **keywords: Any) -> Case:
    return Case(f"{PACKAGE}.functional:liger_{name}", arguments or arguments_of(name), keywords)


def module(name: str, arguments: Arguments, *args: Any, **kwargs: Any) -> Case:
    path = f"{PACKAGE}.{name}" if ":" in name else f"{PACKAGE}:{name}"
    return Case(path, arguments, construct=lambda cls, t: filled(cls(*args, **kwargs), t))


def config(activation: str = "silu", intermediate_size: int = 128) -> SimpleNamespace:
    return SimpleNamespace(
        hidden_size=WIDTH,
        intermediate_size=intermediate_size,
        hidden_act=activation,
        hidden_activation=activation,
        mlp_bias=False,
        mlp_multipliers=(0.5, 2.0),
        num_experts=EXPERTS,
    )


def tokens(t: Inputs) -> tuple[torch.Tensor]:
    return (t.leaf(2, t.rows // 2, t.width),)


def around_layer(layer: Callable[..., Any]) -> Arguments:
    def arguments(t: Inputs) -> tuple[Any, ...]:
        streams, *coefficients = CASES["mhc_coeffs"].arguments(t)[:6]
        return streams, layer, *coefficients

    return arguments


def mhc_apply(t: Inputs) -> tuple[Any, ...]:
    streams, result, after, residual = CASES["mhc_post_res"].arguments(t)
    return streams, result, t.leaf(t.rows, STREAMS, dtype=torch.float32), after, residual


def mhc_module(cls: Any, t: Inputs) -> torch.nn.Module:
    layer = torch.nn.Linear(WIDTH, WIDTH, dtype=t.dtype)
    return cls(layer, hc=STREAMS, c=WIDTH, phi_dtype=t.dtype, **SINKHORN)


def vision_rope(t: Inputs) -> tuple[Any, ...]:
    q, k, frequencies = CASES["llama4_rope"].arguments(t)
    return q, k, frequencies[None, :, None]


def distillation(t: Inputs) -> tuple[Any, ...]:
    return *CASES["fused_linear_jsd"].arguments(t), t.indices(VOCABULARY, t.rows)


FUNCTIONS = [
    function("attn_res"),
    function("cross_entropy"),
    function("dyt"),
    function("fused_add_rms_norm"),
    function("fused_linear_cross_entropy"),
    function("fused_linear_jsd"),
    function("fused_linear_kl_div"),
    function("fused_linear_score_centering"),
    function("fused_neighborhood_attention", arguments_of("neighborhood_attention")),
    function("geglu"),
    function("group_norm"),
    function("jsd"),
    function("kl_div"),
    function("layer_norm"),
    function("mhc_apply", mhc_apply),
    function("mhc_coeffs", arguments_of("mhc_coeffs", *range(6)), **SINKHORN),
    function("mhc_forward", around_layer(F.silu), **SINKHORN),
    function("mhc_post_res"),
    function("mhc_pre"),
    function("modulated_rms_norm"),
    function("multi_token_attention"),
    function("poly_norm"),
    function("qwen2vl_mrope"),
    function("relu_squared"),
    function("rms_norm"),
    function("rope"),
    function("softmax"),
    function("sparsemax"),
    function("swiglu"),
    function("tvd"),
    Case(f"{PACKAGE}:liger_rotary_pos_emb", arguments_of("rope")),
    Case(f"{PACKAGE}:liger_llama4_text_rotary_pos_emb", arguments_of("llama4_rope")),
    Case(f"{PACKAGE}:liger_llama4_vision_rotary_pos_emb", vision_rope),
    Case(f"{PACKAGE}.grpo_loss:triton_grpo_loss", arguments_of("grpo_loss")),
]

# A subclass that only changes its base's defaults is left out, as it would count one forward twice.
MODULES = [
    module("LigerExperts", arguments_of("fused_moe", 0, 3, 4), config(intermediate_size=32)),
    module("LigerMLP", tokens, config()),
    module("LigerFalconH1MLP", tokens, config()),
    Case(f"{PACKAGE}:LigerMHC", arguments_of("mhc_pre", 0), construct=mhc_module),
    module("fused_neighborhood_attention:LigerFusedNeighborhoodAttention", tokens, WIDTH, 1),
    module("LigerBlockSparseTop2MLP", tokens, config()),
    module("LigerCrossEntropyLoss", arguments_of("cross_entropy", 0, 1)),
    module("LigerDyT", tokens, WIDTH),
    module(
        "experimental.embedding:LigerEmbedding", arguments_of("embedding", 1), VOCABULARY, WIDTH
    ),
    module("LigerFalconH1SwiGLUMLP", tokens, config()),
    module("LigerFusedAddRMSNorm", arguments_of("fused_add_rms_norm", 0, 1), WIDTH),
    module("LigerFusedCETVDLoss", arguments_of("fused_ce_tvd")),
    module("LigerFusedLinearCrossEntropyLoss", arguments_of("fused_linear_cross_entropy", 1, 0, 2)),
    module("LigerFusedLinearJSD", distillation),
    module("LigerFusedLinearKLDivLoss", arguments_of("fused_linear_kl_div")),
    module("LigerFusedLinearScoreCenteringLoss", arguments_of("fused_linear_score_centering")),
    module("LigerGEGLUMLP", tokens, config("gelu_pytorch_tanh")),
    module("group_norm:LigerGroupNorm", arguments_of("group_norm", 0), 6, 3),
    module("LigerJSD", arguments_of("jsd")),
    module("LigerKLDIVLoss", arguments_of("kl_div"), reduction="batchmean"),
    module("LigerLayerNorm", tokens, WIDTH, bias=True),
    module("LigerModulatedRMSNorm", arguments_of("modulated_rms_norm", 0, 2, 3), WIDTH),
    module(
        "LigerMultiTokenAttention", arguments_of("multi_token_attention", 0), 2, 2, 3, padding=1
    ),
    module("LigerPhi3SwiGLUMLP", tokens, config()),
    module("LigerPolyNorm", tokens),
    module("LigerQwen3MoeSwiGLUMLP", tokens, config()),
    module("LigerReLUSquared", tokens),
    module("LigerRMSNorm", tokens, WIDTH),
    module("LigerRMSNormForMuseGlimmer", tokens, WIDTH),
    module("LigerSoftmax", tokens),
    module("LigerSparsemax", tokens),
    module("LigerSwiGLUMLP", tokens, config()),
    module("LigerTiledGEGLUMLP", tokens, config("gelu_pytorch_tanh"), num_shards=2),
    module("LigerTiledSwiGLUMLP", tokens, config(), num_shards=2),
    module("LigerTVDLoss", arguments_of("tvd")),
    module("LigerVocabParallelCrossEntropy", arguments_of("vocab_parallel_cross_entropy", 0, 1)),
]

LIBRARY = Library(
    "Liger",
    "liger_kernel",
    "liger-kernel",
    (SETTINGS[0], SETTINGS[1]),
    [*FUNCTIONS, *MODULES],
    runs_on_cpu=True,
)
