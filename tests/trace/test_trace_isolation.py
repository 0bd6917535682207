"""A trace changes nothing that another thread can see, holds no lock, and leaves nothing behind."""

import contextlib
import gc
import logging
import random
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _python_dispatch

import torch_triton_ffi as tff
from torch_triton_ffi.runtime import trace_policy

from helpers import assert_identical, falls_back, natively, randn, run_script, warm_call
from sample_kernels import affine


@contextlib.contextmanager
def trace_held_on_another_thread():
    """Gives the launcher whose trace is under way."""
    started, may_end = threading.Event(), threading.Event()

    @tff.launcher
    def host(x):
        if isinstance(x, FakeTensor) and type(x.shape[0]) is int:
            started.set()
            may_end.wait(60)
        return x + 1

    (thread := threading.Thread(target=host, args=(torch.ones(4),))).start()
    try:
        assert started.wait(60)
        yield host
    finally:
        may_end.set()
        thread.join()


def process_wide_state():
    owners = (torch.SymInt, torch.SymFloat, torch.SymBool, FakeTensor, random.Random, torch.cuda)
    return (
        [dict(vars(owner)) for owner in (*owners, triton.next_power_of_2)],
        [torch.manual_seed, torch.is_grad_enabled, sys.getprofile()],
        {"type", "isinstance"} & globals().keys(),
        _python_dispatch.is_in_torch_dispatch_mode(),
        torch._functorch.config.fake_tensor_allow_unsafe_data_ptr_access,
    )


def test_another_thread_finds_torch_triton_and_its_own_module_unchanged():
    tff.launcher(affine)(randn(3))
    before, filters = process_wide_state(), list(warnings.filters)
    with trace_held_on_another_thread():
        assert process_wide_state() == before
    assert (process_wide_state(), warnings.filters) == (before, filters)


def test_another_threads_warnings_and_filters_outlive_a_trace():
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        with trace_held_on_another_thread():
            warnings.warn("during", stacklevel=1)
            warnings.filterwarnings("ignore", "muted")
        warnings.warn("muted", stacklevel=1)
        warnings.warn("after", stacklevel=1)
    assert [str(each.message) for each in given] == ["during", "after"]


def test_a_functions_warning_is_given_once_on_its_first_call():
    launcher = tff.launcher(lambda x: warnings.warn("mine", stacklevel=1) or affine(x))
    with pytest.warns(UserWarning, match="mine") as given:
        launcher(randn(3))
    assert len(given) == 1


