"""The built-in ops for models, on every call in op_cases.py."""

import itertools
import os

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_triton_ffi as tff

from helpers import DEVICE, HAS_GPU, assert_identical, natively, python_frames
from op_cases import (
    CASES,
    TYPICAL,
    bf16,
    f16,
    f32,
    f64,
    in_float64,
    leaves_of,
    round_trip,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")

DTYPES = (f32, bf16, f16)
# On the CPU each variant costs a C++ compile, so only the typical cases run in every dtype.
EVERY_DTYPE = HAS_GPU or "TFF_TEST_EVERY_DTYPE" in os.environ
CALLS = [
    (case, dtype)
    for case, turn in zip(CASES, itertools.cycle(DTYPES))
    for dtype in (DTYPES if EVERY_DTYPE or case in TYPICAL else [turn])
]


def incoming(case, args):
    return [torch.randn_like(result) for result in tree_leaves(case.reference(*args))]


def assert_as_exact_as_torch(ours, theirs, exact):
    for position, (mine, peer, truth) in enumerate(zip(ours, theirs, exact, strict=True)):
        assert (mine.shape, mine.dtype) == (peer.shape, peer.dtype)
        assert_identical(mine.isnan(), truth.isnan())
        my_error, peer_error = ((t.double() - truth).nan_to_num().norm() for t in (mine, peer))
        # With only a few elements, torch's result can be exact by luck.
        luck = torch.finfo(mine.dtype).eps * truth.nan_to_num().norm() * (truth.numel() < 100)
        assert my_error <= 2 * max(peer_error, luck), f"result {position}"


@pytest.mark.parametrize("case, dtype", CALLS, ids=str)
def test_results_and_gradients(case, dtype):
    args = case.make(dtype)
    grads = incoming(case, args)
    given = [*(arg for arg in args if isinstance(arg, torch.Tensor)), *grads]
    before = [tensor.detach().clone() for tensor in given]
    first = round_trip(case.op, args, grads)
    with natively(case.op):
        calls = tff.stats(case.op).native_calls
        second = round_trip(case.op, args, grads)
        assert tff.stats(case.op).native_calls == calls + 2
    assert_identical(second, first)
    assert_identical(given, before)
    theirs, exact = (round_trip(case.reference, a, grads) for a in (args, in_float64(args)))
    assert_as_exact_as_torch(second, theirs, exact)


@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_warm_calls_run_no_python(case):
    op, args = case.op, case.make(f32)
    expected = tree_leaves(op(*args))
    with torch.no_grad():
        op(*args)
        assert python_frames(lambda: op(*args)) == []
        with natively(case.op):
            assert_identical(tree_leaves(getattr(torch.ops.tff, case.op_name)(*args)), expected)


@pytest.mark.parametrize("case", CASES if EVERY_DTYPE else TYPICAL, ids=str)
def test_opcheck(case):
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    if case.title not in ("all_ignored", "no_rows"):  # that check takes NaN for a mismatch
        checks.append("test_aot_dispatch_dynamic")
    torch.library.opcheck(case.op, case.make(f32), test_utils=checks)


@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_compiled(case):
    args = case.make(bf16)
    grads = incoming(case, args)
    compiled = torch.compile(lambda *args: case.op(*args), fullgraph=True, dynamic=True)
    theirs, exact = (round_trip(case.reference, a, grads) for a in (args, in_float64(args)))
    found = round_trip(compiled, args, grads)
    assert_as_exact_as_torch(found, theirs, exact)
    if case.op is tff.linear_cross_entropy:  # Inductor calls this op's own kernels.
        assert_identical(found, round_trip(case.op, args, grads))


@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_second_derivatives_in_float64(case):
    args = case.make(f64)
    grads = [grad.requires_grad_() for grad in incoming(case, args)]

    def derivatives(fn):
        first = torch.autograd.grad(fn(*args), leaves_of(args), grads, create_graph=True)
        penalty = sum(gradient.sin().sum() for gradient in first)
        inputs = [*leaves_of(args), *grads]
        second = torch.autograd.grad(penalty, inputs, allow_unused=True, materialize_grads=True)
        return [*round_trip(fn, args, grads), *second]

    torch.testing.assert_close(*map(derivatives, (case.op, case.reference)), rtol=1e-10, atol=1e-11)


@pytest.mark.parametrize("batched", ["first", "all"])
@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_vmap(case, batched):
    samples = [case.make(f32) for _ in range(2)]
    if batched == "first":
        samples[1] = (samples[1][0], *samples[0][1:])
    dims = [1 if batched == "all" or i == 0 else None for i in range(len(samples[0]))]
    args = [
        torch.stack(pair, 1) if dim else pair[0] for dim, *pair in zip(dims, *samples, strict=True)
    ]
    each = [tree_leaves(case.reference(*sample)) for sample in samples]
    expected = [torch.stack(pair) for pair in zip(*each, strict=True)]
    torch.testing.assert_close(tree_leaves(torch.vmap(case.op, tuple(dims))(*args)), expected)

    def per_sample_gradient(fn):
        def total(*args):
            return sum(result.sin().sum() for result in tree_leaves(fn(*args)))

        return torch.vmap(torch.func.grad(total), tuple(dims))(*args)

    torch.testing.assert_close(
        *map(per_sample_gradient, (case.op, case.reference)), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_autocast_gives_torchs_dtypes(case):
    """float32 parameters and angles, and bfloat16 activations."""
    count = 2 if case.op_name in ("rope", "swiglu", "geglu") else 1
    args = (*case.make(bf16)[:count], *case.make(f32)[count:])

    def under_autocast(fn):
        return torch.autocast(DEVICE, bf16)(fn)

    grads = [torch.randn_like(r) for r in tree_leaves(under_autocast(case.reference)(*args))]
    round_trip(under_autocast(case.op), args, grads)
    with natively(case.op):
        ours = round_trip(under_autocast(case.op), args, grads)
    theirs = round_trip(under_autocast(case.reference), args, grads)
    assert_as_exact_as_torch(ours, theirs, round_trip(case.reference, in_float64(args), grads))
    compiled = torch.compile(lambda *args: case.op(*args), fullgraph=True, backend="aot_eager")
    assert_identical(round_trip(under_autocast(compiled), args, grads), ours)


@pytest.mark.stand_in
@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_kernels_compile_for_a_gpu(case, driver):
    driver.executes = False
    args = case.make(bf16)
    grads = incoming(case, args)
    round_trip(case.op, args, grads)
    first = [(launch.compiled, launch.grid) for launch in driver.launches]
    with natively(case.op):
        round_trip(case.op, args, grads)
    assert len(first) >= 2
    assert [(launch.compiled, launch.grid) for launch in driver.launches] == first * 2
