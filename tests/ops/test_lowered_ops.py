"""The built-in ops under Inductor, which compiles formulas in place of most of them."""

import functools

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import Tensor
from torch._inductor.compile_fx import compile_fx
from torch.utils._pytree import tree_leaves

import torch_triton_ffi as tff

from helpers import DEVICE, assert_identical, gradients, natively, randn, run_script
from op_cases import CASES, Case, bf16, f32, f64, in_float64, round_trip

LOSSES = ("cross_entropy", "linear_cross_entropy")
LOWERED = [
    *(case for case in CASES if case.op_name != "linear_cross_entropy"),
    Case("add", "broadcast", lambda m: (m(5, 1), m(7, 5, 3).permute(0, 2, 1)[..., None])),
    Case("add", "second_layout", lambda m: (m(5), m(5, 4).t(), f64)),
    Case("add", "cpu_scalar", lambda m: (torch.tensor(2.0), m(3, 4))),
    Case("softmax", "typical", lambda m: (m(3, 9, 20, scale=3),)),
    Case("softmax", "strided", lambda m: (m(9, 20).t(), 0)),
    Case("softmax", "scalar", lambda m: (m(),)),
]


def lowered(fn, graphs, **options):
    """Runs the graphs that Inductor would generate code for, and appends their text to `graphs`."""

    def keep(graph, inputs, **settings):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    def back_end(graph, inputs):
        with torch._functorch.config.patch(enable_autograd_cache=False):
            return compile_fx(graph, inputs, inner_compile=keep)

    return torch.compile(lambda *args: fn(*args), backend=back_end, fullgraph=True, **options)


def assert_matches_reference(case, fn, args):
    grads = [torch.randn_like(result) for result in tree_leaves(case.reference(*args))]
    expected = round_trip(case.reference, in_float64(args), grads)
    for found, wanted in zip(round_trip(fn, args, grads), expected, strict=True):
        scale = max(wanted.nan_to_num().abs().max().item(), 1) if wanted.numel() else 1
        torch.testing.assert_close(
            found, wanted, check_dtype=False, rtol=0, atol=1e-4 * scale, equal_nan=True
        )


@pytest.mark.parametrize("case", LOWERED, ids=str)
def test_the_formulas_give_the_ops_results_and_layouts(case):
    args, graphs = case.make(f32), []
    compiled = lowered(case.op, graphs)
    assert_matches_reference(case, compiled, args)
    assert len(graphs) == 2
    assert "torch.ops.tff" not in "".join(graphs)
    on_meta = [
        arg.detach().new_empty_strided(arg.shape, arg.stride(), device="meta")
        if isinstance(arg, torch.Tensor)
        else arg
        for arg in args
    ]
    for found, fake in zip(*map(tree_leaves, (compiled(*args), case.op(*on_meta))), strict=True):
        assert found.dtype == fake.dtype
        assert found.numel() < 2 or found.squeeze().stride() == fake.squeeze().stride()


@pytest.mark.usefixtures("quick_compiles")
def test_inductor_generates_the_same_for_any_size():
    def block(x, weight, angles, ops):
        rms_norm, swiglu, rope, softmax, add, cross_entropy = ops
        heads = swiglu(rms_norm(x, weight), x).unflatten(-1, (2, 8)).transpose(1, 2)
        q, k = rope(heads, heads, angles.cos(), angles.sin())
        probabilities = softmax(add(q, k).transpose(1, 2).view(x.shape))
        return cross_entropy(probabilities, angles.argmax(-1), 3, "none", 0.1)

    ops = (tff.rms_norm, tff.swiglu, tff.rope, tff.softmax, tff.add, tff.cross_entropy)
    references = [Case(op._name, "", None).reference for op in ops]
    compiled = torch.compile(lambda *args: block(*args, ops), fullgraph=True, dynamic=True)
    for tokens, stance in ((5, "default"), (11, "fail_on_recompile")):
        x, weight = randn(3, tokens, 16, requires_grad=True), randn(16, requires_grad=True)
        args, grads = (x, weight, randn(3, tokens, 8)), [randn(3, tokens)]
        with torch.compiler.set_stance(stance):
            found = round_trip(compiled, args, grads)
        torch.testing.assert_close(found, round_trip(lambda *a: block(*a, references), args, grads))
    assert not any(tff.stats(op).native_calls + tff.stats(op).python_calls for op in ops)