def test_torch_logs_no_error_for_a_call_that_succeeds():
    class Collector(logging.Handler):
        def emit(self, record):
            records.append(record)

    @torch.library.custom_op("test::badly_faked", mutates_args=())
    def badly_faked(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    # This fake fails on a symbolic size, inside torch's own machinery, but not on an exact one.
    badly_faked.register_fake(lambda x: x.new_empty({3: 3}[x.shape[0]]))
    records, handler, x = [], Collector(logging.WARNING), randn(3)
    logger = logging.getLogger("torch.fx.experimental.symbolic_shapes")
    launcher = tff.launcher(lambda x: logger.warning("from the function") or badly_faked(x))
    logger.addHandler(handler)
    try:
        assert_identical(warm_call(launcher, x), x * 2)
    finally:
        logger.removeHandler(handler)
    assert [record.msg for record in records] == ["from the function"]


def test_other_threads_trace_and_reset_while_one_is_held_up():
    x = torch.ones(4)
    with trace_held_on_another_thread() as held_up:
        assert_identical(warm_call(tff.launcher(lambda x: x * 2), x), x * 2)
        assert_identical(held_up(x), x + 1)
        tff.reset()
    assert_identical(warm_call(held_up, x), x + 1)


def test_many_threads_trace_at_once():
    def work(extra):
        launcher = tff.launcher(lambda x: x[extra:].view(-1)[:: extra + 1].sum() + x.shape[1] // 3)
        barrier.wait()
        for rows in range(5, 25):
            x = torch.randn(rows, rows + extra)
            launcher(x)
            with natively(launcher):
                results.append(launcher(x) == launcher.__wrapped__(x))
            launcher._handler.forget_plans()

    barrier, results, interval = threading.Barrier(4), [], sys.getswitchinterval()
    threads = [threading.Thread(target=work, args=(extra,)) for extra in range(4)]
    sys.setswitchinterval(1e-4)
    try:
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    finally:
        sys.setswitchinterval(interval)
    assert len(results) == 80 and all(results)
    assert not _python_dispatch.is_in_torch_dispatch_mode()


@pytest.mark.parametrize("moment", ["while it imports", "while it traces"])
def test_a_child_that_is_forked_during_a_first_call_plans_for_itself(tmp_path, moment):
    run_script(
        tmp_path,
        f"""
        import os, signal, sys, threading, time
        import torch, torch_triton_ffi as tff

        parent, started, may_end = os.getpid(), threading.Event(), threading.Event()

        @tff.launcher
        def host(x):
            if isinstance(x, torch._subclasses.FakeTensor) and os.getpid() == parent:
                started.set()
                may_end.wait()
            return x + 1

        assert "sympy" not in sys.modules
        x = torch.ones(4)
        threading.Thread(target=host, args=(x,)).start()
        while not (started.is_set() if {moment == "while it traces"} else "sympy" in sys.modules):
            time.sleep(0.001)
        if (child := os.fork()) == 0:
            signal.alarm(120)
            totals = [host(x).sum().item() for _ in range(2)]
            os._exit(0 if (totals, tff.stats(host).native_calls) == ([8, 8], 1) else 1)
        may_end.set()
        assert os.waitpid(child, 0)[1] == 0
        """,
    )


@pytest.mark.parametrize(
    "draw",
    [lambda: torch.rand(1), random.random, np.random.rand],
    ids=["torch", "python", "numpy"],
)
def test_another_threads_draws_leave_a_pure_function_native(draw):
    asked, done = threading.Semaphore(0), threading.Semaphore(0)
    ask, wait = asked.release, done.acquire

    def serve():
        while asked.acquire() and not has_ended:
            draw()
            done.release()

    @tff.launcher(strict=True)
    def attends(x):
        ask()
        wait()
        return F.dropout(F.scaled_dot_product_attention(x, x, x), training=False) * 2

    has_ended, thread = False, threading.Thread(target=serve)
    thread.start()
    x = randn(1, 1, 4, 8)
    try:
        if draw is np.random.rand:  # Only a call that it leaves alone can clear the function.
            [attends(x) for _ in range(5)]
            draw = int
        warm_call(attends, x)
    finally:
        has_ended = True
        ask()
        thread.join()


def test_importing_numpys_generator_is_no_draw(tmp_path):
    """The first op that a process calls imports Dynamo, which imports `numpy.random`."""
    script = """
        import sys, torch, torch_triton_ffi as tff

        assert "numpy.random" not in sys.modules
        fast, x = tff.launcher(lambda x: tff.add(x, x), strict=True), torch.ones(4)
        assert fast(x).tolist() == fast(x).tolist() == [2] * 4
        assert tff.stats(fast).native_calls == 1
    """
    run_script(tmp_path, script)


DRAWS = {
    "python": lambda x: x * (1 if random.random() < 2 else 2),
    "own generator": lambda x: x * (1 if random.Random().randrange(2) < 2 else 2),
    "numpy": lambda x, draw=np.random.rand: x * (1 if draw() < 2 else 2),
    "state": lambda x: x * (1 if torch.get_rng_state().numel() else 2),
    "seed": lambda x: x * (1 if torch.default_generator.initial_seed() >= 0 else 2),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_functions_own_draws_are_found_while_other_threads_run(name):
    def host(x):
        return globals()["DRAWS"][name](x)  # No reading of its code can find this callee.

    launcher = tff.launcher(host)
    with trace_held_on_another_thread(), falls_back(launcher, "random numbers"):
        for _ in range(trace_policy.CALLS_TO_BLAME_FOR_DRAWS + 2):
            launcher(randn(4))


def test_a_profiler_goes_on_through_a_trace():
    def profile(frame, event, _):
        runs.append(event == "call" and frame.f_code is affine.__code__)

    runs, launcher, x = [], tff.launcher(affine), randn(3)
    launcher(x)
    tff.reset()
    sys.setprofile(profile)
    try:
        warm_call(launcher, x)
        assert sys.getprofile() is profile
    finally:
        sys.setprofile(None)
    assert sum(runs) == 2


def test_no_shape_environment_outlives_its_trace():
    def count():
        while gc.collect():  # A cycle that passes through C++ takes more than one pass.
            pass
        return sum(type(each) is ShapeEnv for each in gc.get_objects())

    launcher = tff.launcher(lambda x: affine(x[1:].view(-1)) + x.shape[0] // 2)
    launcher(randn(3, 4))
    before = count()
    for rows in range(4, 24):
        tff.reset()
        warm_call(launcher, randn(rows, 4))
    assert count() == before
