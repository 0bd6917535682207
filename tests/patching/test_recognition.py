"""Modules are recognized by their code, and only if our ops compute what that code does."""

import copy
import importlib
import sys
import textwrap
import types

import pytest
import torch

import torch_triton_ffi as tff
from torch_triton_ffi.patching import rotations

from helpers import DEVICE, gradients, natively, randn

pytestmark = pytest.mark.usefixtures("quick_compiles")

HEAD = """
import torch
from torch import nn

class Novel{kind}(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.tiny, self.is_on = nn.Parameter(torch.randn(64)), 0.01, False
        self.a, self.b, self.c = nn.Linear(64, 96), nn.Linear(64, 96), nn.Linear(96, 64)
        self.f = nn.SiLU()

    def forward(self, h):
"""
NORM = """
wide = h.float()
wide = wide * torch.rsqrt((wide**2).mean(-1, keepdim=True) + self.tiny)
{}
return self.weight * wide.to(h.dtype)
"""


@pytest.fixture
def novel(monkeypatch):
    """Makes a module as a later release of transformers might define it."""

    def make(kind, body):
        module = types.ModuleType("transformers.models.novel")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(HEAD.format(kind=kind) + textwrap.indent(body, " " * 8), vars(module))
        return getattr(module, f"Novel{kind}")().to(DEVICE)

    return make


def check_patched(stock, op, dtype=torch.float32):
    patched, x = copy.deepcopy(stock), randn(2, 9, 64).to(dtype).requires_grad_()
    assert list(tff.patch(patched).changed) == [""]
    gradients(patched, x)
    with natively(op):
        actual = patched(x), gradients(patched, x)
    tolerance = 1e-4 if dtype == torch.float32 else 0.05
    torch.testing.assert_close(
        actual, (stock(x), gradients(stock, x)), atol=tolerance, rtol=tolerance
    )


@pytest.mark.parametrize(
    ("kind", "body", "op"),
    [
        ("Scaler", NORM.format(""), tff.rms_norm),
        ("Mixer", "u = self.b(h)\nreturn self.c(u * self.f(self.a(h)))", tff.swiglu),
    ],
)
def test_known_code_under_new_names_is_patched(novel, kind, body, op):
    check_patched(novel(kind, body), op)


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("RMSNorm", NORM.format("wide = wide.clamp(max=1e4)")),
        ("RMSNorm", NORM.format("if self.is_on: wide = -wide")),
        ("RMSNorm", NORM.format("if not torch.is_grad_enabled(): wide = -wide")),
        ("RMSNorm", NORM.format("wide.mul_(2)")),
        ("RMSNorm", NORM.format("self.last = wide")),
        ("RMSNorm", NORM.format("").replace("mean(-1", "mean(-2")),
        ("MLP", "return self.c(self.f(self.a(h)) + self.b(h))"),
        ("MLP", "return self.c(self.f(self.a(h)) * self.b(2 * h))"),
    ],
)
def test_code_that_differs_a_little_is_left_alone_and_reported(novel, kind, body):
    with pytest.warns(RuntimeWarning, match="found none"):
        report = tff.patch(novel(kind, body))
    assert (report.changed, list(report.skipped)) == ({}, [""])


def modeling(family):
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


@pytest.mark.parametrize(
    ("family", "name", "args"),
    [
        ("llama4", "Llama4TextRMSNorm", (64,)),
        ("llama4", "Llama4TextL2Norm", ()),
        ("gpt_oss", "GptOssRMSNorm", (64,)),
        ("helium", "HeliumRMSNorm", (64,)),
        ("gemma4", "Gemma4RMSNorm", (64, 1e-6, True)),
        ("gemma4", "Gemma4RMSNorm", (64, 1e-6, False)),
    ],
)
def test_a_variant_of_the_norm_keeps_its_dtype(family, name, args):
    """A 16-bit input with a float32 weight tells the variants apart."""
    norm = getattr(modeling(family), name)(*args).to(DEVICE)
    for weight in norm.parameters():
        torch.nn.init.normal_(weight)
    check_patched(norm, tff.rms_norm, torch.bfloat16)


def test_a_weight_of_another_shape_is_broadcast_as_in_stock():
    norm, x = modeling("llama").LlamaRMSNorm((9, 64)).to(DEVICE), randn(2, 9, 64)
    expected = norm(x)
    tff.patch(norm)
    torch.testing.assert_close((norm(x), norm(hidden_states=x)), (expected, expected))


@pytest.mark.parametrize(("family", "width"), [("phi3", 8), ("olmo2", 16), ("gpt_oss", 8)])
def test_a_variant_of_the_rotation(family, width):
    namespace = vars(modeling(family))
    theirs = namespace[rotations.NAME]
    ours = rotations.recognize(theirs).replacement(namespace)
    args = *randn(2, 2, 4, 9, 16).bfloat16(), *randn(2, 2, 9, width)
    ours(*args)
    with natively(tff.rope):
        torch.testing.assert_close(ours(*args), theirs(*args), atol=0.03, rtol=0.02)


@pytest.mark.parametrize("family", ["cohere", "glm4", "nanochat"])
def test_an_interleaved_or_reversed_rotation_is_not_taken_for_ours(family):
    assert rotations.recognize(vars(modeling(family))[rotations.NAME]) is None