@pytest.mark.parametrize("op", [tff.softmax, tff.layer_norm, tff.rms_norm])
def test_autocast_decides_the_dtype_as_in_eager_code(op):
    x, graphs = randn(4, 8, dtype=bf16), []
    with torch.autocast(DEVICE, bf16):
        torch.testing.assert_close(lowered(op, graphs)(x), op(x))
    assert "torch.ops.tff" not in "".join(graphs)


def test_bad_arguments_raise_the_ops_own_error():
    with pytest.raises(RuntimeError, match="tff::swiglu: expected 'up' to have shape"):
        lowered(tff.swiglu, [])(randn(4, 8), randn(8))


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_large_logits_keep_our_kernels_unless_a_pointwise_op_makes_them(needs_gradient):
    x, weight = randn(2, 32, 4), randn(2**16, 4, requires_grad=needs_gradient)
    target = torch.randint(2**16, (2, 32), device=DEVICE)
    for change, keeps_kernels in ((lambda x: x, True), (torch.tanh, False), (Tensor.double, False)):

        def loss(x, weight, cross_entropy=tff.cross_entropy, change=change):
            return cross_entropy(change(F.linear(x, weight)).flatten(0, 1), target.flatten())

        graphs, run = [], gradients if needs_gradient else lambda fn, *args: fn(*args)
        torch.compiler.reset()
        found = run(lowered(loss, graphs), x, weight)
        expected = run(functools.partial(loss, cross_entropy=F.cross_entropy), x, weight)
        torch.testing.assert_close(found, expected)
        assert ["torch.ops.tff" in graph for graph in graphs] == [keeps_kernels] * len(graphs)


@pytest.mark.parametrize("label", [-1, 40])
def test_a_lowered_loss_refuses_a_label_out_of_range(label):
    with pytest.raises(RuntimeError, match="tff::cross_entropy: expected each label"):
        lowered(tff.cross_entropy, [])(torch.randn(2, 40), torch.tensor([3, label]))


def test_the_losses_train_under_the_cpp_wrapper():
    def total(x, weight, target, losses=(tff.cross_entropy, tff.linear_cross_entropy)):
        plain, fused = losses
        # One of these calls needs a single gradient, and the other saves none.
        terms = (plain(F.linear(x, weight), target), fused(x, weight, target))
        terms += (fused(x, weight.detach(), target), fused(x, weight, target, -100, "none").mean())
        return sum(terms)

    x, weight = randn(64, 4, requires_grad=True), randn(2**16, 4, requires_grad=True)
    args = (x, weight, torch.randint(2**16, (64,), device=DEVICE))
    references = [Case(name, "", None).reference for name in LOSSES]
    with torch._inductor.config.patch(cpp_wrapper=True):
        found = gradients(torch.compile(total, fullgraph=True), *args)
    expected = gradients(functools.partial(total, losses=references), *args)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


def test_other_back_ends_keep_the_op():
    compiled, x = torch.compile(lambda x: tff.add(x, x), backend="aot_eager"), randn(8)
    compiled(x)
    with natively(tff.add):
        assert_identical(compiled(x), x * 2)


IMPORTED_LATE = """
import torch

x = torch.ones(4, 4)
torch.compile(lambda x: x @ x)(x)
import torch_triton_ffi as tff
from helpers import assert_identical

assert_identical(torch.compile(lambda x: tff.add(x @ x, x))(x), x * 5)
assert tff.stats(tff.add).python_calls == 0
tff.add.register_kernel("cpu", lambda x, y, out_dtype=None: x - y)
assert_identical(torch.compile(lambda x: tff.add(x @ x, x))(x), x * 3)
"""


def test_an_import_after_a_first_compile_and_a_kernel_of_the_users(tmp_path):
    run_script(tmp_path, IMPORTED_LATE)
