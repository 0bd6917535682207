"""Builds a bundle, and an AOTInductor package that uses its ops. The bundle needs no GPU.

python ship.py FOLDER [--target sm_90] [--package]
"""

import argparse
from pathlib import Path

import torch
import triton
import triton.language as tl
from torch import Tensor

import torch_triton_ffi as tff


@triton.jit
def blend_kernel(
    x: tl.tensor, y: tl.tensor, out: tl.tensor, weight: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr
) -> None:
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    a, b = tl.load(x + i, mask=i < n), tl.load(y + i, mask=i < n)
    tl.store(out + i, a + weight * (b - a), mask=i < n)


@tff.op("shop::blend", mutates_args=())
def blend(x: Tensor, y: Tensor, weight: float = 0.5) -> Tensor:
    assert x.shape == y.shape
    x, y, out = x.contiguous(), y.contiguous(), x.new_empty(x.shape)
    blend_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, out, weight, x.numel(), BLOCK=1024)
    return out


class Model(torch.nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return tff.softmax(blend(x, y * 2, 0.25))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--target", help="such as sm_90; by default this machine's GPU or CPU")
    parser.add_argument("--package", action="store_true", help="build model.pt2 too")
    arguments = parser.parse_args(argv)
    arguments.folder.mkdir(parents=True, exist_ok=True)

    # One example serves every row count. Softmax has a block size for each power of 2 of the width.
    for width in (64, 128):
        x, y = torch.empty(2, 8, width, device="meta")
        tff.precompile(blend, x, y, target=arguments.target)
        tff.precompile(tff.softmax, x, target=arguments.target)
    tff.save(arguments.folder / "ops.tff", [blend, tff.softmax])

    if arguments.package:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        inputs = torch.randn(8, 100, device=device), torch.randn(8, 100, device=device)
        rows = {0: torch.export.Dim("rows", min=2)}
        program = torch.export.export(Model(), inputs, dynamic_shapes=(rows, rows))
        package = str(arguments.folder / "model.pt2")
        torch._inductor.aoti_compile_and_package(program, package_path=package)


if __name__ == "__main__":
    main()
