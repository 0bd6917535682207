"""The built-in ops for models on bad input, extreme values and extreme sizes."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_triton_ffi as tff

from helpers import (
    DEVICE,
    assert_identical,
    check_gradients,
    gradients,
    natively,
    randn,
    run_script,
    warm_call,
)
from op_cases import TYPICAL, Make, bf16, f16, f32, in_float64

pytestmark = pytest.mark.usefixtures("quick_compiles")

CASE = {case.op_name: case for case in TYPICAL}
m = Make(f32)


def labels(*values):
    return torch.tensor(values, device=DEVICE)


def heads(*changed):
    return (*changed, *(m(2, 4, 5, 8), m(2, 2, 5, 8), m(2, 5, 8), m(2, 5, 8))[len(changed) :])


@pytest.mark.parametrize(
    "name, arguments, error, message",
    [
        ("rms_norm", lambda: (m(2, 8), m(7)), RuntimeError, r"'weight'.*\[8\].*\[7\]"),
        ("rms_norm", lambda: (m(),), RuntimeError, r"'x'.*\[\.\.\., width\]"),
        ("rms_norm", lambda: (labels(1, 2),), NotImplementedError, "'x'.*float32.*int64"),
        ("add_rms_norm", lambda: (m(2, 8), m(8)), RuntimeError, r"'residual'.*\[2, 8\].*\[8\]"),
        ("layer_norm", lambda: (m(2, 8), None, m(1, 8)), RuntimeError, r"'bias'.*\[8\].*\[1, 8\]"),
        ("swiglu", lambda: (m(2, 8), m(8, 2)), RuntimeError, r"'up'.*\[2, 8\].*\[8, 2\]"),
        ("geglu", lambda: (m(2), m(2).to_sparse()), NotImplementedError, "'up'.*sparse"),
        ("rope", lambda: heads(m(5, 8)), RuntimeError, "'q'.*heads, tokens, width"),
        ("rope", lambda: heads(m(2, 4, 6, 8)), RuntimeError, r"'k'.*\[2, 2, 6, 8\]"),
        ("rope", lambda: (*heads()[:3], m(1, 5, 8)), RuntimeError, "'sin'.*that of 'cos'"),
        ("rope", lambda: (*heads()[:2], m(5, 7), m(5, 7)), RuntimeError, "'cos'.*even width"),
        ("rope", lambda: (*heads()[:2], m(5, 10), m(5, 10)), RuntimeError, "'cos'.*at most 8"),
        ("rope", lambda: (*heads()[:2], m(4, 8), m(4, 8)), RuntimeError, r"'cos'.*\[2, 5\]"),
        ("cross_entropy", lambda: (m(3, 8), labels(1, 2)), RuntimeError, r"'target'.*\[3\].*\[2\]"),
        ("cross_entropy", lambda: (m(2, 8), m(2, 8)), NotImplementedError, "'target'.*indices"),
        (
            "cross_entropy",
            lambda: (m(1, 8), labels(1), -1, "max"),
            ValueError,
            "'reduction'.*'max'",
        ),
        (
            "cross_entropy",
            lambda: (m(1, 8), labels(1), -1, "sum", 2.0),
            ValueError,
            "'label_smoothing'.*2",
        ),
        (
            "linear_cross_entropy",
            lambda: (m(1, 8), m(8, 5), labels(1)),
            RuntimeError,
            r"'weight'.*\[8, 5\]",
        ),
        (
            "linear_cross_entropy",
            lambda: (m(1, 8), m(5, 8).half(), labels(1)),
            RuntimeError,
            "'weight'.*float16",
        ),
    ],
)
def test_bad_input_is_named_and_leaves_the_op_usable(name, arguments, error, message):
    op, good = CASE[name].op, CASE[name].make(f32)
    expected = warm_call(op, *good)
    with pytest.raises(error, match=f"tff::{name}.*{message}"):
        op(*arguments())
    with natively(op):
        assert_identical(op(*good), expected)


@pytest.mark.parametrize("label", [200, -1, 2**40 + 3])
@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])
def test_a_label_out_of_range_is_an_error_on_the_cpu(name, label):
    op = CASE[name].op
    *floats, target = (tensor.cpu() for tensor in CASE[name].make(f32))
    expected = warm_call(op, *floats, target)
    bad = target.clone()
    bad[-1, -1] = label
    with pytest.raises(RuntimeError, match=f"tff::{name}.*'target'.*out of bounds"):
        op(*floats, bad)
    with natively(op):
        assert_identical(op(*floats, target), expected)


@pytest.mark.gpu
def test_a_label_out_of_range_is_a_device_assertion_and_no_stray_read(tmp_path):
    source = """
        import os, torch, torch_triton_ffi as tff
        logits, target = torch.randn(4, 32, device="cuda"), torch.arange(4, device="cuda")
        tff.cross_entropy(logits, target)
        try:
            tff.cross_entropy(logits, target + 2**40).item()
        except RuntimeError as error:
            print(tff.stats(tff.cross_entropy).native_calls, "native:", error, flush=True)
    """
    done = run_script(tmp_path, source)
    assert "1 native: CUDA error: device-side assert" in done.stdout
    assert "tff::cross_entropy" in done.stderr + done.stdout


@pytest.mark.gpu
@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_no_call_waits_for_the_gpu(case):
    args = case.make(bf16)

    def step():
        sum(result.sum() for result in tree_leaves(case.op(*args))).backward()

    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with natively(case.op):
            step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_one_finite_logit_after_many_infinite_ones():
    logits = torch.full((1, 100_000), -torch.inf, device=DEVICE)
    logits[0, 50_000] = 3.0
    logits.requires_grad_()
    loss, [gradient] = gradients(warm_call, tff.cross_entropy, logits, labels(50_000))
    assert loss == 0 and not gradient.any()
    assert warm_call(tff.cross_entropy, logits, labels(0)) == torch.inf


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "cross_entropy"])
@pytest.mark.parametrize("width", [200, 70_001])
def test_a_nan_stays_in_its_row(name, width):
    x = randn(3, width)
    x[1, 7] = torch.nan
    rest = (labels(1, 2, 3), -100, "none") if name == "cross_entropy" else ()
    expected = CASE[name].reference(x, *rest)
    torch.testing.assert_close(warm_call(CASE[name].op, x, *rest), expected, equal_nan=True)


@pytest.mark.parametrize("dtype, width", [(f32, 200), (bf16, 200), (f32, 70_001)], ids=str)
def test_layer_norm_of_constant_rows_is_zero(dtype, width):
    x = Make(dtype)(50, 1, scale=100).expand(50, width)
    assert not warm_call(tff.layer_norm, x).any()


def test_smoothing_with_the_labels_logit_masked():
    logits = randn(2, 8)
    logits[0, 3] = torch.finfo(f32).min
    args = (logits, labels(3, 1), -100, "none", 0.1)
    expected = CASE["cross_entropy"].reference(*args)
    torch.testing.assert_close(warm_call(tff.cross_entropy, *args), expected)


def test_a_gradient_penalty_under_saved_tensor_hooks():
    x = randn(5, 200, requires_grad=True)

    def second_derivative(gated):
        with torch.autograd.graph.save_on_cpu():
            [first] = torch.autograd.grad(gated(x, x).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    torch.testing.assert_close(*map(second_derivative, (tff.swiglu, CASE["swiglu"].reference)))


def test_uneven_chunks_for_the_weights_gradient_alone(monkeypatch):
    monkeypatch.setattr("torch_triton_ffi.ops.linear_cross_entropy._CHUNK_LOGITS", 0)
    case = CASE["linear_cross_entropy"]
    args = (m(2051, 64), m(200, 64, scale=0.3).requires_grad_(), m.labels(200, 2051))
    check_gradients(case.op, case.reference, *args)
    assert tff.explain(case.op, *args).count("loss_forward[") == 3


@pytest.mark.parametrize(
    "rows, trains_weight, chunks", [(64, True, 1), (64, False, 2), (127, True, 2), (4099, True, 6)]
)
def test_bfloat16_chunks_are_as_exact_as_torch(monkeypatch, rows, trains_weight, chunks):
    monkeypatch.setattr("torch_triton_ffi.ops.linear_cross_entropy._CHUNK_LOGITS", 0)
    case, target = CASE["linear_cross_entropy"], m.labels(200, rows)
    hidden, weight = randn(rows, 32, dtype=bf16), randn(200, 32, dtype=bf16) * 0.3
    args = (hidden.requires_grad_(), weight.requires_grad_(trains_weight), target)
    _, exact = gradients(case.reference, *in_float64(args), grad=torch.ones((), device=DEVICE))
    grad = torch.ones((), dtype=bf16, device=DEVICE)
    gradients(case.op, *args, grad=grad)
    with natively(case.op):
        _, ours = gradients(case.op, *args, grad=grad)
    _, torchs = gradients(case.reference, *args, grad=grad)
    for found, peer, wanted in zip(ours, torchs, exact, strict=True):
        assert (found - wanted).norm() < 1.5 * (peer - wanted).norm()
    assert tff.explain(case.op, *args).count("loss_forward[") == chunks


def test_a_loss_scale_keeps_small_float16_gradients():
    """Class 0 has a probability near 1e-8, which float16 holds only once it is scaled."""
    case = CASE["linear_cross_entropy"]
    hidden, weight, target = (tensor.detach() for tensor in case.make(f16))
    hidden[..., 0], weight[0], weight[0, 0], target[target == 0] = 1, 0, -11, 1
    scale = torch.tensor(2.0**16, device=DEVICE)

    def of_class_0(fn, dtype, *options):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in (hidden, weight)]
        return gradients(fn, *leaves, target, *options, grad=scale)[1][1][0].float()

    ours, exact = of_class_0(case.op, f16, -100, "mean", 0.0, f32), of_class_0(case.reference, f32)
    assert (ours - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("used", [0, 1])
def test_add_rms_norm_with_one_result_unused(used):
    case = CASE["add_rms_norm"]
    ours, theirs = (lambda *args, f=f: f(*args)[used] for f in (case.op, case.reference))
    args = case.make(f32)
    torch.testing.assert_close(
        gradients(ours, *args), gradients(theirs, *args), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("case", TYPICAL, ids=str)
def test_a_second_backward_gives_the_same(case):
    args = case.make(f32)
    total = 3 * sum(result.square().sum() for result in tree_leaves(case.op(*args)))
    first, second = (torch.autograd.grad(total, args[0], retain_graph=True) for _ in range(2))
    assert_identical(first, second)
    assert first[0].data_ptr() != second[0].data_ptr()


@pytest.mark.parametrize(
    "name", ["rms_norm", "swiglu", "rope", "cross_entropy", "linear_cross_entropy"]
)
def test_new_lengths_need_no_new_plan(name):
    case = CASE[name]
    for tokens in (33, 41, 57, 100, 101):
        args = {
            "rms_norm": (m(2, tokens, 200), m(200)),
            "swiglu": (m(2, tokens, 200), m(2, tokens, 200)),
            "rope": (
                m.heads(2, 9, tokens, 64),
                m.heads(2, 3, tokens, 64),
                m(1, tokens, 64),
                m(1, tokens, 64),
            ),
            "cross_entropy": (m(2, tokens, 200), m.labels(200, 2, tokens)),
            "linear_cross_entropy": (m(2, tokens, 64), m(200, 64), m.labels(200, 2, tokens)),
        }[name]
        args[0].requires_grad_()
        results = tree_leaves(case.op(*args))
        torch.autograd.backward(results, results)
        torch.testing.assert_close(results, tree_leaves(case.reference(*args)))
    assert tff.stats(case.op).python_calls == 2  # the first forward, and the first backward


@pytest.mark.gpu
def test_linear_cross_entropy_holds_a_fraction_of_the_logits():
    make = Make(bf16)
    args = (
        make(16384, 256).requires_grad_(),
        make(32001, 256, scale=0.1).requires_grad_(),
        make.labels(32001, 16384),
    )
    gradients(tff.linear_cross_entropy, *args)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with natively(tff.linear_cross_entropy):
        loss, ours = gradients(tff.linear_cross_entropy, *args)
    assert torch.cuda.max_memory_allocated() - before < 16384 * 32001 * 2 / 6
    wide = (*(t.detach().float().requires_grad_() for t in args[:2]), args[2])
    expected, exact = gradients(CASE["linear_cross_entropy"].reference, *wide)
    torch.testing.assert_close(loss, expected.to(bf16))
    assert all((a - b).norm() < 4e-3 * b.norm() for a, b in zip(ours, exact, strict=True))


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    """All ops are in one test, so that only one test process needs this much memory."""
    rows = 2**23 + 16
    x, other = (torch.randn(rows, 256, dtype=bf16, device="cuda") for _ in range(2))
    weight, target = randn(256, dtype=bf16), torch.randint(256, (rows,), device="cuda")
    angles = other[None, :, :64]
    calls = {
        "rms_norm": lambda op, x, part: op(x, weight),
        "layer_norm": lambda op, x, part: op(x, weight, weight),
        "add_rms_norm": lambda op, x, part: op(x, other[part], weight)[0],
        "swiglu": lambda op, x, part: op(x, other[part]),
        "geglu": lambda op, x, part: op(x[:, :128], x[:, 128:]),
        "rope": lambda op, x, part: (
            op(*[x.view(1, -1, 4, 64).transpose(1, 2)] * 2, angles[:, part], angles[:, part])[0]
            .transpose(1, 2)
            .flatten(2)[0]
        ),
        "cross_entropy": lambda op, x, part: op(x, target[part], -100, "none")[:, None],
        "linear_cross_entropy": lambda op, x, part: op(
            x, other[:64] / 16, target[part] % 64, -100, "none"
        )[:, None],
    }

    def tail(call, op, part):
        leaf = x[part].detach().requires_grad_()
        out = call(op, leaf, part)
        [gradient] = torch.autograd.grad(out, leaf, other[part, : out.shape[1]])
        return out[-16:].detach().clone(), gradient[-16:].clone()

    for name, call in calls.items():
        tail(call, CASE[name].op, slice(None))
        with natively(CASE[name].op):
            ours = tail(call, CASE[name].op, slice(None))
        expected = tail(call, CASE[name].reference, slice(-16, None))
        torch.testing.assert_close(
            ours, expected, atol=0.07, rtol=0.03, msg=lambda text, name=name: name + text
        )
        torch.cuda.empty_cache()
    flat = x.view(1, -1)[:, : 2**31 + 16]
    ours = warm_call(tff.rms_norm, flat)[0, -16:]
    torch.testing.assert_close(ours, flat[0, -16:], atol=0, rtol=0.01)
    loss = warm_call(tff.cross_entropy, flat, labels(2**31 + 5), -100, "mean", 0.0, f32)
    # The mean of exp over a standard normal is exp(1 / 2).
    assert loss.item() == pytest.approx(31 * 0.693147 + 0.5 - flat[0, 2**31 + 5].item(), abs=0.01)
