"""Tuning, building and loading hold no lock that a user's code or a forked child can hang on."""

import ast
import concurrent.futures
import shutil
import threading

import pytest
import torch
import triton
import triton.language as tl

import torch_triton_ffi as tff
from torch_triton_ffi.backends.routing import LaunchRouter
from torch_triton_ffi.kernel.intercept import intercept

from helpers import DEVICE, run_script

# Only a hang takes this long.
PATIENCE = 120


@triton.jit
def increment(x, count, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(x + index, tl.load(x + index, mask=index < count) + 1, mask=index < count)


def time_once(launch, quantiles):
    launch()
    return [1.0] * len(quantiles)


@pytest.mark.parametrize("where", ["prune", "pre_hook", "grid"])
def test_two_threads_can_be_inside_one_autotuner(each_back_end, where):
    """Each waits for the other in a user's function, as two users of one lock may."""
    barrier, has_met = threading.Barrier(2, timeout=PATIENCE), threading.local()

    def meet(place):
        if place == where and not vars(has_met):
            has_met.once = True
            barrier.wait()

    def prune(configs, named, **kwargs):
        meet("prune")
        return configs

    def grid(meta):
        meet("grid")
        return (1,)

    configs = [triton.Config({"BLOCK": b}, pre_hook=lambda _: meet("pre_hook")) for b in (8, 16)]
    kernel = triton.autotune(
        configs,
        key=["count"],
        restore_value=["x"],
        prune_configs_by={"early_config_prune": prune},
        do_bench=time_once,
    )(increment)

    def call(count):
        x = torch.full((count,), 10.0 * count, device=DEVICE)
        with intercept(LaunchRouter()):
            kernel[grid](x, count)
        return x.tolist()

    for block in (8, 16):  # so that neither thread waits for Triton's compiler
        tff.jit(increment)[(1,)](torch.zeros(3, device=DEVICE), 3, BLOCK=block)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(call, (3, 5))) == [[31] * 3, [51] * 5]
    assert kernel.best_config in configs


def test_a_grid_function_sees_the_config_that_its_autotuner_chose(driver):
    configs, seen = [triton.Config({"BLOCK": block}) for block in (8, 16)], []
    timings = iter([2, 1, 1, 2])
    kernel = triton.autotune(configs, ["count"], do_bench=lambda *_, **__: [next(timings)] * 3)(
        increment
    )
    for count in (3, 5):
        with intercept(LaunchRouter()):
            x = torch.zeros(count, device=DEVICE)
            kernel[lambda meta: seen.append(kernel.best_config) or (1,)](x, count)
    assert seen == configs[::-1] == list(kernel.cache.values())


_FORK = """
    import os, signal, threading, torch, triton
    import torch_triton_ffi as tff
    from torch_triton_ffi import _native, _patches
    from torch_triton_ffi._native import build
    from torch_triton_ffi.kernel import hooks
    from torch_triton_ffi.dispatcher import gate
    from helpers import define, natively
    from test_kernel_locks import increment

    torch.set_num_threads(1)
    is_inside, may_leave = threading.Event(), threading.Event()

    def pause():
        if threading.current_thread() is not threading.main_thread():
            is_inside.set()
            may_leave.wait()

    configs = [triton.Config({"BLOCK": block}) for block in (8, 16)]
    prune = {"early_config_prune": lambda configs, named, **kwargs: pause() or configs[:1]}
    kernel = triton.autotune(configs, ["count"], prune, restore_value=["x"])(increment)

    @define
    def op(x: torch.Tensor) -> torch.Tensor:
        kernel[(1,)](out := x.clone(), x.numel())
        return out

    def pausing_in(block):
        def hold():
            with block:
                pause()
        return hold

    lock_file = build.cache_dir().joinpath(f"test-{os.getpid()}.lock")
    holders = [
        pausing_in(_native._lock),
        pausing_in(_patches.in_triton.kernel_run.lock),
        lambda: op(torch.zeros(2)),
        pausing_in(hooks.sweeps.running()),
        pausing_in(gate.calls_paused(op._qualname)),
        pausing_in(build.file_lock(lock_file)),
    ]
    for holder in holders:
        is_inside.clear(), may_leave.clear()
        (thread := threading.Thread(target=holder)).start()
        assert is_inside.wait(120)
        if (child := os.fork()) == 0:
            signal.alarm(120)
            with build.file_lock(lock_file):
                op.register_fake(torch.empty_like)
            assert op(torch.zeros(3)).tolist() == [1] * 3
            op(torch.zeros(3))
            with natively(op):
                op(torch.zeros(3))
            os._exit(0)
        may_leave.set()
        thread.join()
        assert os.waitpid(child, 0)[1] == 0, holders.index(holder)
    lock_file.unlink()
"""


def test_a_child_forked_while_another_thread_holds_a_lock_can_call_ops(tmp_path):
    shutil.copy(__file__, tmp_path)  # the script imports this module
    run_script(tmp_path, _FORK)


def test_threads_parse_kernels_one_at_a_time(monkeypatch):
    """In some releases of Python 3.11, two calls of `ast.parse` that overlap corrupt each other."""
    parse, inside, most_inside = ast.parse, [], []

    def slow_parse(source):
        inside.append(source)
        threading.Event().wait(0.02)
        most_inside.append(len(inside))
        return parse(inside.pop())

    with intercept(LaunchRouter()), monkeypatch.context() as patch:
        patch.setattr(ast, "parse", slow_parse)
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: increment.parse(), range(4)))
    assert most_inside == [1] * 4
