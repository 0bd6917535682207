"""The checks, launches and rules that the two cross-entropy losses share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._errors import TffNotImplementedError, TffValueError
from .checks import FLOAT_DTYPES, check_one_device, check_shape
from .rows import accumulator_dtype, block_for, cdiv, clamp, tiling
from .rules import ShardingStrategies, is_autocast_on


@dataclass(frozen=True)
class LossOptions:
    """The options of one call of a loss, with the checks and launches that depend on them.

    After `op_name`, the fields are the arguments that follow `target` in both public ops. They have
    the same defaults, because torch omits defaulted arguments when it calls a vmap or DTensor rule.
    """

    op_name: str
    ignore_index: int = -100
    reduction: str = "mean"
    smoothing: float = 0.0
    out_dtype: torch.dtype | None = None

    def check(self, name: str, rows: Tensor, target: Tensor) -> None:
        """Checks the options and `target`. `rows` is the argument `name`, with a row per label."""
        if target.dtype not in (torch.int64, torch.int32, torch.uint8):
            raise TffNotImplementedError(
                f"{self.op_name}: expected 'target' to hold class indices as int64, int32 or "
                f"uint8, but got {target.dtype}. Convert it with .long(), or for class "
                "probabilities use torch.nn.functional.cross_entropy."
            )
        check_one_device(self.op_name, **{name: rows, "target": target})
        meaning = f"that of '{name}' without its last dimension"
        remedy = (
            f"Pass one label a row. For torch's [batch, classes, ...], use {name}.movedim(1, -1)."
        )
        check_shape(self.op_name, "target", target, rows.shape[:-1], meaning, remedy)
        if self.reduction not in ("mean", "sum", "none"):
            raise TffValueError(
                f"{self.op_name}: expected 'reduction' to be 'mean', 'sum' or 'none', but got "
                f"{self.reduction!r}. Pass one of these."
            )
        if not 0 <= self.smoothing <= 1:
            raise TffValueError(
                f"{self.op_name}: expected 'label_smoothing' to be between 0 and 1, but got "
                f"{self.smoothing}. Pass 0 for none."
            )

    @property
    def bad_label_error(self) -> str:
        return (
            f"{self.op_name}: expected each label in 'target' to be a class index or "
            "ignore_index, but one is out of bounds. Check them against the number of classes."
        )

    def empty_loss(self, target: Tensor, dtype: torch.dtype) -> Tensor:
        return target.new_empty(target.shape if self.reduction == "none" else (), dtype=dtype)

    def per_sample(
        self, loss: Callable[..., Tensor], target: Tensor, logits_dtype: torch.dtype
    ) -> Tensor:
        """The loss under vmap: reduces over every dimension but the first, which is the batch.

        `loss` is the op with the arguments that precede `target` already bound.
        """
        row_losses = loss(
            target, self.ignore_index, "none", self.smoothing, accumulator_dtype(logits_dtype)
        )
        dtype = loss_dtype(self.op_name, logits_dtype, target.device, self.out_dtype)
        if self.reduction == "none":
            return row_losses.to(dtype)
        total = row_losses[..., None].flatten(1).sum(1)
        counted = (target.long() != self.ignore_index)[..., None].flatten(1).sum(1)
        return (total / counted if self.reduction == "mean" else total).to(dtype)

    def sharding(self, rows: Any, between: int) -> ShardingStrategies:
        """The DTensor rule of a loss whose tensors are `rows`, `between` weights, and the target.

        The weights are replicated. A mean is never sharded, because the ranks may count different
        numbers of labels.
        """
        from torch.distributed.tensor import Partial, Replicate, Shard

        choices: list[tuple[Any, Any]] = [(Replicate(), Replicate())]
        if self.reduction != "mean":
            for split in map(Shard, range(rows.ndim - 1)):
                choices.append((split if self.reduction == "none" else Partial(), split))
        return [([result], [p, *[Replicate()] * between, p]) for result, p in choices]

    def launch_rows(
        self,
        logits: Tensor,
        target: Tensor,
        losses: Tensor | None,
        *,
        normalisers: Tensor | None = None,
        factor: float | None = None,
        row_grads: Tensor | None = None,
    ) -> Tensor | None:
        """Computes the loss of each row of the matrix `logits`.

        Writes the rows' losses to `losses` if that is given, and otherwise returns partial sums for
        `reduce`. `loss_forward` in kernels/cross_entropy.py explains the keyword arguments.
        """
        from .kernels import cross_entropy as kernels

        count, width = logits.shape
        if factor is None:
            tiles = tiling(width, clamp(block_for(width, 2**15) // 4, 512, 8192), 1024, 1024)
        else:
            # The gradient takes a second pass. With few rows at a time, they are still cached.
            size = logits.element_size()
            widest = clamp(block_for(width, 2**15) // 2, 512, 2**15 // size)
            tiles = tiling(width, widest, 1024, 4096 // size)
        programs = cdiv(count, tiles["ROWS"])
        wide = accumulator_dtype(logits.dtype)
        parts = logits.new_empty((programs, 2), dtype=wide) if losses is None else None
        kernels.loss_forward[(programs,)](
            logits, target, losses, parts, normalisers, row_grads, logits.stride(0), count, width,
            self.ignore_index, self.smoothing, bool(self.smoothing != 0), factor,
            self.bad_label_error, sanitize_overflow=False, **tiles,
        )  # fmt: skip
        return parts

    def reduce(self, parts: Tensor, loss: Tensor, divisor: Tensor | None) -> None:
        """Adds up the partial sums from `launch_rows` into the scalar `loss`."""
        from .kernels import cross_entropy as kernels

        mean = self.reduction == "mean"
        kernels.loss_reduce[(1,)](
            parts, loss, divisor, parts.shape[0], mean, 2**15 // parts.element_size(), num_warps=16
        )


def loss_dtype(
    op_name: str, logits: torch.dtype, device: torch.device, given: torch.dtype | None
) -> torch.dtype:
    """The dtype of the loss, given the dtype of the logits and the user's `out_dtype`."""
    if given is None:
        return accumulator_dtype(logits) if is_autocast_on(device) else logits
    if given not in FLOAT_DTYPES:
        raise TffNotImplementedError(
            f"{op_name}: expected 'out_dtype' to be float16, bfloat16, float32 or float64, but got "
            f"{given}. Omit it, and convert the result with .to()."
        )
    return given
