"""Launches from C++ of kernels that have heuristics or a config's `pre_hook`."""

import functools
import itertools
import threading

import pytest
import torch
import triton
import triton.language as tl

import torch_triton_ffi as tff
from torch_triton_ffi.launchers.define import launchers

from cpp_hosts import affine, guessed_kernel, wrapped
from helpers import DEVICE, assert_identical, define, natively, python_frames, randn

SETTINGS = {"extra": 1}


def _tuned_kernel(
    x, total, count, MODE: tl.constexpr, BLOCK: tl.constexpr, EXTRA: tl.constexpr = 0
):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + index, index < count) + EXTRA
    if MODE == "minus":
        value = -value
    tl.store(total + index, tl.load(total + index, index < count) + value, index < count)


def hosted(*wrappers):
    """`add(x, total)`, whose C++ launches the kernel above by a grid function, and the kernel."""
    kernel = triton.jit(_tuned_kernel)
    for wrapper in reversed(wrappers):
        kernel = wrapper(kernel)
    kernel = tff.jit(kernel)
    host = wrapped(kernels=[affine, kernel, guessed_kernel])

    def add(x, total, stream=None):
        host("accumulate", x, total, "plus", stream)

    add.host = host
    return add, kernel


def guessing(**values):
    return triton.heuristics({"BLOCK": lambda args: 64, **values})


def _run_once(launch, quantiles):
    launch()
    return [1.0] * len(quantiles)


def tuning(pre_hook, blocks=(32, 128), **options):
    configs = [triton.Config({"BLOCK": block}, pre_hook=pre_hook) for block in blocks]
    return triton.autotune(configs, key=["count"], do_bench=_run_once, **options)


def added(add, count):
    """What a launch adds to each of `count` zeros."""
    total = torch.zeros(count, device=DEVICE)
    add(torch.zeros_like(total), total)
    (value,) = total.unique().tolist()
    return value


def assert_no_python(add, kernel, *args):
    with natively(kernel):
        frames = python_frames(lambda: add(*args))
    # The stand-in driver is written in Python, and a launch ends with a call of it.
    assert list(itertools.takewhile(lambda name: name != "_on_launch", frames)) == ["add"]


