"""The script that wrote chunked_loss.tff.xz.

That bundle holds a private op of `tff.linear_cross_entropy`, as `tff.save(path)` stores it after a
warm-up. Its plan returns the gradient of a bfloat16 weight in float32.
"""

import lzma
import sys
import tempfile
from pathlib import Path

import torch

import torch_triton_ffi as tff
from torch_triton_ffi.ops.linear_cross_entropy import _through_chunks

if __name__ == "__main__":
    with torch.device("meta"):
        hidden, weight, row_grads = (torch.empty(s).bfloat16() for s in ((24, 16), (40, 16), (24,)))
        tensors = (hidden, weight, torch.empty(24, dtype=torch.long), row_grads)
    options = (-100, "none", 0.0, torch.bfloat16, torch.bfloat16, [True, True])
    with torch.no_grad():
        tff.precompile(_through_chunks, *tensors, *options, target="x86-64")
    with tempfile.TemporaryDirectory() as folder:
        tff.save(Path(folder, "loss.tff"), [_through_chunks])
        Path(sys.argv[1]).write_bytes(lzma.compress(Path(folder, "loss.tff").read_bytes()))
