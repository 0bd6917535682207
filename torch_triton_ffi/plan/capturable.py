"""Says which of a plan's calls `graphs=True` may try to capture, judging by the op alone.

csrc/runtime/capture decides the rest, from the tensors that the calls get.
"""

import re

from .. import _compat
from ..kernel.arguments import leaves
from .steps import Call, Slot

# cuFFT, cuSOLVER, MAGMA and cuDNN's RNNs allocate and free device memory that torch does not track.
# Ops such as `inverse` and `det` are older names of `torch.linalg`'s functions.
_KEEPS_DEVICE_MEMORY = re.compile(
    r"fft|stft|rnn|lstm|gru|ctc_loss|linalg_(?!vector_norm|cross|vecdot)"
    r"|inverse|det\.|cholesky|_solve|^_?lu_|svd|qr\.|geqrf|nuclear_norm|matrix_(exp|power)"
)
# These send a table to the GPU from pinned memory, whose allocator does not know of our captures.
_USES_PINNED_MEMORY = re.compile(r"_chunk_cat|split_with_sizes_copy")
# A cuBLAS workspace is allocated before these ops are captured. If the pattern overlooks an op, its
# result is still right, but its workspace takes up room in the arena.
_USES_CUBLAS = re.compile(
    r"(mm|mv|dot)_?\.|linear|matmul|einsum|inner|conv|attention|cdist|cov|corrcoef|affine_grid"
)
# These arguments are written although the schemas, such as that of batch_norm, do not say so.
_WRITTEN_UNDECLARED = ("running_mean", "running_var", "noise")


def why_not_capturable(step: Call) -> str | None:
    if step.op.namespace != "aten":
        return "it is a custom op, which may do more than queue kernels"
    if step.draws:
        return "it draws random numbers, which a graph would repeat"
    if step.seed_slots:
        return "its results are on other devices during a capture"
    if _KEEPS_DEVICE_MEMORY.search(step.op.__name__):
        return "its library keeps memory that a graph could outlive"
    if _USES_PINNED_MEMORY.search(step.op.__name__):
        return "it copies from the host"
    if "as_strided" in step.op.__name__:
        return "it depends on its tensor's whole storage"
    if not any(step.results) and not slots_written_by(step):
        return "it neither makes nor writes a tensor"
    return None


def may_use_cublas(step: Call) -> bool:
    return _USES_CUBLAS.search(step.op.__name__) is not None


def slots_written_by(step: Call) -> list[Slot]:
    written = [
        value
        for formal, value in zip(_compat.schema_of(step.op).arguments, step.arguments, strict=True)
        if _compat.is_written(formal) or formal.name in _WRITTEN_UNDECLARED
    ]
    return [leaf for leaf in leaves(written) if isinstance(leaf, Slot)]
