"""tff.frozen."""

import logging
import threading

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor

import torch_triton_ffi as tff

from bundles import ready, tuned_host
from helpers import DEVICE, assert_identical, define, leaf, randn
from sample_kernels import affine, differentiable_affine, launch_affine


def fresh_kernel():
    """One that no other test has compiled."""

    @triton.jit
    def fill_kernel(out, count, BLOCK: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), BLOCK, mask=tl.arange(0, BLOCK) < count)

    return fill_kernel


@pytest.mark.parametrize(
    ("call", "change"),
    [
        (lambda op: op(randn(64).half()), "'x' is a 1-D float16 .*, not a 1-D float32"),
        (lambda op: op(randn(64), 3.0), "the guard `factor == 2.0` fails"),
        (lambda op: op(randn(1)), r"'x' has shape \[1\]"),
        (torch.no_grad()(lambda op: op(randn(64))), "grad mode is off, not on"),
    ],
)
def test_a_trace_raises_with_the_op_and_what_changed(call, change):
    op = define(affine)
    with tff.frozen(), pytest.raises(RuntimeError, match="affine_.* be traced .*no plan yet"):
        op(randn(64))
    op(randn(64))
    with ready(op):
        assert_identical(op(x := randn(128)), x * 2)
        with pytest.raises(RuntimeError, match=f"test::affine_.* be traced .*{change}"):
            call(op)
    assert tff.stats(op).traces == 1
    call(op)
    assert tff.stats(op).traces == 2


def test_it_raises_before_the_call_writes():
    @define(mutates_args=["x"])
    def double_(x: Tensor) -> None:
        launch_affine(x, x, 2.0)

    x = torch.ones(8, device=DEVICE)
    with tff.frozen(), pytest.raises(RuntimeError, match="frozen"):
        double_(x)
    assert x.tolist() == [1] * 8


@pytest.mark.usefixtures("each_back_end")
def test_a_compile_raises_with_the_constexpr():
    kernel = fresh_kernel()

    @define
    def filled(x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        kernel[(1,)](out, x.numel(), BLOCK=triton.next_power_of_2(x.numel()))
        return out

    filled(randn(32))
    text = "test::filled_.* compile kernel fill_kernel .*: BLOCK is 64, not 32\\."
    with tff.frozen(), pytest.raises(RuntimeError, match=text):
        filled(randn(64))
    assert filled(randn(64)).tolist() == [64] * 64


def test_tuning_raises_with_the_key():
    op = define(tuned_host()[0])
    op(randn(64))
    text = "add_block_size_.* tune kernel block_size_kernel .*count=128"
    with tff.frozen(), pytest.raises(RuntimeError, match=text):
        op(randn(128))


def test_backwards_launchers_kernels_and_other_threads_are_frozen_too():
    op, x, errors = differentiable_affine(), leaf(8), []
    out = op(x)

    def call():
        with pytest.raises(RuntimeError, match="affine would have to be traced") as caught:
            tff.launcher(affine)(randn(8))
        errors.append(caught.value)

    with tff.frozen():
        with pytest.raises(RuntimeError, match="the backward of test::affine_.* be traced"):
            out.sum().backward()
        with pytest.raises(RuntimeError, match="compile kernel fill_kernel"):
            tff.jit(fresh_kernel())[(1,)](randn(4), 4, BLOCK=4)
        (thread := threading.Thread(target=call)).start()
        thread.join()
    assert len(errors) == 1


def test_warn_logs_each_piece_of_work_and_does_it():
    op, messages, handler = define(tuned_host()[0]), [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("torch_triton_ffi").addHandler(handler)
    try:
        with tff.frozen(warn=True):
            assert op(torch.zeros(8, device=DEVICE))[0] in (16, 64, 256)
            with tff.frozen(), pytest.raises(RuntimeError, match="frozen"):
                op(randn(1))
    finally:
        logging.getLogger("torch_triton_ffi").removeHandler(handler)
    assert all(message.startswith("test::add_block_size") for message in messages)
    assert [sum(work in m for m in messages) for work in ("has to be traced", "has to tune")] == [
        1,
        1,
    ]
