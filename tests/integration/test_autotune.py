"""Triton tunes, and plans follow its choice."""

import concurrent.futures
import threading
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import Autotuner

import torch_triton_ffi as tff
from torch_triton_ffi.trace.real_run import RealRun

from helpers import assert_identical, define, falls_back, natively, randn, undecorated, warm_call
from sample_kernels import affine_kernel
from test_examples import plain

BLOCKS = (16, 64)


@triton.jit
def block_kernel(out, count, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0), BLOCK * 1000 + count)


def configs(**options):
    return [triton.Config({"BLOCK": block}, **options) for block in BLOCKS]


def by_parity(configs, named, **kwargs):
    return [configs[named["count"] % 2]]


def one_launch(launch, quantiles):
    launch()
    return [1.0] * 3


def tuned_by_parity(cls=Autotuner, **options):
    prune = {"early_config_prune": by_parity}
    arguments = (block_kernel, block_kernel.arg_names, configs(**options), ["count"], None, None)
    return cls(*arguments, prune_configs_by=prune, do_bench=one_launch)


def host_of(kernel):
    def chosen(x: Tensor) -> Tensor:
        out = x.new_zeros(4, dtype=torch.int32)
        kernel[lambda meta: (64 // meta["BLOCK"],)](out, x.numel())
        return out

    return chosen


def expected_for(count):
    block = BLOCKS[count % 2]
    return [block * 1000 + count] * (64 // block) + [0] * (4 - 64 // block)


class OwnRun(Autotuner):
    """It never calls the base's `run`, and goes by more than its key."""

    def run(self, *args, **kwargs):
        return self.fn.run(*args, **kwargs, **self.configs[args[1] % 2].all_kwargs())


class CallsBase(Autotuner):
    def run(self, *args, **kwargs):
        return super().run(*args, **kwargs)


@pytest.mark.parametrize("cls", [Autotuner, OwnRun, CallsBase])
def test_many_keys_share_one_plan_for_each_config(cls, each_back_end):
    op = define(host_of(tuned_by_parity(cls)))
    counts = [*range(2, 12), 48, 1001]
    for count in counts:
        assert op(randn(count)).tolist() == expected_for(count)
    with natively(op):
        assert [op(randn(count)).tolist() for count in counts] == list(map(expected_for, counts))
    assert tff.stats(op).traces == 2
    assert "tuned for (x.size(0))" in tff.explain(op, randn(5))


def test_a_subclass_s_declared_key_holds_only_if_it_adds_nothing():
    class PicksConfigs(Autotuner):
        def run(self, *args, **kwargs):
            self.configs = [configs()[args[1] % 2]]
            return super().run(*args, **kwargs)

    passes_on = CallsBase(block_kernel, block_kernel.arg_names, configs()[:1], [], None, None)
    op = define(host_of(passes_on))
    op(randn(4))
    with natively(op):
        assert op(randn(77))[0] == 16077
    op = define(host_of(tuned_by_parity(PicksConfigs)))
    assert [op(randn(count)).tolist() for count in (4, 5, 6)] == list(map(expected_for, (4, 5, 6)))


def test_an_inlined_op_s_choice_holds_for_the_outer_one():
    inner = define(host_of(tuned_by_parity()))
    outer = tff.launcher(lambda x: inner(x) + inner(x[1:]))
    for _ in ("cold", "warm"):
        for count in range(3, 9):
            expected = map(sum, zip(expected_for(count), expected_for(count - 1), strict=True))
            assert outer(randn(count)).tolist() == list(expected)
    assert dict(tff.stats(outer)) | {"compiles": 0} == {
        "native_calls": 6,
        "python_calls": 6,
        "traces": 2,
        "compiles": 0,
    }


def test_a_config_s_pre_hook_and_heuristics_join_the_plan():
    @triton.heuristics({"EVEN": lambda args: args["count"] % args["BLOCK"] == 0})
    @triton.jit
    def accumulates(out, count, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        tl.atomic_add(out, BLOCK + EVEN)

    resets = configs(pre_hook=lambda args: args["out"].fill_(args["count"]))
    kernel = triton.autotune(resets, ["count"], {"early_config_prune": by_parity})(accumulates)

    @tff.launcher
    def run(out, count):
        kernel[(2,)](out, count)
        return kernel.best_config.kwargs["BLOCK"]

    out = randn(1).int()
    for count, block, even in ((32, 16, 1), (33, 64, 0), (34, 16, 0), (48, 16, 1)):
        assert warm_call(run, out, count) == block
        assert out.item() == count + 2 * (block + even)


@triton.jit
def sum_and_count_kernel(x, total, count, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + index, mask=index < n, other=0)))
    tl.store(count + index, tl.load(count + index, mask=index < n) + 1, mask=index < n)


def test_tuning_leaves_outputs_as_triton_does():
    def host():
        four = [triton.Config({"BLOCK": block}) for block in (16, 32, 64, 128)]
        options = {"reset_to_zero": ["total"], "restore_value": ["count"]}
        kernel = triton.autotune(four, ["n"], **options)(sum_and_count_kernel)

        def run(x: Tensor, total: Tensor, count: Tensor) -> None:
            n = x.numel()
            kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, total, count, n)

        return run

    def history(call):
        x = torch.ones_like(randn(100))
        total, count = x[:1] * 7, x * 5
        return [(call(x, total, count), total.item(), count[-1].item()) for _ in range(3)]

    plain, op = host(), define(host(), mutates_args=["total", "count"])
    expected = [(None, 100, 6), (None, 200, 7), (None, 300, 8)]
    assert history(lambda *args: undecorated(plain, *args)) == history(op) == expected
    assert tff.stats(op).native_calls == 2
    launcher, x = tff.launcher(host()), randn(100)
    assert history(launcher) == expected
    with natively(launcher):
        launcher(x, total := x[:1].clone(), count := x.clone())
    assert total._version == count._version == 0


def test_neither_a_trace_nor_a_check_is_timed(driver):
    timed = []

    def bench(launch, quantiles):
        launch()
        with mock.patch.object(RealRun, "launch", side_effect=AssertionError("a check was timed")):
            timed.append(launch())
        return [len(timed)] * 3

    kernel = triton.autotune(configs(), key=["count"], do_bench=bench)(affine_kernel)

    @define
    def doubles(x: Tensor) -> Tensor:
        out, n = torch.empty_like(x), x.numel()
        kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, None, out, 2.0, n)
        return out

    x = randn(100)
    assert doubles(torch.empty(7, device="meta")).shape == (7,)
    assert_identical(warm_call(doubles, x), x * 2)
    assert len(timed) == 2 and list(kernel.cache) == [(100, *["torch.float32"] * 2)]


