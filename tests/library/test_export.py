"""torch.export and AOTInductor."""

import torch

import torch_triton_ffi as tff

from functions import Norm, norm_reference
from helpers import define, gradients, leaf, natively, packet, randn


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
    with natively(block.norm, tff.add, tff.softmax):
        torch.testing.assert_close(model(x), block.reference(x))
