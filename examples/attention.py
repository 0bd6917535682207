"""Flash attention and its backward, as an `autograd.Function` that launches from C++ both ways.

The scores are never stored. The forward keeps each query's log-sum-exp, from which the backward
rebuilds any tile of the weights. Each element of a gradient is summed by one program in a fixed
order, so there are no atomics and results repeat bit for bit.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

import torch_triton_ffi as tff

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
LOWEST_FLOAT32 = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def locate(length: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's head, counted across the batch, and its first position there."""
    # Both come from the grid's first axis, because the others end at 65,535.
    blocks = tl.cdiv(length, BLOCK)
    return (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK


@triton.jit
def tile(
    head: tl.tensor, positions: tl.tensor, length: tl.tensor, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets and mask of some positions of one head, padded to a power of two in width."""
    features = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    offsets = (head * length + positions[:, None]) * DIM + features
    return offsets, (positions[:, None] < length) & (features < DIM)


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a @ b` in float32, from operands of `b`'s dtype. The default precision would be TF32."""
    return tl.dot(a.to(b.dtype), b, input_precision="ieee")


@triton.jit
def scores(
    down: tl.tensor,
    across: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    across_exists: tl.tensor,
    DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tl.tensor:
    """Scaled scores of q and k in either order, and -inf where the query cannot see the key.

    Columns of padding are -inf too. Rows of padding need no mask, because they are never stored.
    """
    visible = across_exists[None, :]
    if CAUSAL:
        visible = visible & (keys <= queries)
    return tl.where(visible, product(down, tl.trans(across)) * DIM**-0.5, -float("inf"))


@triton.jit
def forward_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head, first = locate(query_count, BLOCK)
    queries = first + tl.arange(0, BLOCK)
    q_at, q_mask = tile(head, queries, query_count, DIM)
    q_tile = tl.load(q + q_at, q_mask, other=0.0)

    # Both sums are relative to `peak`, the highest score so far, so that exp cannot overflow.
    # The peak starts finite, because subtracting -inf from a score of -inf would give NaN.
    peak = tl.full((BLOCK,), LOWEST_FLOAT32, tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    mixed = tl.zeros(q_tile.shape, tl.float32)
    end = tl.minimum(key_count, first + BLOCK) if CAUSAL else key_count
    for start in range(0, end, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        k_at, k_mask = tile(head, keys, key_count, DIM)
        k_tile = tl.load(k + k_at, k_mask, other=0.0)
        v_tile = tl.load(v + k_at, k_mask, other=0.0)
        exists = keys < key_count
        score = scores(q_tile, k_tile, queries[:, None], keys[None, :], exists, DIM, CAUSAL)
        new_peak = tl.maximum(peak, tl.max(score, 1))
        shrink = tl.exp(peak - new_peak)
        weights = tl.exp(score - new_peak[:, None])
        total = total * shrink + tl.sum(weights, 1)
        mixed = mixed * shrink[:, None] + product(weights, v_tile)
        peak = new_peak

    # A query with no keys, or with only scores of -inf, gets a result of zero, as in PyTorch. Its
    # log-sum is then finite, so the backward finds weights of zero too.
    total = tl.where(total == 0, 1.0, total)
    tl.store(out + q_at, mixed / total[:, None], q_mask)
    tl.store(log_sums + head * query_count + queries, peak + tl.log(total), queries < query_count)


@triton.jit
def query_gradient_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    grad: tl.tensor,
    means: tl.tensor,
    q_grad: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes `q_grad`, and `means` for the next kernel."""
    head, first = locate(query_count, BLOCK)
    queries = first + tl.arange(0, BLOCK)
    q_at, q_mask = tile(head, queries, query_count, DIM)
    q_tile = tl.load(q + q_at, q_mask, other=0.0)
    grad_tile = tl.load(grad + q_at, q_mask, other=0.0)
    out_tile = tl.load(out + q_at, q_mask, other=0.0)
    log_sum = tl.load(log_sums + head * query_count + queries, queries < query_count, other=0.0)

    # Softmax's derivative subtracts the weighted mean of a query's weight gradients. That mean
    # equals grad . out, so it takes no pass over the keys.
    mean = tl.sum(grad_tile.to(tl.float32) * out_tile.to(tl.float32), 1)
    tl.store(means + head * query_count + queries, mean, queries < query_count)

    q_sum = tl.zeros(q_tile.shape, tl.float32)
    end = tl.minimum(key_count, first + BLOCK) if CAUSAL else key_count
    for start in range(0, end, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        k_at, k_mask = tile(head, keys, key_count, DIM)
        k_tile = tl.load(k + k_at, k_mask, other=0.0)
        v_tile = tl.load(v + k_at, k_mask, other=0.0)
        exists = keys < key_count
        score = scores(q_tile, k_tile, queries[:, None], keys[None, :], exists, DIM, CAUSAL)
        weights = tl.exp(score - log_sum[:, None])
        score_grad = weights * (product(grad_tile, tl.trans(v_tile)) - mean[:, None])
        q_sum += product(score_grad, k_tile)
    tl.store(q_grad + q_at, q_sum * DIM**-0.5, q_mask)


@triton.jit
def key_value_gradient_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_sums: tl.tensor,
    grad: tl.tensor,
    means: tl.tensor,
    k_grad: tl.tensor,
    v_grad: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head, first = locate(key_count, BLOCK)
    keys = first + tl.arange(0, BLOCK)
    k_at, k_mask = tile(head, keys, key_count, DIM)
    k_tile = tl.load(k + k_at, k_mask, other=0.0)
    v_tile = tl.load(v + k_at, k_mask, other=0.0)

    k_sum = tl.zeros(k_tile.shape, tl.float32)
    v_sum = tl.zeros(k_tile.shape, tl.float32)
    for start in range(first if CAUSAL else 0, query_count, BLOCK):
        queries = start + tl.arange(0, BLOCK)
        exists = queries < query_count
        q_at, q_mask = tile(head, queries, query_count, DIM)
        q_tile = tl.load(q + q_at, q_mask, other=0.0)
        grad_tile = tl.load(grad + q_at, q_mask, other=0.0)
        log_sum = tl.load(log_sums + head * query_count + queries, exists, other=0.0)
        mean = tl.load(means + head * query_count + queries, exists, other=0.0)
        # Keys run down these tiles, so that they feed the last two products from registers.
        score = scores(k_tile, q_tile, queries[None, :], keys[:, None], exists, DIM, CAUSAL)
        weights = tl.exp(score - log_sum[None, :])
        score_grad = weights * (product(v_tile, tl.trans(grad_tile)) - mean[None, :])
        v_sum += product(weights, grad_tile)
        k_sum += product(score_grad, q_tile)
    tl.store(k_grad + k_at, k_sum * DIM**-0.5, k_mask)
    tl.store(v_grad + k_at, v_sum, k_mask)


def check_arguments(q: Tensor, k: Tensor, v: Tensor) -> None:
    if (
        any(x.dim() != 4 for x in (q, k, v))
        or k.shape != v.shape
        or any(q.shape[axis] != k.shape[axis] for axis in (0, 1, 3))
    ):
        raise ValueError(
            "attention: expected 'q' of shape [batch, heads, queries, dim], and 'k' and 'v' of "
            f"shape [batch, heads, keys, dim], but got {[list(x.shape) for x in (q, k, v)]}."
        )
    if not 16 <= q.shape[3] <= 128:
        raise ValueError(f"attention: expected a head dim from 16 to 128, but got {q.shape[3]}.")
    if q.dtype not in DTYPES or not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"attention: expected 'q', 'k' and 'v' to share one of the dtypes {DTYPES}, but got "
            f"{q.dtype}, {k.dtype} and {v.dtype}. Convert them with .to()."
        )


def launch(kernel: Any, over: Tensor, causal: bool, q: Tensor, k: Tensor, *others: Tensor) -> None:
    """Runs one program for each block of positions of each head of `over`."""
    batch, heads, length, dim = over.shape
    # Exact float32 products use no Tensor Cores, and need many more registers.
    block, warps = (32, 8) if q.dtype == torch.float32 else (64, 4)
    grid = (batch * heads * triton.cdiv(length, block),)
    sizes = q.shape[2], k.shape[2], dim
    kernel[grid](q, k, *others, *sizes, causal, block, num_warps=warps, num_stages=2)


@tff.op("examples::attention", mutates_args=())
class Attention(torch.autograd.Function):
    """`softmax(q @ k.mT / sqrt(dim)) @ v`. If `causal`, query i sees keys 0 to i."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
        check_arguments(q, k, v)
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        out = torch.empty_like(q)
        log_sums = q.new_empty(q.shape[:3], dtype=torch.float32)
        launch(forward_kernel, q, causal, q, k, v, out, log_sums)
        ctx.save_for_backward(q, k, v, out, log_sums)
        ctx.causal = causal
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v, out, log_sums = ctx.saved_tensors
        grad = grad.contiguous()
        q_grad, k_grad, v_grad, means = (torch.empty_like(x) for x in (q, k, v, log_sums))
        launch(query_gradient_kernel, q, ctx.causal, q, k, v, out, log_sums, grad, means, q_grad)
        launch(
            key_value_gradient_kernel, k, ctx.causal, q, k, v, log_sums, grad, means, k_grad, v_grad
        )
        return q_grad, k_grad, v_grad, None


def reference(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    return F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=causal)


def main() -> None:
    shape = (2, 8, 1000, 64) if DEVICE == "cuda" else (2, 2, 70, 16)
    q, k, v, grad = (torch.randn(shape, device=DEVICE, dtype=torch.float16) for _ in range(4))
    inputs = [x.requires_grad_() for x in (q, k, v)]
    ours, theirs = (
        (out, *torch.autograd.grad(out, inputs, grad))
        for out in (Attention(*inputs, causal=True), reference(*inputs, causal=True).half())
    )
    torch.testing.assert_close(ours, theirs, rtol=5e-3, atol=5e-3)
    print(f"examples::attention on {DEVICE}: matches PyTorch, and so do its gradients\n")
    print(tff.explain(Attention, *inputs, causal=True))


if __name__ == "__main__":
    main()
