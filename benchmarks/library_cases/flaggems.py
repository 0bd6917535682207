"""Common functions of each kind that FlagGems has, called directly.

Most stand in for one ATen op and have no backward of their own, so they get no leaves.
"""

from typing import Any

import torch
import triton

from . import Arguments, Case, Library, filled
from liger_cases import Inputs, Setting

WIDTH, HEADS = 64, 2


def function(name: str, arguments: Arguments, **keywords: Any) -> Case:
    return Case(f"flag_gems:{name}", arguments, keywords)


def matrix(t: Inputs) -> torch.Tensor:
    return t.data(t.rows, t.width)


def matrix_and(*others: Any) -> Arguments:
    return lambda t: (matrix(t), *others)


def matrices(t: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
    return matrix(t), matrix(t)


def affine(t: Inputs, length: int = WIDTH) -> tuple[torch.Tensor, torch.Tensor]:
    return t.data(length), t.data(length)


def batch_norm(t: Inputs) -> tuple[Any, ...]:
    return t.data(t.rows, 4, t.width), *affine(t, 4), t.data(4), t.data(4).abs(), True


def rope(t: Inputs) -> tuple[torch.Tensor, ...]:
    q, k = (t.data(2, t.rows, HEADS, t.width) for _ in range(2))
    angles = t.data(t.rows, t.width // 2)
    return q, k, angles.cos(), angles.sin()


def attention(t: Inputs) -> tuple[torch.Tensor, ...]:
    # Its first configs need heads this wide, and its backward reads whole blocks of 128 tokens.
    return tuple(t.leaf(1, HEADS, 8 * t.rows, 128) for _ in range(3))


def is_sound(config: triton.Config) -> bool:
    """Attention's backward leaves half of a gradient unwritten where these two blocks differ."""
    return config.kwargs.get("BLOCK_M2") in (None, config.kwargs.get("BLOCK_N1"))


POINTWISE = [
    function("add", matrices),
    function("add_", lambda t: (matrix(t), t.data(t.width)), alpha=2),
    function("mul", matrices),
    function("true_divide", matrix_and(3.0)),
    function("pow_tensor_scalar", matrix_and(2.0)),
    function("exp", matrix_and()),
    function("gelu", matrix_and()),
    function("silu", matrix_and()),
    function("clamp", matrix_and(-0.5, 0.5)),
    function("where_self", lambda t: (matrix(t) > 0, *matrices(t))),
    function("masked_fill", lambda t: (matrix(t), matrix(t) > 0, -1.0)),
]
REDUCTIONS = [
    function("sum", matrix_and()),
    function("mean_dim", matrix_and([1])),
    function("amax", matrix_and([0])),
    function("argmax", matrix_and(1)),
    function("var_mean", matrix_and([1])),
    function("vector_norm", matrix_and()),
    function("cumsum", matrix_and(1)),
    function("topk", matrix_and(4)),
]
NORMS = [
    function("layer_norm", lambda t: (matrix(t), [t.width], *affine(t))),
    function("rms_norm", lambda t: (t.matrix(), [t.width], t.vector())),
    function(
        "group_norm", lambda t: (t.data(t.rows, 4, t.width), *affine(t, 4), t.rows, 4, t.width, 2)
    ),
    function("batch_norm", batch_norm),
    function("instance_norm", lambda t: (t.leaf(t.rows, 4, t.width), t.leaf(4), t.leaf(4))),
    function("weight_norm", lambda t: (t.matrix(), t.leaf(t.rows, 1))),
    function("softmax", matrix_and(-1)),
    function("log_softmax", matrix_and(-1)),
    Case(
        "flag_gems:GemsRMSNorm",
        lambda t: (t.matrix(),),
        construct=lambda cls, t: filled(cls(t.width), t),
    ),
]
PRODUCTS = [
    function("scaled_dot_product_attention", attention, is_causal=True),
    function("mm", lambda t: (matrix(t), t.data(t.width, 32))),
    function("bmm", lambda t: (t.data(2, t.rows, t.width), t.data(2, t.width, 32))),
    function("addmm", lambda t: (t.data(32), matrix(t), t.data(t.width, 32))),
    function("mv", lambda t: (matrix(t), t.data(t.width))),
    function("outer", lambda t: (t.leaf(t.rows), t.vector())),
]
FUSED = [
    function("cross_entropy_loss", lambda t: (t.matrix(), t.indices(t.width, t.rows))),
    function("silu_and_mul", lambda t: (t.matrix(), t.matrix())),
    function("gelu_and_mul", lambda t: (t.matrix(), t.matrix())),
    function("fused_add_rms_norm", lambda t: (*matrices(t), [t.width], t.data(t.width))),
    function("skip_layer_norm", lambda t: (*matrices(t), [t.width], *affine(t))),
    function("apply_rotary_pos_emb", rope),
]
INDEXING = [
    function("embedding", lambda t: (t.data(100, t.width), t.indices(100, t.rows))),
    function("index_select", lambda t: (matrix(t), 1, t.indices(t.width, 8))),
    function("gather", lambda t: (matrix(t), 1, t.indices(t.width, t.rows, 8))),
    function("cat", lambda t: (list(matrices(t)), 1)),
    function("triu", matrix_and()),
]
RANDOM = [
    function("dropout", matrix_and(0.25)),
    function("rand_like", matrix_and()),
    function("randn_like", matrix_and()),
    function("uniform_", matrix_and(-1.0, 1.0)),
]

LIBRARY = Library(
    "FlagGems",
    "flag_gems",
    "flag-gems",
    (Setting(32, WIDTH, torch.bfloat16), Setting(48, WIDTH, torch.bfloat16)),
    [*PRODUCTS, *NORMS, *FUSED, *REDUCTIONS, *POINTWISE, *INDEXING, *RANDOM],
)
