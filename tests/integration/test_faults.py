"""Faults from outside: no memory, Ctrl-C, a fork, and other Tritons."""

import faulthandler
import itertools
import random
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
from torch import Tensor

import torch_triton_ffi as tff
from torch_triton_ffi.kernel.intercept import current_handler

from helpers import (
    assert_identical,
    check,
    check_gradients,
    define,
    falls_back,
    gradients,
    leaf,
    natively,
    randn,
    run_script,
)
from sample_kernels import affine, affine_kernel, differentiable_affine


def test_a_failed_allocation_in_mid_plan_is_torchs_error_and_leaks_nothing():
    """On the CPU. test_cuda.py has the GPU's."""

    @define
    def grows(x: Tensor, n: int) -> Tensor:
        return affine(x) + x.new_empty(n)[:1].zero_()

    x = torch.randn(1000)
    for n in (5, 6):
        assert_identical(grows(x, n), x * 2)
    with pytest.raises(RuntimeError) as torchs:
        x.new_empty(2**55)
    with (
        torch.autograd.profiler.profile(profile_memory=True) as profile,
        natively(grows),
        pytest.raises(RuntimeError) as ours,
    ):
        grows(x, 2**55)
    first_line = lambda raised: str(raised.value).splitlines()[0]  # noqa: E731
    assert (ours.type, first_line(ours)) == (torchs.type, first_line(torchs))
    events = profile.kineto_results.events()
    assert [event.nbytes() for event in events if event.name() == "[memory]"] == [4000, -4000]
    with natively(grows):
        assert_identical(grows(x, 7), x * 2)


