"""torch.export and AOTInductor."""

import pytest
import torch

import torch_triton_ffi as tff

from functions import Norm, norm_reference
from helpers import DEVICE, define, gradients, leaf, natively, packet, randn
from tiny_models import batch, stock_and_patched


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = define(Norm)
        self.weight = torch.nn.Parameter(randn(8))

    def forward(self, x):
        return torch.ops.tff.softmax(tff.add(self.norm(x, self.weight), x))

    def reference(self, x):
        return (norm_reference(x, self.weight) + x).softmax(-1)


def exported(block, strict):
    rows = {0: torch.export.Dim("rows")}
    return torch.export.export(block, (randn(3, 8),), dynamic_shapes=(rows,), strict=strict)


def test_a_saved_program_holds_only_the_public_ops_and_trains(tmp_path):
    block, x = Block(), leaf(11, 8)
    expected = [packet(op).default for op in (block.norm, tff.add, tff.softmax)]
    for program in (exported(block, True), exported(block, False).run_decompositions()):
        torch.export.save(program, tmp_path / "block.pt2")
        loaded = torch.export.load(tmp_path / "block.pt2")
        assert [
            node.target for node in loaded.graph.nodes if node.op == "call_function"
        ] == expected
        torch.testing.assert_close(gradients(loaded.module(), x), gradients(block.reference, x))


def test_aot_inductor(tmp_path):
    block, path = Block(), str(tmp_path / "block.pt2")
    torch._inductor.aoti_compile_and_package(exported(block, False), package_path=path)
    model = torch._inductor.aoti_load_package(path)
    model(randn(5, 8))
    x = randn(11, 8)
    with natively(block.norm):
        torch.testing.assert_close(model(x), block.reference(x))


def our_ops_in(program):
    targets = (str(node.target) for node in program.graph.nodes)
    return {target.split(".")[1] for target in targets if target.startswith("tff.")}


class Modules(torch.nn.Module):
    def __init__(self):
        super().__init__()
        nn = tff.nn
        self.layers = torch.nn.Sequential(nn.RMSNorm(8), nn.GatedMLP(8, 12), nn.LayerNorm(8))
        self.softmax, self.loss = nn.Softmax(-1), nn.CrossEntropyLoss()

    def forward(self, x, target):
        return self.loss(self.softmax(self.layers(x)), target)


def rows_and_labels(rows):
    return leaf(rows, 8), torch.randint(8, (rows,), device=DEVICE)


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_keeps_the_ops_of_our_modules(strict):
    model, rows = Modules().to(DEVICE), {0: torch.export.Dim("rows")}
    program = torch.export.export(
        model, rows_and_labels(3), dynamic_shapes=(rows, rows), strict=strict
    )
    assert our_ops_in(program) == {"rms_norm", "swiglu", "layer_norm", "softmax", "cross_entropy"}
    args = rows_and_labels(7)
    torch.testing.assert_close(gradients(program.module(), *args), gradients(model, *args))


def test_an_export_keeps_the_ops_of_a_patched_model():
    # A GPU's SDPA pads its mask, and adds a guard on the tokens that an export cannot prove.
    stock, patched = (
        m.cpu() for m in stock_and_patched(num_hidden_layers=1, num_key_value_heads=4)
    )
    inputs = {name: tensor.cpu() for name, tensor in batch().items()} | {"use_cache": False}
    tokens = {1: torch.export.Dim("tokens", min=2, max=64)}
    shapes = {"input_ids": tokens, "labels": tokens, "use_cache": None}
    program = torch.export.export(patched, (), inputs, dynamic_shapes=shapes)
    assert our_ops_in(program) == {"_model_rms_norm", "rope", "swiglu", "cross_entropy"}
    found, expected = program.module()(**inputs), stock(**inputs)
    torch.testing.assert_close(
        (found.loss, found.logits), (expected.loss, expected.logits), rtol=1e-4, atol=1e-4
    )


def test_an_export_for_onnx_or_under_disabled_has_only_torchs_ops(monkeypatch):
    model = Modules().to(DEVICE)
    with tff.disabled():
        assert our_ops_in(torch.export.export(model, rows_and_labels(3))) == set()
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    assert our_ops_in(torch.export.export(model, rows_and_labels(3))) == set()
