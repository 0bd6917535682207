"""A call of every `autograd.Function` in liger-kernel's `ops` that launches Triton."""

import contextlib
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple
from unittest import mock

import torch
from triton.runtime import Autotuner

LIGER_VERSION = "0.8.7"
FORWARD, BACKWARD, BOTH = ("forward",), ("backward",), ("forward", "backward")
VOCABULARY, HEADS, EXPERTS = 112, 4, 4
# The mHC kernels unroll over pairs of streams, and with four take five seconds each to compile.
STREAMS = 2
# Keeps the alignment of rows, so that Triton needs no further variant.
PADDING = 16


class Setting(NamedTuple):
    rows: int
    width: int
    dtype: torch.dtype
    contiguous: bool = True


# Each new width or dtype compiles every kernel again. New rows only do where they are constexpr.
SETTINGS = [
    Setting(24, 48, torch.bfloat16),
    Setting(28, 48, torch.bfloat16),
    Setting(28, 48, torch.bfloat16, contiguous=False),
    Setting(24, 80, torch.float32),
]


class Inputs:
    """Makes the tensors of one call. Two of these that are asked alike give identical ones."""

    def __init__(self, setting, device):
        self.rows, self.width, self.dtype, self.contiguous = setting
        self.device = device
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def place(self, values, dtype=None, contiguous=False):
        values = values.to(self.device, dtype or self.dtype)
        if self.contiguous or contiguous or values.dim() < 2:
            return values
        return torch.nn.functional.pad(values, (0, PADDING))[..., :-PADDING].detach()

    def data(self, *shape, **options):
        return self.place(self.normal(*shape), **options)

    def leaf(self, *shape, **options):
        return self.data(*shape, **options).requires_grad_()

    def weight(self, *shape):
        """Scaled so that a product with it neither grows nor saturates a softmax."""
        return self.place(self.normal(*shape) / shape[-1] ** 0.5).requires_grad_()

    def matrix(self):
        return self.leaf(self.rows, self.width)

    def vector(self):
        return self.leaf(self.width)

    def probabilities(self, *shape):
        return self.place(self.normal(*shape).softmax(-1))

    def log_probabilities(self, *shape):
        return self.place(self.normal(*shape).log_softmax(-1))

    def indices(self, limit, *shape):
        return torch.randint(limit, shape, generator=self.generator).to(self.device)

    def top(self, count, *shape):
        """Indices into the last dimension, distinct in each row."""
        return self.normal(*shape).topk(count).indices.to(self.device)

    def gradient(self, output):
        return self.data(*output.shape, dtype=output.dtype)


@dataclass(frozen=True)
class Case:
    path: str  # under liger_kernel.ops
    arguments: Callable[[Inputs], tuple]
    # The directions whose host code, on these arguments, turns a tensor into a Python value.
    reads_data: tuple[str, ...] = ()
    # The positions of the arguments whose gradients are summed by atomics, in any order.
    unordered: tuple[int, ...] = ()

    @property
    def cls(self):
        """None if the installed Liger lacks the class."""
        module, name = f"liger_kernel.ops.{self.path}".rsplit(".", 1)
        try:
            return getattr(importlib.import_module(module), name, None)
        except ModuleNotFoundError as error:
            if error.name != module:
                raise
            return None


def differentiable(values):
    values = values if isinstance(values, tuple) else (values,)
    return [value for value in values if isinstance(value, torch.Tensor) and value.requires_grad]


@contextlib.contextmanager
def short_tuning():
    """Leaves two configs to each of Liger's autotuners, some of which have dozens."""
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("liger_kernel.ops."):
                for tuner in vars(module).values():
                    if isinstance(tuner, Autotuner):
                        stack.enter_context(mock.patch.object(tuner, "configs", tuner.configs[:2]))
        yield


