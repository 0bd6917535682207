"""Streams, graphs, contexts and memory, which only a GPU has."""

import gc

import pytest
import torch
from torch import Tensor

import torch_triton_ffi as tff

from helpers import assert_identical, check, define, natively, randn, run_script
from sample_kernels import affine, affine_kernel

pytestmark = pytest.mark.gpu


def test_the_op_runs_on_the_current_stream():
    op, x = define(affine), randn(1000)
    check(op, x)
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        # A first allocation on a stream, or a kernel's first launch, would synchronise.
        op(x.fill_(1))
        torch.cuda.synchronize()
        torch.cuda._sleep(200_000_000)
        x.fill_(4)
        with natively(op):
            out = op(x)
        assert not side.query()
    side.synchronize()
    assert_identical(out, torch.full_like(x, 8))


@pytest.mark.parametrize("warm", [True, False])
def test_a_captured_graph_outlives_plans_and_tritons_caches(warm):
    op, x = define(affine), randn(7, 300)

    def model():
        return tff.softmax(tff.add(op(x.t()), x[:, 0]))

    model()
    if not warm:
        tff.reset()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = model()
    assert tff.stats(op).native_calls == int(warm)
    for forget in (affine_kernel.device_caches.clear, tff.reset):
        forget()
        gc.collect()
        x.normal_()
        graph.replay()
        expected = (x.t() * 2 + x[:, 0]).softmax(-1)
        torch.testing.assert_close([out, model()], [expected] * 2)


def test_our_backward_as_the_autograd_threads_first_cuda_work(tmp_path):
    run_script(
        tmp_path,
        """
        import torch
        from helpers import natively, randn
        from sample_kernels import differentiable_affine

        op, x, grad = differentiable_affine(), randn(9, requires_grad=True), randn(9)
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.grad(op(x, 2.0), x, grad)
        y = op(x, 2.0)
        with natively(op):
            y.backward(grad)
        assert torch.equal(x.grad, grad * 2)
        """,
    )


def test_peak_memory_is_no_higher_than_pythons():
    @define
    def chain(x: Tensor) -> Tensor:
        for _ in range(4):
            x = affine(x.t())
        return x

    def peak(fn):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        fn(x)
        assert torch.cuda.memory_allocated() == before
        return torch.cuda.max_memory_allocated() - before

    x = randn(512, 512)
    python, cold = peak(chain.__wrapped__), peak(chain)
    with natively(chain):
        assert max(cold, peak(chain)) <= python


def test_running_out_of_memory_in_mid_plan():
    @define
    def grows(x: Tensor, n: int) -> Tensor:
        return affine(x) + x.new_zeros(n)[:1]

    x = randn(4)
    for n in (5, 6):
        check(grows, x, n)
    before = torch.cuda.memory_allocated()
    with natively(grows), pytest.raises(torch.OutOfMemoryError):
        grows(x, 2**40)
    assert torch.cuda.memory_allocated() == before
    check(grows, x, 7)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_tensor_on_a_device_that_is_not_current():
    op, x = define(affine), randn(9).to("cuda:1")
    assert_identical([op(x), op(x)], [x * 2] * 2)
    assert (tff.stats(op).native_calls, torch.cuda.current_device()) == (1, 0)
    with pytest.raises(RuntimeError, match="'bias' on cuda:0 while argument 'x' is on cuda:1"):
        op(x, 1.0, randn(9))
