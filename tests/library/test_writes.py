"""`mutates_args` is checked against what kernels really store through."""

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor

import torch_triton_ffi as tff

from helpers import assert_identical, check, define, natively, randn, warm_call
from sample_kernels import affine, launch_affine

pytestmark = pytest.mark.usefixtures("each_back_end")


@triton.jit(noinline=True)
def _store_elsewhere(pointer):
    tl.store(pointer, 1.0)


@triton.jit
def writer(source, target, n, HOW: tl.constexpr):
    """Reads `source` and writes `target`, by a route that its analysis must follow."""
    value = tl.load(source)
    if HOW == "store":
        tl.store(target + tl.arange(0, 2), value)
    elif HOW == "atomic":
        tl.atomic_add(target, value)
    elif HOW == "loaded index":
        tl.store(target + (value != value).to(tl.int32), value)
    elif HOW == "for":
        for _ in range(n):
            tl.store(target, tl.load(source))
            source += 1
            target += 1
    elif HOW == "while":
        while n > 0:
            value += tl.load(source)
            source += 1
            target += 1
            n -= 1
        tl.store(target, value)
    elif HOW == "if":
        if n > 5:
            source, target = source + 1, target + tl.load(source).to(tl.int32) * 0
        tl.store(target, tl.load(source))
    elif HOW == "integer":
        tl.store((target.to(tl.int64) + 4).to(tl.pointer_type(tl.float32)), value)
    elif HOW == "call":
        _store_elsewhere(target + (value != value).to(tl.int32))


@pytest.mark.parametrize(
    "how", ["store", "atomic", "loaded index", "for", "while", "if", "integer", "call"]
)
def test_an_undeclared_write_is_refused_before_it_happens(how):
    def copy(source: Tensor, target: Tensor) -> None:
        writer[(1,)](source, target[1:], 3, how)

    source, target = randn(8), randn(8)
    before = target.clone()
    message = "test::copy.*kernel writer writes to argument 'target'.*Add 'target' to mutates_args"
    for declared in ([], ["source"]):
        with pytest.raises(RuntimeError, match=message):
            define(copy, mutates_args=declared)(source, target)
    assert_identical(target, before)
    warm_call(define(copy, mutates_args=["target"]), source, target)
    assert not torch.equal(target, before)


def test_a_write_that_only_a_later_variant_makes():
    @triton.jit
    def sometimes(x, out, WRITE: tl.constexpr):
        tl.store(x if WRITE else out, 7.0)

    @define
    def op(x: Tensor) -> Tensor:
        out = x.new_zeros(1)
        sometimes[(1,)](x, out, x.numel() > 4)
        return out

    check(op, randn(3))
    x = randn(5)
    with natively(op), pytest.raises(RuntimeError, match="sometimes writes to argument 'x'"):
        op(x)
    assert x[0] != 7
    check(op, randn(3))


def test_a_write_to_a_copy_is_allowed_until_the_copy_is_the_input():
    @define
    def doubles(x: Tensor) -> Tensor:
        x = x.contiguous()
        return launch_affine(x, x, 2.0).clone()

    check(doubles, randn(3, 4).t())
    with pytest.raises(RuntimeError, match="argument 'x'"):
        doubles(randn(3, 4))


def test_an_undeclared_write_by_a_torch_op():
    @define
    def clears(xs: list[Tensor]) -> Tensor:
        return affine(xs[1][1:].zero_())

    xs = [randn(3), randn(3)]
    with pytest.raises(RuntimeError, match=r"zero_ writes to argument 'xs\[1\]'.*Add 'xs'"):
        clears(xs)
    assert xs[1].all()

    @define
    def activates(x: Tensor) -> Tensor:
        return affine(torch.nn.functional.relu(x, inplace=True))

    with pytest.raises(RuntimeError, match="relu writes to argument 'x'"):
        activates(randn(3))


def _scale_into(x: Tensor, out: Tensor) -> None:
    launch_affine(x, out, 2.0)


def test_a_mutating_op_writes_once_a_call_and_explain_never():
    op, x = define(_scale_into, mutates_args=["out"]), randn(6)
    expected = x * 4
    assert "runs natively" in tff.explain(op, x, x)
    with natively(op):
        assert op(x, x) is None
        op(x, out=x)
    assert_identical(x, expected)


def test_a_mutating_op_invalidates_what_autograd_saved():
    op, leaf, saved = (
        define(_scale_into, mutates_args=["out"]),
        randn(6, requires_grad=True),
        randn(6),
    )
    source = randn(6)
    op(source, saved)
    loss = (leaf * saved).sum()
    version = source._version
    with natively(op):
        op(source, saved)
    assert source._version == version
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_mutating_op_compiles():
    op = define(_scale_into, mutates_args=["out"])

    @torch.compile(fullgraph=True)
    def twice(x):
        op(x, x)
        op(x, x)
        return x

    twice(randn(6))
    x = randn(6)
    expected = x * 4
    with natively(op):
        twice(x)
    assert_identical(x, expected)
