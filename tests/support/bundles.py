"""What the tests of bundles share."""

import contextlib
import json
import struct

import torch
import triton
import triton.language as tl
from torch import Tensor

import torch_triton_ffi as tff
from torch_triton_ffi import _compat
from torch_triton_ffi.bundle import file

from helpers import DEVICE, natively

# Stands where Triton would be in a process that lacks it.
NO_TRITON = "import sys; sys.modules['triton'] = None\n"


def meta(*shape, dtype=torch.float32, requires_grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=requires_grad)


def without_source(path, *ops):
    """The ops as a process that never defined them gets them from a bundle."""
    tff.save(path, ops)
    names = [op._qualname for op in ops]
    for op in ops:
        _compat.undefine(op)
    loaded = tff.load(path)
    assert not any(loaded[name] is op for name, op in zip(names, ops, strict=True))
    return loaded[names[0]] if len(ops) == 1 else [loaded[name] for name in names]


@contextlib.contextmanager
def ready(*ops):
    """Each op's first call in the block is native, and nothing is traced, compiled or tuned."""
    with tff.frozen(), natively(*ops):
        yield


def parts_of(path):
    data = path.read_bytes()
    (length,) = struct.unpack_from("<Q", data, 16)
    return json.loads(data[32 : 32 + length]), data[32 + length :]


def rewrite(path, change):
    """Changes the manifest, and keeps the checksum right."""
    manifest, code = parts_of(path)
    change(manifest)
    path.write_bytes(file.packed(manifest, code))


@triton.jit
def block_size_kernel(x, out, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(x + index, mask=index < count) + BLOCK, mask=index < count)


def tuned_host(**options):
    """A host function that adds its block size, and its autotuner."""
    configs = [triton.Config({"BLOCK": block}) for block in (16, 64, 256)]
    kernel = triton.autotune(configs, key=["count"], **options)(block_size_kernel)

    def add_block_size(x: Tensor) -> Tensor:
        out, count = torch.empty_like(x), x.numel()
        kernel[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](x, out, count)
        return out

    return add_block_size, kernel


def patched_norm():
    tff.patch(norm := torch.nn.LayerNorm(8, device=DEVICE))
    return norm
