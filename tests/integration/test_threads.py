"""Ops that change, and interpreters that end, while other threads call them."""

import contextlib
import gc
import io
import sys
import threading
import time

import pytest
import torch
from torch import Tensor

import torch_triton_ffi as tff
from torch_triton_ffi.kernel import hooks

from helpers import assert_identical, define, natively, packet, randn, run_script
from sample_kernels import affine

# Triton 3.9 writes a warning to stderr while this is unset.
QUIET_TRITON = {"TRITON_DEFAULT_FP_FUSION": 1}


@contextlib.contextmanager
def repeating(*calls):
    """Each call runs over and over on a thread of its own. None may raise."""
    stop, errors, counts = threading.Event(), [], [0] * len(calls)

    def repeat(index):
        try:
            while not stop.is_set():
                calls[index]()
                counts[index] += 1
        except BaseException as error:
            errors.append(error)

    def wait_for_more():
        before = list(counts)
        while not errors and any(now < then + 3 for now, then in zip(counts, before, strict=True)):
            stop.wait(0.001)

    threads = [threading.Thread(target=repeat, args=(i,), daemon=True) for i in range(len(calls))]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        for thread in threads:
            thread.start()
        yield wait_for_more
    finally:
        stop.set()
        sys.setswitchinterval(interval)
        for thread in threads:
            thread.join(120)
    if errors:
        raise errors[0]
    assert not any(thread.is_alive() for thread in threads)


def scaling(name, factor):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x: Tensor) -> Tensor:
            return affine(x, factor)

        @staticmethod
        def backward(ctx, grad):
            return affine(grad, factor)

    return tff.op(name, Scale, mutates_args=())


def test_a_call_gets_the_old_definition_or_the_new_one_by_every_entry():
    first, x, factors = scaling("test::moving", 2.0), randn(20000), [2.0]
    kept_packet, kept_overload = packet(first), packet(first).default

    @define
    def outer(x: Tensor) -> Tensor:
        return torch.ops.test.moving(x)

    def calling(entry):
        def call():
            oldest = max(len(factors) - 2, 0)
            out = entry(x)
            assert any(torch.equal(out, x * factor) for factor in factors[oldest:])

        return call

    def train():
        weight = x.detach().requires_grad_()
        out = torch.ops.test.moving(weight)
        assert torch.equal(torch.autograd.grad(out, weight, x)[0], out)

    by_name = lambda x: torch.ops.test.moving.default(x)  # noqa: E731
    entries = (first, kept_packet, kept_overload, by_name, outer)
    with repeating(*map(calling, entries), train) as wait_for_more:
        for factor in range(3, 11):
            wait_for_more()
            factors.append(float(factor))
            last = scaling("test::moving", factors[-1])
        wait_for_more()
    with natively(last, outer):
        assert_identical([entry(x) for entry in entries], [x * 10] * len(entries))


def test_no_thread_sees_a_half_made_op(monkeypatch):
    x, results, threads = randn(9), [], []
    kept = packet(scaling("test::half_made", 2.0))
    entries = (kept, kept.default, lambda x: torch.ops.test.half_made(x))
    register_kernel = torch.library.CustomOpDef.register_kernel

    def with_callers_meanwhile(*args):
        for entry in entries:
            threads.append(threading.Thread(target=lambda f: results.append(f(x)), args=(entry,)))
            threads[-1].start()
            threads[-1].join(0.05)
        return register_kernel(*args)

    monkeypatch.setattr(torch.library.CustomOpDef, "register_kernel", with_callers_meanwhile)
    scaling("test::half_made", 3.0)
    for thread in threads:
        thread.join()
    assert_identical(results, [x * 3] * 3)


def test_an_op_may_get_kernels_and_formulas_while_it_is_called():
    op, x = define(affine), randn(20000)

    def give_formula():
        op.register_autograd(lambda ctx, grad: (affine(grad), None, None))

    def train():
        weight = x[:50].detach().requires_grad_()
        assert_identical(torch.autograd.grad(op(weight), weight, x[:50])[0], x[:50] * 2)

    give_formula()
    with repeating(*[lambda: assert_identical(op(x), x * 2)] * 3, train) as wait_for_more:
        for _ in range(5):
            wait_for_more()
            give_formula()
        op.register_kernel(x.device.type, lambda x, factor=2.0, bias=None: x * factor)
        wait_for_more()