def _queries_and_keys(t):
    """(batch, token, head, width)"""
    return [t.leaf(2, t.rows // 2, heads, t.width) for heads in (HEADS, HEADS // 2)]


def _rope(t, *table_batch):
    # Transposed as in a model, which is the layout that Liger rotates in place.
    q, k = (x.detach().transpose(1, 2).requires_grad_() for x in _queries_and_keys(t))
    angles = t.normal(*table_batch, t.rows // 2, t.width)
    return q, k, t.place(angles.cos()), t.place(angles.sin())


def _strided_rope(t):
    angles = t.normal(t.rows // 2, t.width // 2)
    return *_queries_and_keys(t), t.place(angles.cos()), t.place(angles.sin()), None, 1


def _llama4_rope(t):
    angles = t.normal(t.rows // 2, t.width // 2)
    return *_queries_and_keys(t), t.place((1j * angles).exp(), torch.complex64)


def _head(t):
    return t.matrix(), t.weight(VOCABULARY, t.width)


def _student(t):
    return t.log_probabilities(t.rows, t.width).requires_grad_()


def _score_centering(t):
    tokens, top = (2, t.rows // 2), 8
    logps = t.normal(*tokens, VOCABULARY).log_softmax(-1).to(t.device)
    chosen, (top_logps, top_ids) = t.indices(VOCABULARY, *tokens), logps.topk(top)
    chosen_logps = logps.gather(-1, chosen[..., None])[..., 0]
    model = t.leaf(*tokens, t.width), t.weight(VOCABULARY, t.width)
    return *model, chosen, t.indices(8, *tokens) > 0, t.data(2), chosen_logps, top_ids, top_logps


def _grpo(t):
    tokens = (2, t.rows // 2)
    logits = t.leaf(2, t.rows // 2 + 1, t.width, contiguous=True)  # as it asserts
    old, reference = (t.data(*tokens, dtype=torch.float32, contiguous=True) - 4 for _ in range(2))
    ids, mask = t.indices(t.width, *tokens), t.indices(8, *tokens).clamp(max=1)
    advantages = t.data(2, dtype=torch.float32)
    return logits, old, reference, ids, advantages, mask, 0.9, 0.04, 0.2, 0.4, True


def _moe(t):
    experts = t.weight(EXPERTS, 2 * 32, t.width), t.weight(EXPERTS, t.width, 32)
    routing = t.top(2, t.rows, EXPERTS).int(), t.probabilities(t.rows, 2).requires_grad_()
    return t.matrix(), *experts, *routing


def _mlp(t):
    weights = t.weight(128, t.width), t.weight(128, t.width), t.weight(t.width, 128)
    return t.leaf(2, t.rows // 2, t.width), *weights


def _streams(t):
    return t.leaf(t.rows, STREAMS, t.width)


def _mixing(t, rank):
    return t.leaf(t.rows, *[STREAMS] * rank, dtype=torch.float32)


def _mhc_coefficients(t):
    count = STREAMS * (STREAMS + 2)
    phi, bias = t.weight(STREAMS * t.width, count), t.leaf(count, dtype=torch.float32)
    alphas = (t.leaf(dtype=torch.float32) for _ in range(3))
    # Sinkhorn's iterations are unrolled, so there are only two.
    return _streams(t), phi, bias, *alphas, True, 2, 1e-6, 0.0, 1e-6, 2.0


# fmt: off
CASES = {
    "attn_res": Case("attn_res.LigerAttnResFunction",
        lambda t: (t.leaf(3, t.rows, t.width), t.vector(), t.vector(), 1e-6), unordered=(1, 2)),
    "cross_entropy": Case("cross_entropy.LigerCrossEntropyFunction",
        lambda t: (t.matrix(), t.indices(t.width, t.rows), None), BOTH),
    "dyt": Case("dyt.LigerDyTFunction",
        lambda t: (t.matrix(), t.leaf(1), t.vector(), t.vector())),
    "embedding": Case("experimental.embedding.LigerEmbeddingFunction",
        lambda t: (t.leaf(VOCABULARY, t.width), t.indices(VOCABULARY, t.rows)), unordered=(0,)),
    "fused_add_rms_norm": Case("fused_add_rms_norm.LigerFusedAddRMSNormFunction",
        lambda t: (t.matrix(), t.matrix(), t.vector(), 1e-6)),
    "fused_ce_tvd": Case("fused_ce_tvd.LigerFusedCETVDFunction",
        lambda t: (t.matrix(), t.data(t.rows, t.width), t.indices(t.width, t.rows))),
    "fused_linear_cross_entropy": Case(
        "fused_linear_cross_entropy.LigerFusedLinearCrossEntropyFunction",
        lambda t: (*_head(t), t.indices(VOCABULARY, t.rows)), BOTH),
    "fused_linear_jsd": Case("fused_linear_jsd.LigerFusedLinearJSDFunction",
        lambda t: (*_head(t), *(x.detach() for x in _head(t))), BACKWARD),
    "fused_linear_kl_div": Case("fused_linear_kl_div.LigerFusedLinearKLDivFunction",
        lambda t: (*_head(t), t.probabilities(t.rows, VOCABULARY)), BACKWARD),
    "fused_linear_score_centering": Case(
        "fused_linear_score_centering.LigerFusedLinearScoreCenteringFunction",
        _score_centering, BOTH),
    "fused_moe": Case("fused_moe.LigerFusedMoEFunction", _moe, FORWARD, unordered=(4,)),
    "geglu": Case("geglu.LigerGELUMulFunction", lambda t: (t.matrix(), t.matrix())),
    "group_norm": Case("group_norm.LigerGroupNormFunction",
        lambda t: (t.leaf(t.rows, 6, t.width), t.leaf(6), t.leaf(6), 6, 3, 1e-6), unordered=(1, 2)),
    "grpo_loss": Case("grpo_loss.GrpoLossFunction", _grpo),
    "jsd": Case("jsd.LigerJSDFunction",
        lambda t: (_student(t), t.log_probabilities(t.rows, t.width)), BACKWARD),
    # On a GPU, what the backward reads is a CPU tensor that it makes from a size.
    "kl_div": Case("kl_div.LigerKLDivLossFunction",
        lambda t: (_student(t), t.probabilities(t.rows, t.width)), BACKWARD),
    "layer_norm": Case("layer_norm.LigerLayerNormFunction",
        lambda t: (t.matrix(), t.vector(), t.vector(), 1e-6)),
    "llama4_rope": Case("llama4_rope.LigerLlama4RopeFunction", _llama4_rope),
    "mhc_coeffs": Case("mhc.LigerMHCCoeffsFunction", _mhc_coefficients, unordered=(1,)),
    "mhc_post_res": Case("mhc.LigerMHCPostResFunction",
        lambda t: (_streams(t), t.matrix(), _mixing(t, 1), _mixing(t, 2)), unordered=(2, 3)),
    "mhc_pre": Case("mhc.LigerMHCPreFunction",
        lambda t: (_streams(t), _mixing(t, 1)), unordered=(1,)),
    "mlp": Case("mlp.LigerMLPFunction", _mlp),
    "modulated_rms_norm": Case("modulated_rms_norm.LigerModulatedRMSNormFunction",
        lambda t: (t.leaf(t.rows // 4, 4, t.width), t.vector(),
                   t.leaf(t.rows // 4, t.width), t.leaf(t.rows // 4, t.width), 1e-6),
        unordered=(2, 3)),
    # Reads a CPU tensor that it makes from sizes. The atomics are those of cuDNN's convolution.
    "multi_token_attention": Case("multi_token_attention.LigerMultiTokenAttentionFunction",
        lambda t: (t.leaf(2, 2, t.rows, t.rows), t.leaf(2, 2, 3, 3), t.leaf(2), 1, 1),
        BOTH, unordered=(0, 1)),
    "neighborhood_attention": Case(
        "fused_neighborhood_attention.LigerFusedNeighborhoodAttentionFunction",
        lambda t: tuple(t.leaf(1, 2, t.rows, t.width) for _ in range(3))),
    "poly_norm": Case("poly_norm.LigerPolyNormFunction",
        lambda t: (t.matrix(), t.leaf(3), t.leaf())),
    "qwen2vl_mrope": Case("qwen2vl_mrope.LigerQwen2VLMRopeFunction",
        lambda t: (*_rope(t, 3, 2), [t.width // 4, t.width // 8, t.width // 8])),
    "relu_squared": Case("relu_squared.LigerReLUSquaredFunction", lambda t: (t.matrix(),)),
    "rms_norm": Case("rms_norm.LigerRMSNormFunction", lambda t: (t.matrix(), t.vector(), 1e-6)),
    "rope": Case("rope.LigerRopeFunction", lambda t: _rope(t, 1)),
    "rope_strided": Case("rope.LigerStridedRopeFunction", _strided_rope),
    "softmax": Case("softmax.LigerSoftmaxFunction", lambda t: (t.matrix(),)),
    "sparsemax": Case("sparsemax.LigerSparsemaxFunction", lambda t: (t.matrix(), -1)),
    "swiglu": Case("swiglu.LigerSiLUMulFunction", lambda t: (t.matrix(), t.matrix())),
    "swiglu_fused_gate_up": Case("swiglu.LigerFusedGateUpSiLUMulFunction",
        lambda t: (t.leaf(t.rows, 2 * t.width), True)),
    "tvd": Case("tvd.LigerTVDLossFunction",
        lambda t: (t.probabilities(t.rows, t.width).requires_grad_(),
                   t.probabilities(t.rows, t.width)), BACKWARD),
    # No group is a world of one, in which it calls no collective.
    "vocab_parallel_cross_entropy": Case(
        "vocab_parallel_cross_entropy.LigerVocabParallelCEFunction",
        lambda t: (t.leaf(t.rows // 2, 2, t.width), t.indices(t.width, t.rows // 2, 2),
                   None, -100, 0.0, "pytorch", "global")),
}
# fmt: on

# The subpackages `cute`, `cutedsl`, `cutile` and `backends` are for other DSLs and other hardware.
# The tiled MLP and the two scaled cross entropies have an `apply`, but are no `autograd.Function`.
LEFT_OUT = {
    "fused_linear_scaled_cross_entropy._FusedLinearPPOFallbackFunction": "launches no Triton",
    "fused_linear_scaled_cross_entropy._TensorParallelFusedLinearPPOFallbackFunction": (
        "launches no Triton"
    ),
}
