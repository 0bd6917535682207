"""What cannot be planned runs as Python, gives the right answer and says why."""

import functools
import itertools
import random

import numpy as np
import pytest
import torch
import triton
from torch import Tensor

import torch_triton_ffi as tff
from torch_triton_ffi.runtime import trace_policy

from helpers import (
    assert_identical,
    check,
    define,
    falls_back,
    natively,
    randn,
    undecorated,
    warm_call,
)
from sample_kernels import affine, affine_kernel, launch_affine, stored


def _swallows_the_error(x):
    try:
        factor = x[0].item()
    except Exception:
        factor = 1.0
    return affine(x, factor)


def _changes_a_setting(x):
    with torch.backends.cudnn.flags(enabled=not torch.backends.cudnn.enabled):
        return x * 2


BODIES = {
    "item": (lambda x: affine(x, x[0].item()), "reads a tensor's data"),
    "tolist": (lambda x: affine(x, x.tolist()[0]), "reads a tensor's data"),
    "branch": (lambda x: affine(x, 2.0 if x[0] > 0 else 3.0), "reads a tensor's data"),
    "mask": (lambda x: affine(x[x > 0]), "reads a tensor's data"),
    "swallowed": (_swallows_the_error, "reads a tensor's data"),
    "data_ptr": (lambda x: stored(x, len(str(x.data_ptr()))), "data_ptr"),
    "address in a tensor": (lambda x: x.new_tensor([x.data_ptr()], dtype=torch.long), "data_ptr"),
    "address as a fill": (lambda x: x.new_full((1,), x.data_ptr(), dtype=torch.long), "data_ptr"),
    "attribute": (lambda x: affine(x, getattr(x, "factor", 2.0)), "attribute 'factor'"),
    "parameter": (lambda x: affine(x, 1.0 + isinstance(x, torch.nn.Parameter)), "Parameter"),
    "in-place view": (lambda x: affine(x).unsqueeze_(0), "shape or strides in place"),
    "python data": (lambda x: x[:2] * torch.tensor(np.ones(2), device=x.device), "from an array"),
    "setting": (_changes_a_setting, "global settings"),
}


@pytest.mark.parametrize("name", BODIES)
def test_falls_back_once_with_the_users_line(name):
    body, reason = BODIES[name]

    @define
    def op(x: Tensor) -> Tensor:
        return body(x)

    with falls_back(op, reason) as caught:
        for _ in range(4):
            x = randn(8)
            assert_identical(op(x), undecorated(body, x))
    assert caught.pop(RuntimeWarning).filename.endswith(("test_fallback.py", "kernels.py"))
    assert (tff.stats(op).traces, tff.stats(op).python_calls) == (1, 4)
    assert reason in tff.explain(op, x)


def test_explain_quotes_the_line():
    @define
    def peeks(x: Tensor) -> Tensor:
        return affine(x, x.max().item())

    line = peeks.__wrapped__.__code__.co_firstlineno + 2
    assert f"{__file__}:{line}: return affine(x, x.max().item())" in tff.explain(peeks, randn(3))


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: random.random(),
        lambda x: float(np.random.rand()),
    ],
    ids=["python", "numpy"],
)
def test_random_numbers_are_never_frozen(draw):
    @define
    def noisy(x: Tensor) -> Tensor:
        return x * draw(x)

    x = randn(1)
    with falls_back(noisy, "random numbers"):
        assert len({noisy(x).item() for _ in range(4)}) == 4


@pytest.mark.parametrize("use", [stored, lambda x, n: x.new_full((1,), n)], ids=["kernel", "aten"])
def test_a_function_that_is_not_pure_fails_verification(use):
    counter = itertools.count(2)

    @define
    def counts(x: Tensor) -> Tensor:
        return use(x, next(counter))

    with falls_back(counts, "trace and its real run differ"):
        assert len({counts(randn(1)).item() for _ in range(3)}) == 3


def test_only_the_branch_that_reads_data_falls_back():
    @define
    def sometimes(x: Tensor) -> Tensor:
        return affine(x, x[0].item() if x.numel() > 10 else 2.0)

    with falls_back(sometimes, "data"):
        sometimes(randn(20))
    check(sometimes, randn(5))


def test_a_size_used_as_a_key_is_pinned_and_leaves_no_symbol_behind():
    blocks = {}

    @define
    def cached(x: Tensor) -> Tensor:
        return stored(x, blocks.setdefault(x.numel(), x.numel() * 2))

    assert [check(cached, randn(n)).item() for n in (5, 6)] == [10, 12]
    assert "x.size(0) == 5" in tff.explain(cached, randn(5))
    assert {type(item) for pair in blocks.items() for item in pair} == {int}


def test_plans_are_capped(monkeypatch):
    monkeypatch.setattr(trace_policy, "MAX_PLANS_PER_KEY", 3)

    @define
    def pinned(x: Tensor) -> int:
        return len(range(x.numel()))

    with falls_back(pinned, "limit of plans"):
        assert [pinned(randn(n)) for n in range(2, 9)] == list(range(2, 9))
    assert tff.stats(pinned).traces == 3
    check(pinned, randn(3))