def test_a_plan_that_calls_an_op_notices_its_new_schema():
    inside, resume, errors = threading.Event(), threading.Event(), []

    @torch.library.custom_op("test::waits", mutates_args=())
    def waits(x: Tensor) -> Tensor:
        inside.set()
        resume.wait()
        return x.clone()

    def shifted(x: Tensor) -> Tensor:
        return x + 1

    def wider(x: Tensor, y: Tensor, names: list[int]) -> Tensor:
        return x + y

    waits.register_fake(torch.empty_like)
    tff.op("test::reshaped", shifted, mutates_args=()).register_kernel(None, shifted)

    @define
    def outer(x: Tensor) -> Tensor:
        return torch.ops.test.reshaped(waits(x))

    def call():
        with natively(outer), pytest.raises(RuntimeError) as raised:
            outer(x)
        errors.append(str(raised.value))

    x = randn(3)
    resume.set()
    outer(x)
    inside.clear()
    resume.clear()
    (thread := threading.Thread(target=call)).start()
    inside.wait()
    tff.op("test::reshaped", wider, mutates_args=())
    resume.set()
    thread.join()
    assert "test::reshaped was defined again with another schema" in errors[0]


def overtaken_op(overtake):
    """It doubles. After each run of its inner op, another thread does the next of `overtake`."""
    scaling("test::overtaken", 2.0)

    @define
    def outer(x: Tensor) -> Tensor:
        out = torch.ops.test.overtaken(x)
        if overtake and (change := overtake.pop(0)):
            (thread := threading.Thread(target=change)).start()
            thread.join()
        return out

    return outer


def triple_instead():
    scaling("test::overtaken", 3.0)


def test_a_plan_that_was_forgotten_during_its_first_call_is_not_kept():
    outer, x = overtaken_op([triple_instead]), randn(9)
    assert_identical([outer(x) for _ in range(3)], [x * 2, x * 3, x * 3])
    assert tff.stats(outer).native_calls == 1


@pytest.mark.parametrize("runs_before", [0, 1], ids=["in the dry run", "in the trace"])
def test_a_precompile_that_is_overtaken_plans_again(runs_before):
    changes = [None] * runs_before + [triple_instead]
    outer, x = overtaken_op(changes), randn(9)
    tff.precompile(outer, x.to("meta"))
    assert not changes
    with natively(outer), tff.frozen():
        assert_identical(outer(x), x * 3)


def test_a_precompile_that_is_always_overtaken_says_so():
    changes = [tff.reset] * 100
    outer, x = overtaken_op(changes), randn(9)
    with pytest.raises(RuntimeError, match=r"test::outer.*forgotten 3 times"):
        tff.precompile(outer, x.to("meta"))
    changes.clear()
    tff.precompile(outer, x.to("meta"))
    with natively(outer):
        assert_identical(outer(x), x * 2)


@pytest.mark.parametrize("change", ["defined again", "reset"])
def test_a_plan_traced_while_others_are_being_forgotten_is_not_kept(monkeypatch, change):
    factor = io.StringIO("2.0")  # No guard covers this, so a stale plan would show.

    def bottom(x: Tensor) -> Tensor:
        return affine(x, float(factor.getvalue()))

    first_bottom = tff.op("test::bottom", bottom, mutates_args=())

    @define
    def middle(x: Tensor) -> Tensor:
        return first_bottom(x)

    @define
    def top(x: Tensor) -> Tensor:
        return middle(x)

    class CallsMeanwhile:
        def forget_plans(self):
            calls.append(top(x))

        reset = forget_plans

    x, calls = randn(9), []
    top(x)
    others = [cache for cache in hooks.caches if cache is not top._handler]
    with monkeypatch.context() as in_this_order:
        in_this_order.setattr(hooks, "caches", SetLike([top._handler, CallsMeanwhile(), *others]))
        factor.write("3.0")
        tff.reset() if change == "reset" else tff.op("test::bottom", bottom, mutates_args=())
    assert_identical(calls, [x * 2])
    assert_identical(top(x), x * 3)
    with natively(top):
        assert_identical(top(x), x * 3)


class SetLike(list):
    add = list.append


def in_python(name, kernel):
    op = tff.op(name, kernel, mutates_args=())
    op.register_kernel(None, kernel)
    return op


