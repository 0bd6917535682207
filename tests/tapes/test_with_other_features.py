"""A derived backward together with the rest of the package, and with torch's compilers."""

import concurrent.futures

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_triton_ffi as tff

from eager import eager, step, warmed
from functions import Norm, block
from graph_calls import WARM_UP
from helpers import DEVICE, as_graphs, assert_identical, leaf, natively, randn
from sample_kernels import affine


def test_explain_shows_both_passes():
    x, w = leaf(3, 4), leaf(4)
    forward, backward = tff.explain(warmed(block, x, w), x, w).split("The backward of block")
    assert "norm_kernel[" in forward and "aten.tanh.default" in forward
    assert "norm_backward_kernel[" in backward and "aten.tanh_backward" in backward


def test_compile_sees_the_function_itself():
    def host(x, w):
        return (x.sin() * w).tanh()

    x, w = leaf(3, 4), leaf(4)
    compiled = torch.compile(warmed(host, x, w), backend="aot_eager", fullgraph=True)
    assert_identical(step(compiled, (x, w)), step(host, (x, w)))


def test_compiled_autograd():
    x, w = leaf(3, 4), leaf(4)
    run = warmed(block, x, w)
    expected = torch.autograd.grad(eager(block)(x, w).sum(), (x, w))
    for _ in range(2):
        x.grad = w.grad = None
        with natively(run):
            loss = run(x, w).sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        assert_identical((x.grad, w.grad), expected)


def test_threads_share_the_plans():
    run = warmed(block, leaf(3, 4), leaf(4))
    calls = [(leaf(rows, 4), leaf(4)) for rows in range(2, 16)]
    expected = [step(eager(block), args) for args in calls]
    with concurrent.futures.ThreadPoolExecutor(4) as pool, natively(run):
        assert_identical(list(pool.map(lambda args: step(run, args), calls)), expected)


def through_a_function(x, w):
    return Norm.apply(x, w)


def through_torch(x, w):
    return affine(x) + w


def through_a_view(x, w):
    return affine(x), w[1:]


def through_a_write(x, w):
    out = affine(x)
    out[0] = w
    return out


@pytest.mark.parametrize("how", ["saved", "precompiled"])
@pytest.mark.parametrize("fn", [through_a_function, through_torch, through_a_view, through_a_write])
def test_a_plan_from_ahead_of_time_never_drops_a_gradient(fn, how, tmp_path):
    run = tff.launcher(fn)
    if how == "saved":
        run(randn(3, 4), randn(4))
        tff.save(tmp_path / "bundle.tff", [run])
        tff.reset()
        tff.load(tmp_path / "bundle.tff")
    else:
        tff.precompile(run, randn(3, 4), randn(4))
    with natively(run), torch.no_grad():
        run(leaf(3, 4), leaf(4))
    x, w = leaf(3, 4), leaf(4)
    for _ in range(3):
        assert_identical(step(run, (x, w)), step(eager(fn), (x, w)))


def test_a_bundle_leaves_out_the_plans_of_training(tmp_path):
    run, path = warmed(block, leaf(3, 4), leaf(4)), tmp_path / "bundle.tff"
    with pytest.raises(ValueError, match="autograd records its calls"):
        tff.save(path, [run])
    run(randn(3, 4), randn(4))
    tff.save(path, [run])
    tff.reset()
    tff.load(path)
    with natively(run):
        assert_identical(run(x := randn(3, 4), w := randn(4)), eager(block)(x, w))


def test_a_precompiled_plan_that_autograd_cannot_see_serves_parameters():
    run = tff.launcher(lambda x: affine(x.t().contiguous()) + torch.ones_like(x).t())
    tff.precompile(run, randn(3, 4))
    with tff.frozen(), natively(run):
        assert not run(leaf(3, 4)).requires_grad


@pytest.mark.gpu
def test_both_passes_of_a_module_are_captured():
    layers = [torch.nn.Linear(64, 64), torch.nn.LayerNorm(64), torch.nn.GELU()]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(64, 64)).to(DEVICE)
    parameters, kept = list(model.parameters()), []
    run = tff.launcher(lambda x: F.dropout(model(x), 0.5).tanh() * x, graphs=True, strict=True)

    def train():
        x = leaf(8, 64)
        expected = step(run.__wrapped__, (x,), parameters)
        kept.append((step(run, (x,), parameters), expected))
        with torch.no_grad():
            torch._foreach_add_(parameters, expected[2][1:], alpha=-0.01)

    for _ in range(2 * WARM_UP):
        train()
    with as_graphs(run):
        train()
    assert_identical(*zip(*kept, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [None, True])
@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize(
    "kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"]
)
def test_each_attention_kernel(kernel, dropout, graphs):
    def attend(qkv):
        query, key, value = (qkv * 0.5).transpose(2, 3).unbind()
        out = F.scaled_dot_product_attention(query, key, value, None, dropout, is_causal=True)
        return out.transpose(1, 2).flatten(2).tanh()

    run = tff.launcher(attend, strict=True, graphs=graphs)
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        for length in [64] * 2 * WARM_UP + [96] * 3:
            qkv = leaf(3, 2, length, 4, 64, dtype=torch.bfloat16)
            expected, before = step(attend, (qkv,)), tff.stats(run)
            torch.testing.assert_close(step(run, (qkv,)), expected)
    assert tff.stats(run).native_calls == before.native_calls + 2
