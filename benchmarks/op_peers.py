"""Each built-in op's bfloat16 arguments, and the same op from ATen, Inductor and Liger."""

import importlib
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

import torch_triton_ffi as tff

OPS = (
    *("softmax", "rms_norm", "add_rms_norm", "layer_norm", "swiglu", "geglu", "rope"),
    *("cross_entropy", "linear_cross_entropy"),
)
PEERS = ("ATen", "Liger", "Inductor")
HEAD_WIDTH = 128
# Liger's rope holds all of a token's heads in one block, and its row kernels refuse wider rows.
LIGER_WIDEST = {"rope": 32768} | dict.fromkeys(OPS[1:6], 65536)
LINEAR_DEPTH = 2048


@triton.jit
def _touch(x: tl.tensor, out: tl.tensor, POLICY: tl.constexpr) -> None:
    values = tl.load(x + tl.program_id(0) * 4096 + tl.arange(0, 4096), eviction_policy=POLICY)
    tl.store(out + tl.program_id(0), tl.max(values))


class Memory:
    """A few buffers that all cases share. Liger overwrites its inputs, so they can be refilled."""

    def __init__(self) -> None:
        self._values = torch.randn(2**28 + 2**20, dtype=torch.bfloat16, device="cuda")
        self._buffers: dict[int, Tensor] = {}

    def tensor(self, number: int, *shape: int) -> Tensor:
        count = torch.Size(shape).numel()
        if number not in self._buffers or len(self._buffers[number]) < count:
            self._buffers[number] = self._values.new_empty(max(count, 2**26))
        return self._buffers[number][:count].view(shape).detach()

    def refill(self, tensors: list[Tensor]) -> None:
        for number, tensor in enumerate(tensors):
            values = self._values[number * 1024 :][: tensor.numel()]
            tensor.detach().as_strided(values.shape, (1,)).copy_(values)
        # A kernel can ask the cache to keep lines, and they would then serve the next case.
        for policy in ("evict_last", "evict_first"):
            _touch[(2**14,)](self._values, self._values.new_empty(2**14), policy)


def arguments(name: str, rows: int, width: int, memory: Memory) -> list[Tensor]:
    """For rope `width` is that of all of q's heads, and for the losses it is the classes."""
    shapes = {
        "rms_norm": [(rows, width), (width,)],
        "add_rms_norm": [(rows, width), (rows, width), (width,)],
        "layer_norm": [(rows, width), (width,), (width,)],
        "swiglu": [(rows, width)] * 2,
        "geglu": [(rows, width)] * 2,
        "rope": [(1, rows, width // HEAD_WIDTH // share, HEAD_WIDTH) for share in (1, 4)],
        "linear_cross_entropy": [(rows, LINEAR_DEPTH), (width, LINEAR_DEPTH)],
    }.get(name, [(rows, width)])
    tensors = [memory.tensor(number, *shape) for number, shape in enumerate(shapes)]
    if name == "rope":
        angles = torch.rand(1, rows, HEAD_WIDTH // 2, device="cuda").repeat(1, 1, 2) * 6
        heads = [tensor.transpose(1, 2).detach().requires_grad_() for tensor in tensors]
        return [*heads, angles.cos().bfloat16(), angles.sin().bfloat16()]
    labels = [torch.randint(width, (rows,), device="cuda")] if "entropy" in name else []
    return [*(tensor.requires_grad_() for tensor in tensors), *labels]


def _aten(name: str, width: int) -> Callable[..., Any]:
    """With as little Python around each call as a user would have."""
    shape = (width,)
    return {
        "softmax": lambda x: torch.softmax(x, -1),
        "rms_norm": lambda x, weight: F.rms_norm(x, shape, weight, 1e-6),
        "layer_norm": lambda x, weight, bias: F.layer_norm(x, shape, weight, bias),
        "cross_entropy": lambda x, target: F.cross_entropy(x, target),
        "linear_cross_entropy": lambda x, weight, target: F.cross_entropy(
            F.linear(x, weight), target
        ),
    }.get(name) or importlib.import_module(f"torch_triton_ffi.ops.{name}").reference


def _liger(name: str) -> Callable[..., Any]:
    from liger_kernel import ops

    return {
        "softmax": ops.LigerSoftmaxFunction.apply,
        "rms_norm": lambda *args: ops.LigerRMSNormFunction.apply(*args, 1e-6),
        "add_rms_norm": lambda *args: ops.LigerFusedAddRMSNormFunction.apply(*args, 1e-6),
        "layer_norm": lambda *args: ops.LigerLayerNormFunction.apply(*args, 1e-5),
        "swiglu": ops.LigerSiLUMulFunction.apply,
        "geglu": ops.LigerGELUMulFunction.apply,
        "rope": ops.LigerRopeFunction.apply,
        "cross_entropy": lambda *args: ops.LigerCrossEntropyFunction.apply(*args, None)[0],
        "linear_cross_entropy": lambda *args: ops.LigerFusedLinearCrossEntropyFunction.apply(*args)[
            0
        ],
    }[name]


def compiled_alone(fn: Any, **options: Any) -> Any:
    """Compiles a copy of `fn` for fixed shapes. It shares no graph or guard with another copy."""
    twin = types.FunctionType(
        fn.__code__.replace(), fn.__globals__, None, fn.__defaults__, fn.__closure__
    )
    return torch.compile(twin, dynamic=False, **options)


def implementations(name: str, width: int) -> dict[str, Callable[..., Any]]:
    aten = _aten(name, width)
    found = {
        "ours": getattr(tff, name),
        "ATen": aten,
        "Inductor": compiled_alone(aten),
    }
    return found | ({"Liger": _liger(name)} if width <= LIGER_WIDEST.get(name, width) else {})