def test_a_change_gets_its_turn_among_long_calls_that_overlap():
    started, done = threading.Semaphore(0), threading.Event()

    def slow(x: Tensor) -> Tensor:
        started.release()
        done.wait(2.4)  # at each moment, one of the two has more than the first hold to go
        return x.clone()

    op, x = in_python("test::slow", slow), randn(3)
    with repeating(lambda: op(x)):
        started.acquire()
        time.sleep(1.2)
        with repeating(lambda: op(x)):
            started.acquire()
            change = threading.Thread(target=scaling, args=("test::slow", 3.0))
            change.start()
            change.join(30)
            is_stuck = change.is_alive()
            done.set()
    assert not is_stuck
    assert_identical(op(x), x * 3)


def test_a_change_waits_for_a_call_that_waits_for_other_threads_calls():
    inside, results = threading.Event(), []

    def delegates(x: Tensor, helpers: int = 0) -> Tensor:
        if helpers:
            inside.set()
            time.sleep(0.2)  # for the change to begin
        for _ in range(helpers):
            (helper := threading.Thread(target=lambda: results.append(op(x)), daemon=True)).start()
            helper.join(30)
        return x.clone()

    op, x = in_python("test::delegates", delegates), randn(3)
    (caller := threading.Thread(target=op, args=(x, 3))).start()
    inside.wait()
    scaling("test::delegates", 3.0)
    caller.join()
    assert_identical(results, [x] * 3)
    assert_identical(op(x), x * 3)


def test_an_op_cannot_be_defined_again_from_its_own_call():
    def rewrites_itself(x: Tensor, now: bool) -> Tensor:
        if now:
            tff.op("test::itself", affine, mutates_args=())
        return affine(x)

    op, x = tff.op("test::itself", rewrites_itself, mutates_args=()), randn(4)
    op(x, False)
    with pytest.raises(RuntimeError, match="test::itself: expected no change.*its own call"):
        op(x, True)
    with natively(op):
        assert_identical(op(x, False), x * 2)


def test_plans_forgotten_during_a_call_are_freed_when_it_ends():
    resets = []

    @torch.library.custom_op("test::resets", mutates_args=())
    def resetting(x: Tensor) -> Tensor:
        while resets:
            resets.pop()()
        return x.clone()

    resetting.register_fake(torch.empty_like)

    @define
    def outer(x: Tensor) -> Tensor:
        return affine(resetting(x))

    def holders():
        """A plan's launch holds the counters, to count its compiles."""
        gc.collect()
        return sys.getrefcount(outer._handler.counters)

    x = randn(5)
    outer(x)
    with_plan = holders()
    tff.reset()
    without_plan = holders()
    outer(x)
    resets.append(tff.reset)
    assert_identical(outer(x), x * 2)
    assert holders() == without_plan < with_plan


def test_the_interpreter_exits_while_daemon_threads_call(tmp_path):
    done = run_script(
        tmp_path,
        """
        import threading, time
        import torch
        import torch_triton_ffi as tff
        from helpers import define, packet, randn
        from sample_kernels import affine, affine_kernel

        op, x, out = define(affine), randn(200_000), randn(200_000)
        launcher, kernel = tff.launcher(affine), tff.jit(affine_kernel)
        calls = [
            lambda: op(x),
            lambda: packet(op)(x),
            lambda: launcher(x),
            lambda: kernel[(196,)](x, None, out, 2.0, 200_000, BLOCK=1024),
        ]

        def repeat(call):
            while True:
                call()

        for call in calls:
            call()
        for call in calls:
            threading.Thread(target=repeat, args=(call,), daemon=True).start()
        while min(tff.stats(fn).native_calls for fn in (op, launcher, kernel)) < 100:
            time.sleep(0.01)
        """,
        **QUIET_TRITON,
    )
    assert (done.stdout, done.stderr) == ("", "")


def test_an_exit_handler_may_wait_for_a_daemon_threads_calls(tmp_path):
    done = run_script(
        tmp_path,
        """
        import atexit, queue, threading
        import torch

        jobs, results = queue.Queue(), queue.Queue()

        @atexit.register  # before ours, so it runs after
        def flush():
            jobs.put(x)
            print(results.get(timeout=30).tolist())

        import torch_triton_ffi as tff

        def work():
            while True:
                results.put(tff.add(jobs.get(), x))

        x = torch.ones(2)
        tff.add(x, x)
        threading.Thread(target=work, daemon=True).start()
        """,
        **QUIET_TRITON,
    )
    assert (done.stdout, done.stderr) == ("[2.0, 2.0]\n", "")