def test_a_choice_from_triton_s_disk_cache(driver, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def tuned(times):
        bench = lambda launch, quantiles: [times.pop()] * 3  # noqa: E731
        return triton.autotune(configs(), ["count"], do_bench=bench, cache_results=True)

    for times in ([1.0, 2.0], []):
        assert warm_call(define(host_of(tuned(times)(block_kernel))), randn(5))[0] == 64005


def test_a_subclass_that_does_more_than_launch_runs_as_python():
    class Adds(Autotuner):
        def run(self, out, *args, **kwargs):
            super().run(out, *args, **kwargs)
            out.add_(1)

    op = define(host_of(tuned_by_parity(Adds)))
    with falls_back(op, "differ"):
        assert [op(randn(4))[0].item() for _ in range(5)] == [16005] * 5


def test_a_cold_call_from_eight_threads():
    matmul, barrier = plain.matmul, threading.Barrier(8)
    size = 512 if torch.cuda.is_available() else 40
    operands = [(randn(size, size), randn(size, size)) for _ in range(8)]

    def call(pair):
        barrier.wait()
        return matmul(*pair)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(call, operands, timeout=300))
    expected = [(a.double() @ b.double()).float() for a, b in operands]
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-3)
    assert tff.stats(matmul).traces == 1


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_tuning_during_capture_says_to_warm_up():
    op, x = define(host_of(triton.autotune(configs(), ["count"])(block_kernel))), randn(6)
    with (
        pytest.raises(RuntimeError, match="test::chosen.*block_kernel.*Warm up"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        op(x)
    op(x)  # tunes, which leaves what the other config wrote in the result
    expected, graph = op(x), torch.cuda.CUDAGraph()
    with natively(op), torch.cuda.graph(graph):
        out = op(x)
    graph.replay()
    assert_identical(out, expected)


@pytest.mark.parametrize("pre_hook", [None, lambda args: args["out"].zero_()])
def test_jit_over_an_autotuner(pre_hook, each_back_end):
    kernel = tff.jit(tuned_by_parity(pre_hook=pre_hook))
    assert isinstance(kernel, Autotuner)
    for warm in (False, True):
        for count in range(2, 7):
            before = tff.stats(kernel)
            assert host_of(kernel)(randn(count)).tolist() == expected_for(count)
            assert kernel.best_config.kwargs == {"BLOCK": BLOCKS[count % 2]}
            assert not warm or tff.stats(kernel).native_calls == before.native_calls + 1
    assert warm_call(define(host_of(kernel)), randn(9)).tolist() == expected_for(9)
