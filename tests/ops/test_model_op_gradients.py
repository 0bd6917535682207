"""The built-in ops' FLOP counts, and their gradients in edge cases, which must match torch's."""

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from torch_triton_ffi.ops import gated_linear

from helpers import DEVICE, assert_identical, gradients, leaf, natively, randn
from op_cases import TYPICAL, bf16, f16, f32, fp16_accumulation, round_trip

pytestmark = pytest.mark.usefixtures("quick_compiles")

CASE = {case.op_name: case for case in TYPICAL}
LOSSES = [CASE["cross_entropy"], CASE["linear_cross_entropy"]]
EXTREMES = [0.0, torch.inf, -torch.inf, torch.nan]


def ours_and_torchs(case, args, upstream):
    """The results and gradients, when each result's incoming gradient is `upstream` throughout."""
    grads = [torch.full_like(result, upstream) for result in tree_leaves(case.reference(*args))]
    round_trip(case.op, args, grads)
    with natively(case.op):
        return round_trip(case.op, args, grads), round_trip(case.reference, args, grads)


def assert_finite_alike(ours, theirs):
    assert_identical([t.isfinite() for t in ours], [t.isfinite() for t in theirs])
    finite = ([t.nan_to_num(0, 0, 0) for t in tensors] for tensors in (ours, theirs))
    torch.testing.assert_close(*finite, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_extreme_incoming_gradients(case):
    for upstream in EXTREMES:
        assert_finite_alike(*ours_and_torchs(case, case.make(f32), upstream))


@pytest.mark.parametrize("dtype, smoothing", [(f32, 0.0), (f16, 0.1)], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("case", LOSSES, ids=str)
def test_a_loss_with_no_label_has_gradients_of_zero(case, reduction, dtype, smoothing):
    *floats, target = case.make(dtype)
    args = (*floats, torch.full_like(target, -100), -100, reduction, smoothing)
    for upstream in (1.0, *EXTREMES):
        ours, theirs = ours_and_torchs(case, args, upstream)
        assert_identical(ours, theirs)
        assert not any(gradient.any() for gradient in ours[1:])


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("case", LOSSES, ids=str)
def test_an_infinite_gradient_reaches_every_counted_row_and_no_other(case, reduction):
    """That includes a row whose label has probability 1, and whose gradient is otherwise zero."""
    *floats, target = case.make(f32)
    with torch.no_grad():
        floats[0][0, 0] *= 1e4
        target[0, 0] = (floats[0] @ floats[1].t() if floats[1:] else floats[0])[0, 0].argmax()
    ours, theirs = ours_and_torchs(case, (*floats, target, -100, reduction), torch.inf)
    assert_finite_alike(ours[1:], theirs[1:])
    assert_identical(ours[1].isfinite().any(-1), target == -100)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_has_nan_and_infinity_where_torch_does(smoothing):
    args = (*CASE["cross_entropy"].make(f32), -100, "mean", smoothing)
    ours, theirs = ours_and_torchs(CASE["cross_entropy"], args, torch.inf)
    assert_identical(ours[1], theirs[1])


def test_a_batch_of_incoming_gradients():
    case, upstream = CASE["linear_cross_entropy"], randn(3)
    args = case.make(f32)

    def batched(loss):
        return torch.vmap(lambda g: torch.autograd.grad(loss, args[:2], g, True))(upstream)

    torch.testing.assert_close(batched(case.op(*args)), batched(case.reference(*args)))


@pytest.mark.parametrize(
    "name, position, autocasts",
    [
        ("rms_norm", 0, False),
        ("add_rms_norm", 0, False),
        ("swiglu", 0, False),
        ("geglu", 0, False),
        ("rope", 0, False),
        ("linear_cross_entropy", 0, True),
        ("linear_cross_entropy", 1, True),
        pytest.param("layer_norm", 0, True, marks=pytest.mark.gpu),
    ],
)
def test_an_inference_tensor_as_an_input_that_torch_does_not_save(name, position, autocasts):
    case = CASE[name]
    args = list(case.make(f32))
    ordinary = args[position].detach().to(bf16 if name == "layer_norm" else f32)
    with torch.inference_mode():
        inference = ordinary.clone()

    def derivatives(fn, given, create_graph=False):
        args[position] = given
        with torch.autocast(DEVICE, bf16, enabled=autocasts):
            total = sum(result.square().sum() for result in tree_leaves(fn(*args)))
        needed = [arg for arg in args if arg.requires_grad]
        first = torch.autograd.grad(total, needed, create_graph=create_graph)
        if not create_graph:
            return first
        needed[0].grad = None
        first[0].square().sum().backward()
        return needed[0].grad

    derivatives(case.op, inference)
    with natively(case.op):
        ours = derivatives(case.op, inference)
    assert_identical(ours, derivatives(case.op, ordinary))
    second = derivatives(case.op, inference, create_graph=True)
    expected = derivatives(case.reference, ordinary, create_graph=True)
    assert (second - expected).norm() < (0.1 if autocasts else 1e-4) * expected.norm()


@pytest.mark.parametrize("outer", ["torch.func", "autograd"])
@pytest.mark.parametrize("name", ["rms_norm", "swiglu", "linear_cross_entropy"])
def test_an_input_may_need_a_gradient_only_outside_a_transform(name, outer):
    first, second, *rest = (tensor.detach() for tensor in CASE[name].make(f32))

    def mixed_derivative(fn):
        def penalty(first):
            by_second = torch.func.grad(lambda y: fn(first, y, *rest).square().sum())(second)
            return by_second.square().sum()

        if outer == "torch.func":
            return torch.func.grad(penalty)(first)
        return gradients(penalty, first.clone().requires_grad_())[1][0]

    ours, theirs = map(mixed_derivative, (CASE[name].op, CASE[name].reference))
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_linear_cross_entropy_with_fp16_accumulation(reduction):
    case = CASE["linear_cross_entropy"]
    hidden, weight, target = case.make(f16)
    args = (hidden, weight, target, -100, reduction)
    ours_and_torchs(case, args, 1.0)  # the plan of this call must not serve the next
    with fp16_accumulation():
        ours, _ = ours_and_torchs(case, args, 1.0)
    wide = [tensor.detach().float().requires_grad_() for tensor in (hidden, weight)]
    _, exact = ours_and_torchs(case, (*wide, target, -100, reduction), 1.0)
    assert all((a - b).norm() < 0.02 * b.norm() for a, b in zip(ours, exact, strict=True))


def flops_of_each_pass(fn, args, mode=torch.enable_grad, autocasts=False):
    autocast = torch.autocast(DEVICE, bf16, enabled=autocasts)
    with FlopCounterMode(display=False) as forward, mode(), autocast:
        total = fn(*args).sum()
    with FlopCounterMode(display=False) as backward:
        if total.requires_grad:
            total.backward()
    return forward.get_total_flops(), backward.get_total_flops()


@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("reduction, trains_weight", [("mean", 1), ("sum", 0), ("none", 1)])
def test_linear_cross_entropy_counts_torchs_flops(reduction, trains_weight, mode, autocasts):
    case = CASE["linear_cross_entropy"]
    hidden, weight, target = case.make(f32)
    args = (hidden, weight.requires_grad_(bool(trains_weight)), target, -100, reduction)
    ours = flops_of_each_pass(case.op, args, mode, autocasts)
    assert ours == flops_of_each_pass(case.reference, args, mode, autocasts)
    assert ours[0] == 2 * hidden.numel() * len(weight)


def test_the_gated_linear_layer_counts_torchs_flops():
    args = (leaf(2, 9, 96), leaf(2, 9, 96), leaf(64, 96), False)
    ours = flops_of_each_pass(gated_linear.gated_linear, args)
    assert ours == flops_of_each_pass(gated_linear.reference, args)