@pytest.fixture
def ctrl_c():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def state_that_a_trace_changes():
    return (
        [dict(vars(patched)) for patched in (torch.SymInt, torch.SymFloat, random.Random)],
        (torch.manual_seed, triton.next_power_of_2.fn, list(warnings.filters)),
        (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        str(torch._C._dispatch_tls_local_exclude_set()),
        (torch.is_grad_enabled(), current_handler()),
    )


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_wherever_a_trace_sets_up_or_restores(ctrl_c, presses):
    op, x = differentiable_affine(), leaf(7, 9)
    check_gradients(op, lambda x: x * 2, x)
    before = state_that_a_trace_changes()

    def call_with_ctrl_c_at(turn):
        """Gives the number of turns: the returns from a mode's or a block's two ends."""
        turns = []

        def profile(frame, event, _):
            if event == "return" and frame.f_code.co_name in ("__enter__", "__exit__"):
                turns.append(None)
                if len(turns) == turn:
                    for _ in range(presses):
                        ctrl_c()

        tff.reset()
        sys.setprofile(profile)
        try:
            op(x.detach())
        finally:
            sys.setprofile(None)
        return len(turns)

    total = call_with_ctrl_c_at(None)
    assert total > 100
    for turn in range(total // 25, total - total // 25):
        with pytest.raises(KeyboardInterrupt):
            call_with_ctrl_c_at(turn)
        assert state_that_a_trace_changes() == before
    with ThreadPoolExecutor(1) as another_thread:  # It would wait for any lock that stayed held.
        another_thread.submit(tff.launcher(affine), x.detach()).result(timeout=120)
    check_gradients(op, lambda x: x * 2, x)
    assert_identical(gradients(op, x)[0], x * 2)


@pytest.mark.parametrize(
    "run, presses, reached",
    [(1, 1, []), (2, 1, [1, 2]), (2, 2, [1])],
    ids=["the real call stops at once", "a trace ends first", "unless it is pressed twice"],
)
def test_ctrl_c_in_a_host_function(ctrl_c, run, presses, reached):
    runs, ends = itertools.count(1), []

    @define
    def interrupted(x: Tensor) -> Tensor:
        this_run = next(runs)
        for _ in range(presses * (this_run == run)):
            ctrl_c()
        ends.append(this_run)
        return affine(x)

    x, before = randn(9), state_that_a_trace_changes()
    with pytest.raises(KeyboardInterrupt):
        interrupted(x)
    assert ends == reached
    assert state_that_a_trace_changes() == before
    check(interrupted, x)


def test_a_trace_leaves_a_handler_of_c_codes_in_place(ctrl_c, tmp_path):
    with open(tmp_path / "log", "w") as log:
        faulthandler.register(signal.SIGINT, log, chain=True)
        try:
            check(define(affine), randn(9))
            with pytest.raises(KeyboardInterrupt):
                ctrl_c()
        finally:
            faulthandler.unregister(signal.SIGINT)
    assert "most recent call first" in (tmp_path / "log").read_text()


def test_ctrl_c_during_the_imports_of_a_first_call(tmp_path):
    run_script(
        tmp_path,
        """
        import signal, sys
        import torch
        import torch_triton_ffi as tff

        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(
            lambda event, details: event == "import"
            and details[0] == "sympy.printing.latex"
            and not presses
            and (presses.append(1), signal.raise_signal(signal.SIGINT))
        )
        x, presses = torch.ones(3), []
        try:
            tff.add(x, x)
            sys.exit("not interrupted")
        except KeyboardInterrupt:
            pass
        assert [tff.add(x, x).tolist() for _ in range(2)] == [[2, 2, 2]] * 2
        assert tff.stats(tff.add).native_calls > 0
        """,
    )


def test_a_forked_child_calls_an_autotuned_op_of_its_parents(tmp_path):
    run_script(
        tmp_path,
        """
        import os, sys
        import torch, triton
        import torch_triton_ffi as tff

        import triton.language as tl

        @triton.autotune([triton.Config({"BLOCK": n}) for n in (64, 128)], ["n"])
        @triton.jit
        def double_kernel(x, out, n, BLOCK: tl.constexpr):
            i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(out + i, tl.load(x + i, i < n) * 2, i < n)

        @tff.op("test::double", mutates_args=(), strict=True)
        def double(x: torch.Tensor) -> torch.Tensor:
            out, n = torch.empty_like(x), x.numel()
            double_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, n)
            return out

        assert not torch.cuda.is_initialized()
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        # Even a look for devices would have spoilt CUDA here, which shows with no GPU too.
        assert not torch.cuda._is_in_bad_fork()
        assert "TVM_FFI_DISABLE_TORCH_C_DLPACK" not in os.environ
        x = torch.randn(300, device=os.environ["DEVICE"])
        assert all(torch.equal(double(x), x * 2) for _ in range(2))
        assert tff.stats(double).native_calls == 1
        """,
        DEVICE=randn(1).device,
    )


@pytest.fixture
def unchecked_triton(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.60.0")
    return "Triton 3.60.0 may launch kernels otherwise"


@pytest.mark.usefixtures("each_back_end")
def test_on_an_unchecked_triton_every_launch_is_tritons(unchecked_triton):
    x, kernel = randn(50), tff.jit(affine_kernel)

    def launch(x):
        out = torch.empty_like(x)
        kernel[(1,)](x, None, out, 2.0, 50, BLOCK=1024)
        return out

    op, launcher = define(affine), tff.launcher(affine)
    for fn, call in ((op, op), (launcher, launcher), (kernel, launch)):
        with falls_back(fn, unchecked_triton):
            assert_identical([call(x) for _ in range(3)], [x * 2] * 3)
    with pytest.raises(RuntimeError, match=f"strict=True.*{unchecked_triton}"):
        define(affine, strict=True)(x)


def test_on_an_unchecked_triton_what_only_we_could_launch_is_refused(unchecked_triton):
    x, constants = randn(50), {"bias": None, "BLOCK": 1024}
    with pytest.raises(RuntimeError, match=f"test::affine.*{unchecked_triton}"):
        tff.precompile(define(affine), x)
    binary = tff.build_kernel(affine_kernel, "*fp32,*fp32,fp32,i32", constants)
    with pytest.raises(RuntimeError, match=f"affine_kernel.*{unchecked_triton}"):
        tff.launch_kernel(affine_kernel, binary, (1,), x=x, out=x, factor=2.0, count=50)
