"""The kernels that the plans of patched layers use in place of cuDNN's and cuBLAS's."""

import functools
import statistics
from collections.abc import Callable

import torch
import torch.nn.functional as F

import torch_triton_ffi as tff
from torch_triton_ffi.ops import attention
from torch_triton_ffi.ops.small_linear import small_linear

from timing import Benchmark, Figures, gpu_microseconds, seconds_of

DECODED_TOKENS = 41
# These are over DECODED_TOKENS apart, so that no length is new twice.
CACHE_LENGTHS = (128, 2048, 32768)
CALLS_IN_A_GRAPH = 4
# The rows and the weight's shape, for the MLPs of SmolLM2-135M, Qwen3-0.6B and Llama-3.2-1B.
PRODUCTS = ((1, 1536, 576), (1, 2048, 8192), (1024, 1536, 576), (704, 3072, 1024))


def attention_time(keys: int, grows: bool, device: str = "cuda") -> Figures:
    """One token in a layer of Llama 3 8B, from an idle device until the result is ready.

    If the cache `grows`, each call has one more key than the last. A length is new only once, so
    each sample is a single call.
    """
    wait = torch.get_device_module(device).synchronize

    def arguments(keys: int) -> list[torch.Tensor]:
        shapes = ((32, 1), (8, keys), (8, keys))
        return [
            torch.randn(1, *shape, 128, dtype=torch.bfloat16, device=device) for shape in shapes
        ]

    def sample(route: Callable[..., object], args: list[torch.Tensor]) -> float:
        wait()
        return seconds_of(lambda: (route(*args), wait())) * 1e6

    routes = {"SDPA": attention.reference, "tff.attention": tff.attention}
    args = arguments(keys)
    torch.testing.assert_close(tff.attention(*args), attention.reference(*args), atol=1e-2, rtol=0)
    samples: dict[str, list[float]] = {name: [] for name in routes}
    for step in range(1, DECODED_TOKENS + 1):
        for name, route in routes.items():
            # Each route gets new tensors, so that neither finds them cached by the other's call.
            samples[name].append(sample(route, arguments(keys + step * grows)))
    return {name: statistics.median(times) for name, times in samples.items()}


def time_on_the_gpu(calls: dict[str, Callable[[], object]]) -> Figures:
    """These calls take the GPU less time than the host, so they are timed as CUDA graphs."""
    graphs = {name: torch.cuda.CUDAGraph() for name in calls}
    for name, call in calls.items():
        call()
        with torch.cuda.graph(graphs[name]):
            for _ in range(CALLS_IN_A_GRAPH):
                call()
    times = gpu_microseconds({name: graph.replay for name, graph in graphs.items()})
    return {name: time / CALLS_IN_A_GRAPH for name, time in times.items()}


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def linear_time(rows: int, width: int, depth: int) -> Figures:
    """One row is a token, and gets a forward. More rows get the three products of a step."""
    x, weight, grad = randn(rows, depth), randn(width, depth), randn(rows, width)
    pairs = [(x, weight)] if rows == 1 else [(x, weight), (grad, weight.t()), (grad.t(), x.t())]

    def products(linear: Callable[..., torch.Tensor]) -> list[torch.Tensor]:
        return [linear(first, second, None) for first, second in pairs]

    torch.testing.assert_close(products(small_linear), products(F.linear), atol=0.5, rtol=0.02)
    routes = {"cuBLAS": F.linear, "ours": small_linear}
    return time_on_the_gpu({name: functools.partial(products, fn) for name, fn in routes.items()})


def prompt_time(tokens: int) -> Figures:
    """Causal attention over a prompt, in a layer of Qwen3-0.6B."""
    args = randn(1, 16, tokens, 128), randn(1, 8, tokens, 128), randn(1, 8, tokens, 128), None, True
    routes = {"SDPA": attention.reference, "tff.attention": tff.attention}
    return time_on_the_gpu({name: functools.partial(fn, *args) for name, fn in routes.items()})


BENCHMARKS: tuple[Benchmark, ...] = (
    *(
        (
            f"Attention of one query over {keys:,} keys, {kind}, us",
            functools.partial(attention_time, keys, grows),
            True,
        )
        for keys in CACHE_LENGTHS
        for kind, grows in (("a repeated length", False), ("new lengths", True))
    ),
    *(
        (
            f"Attention over a prompt of {tokens} tokens, GPU time, us",
            functools.partial(prompt_time, tokens),
            True,
        )
        for tokens in (128, 512)
    ),
    *(
        (
            "Small linear of {} rows by {} x {}, GPU time, us".format(*sizes),
            functools.partial(linear_time, *sizes),
            True,
        )
        for sizes in PRODUCTS
    ),
)
