import contextlib
import inspect

import pytest
import torch
import torch.nn.functional as F

import torch_triton_ffi as tff
from torch_triton_ffi.ops.gated_linear import gated_linear

from helpers import DEVICE, HAS_TORCHSCRIPT, natively, needs_torchscript, randn

pytestmark = pytest.mark.usefixtures("quick_compiles")


def labels(*shape):
    return torch.randint(64, shape, device=DEVICE)


def round_trip(module, x, *rest):
    x = x.detach().requires_grad_()
    out = module(x, *rest)
    return out, torch.autograd.grad(out.sin().sum(), (x, *module.parameters()))


# The op is None where torch's own implementation must serve.
@pytest.mark.parametrize(
    "name, arguments, inputs, op",
    [
        ("RMSNorm", {"normalized_shape": 64}, lambda: [randn(2, 9, 64) / 3000], tff.rms_norm),
        (
            "RMSNorm",
            {"normalized_shape": 64, "eps": 0.5, "elementwise_affine": False},
            lambda: [randn(9, 64)],
            tff.rms_norm,
        ),
        ("RMSNorm", {"normalized_shape": (9, 64)}, lambda: [randn(2, 9, 64)], None),
        (
            "LayerNorm",
            {"normalized_shape": 64, "eps": 0.5},
            lambda: [randn(2, 9, 64)],
            tff.layer_norm,
        ),
        (
            "LayerNorm",
            {"normalized_shape": 64, "bias": False},
            lambda: [randn(9, 64)],
            tff.layer_norm,
        ),
        ("LayerNorm", {"normalized_shape": (9, 64)}, lambda: [randn(2, 9, 64)], None),
        ("Softmax", {"dim": 0}, lambda: [randn(9, 64)], tff.softmax),
        ("Softmax", {}, lambda: [randn(2, 9, 64)], None),
        (
            "CrossEntropyLoss",
            {"ignore_index": 3, "label_smoothing": 0.1},
            lambda: [randn(99, 64), labels(99)],
            tff.cross_entropy,
        ),
        (
            "CrossEntropyLoss",
            {"reduce": False},
            lambda: [randn(9, 64), labels(9)],
            tff.cross_entropy,
        ),
        (
            "CrossEntropyLoss",
            {"weight": torch.arange(64.0)},
            lambda: [randn(9, 64), labels(9)],
            None,
        ),
        ("CrossEntropyLoss", {}, lambda: [randn(9, 64), randn(9, 64).softmax(1)], None),
        ("CrossEntropyLoss", {}, lambda: [randn(2, 64, 64), labels(2, 64)], None),
    ],
)
def test_modules_match_torchs(name, arguments, inputs, op):
    classes = [getattr(package, name) for package in (tff.nn, torch.nn)]
    assert inspect.signature(classes[0]) == inspect.signature(classes[1])
    ours, theirs = (cls(**arguments).to(DEVICE) for cls in classes)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    args = inputs()
    round_trip(ours, *args)
    with natively(op) if op else contextlib.nullcontext():
        actual = round_trip(ours, *args)
    expected = round_trip(theirs, *args)
    if HAS_TORCHSCRIPT:
        torch.testing.assert_close(torch.jit.script(ours)(*args), expected[0])
    torch.testing.assert_close(
        actual, expected, rtol=1e-4, atol=1e-3 if name == "RMSNorm" else 1e-5
    )


@pytest.mark.parametrize("cls", [tff.nn.RMSNorm, tff.nn.LayerNorm])
def test_a_norm_without_weights_still_checks_its_width(cls):
    with pytest.raises(RuntimeError, match="normalized_shape"):
        cls(8, elementwise_affine=False)(randn(2, 7))


def test_nested_tensors_go_to_torch():
    parts = [randn(2, 8), randn(3, 8)]
    nested = torch.nested.nested_tensor(parts, layout=torch.jagged)
    result = tff.nn.LayerNorm(8, device=DEVICE)(nested).unbind()
    torch.testing.assert_close(list(result), [F.layer_norm(part, (8,)) for part in parts])


@pytest.mark.parametrize(
    "activation, formula, bias, op",
    [
        ("silu", F.silu, False, gated_linear),
        ("silu", F.silu, True, tff.swiglu),
        ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"), False, gated_linear),
        (torch.nn.GELU(), F.gelu, False, None),
    ],
)
def test_gated_mlp(activation, formula, bias, op):
    mlp = tff.nn.GatedMLP(64, 96, activation, bias, device=DEVICE)
    x = (randn(2, 9, 64) * 3).requires_grad_()
    round_trip(mlp, x)
    with natively(op) if op else contextlib.nullcontext():
        actual = round_trip(mlp, x)

    def derivatives(out):
        first = torch.autograd.grad(out.sin().sum(), (x, *mlp.parameters()), create_graph=True)
        return out, first, torch.autograd.grad(first[0].square().sum(), mlp.down_proj.weight)

    expected = derivatives(mlp.down_proj(formula(mlp.gate_proj(x)) * mlp.up_proj(x)))
    torch.testing.assert_close(actual, expected[:2], rtol=1e-5, atol=3e-5)
    torch.testing.assert_close(derivatives(mlp(x)), expected, rtol=1e-5, atol=3e-5)


def test_gated_mlp_does_not_keep_its_activation():
    mlp, kept = tff.nn.GatedMLP(64, 96, device=DEVICE), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        mlp(randn(2, 9, 64))
    assert sum(tensor.numel() == 2 * 9 * 96 for tensor in kept) == 2


@needs_torchscript
def test_torchscript_gets_torchs_ops():
    model = torch.nn.Sequential(torch.nn.LayerNorm(64), tff.nn.GatedMLP(64, 96)).to(DEVICE)
    tff.patch(model)
    x = randn(2, 9, 64)
    for scripted in (torch.jit.script(model), torch.jit.trace(model, x)):
        assert "tff::" not in str(scripted.inlined_graph)
        torch.testing.assert_close(scripted(x), model(x))


def test_gated_mlp_names_its_activations():
    with pytest.raises(ValueError, match="GatedMLP.*'activation'.*'silu'.*'relu'"):
        tff.nn.GatedMLP(4, 8, "relu")
