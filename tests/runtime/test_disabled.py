"""`tff.disabled()` and TFF_DISABLE=1."""

import threading

import pytest
import torch
from torch import Tensor

import torch_triton_ffi as tff

import tiny_models
from helpers import (
    DEVICE,
    assert_identical,
    define,
    gradients,
    leaf,
    natively,
    packet,
    randn,
    run_script,
    warm_call,
)
from sample_kernels import affine, affine_kernel


def as_python(*functions):
    """The counters that stand still while functions only run as Python."""
    return [(stats.native_calls, stats.traces) for stats in map(tff.stats, functions)]


def logging_function(log):
    class Logged(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor) -> Tensor:
            log.append("forward")
            return affine(x, 2.0)

        @staticmethod
        def backward(ctx, grad):
            log.append("backward")
            return affine(grad, 2.0)

    return Logged


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("wrap", [define, tff.launcher])
def test_a_function_runs_its_own_python_once_for_each_call(wrap, is_warm, each_back_end):
    log, x = [], leaf(4)
    fast = wrap(logging_function(log), strict=True)
    if is_warm:
        gradients(fast, x), fast(x.detach())
    before = as_python(fast)
    log.clear()
    with tff.disabled():
        assert_identical(gradients(fast, x, grad=x.detach()), (x * 2, (x.detach() * 2,)))
        assert_identical(fast(x.detach()), x.detach() * 2)
        assert "tff.disabled() is on" in tff.explain(fast, x)
    assert log == ["forward", "backward", "forward"]
    assert as_python(fast) == before
    if is_warm:
        with natively(fast):
            gradients(fast, x)


@pytest.mark.parametrize("wrap", [define, tff.launcher])
def test_the_backward_of_an_earlier_forward_runs_as_python(wrap):
    log, x = [], leaf(4)
    fast = wrap(logging_function(log), strict=True)
    gradients(fast, x)
    out = fast(x)
    log.clear()
    with tff.disabled():
        assert_identical(torch.autograd.grad(out, x, x.detach())[0], x.detach() * 2)
    assert log == ["backward"]


def test_it_covers_torch_ops_kernels_and_other_threads(each_back_end):
    op, kernel, x = define(affine, strict=True), tff.jit(affine_kernel), randn(4)

    def call():
        kernel[(1,)](x, None, out := torch.empty_like(x), 2.0, 4, BLOCK=4)
        results.extend([out, packet(op)(x)])

    results = []
    call(), call()
    before = as_python(op, kernel)
    with tff.disabled():
        (thread := threading.Thread(target=call)).start()
        thread.join()
    assert_identical(results, [x * 2] * 6)
    assert as_python(op, kernel) == before
    with natively(op, kernel):
        call()


def test_blocks_nest_and_end_on_an_error():
    op, x = define(affine), randn(4)
    with pytest.raises(ZeroDivisionError), tff.disabled():
        with tff.disabled():
            op(x)
        op(x)
        _ = 1 / 0
    assert as_python(op) == [(0, 0)] and tff.stats(op).python_calls == 2
    warm_call(op, x)


def test_an_argument_that_plans_cannot_take_gives_no_warning():
    fast = tff.launcher(lambda x, options: x + 1, strict=True)
    with tff.disabled():
        assert_identical(fast(x := randn(2), object()), x + 1)


@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_a_patched_model_is_stock_to_the_bit(family):
    stock, patched = tiny_models.stock_and_patched(family)
    inputs = tiny_models.batch()
    tff.reset()
    with tff.disabled():
        assert_identical(tiny_models.step(patched, inputs), tiny_models.step(stock, inputs))
    assert not any(any(stats.values()) for stats in tff.stats().values())


def test_a_compiled_module_is_stock_too():
    norm, x = tff.nn.RMSNorm(8, device=DEVICE), randn(2, 8)
    compiled = torch.compile(norm, backend="eager", fullgraph=True)
    compiled(x)
    tff.reset()
    with tff.disabled():
        assert_identical(compiled(x), torch.nn.RMSNorm.forward(norm, x))
    assert not any(tff.stats(tff.rms_norm).values())


def test_the_variable_and_a_bundle_with_no_source(tmp_path):
    op = tff.op("disabled::affine", affine, mutates_args=())
    op(randn(4))
    tff.save(tmp_path / "ops.tff", op)
    source = f"""
        import torch, torch_triton_ffi as tff
        x = torch.ones(4, device={DEVICE!r})
        for _ in range(3):
            assert tff.add(x, x).tolist() == [2.0] * 4
        stats = tff.stats(tff.add)
        assert (stats.python_calls, stats.native_calls, stats.traces) == (3, 0, 0), stats
        loaded = tff.load({str(tmp_path / "ops.tff")!r})["disabled::affine"]
        assert loaded(x).tolist() == [2.0] * 4 and tff.stats(loaded).native_calls == 1
    """
    run_script(tmp_path, source, TFF_DISABLE=1)