def test_heuristics_choose_the_variant_and_the_grid_with_no_python(each_back_end):
    add, kernel = hosted(
        triton.heuristics(
            {
                "BLOCK": lambda args: min(triton.next_power_of_2(args["count"]), 64),
                "EXTRA": lambda args: args["x"].shape[0] % args["BLOCK"] == 0,
                "num_warps": lambda args: 2 if args["count"] > 100 else 1,
            }
        )
    )
    for count, extra in [(5, 0), (8, 1), (192, 1), (200, 0)]:
        x, total = randn(count), torch.zeros(count, device=DEVICE)
        add(x, total)
        assert_no_python(add, kernel, x, total)
        assert_identical(total, (x + extra) * 2)
        if each_back_end:
            launch = each_back_end.launches[-1]
            assert (launch.grid[0], launch.block[0]) == (-(-count // 64), 32 + 32 * (count > 100))
    x, total = randn(1000), torch.zeros(1000, device=DEVICE)
    add(x[:984], total[:984].zero_())
    assert_no_python(add, kernel, x, total.zero_())  # a size that no launch has had
    assert_identical(total, x)


@pytest.mark.filterwarnings("ignore:.*is traced again and again")
def test_heuristics_of_exact_ints():
    table = {37: 5, 38: 6}
    add, kernel = hosted(guessing(EXTRA=lambda args: table.get(args["count"], args["count"] == 39)))
    counts = [35, 36, 37, 38, 39, 41]
    assert [added(add, count) for count in counts] == [0, 0, 5, 6, 1, 0]
    for count in counts:
        added(add, count)
    with natively(kernel):
        assert [added(add, count) for count in counts] == [0, 0, 5, 6, 1, 0]


@pytest.mark.filterwarnings("ignore:.*is traced again and again")
def test_changed_globals_and_changed_heuristics_are_noticed(monkeypatch):
    add, kernel = hosted(guessing(EXTRA=lambda args: SETTINGS["extra"]))
    for extra in (1, 2, 3, 1, 0.5):
        monkeypatch.setitem(SETTINGS, "extra", extra)
        assert added(add, 100) == extra
        assert_no_python(add, kernel, randn(100), randn(100))
        assert added(add, 100) == extra
    kernel.values["EXTRA"] = lambda args: 7
    assert added(add, 100) == 7


def test_a_heuristic_replaces_a_given_string():
    add, kernel = hosted(guessing(MODE=lambda args: "minus" if args["count"] > 9 else "plus"))
    for count, sign in [(5, 1), (20, -1)]:
        x, total = randn(count), torch.zeros(count, device=DEVICE)
        add(x, total)
        assert_no_python(add, kernel, x, total)
        assert_identical(total, x * 2 * sign)


def test_a_heuristic_gives_a_dtype():
    def dtype_for(args):
        return tl.int32 if args["terms"][1] > 1 else tl.float32

    kernel = triton.heuristics({"TYPE": dtype_for})(guessed_kernel)
    host = wrapped(kernels=[affine, triton.jit(_tuned_kernel), kernel])
    out = torch.empty(4, device=DEVICE)
    for is_warm in (False, True):
        for start, expected in [(2, [2, 2, 3, 3]), (0, [0, 0.5, 1, 1.5])]:
            launch = functools.partial(host, "by macro", 2, None, (out, (0.5, start), 4), ())
            if is_warm:
                assert "dtype_for" not in python_frames(launch)
            else:
                launch()
            assert out.tolist() == expected


def test_these_plans_are_not_among_those_that_a_bundle_saves():
    add, kernel = hosted(guessing())
    add(x := randn(8), total := randn(8))
    assert_no_python(add, kernel, x, total)
    assert not any("_tuned_kernel" in repr(launcher) for launcher in launchers)


def test_a_pre_hook_writes_once_before_each_launch(each_back_end):
    add, kernel = hosted(
        tuning(lambda args: args["total"].mul_(2), restore_value=["total"]),
        triton.heuristics({"EXTRA": lambda args: args["count"] % args["BLOCK"] == 0}),
    )
    for count, extra in [(256, 1), (250, 0)]:
        x, total = torch.ones(count, device=DEVICE), torch.zeros(count, device=DEVICE)
        add(x, total)
        assert total.unique().tolist() == [1 + extra]
        assert_no_python(add, kernel, x, total)
        assert total.unique().tolist() == [3 + 3 * extra]


def test_configs_are_timed_on_the_real_grid():
    seen = []
    post_hook = lambda args, exception: seen.append(args["total"][-1].item())  # noqa: E731
    add, _ = hosted(tuning(lambda args: args["total"].zero_(), post_hook=post_hook))
    add(torch.ones(300, device=DEVICE), randn(300))
    assert set(seen) == {1}


def test_heuristics_above_an_autotuner():
    add, kernel = hosted(
        triton.heuristics({"EXTRA": lambda args: args["count"] // 100}),
        tuning(None, restore_value=["total"]),
    )
    for count in (50, 250):
        assert added(add, count) == count // 100
        assert_no_python(add, kernel, randn(count), randn(count))
        assert added(add, count) == count // 100


@pytest.mark.parametrize(
    "heuristic, reason",
    [
        (lambda args: args["grid"]({"BLOCK": 70 // SETTINGS["extra"] + 1})[0], "calls the grid"),
        (lambda args: int(args["x"][0].item()), "reads a tensor's data"),
        (
            lambda args: tl.constexpr(SETTINGS["extra"]),
            "gives 'EXTRA' a value that C.. cannot pass",
        ),
    ],
)
def test_what_cannot_be_planned_runs_as_python(heuristic, reason, monkeypatch):
    add, _ = hosted(guessing(EXTRA=heuristic))
    with pytest.warns(tff.FallbackWarning, match=f"_tuned_kernel.wrappers runs as .*{reason}"):
        for value in (1, 2, 3, 3):
            monkeypatch.setitem(SETTINGS, "extra", value)
            x = torch.full((70,), float(value), device=DEVICE)
            add(x, total := torch.zeros_like(x))
            assert_identical(total, x * 2)


def test_a_wrapper_with_its_own_run_sees_every_launch():
    totals = []

    class Peeking(triton.runtime.Heuristics):
        def run(self, *args, **kwargs):
            super().run(*args, **kwargs)
            totals.append(args[1][0].item())

    add, _ = hosted(lambda fn: Peeking(fn, fn.arg_names, {"BLOCK": lambda args: 64}))
    x, total = torch.ones(4, device=DEVICE), torch.zeros(4, device=DEVICE)
    for _ in range(3):
        add(x, total)
    assert totals == [1, 2, 3]


def test_an_error_in_a_heuristic_reaches_the_caller_after_the_warm_up():
    add, _ = hosted(guessing(EXTRA=lambda args: 12 // (args["count"] - 7)))
    assert [added(add, count) for count in (10, 11, 13)] == [4, 3, 2]
    with pytest.raises(ZeroDivisionError):
        added(add, 7)


def test_a_hook_is_not_repeated_when_the_launch_after_it_fails():
    configs = [triton.Config({}, pre_hook=lambda args: args["total"].add_(1))]
    add, _ = hosted(triton.autotune(configs, key=[]), guessing(BLOCK=lambda args: args["count"]))
    assert [added(add, count) for count in (4, 8, 16)] == [1, 1, 1]
    total = torch.zeros(6, device=DEVICE)
    with pytest.raises(triton.CompilationError, match="power of 2"):
        add(torch.zeros_like(total), total)
    assert total.max() <= 1


def test_threads_launch_cold_and_warm():
    add, _ = hosted(guessing(EXTRA=lambda args: args["count"] % 3))
    results = {}

    def work(count):
        results[count] = {added(add, count) for _ in range(30)}

    threads = [threading.Thread(target=work, args=(count,)) for count in (30, 31, 32, 33)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {30: {0}, 31: {1}, 32: {2}, 33: {0}}


def test_a_pre_hook_may_not_zero_an_argument_that_an_op_only_reads():
    add, _ = hosted(tuning(lambda args: args["x"].zero_(), blocks=[32]))
    declared = "(str which, Tensor{} x, Tensor(b!) total, str mode, int? stream) -> ()"
    reading = define(add.host, mutates_args=["total"], schema=declared.format(""))
    writing = define(add.host, mutates_args=["x", "total"], schema=declared.format("(a!)"))
    x, total = randn(40), randn(40)
    writing("accumulate", x, total, "plus", None)
    assert python_frames(lambda: writing("accumulate", x, total, "plus", None)) == []
    with pytest.raises(ValueError, match="argument 'x' .* not in mutates_args"):
        reading("accumulate", x.fill_(1), total, "plus", None)
    assert x.min() == 1


def test_an_op_and_a_launcher_call_it_with_no_python():
    add, _ = hosted(tuning(lambda args: args["total"].zero_(), blocks=[32]))
    schema = "(str which, Tensor x, Tensor(b!) total, str mode, int? stream) -> ()"
    op = define(add.host, mutates_args=["total"], schema=schema)
    for function in (tff.launcher(lambda *args: add.host(*args), strict=True), op):
        x, total = randn(40), randn(40)
        function("accumulate", x, total, "plus", None)
        total.normal_()
        assert python_frames(lambda: function("accumulate", x, total, "plus", None)) == []  # noqa: B023
        assert_identical(total, x)


def test_disabled_runs_the_heuristics_again():
    calls = []
    add, _ = hosted(guessing(EXTRA=lambda args: calls.append(1) or 2))
    assert added(add, 9) == added(add, 9) == 2
    calls.clear()
    with tff.disabled():
        assert added(add, 9) == 2
    assert calls == [1]


@pytest.mark.gpu
def test_a_pre_hook_writes_on_the_stream_of_its_launch():
    add, _ = hosted(tuning(lambda args: args["total"].zero_(), blocks=[32]))
    side, x, total = torch.cuda.Stream(), randn(1000), randn(1000)
    for _ in range(3):
        add(x, total)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            total.fill_(5)
        add(x, total, side.cuda_stream)
        torch.cuda.synchronize()
        assert_identical(total, x)