@pytest.mark.parametrize("wrap", [define, tff.launcher], ids=["op", "launcher"])
def test_a_compiled_kernel_that_is_launched_directly_is_never_left_out(wrap, driver):
    x = randn(8)
    compiled = affine_kernel.warmup(x, None, x, 2.0, 8, BLOCK=1024, grid=(1,))

    @wrap
    def direct(x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        compiled[1, 1, 1](x, None, out, 2.0, 8, 1024)
        return out

    direct(x)
    with natively(direct):
        assert_identical(direct(x := randn(8)), x * 2)


def test_an_op_that_runs_as_python_still_stops_a_new_write(each_back_end):
    @define
    def by_data(x: Tensor) -> Tensor:
        out = x if x[0].item() < 0 else torch.empty_like(x)
        return launch_affine(x, out, 2.0).clone()

    x = randn(8).abs()
    with falls_back(by_data, "data"):
        assert_identical([by_data(x) for _ in range(3)], [x * 2] * 3)
    negative = -x
    with pytest.raises(RuntimeError, match="test::by_data.*writes to argument 'x'"):
        by_data(negative)
    assert_identical(negative, -x)


def test_a_function_whose_plans_are_never_reused_stops_being_traced(monkeypatch):
    monkeypatch.setattr(trace_policy, "PLANS_ON_TRUST", 4)
    apply, x = tff.launcher(lambda x, factor: affine(x, factor())), randn(4)
    with falls_back(apply, "seldom used again"):
        for factor in range(12):
            assert_identical(apply(x, lambda f=factor: float(f)), x * factor)
    assert tff.stats(apply).traces == 4
    kept = lambda: 3.0  # noqa: E731
    apply(x, kept)
    assert_identical(warm_call(apply, x, kept), x * 3)


def test_strict_raises_in_place_of_falling_back():
    @define(strict=True)
    def peeks(x: Tensor) -> Tensor:
        return affine(x, x[0].item() if x.dim() == 1 else 2.0)

    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"(?s)peeks.*strict=True.*reads.*test_fallback\.py"):
            peeks(randn(3))
    check(peeks, randn(3, 2))


def test_tracing_leaves_torch_and_triton_as_they_were():
    def patched():
        return dict(vars(torch.SymInt)), dict(vars(torch.SymFloat)), triton.next_power_of_2.fn

    check(define(affine), randn(3))
    before = patched()
    check(define(affine), randn(3))
    assert patched() == before
    assert "isinstance" not in affine.__globals__


@pytest.mark.gpu
@pytest.mark.parametrize("stream", [torch.cuda.Stream, torch.cuda.default_stream])
def test_a_stream_switch_is_never_frozen(stream):
    other = torch.Stream(stream_id=stream().stream_id, device_index=0, device_type=1)

    @define
    def elsewhere(x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        with other:
            launch_affine(x, out, 2.0)
        return out

    x = randn(9)
    torch.cuda.synchronize()
    with falls_back(elsewhere, "switches the CUDA stream"):
        results = [elsewhere(x), elsewhere(x)]
    torch.cuda.synchronize()
    assert_identical(results, [x * 2] * 2)


@pytest.mark.parametrize(
    "fake", [lambda x: (x, x + 0), lambda x: (x + 0,) * 2], ids=["input", "twice"]
)
def test_another_ops_fake_is_not_believed_about_aliases(fake):
    @torch.library.custom_op("test::sloppy", mutates_args=())
    def sloppy(x: Tensor) -> tuple[Tensor, Tensor]:
        return -x, x * 3

    sloppy.register_fake(fake)

    @define
    def op(x: Tensor) -> Tensor:
        return torch.add(*sloppy(x))

    x = randn(4)
    with falls_back(op, "test.sloppy"):
        assert_identical([op(x), op(x)], [x * 3 - x] * 2)


def test_a_call_out_of_range_leaves_other_calls_native():
    @define
    def shrinks(x: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        affine_kernel[(x.numel() - 5,)](x, None, out, 2.0, x.numel(), BLOCK=1024)
        return out

    with falls_back(shrinks, "outside the range"):
        assert not shrinks(randn(3)).any()
    check(shrinks, randn(6))


@pytest.mark.parametrize("once", [lambda: random.random(), lambda: torch.ones(1, device="cpu")])
def test_what_only_the_first_call_does_is_forgiven(once):
    once = functools.cache(once)

    @define
    def op(x: Tensor) -> Tensor:
        once()
        return affine(x)

    with falls_back(op, ""):
        op(randn(3))
    check(op, randn(3))


def test_a_trace_that_fails_on_symbols_gives_an_exact_plan():
    @define
    def op(x: Tensor) -> Tensor:
        return stored(x, x.numel().bit_count())

    assert [check(op, randn(n)).item() for n in (7, 8)] == [3, 1]
    assert "for these sizes only: tracing it raised" in tff.explain(op, randn(7))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "wait",
    [
        torch.cuda.synchronize,
        torch.cuda.is_current_stream_capturing,
        lambda: torch.cuda.current_stream().synchronize(),
        lambda: torch.cuda.Event().record(),
    ],
)
def test_synchronisation_is_never_dropped(wait):
    @define
    def waits(x: Tensor) -> Tensor:
        wait()
        return affine(x)

    x = randn(3)
    with falls_back(waits, "synchronisation"):
        assert_identical([waits(x), waits(x)], [x * 2] * 2)


@pytest.mark.parametrize("wrap", [define, tff.launcher], ids=["op", "launcher"])
def test_a_compiled_helper_keeps_its_compiled_code(wrap):
    helper = torch.compile(lambda x: x * 2, backend=lambda graph, _: lambda x: (x * 3,))

    def host(x: Tensor) -> Tensor:
        return helper(x)

    run, x = wrap(host), randn(4)
    with falls_back(run, "torch.compile"):
        assert_identical([host(x), run(x), run(x), host(x)], [x * 3] * 4)


def test_sizes_that_fail_alike_stop_being_traced():
    run = tff.launcher(lambda x: affine(x, len(range(len(x))) + x[0].item()))
    with falls_back(run, "data"):
        for size in range(2, 20):
            run(randn(size))
    assert tff.stats(run).traces == trace_policy.FALLBACKS_ALIKE + 1
