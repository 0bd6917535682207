"""Recognizes a model's `apply_rotary_pos_emb`, and makes a replacement that calls `tff.rope`.

The function is tested on numbers, because with `kernels` installed it has no bytecode to read.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..nn.eligibility import are_ordinary
from ..ops.rope import reference, rope
from .bundles import are_missing_from_bundle, if_served

NAME = "apply_rotary_pos_emb"
_HEADS_AFTER_TOKENS = {"unsqueeze_dim": 2}


def _can_use_op(*tensors: Any) -> bool:
    return are_ordinary(*tensors) and not are_missing_from_bundle(rope)


@dataclasses.dataclass(frozen=True)
class Rotation:
    """What a function `(q, k, cos, sin)` does. The defaults describe Llama's."""

    # Whether narrower angles rotate the first columns alone. Otherwise they are an error.
    may_be_partial: bool = False
    # Whether the angles are given once for each pair of columns, as in gpt-oss.
    has_half_angles: bool = False
    # Whether the results have the dtypes of `q` and `k`, and not those promoted with the angles'.
    keeps_dtype: bool = False

    def replacement(self, namespace: dict[str, Any]) -> Callable[..., Any]:
        """A function that leaves the calls that `tff.rope` lacks to the one in `namespace`."""
        may_be_partial, has_half_angles, keeps_dtype = dataclasses.astuple(self)

        def is_covered(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
            if not _can_use_op(q, k, cos, sin) or (q.dim(), k.dim(), cos.dim()) != (4, 4, 3):
                return False
            width, rotated = q.size(-1), cos.size(-1) * (2 if has_half_angles else 1)
            fits = rotated == width or (may_be_partial and rotated < width)
            return fits and rotated % 2 == 0 and k.size(-1) == width

        def rotate(*args: Any, **kwargs: Any) -> Any:
            if len(args) != 4 or kwargs or not is_covered(*args):
                return namespace[NAME](*args, **kwargs)
            q, k, cos, sin = args
            if has_half_angles:
                cos, sin = torch.cat((cos, cos), -1), torch.cat((sin, sin), -1)
            if (rotated := if_served("tff::rope", rope, q, k, cos, sin)) is None:
                return namespace[NAME](*args)
            q_out, k_out = rotated
            return (q_out.to(q.dtype), k_out.to(k.dtype)) if keeps_dtype else (q_out, k_out)

        return rotate


@dataclasses.dataclass(frozen=True)
class SingleRotation:
    """Gemma 4's function, which rotates one tensor of shape [batch, tokens, heads, width]."""

    def replacement(self, namespace: dict[str, Any]) -> Callable[..., Any]:
        def rotate(*args: Any, **kwargs: Any) -> Any:
            if len(args) != 3 or kwargs != _HEADS_AFTER_TOKENS or not _can_use_op(*args):
                return namespace[NAME](*args, **kwargs)
            x, cos, sin = args
            if (x.dim(), cos.dim()) != (4, 3) or cos.size(-1) != x.size(-1) or x.size(-1) % 2:
                return namespace[NAME](*args, **kwargs)
            no_keys = x.new_empty(x.size(0), 0, x.size(1), x.size(3))
            rotated = if_served("tff::rope", rope, x.transpose(1, 2), no_keys, cos, sin)
            if rotated is None:
                return namespace[NAME](*args, **kwargs)
            return rotated[0].transpose(1, 2)

        return rotate


def recognize(function: Any) -> Rotation | SingleRotation | None:
    numbers = torch.arange(4 * 96, dtype=torch.float32, device="cpu").square().sin()
    q, k, *angles = numbers.view(4, 2, 2, 3, 8)
    whole = [each[:, 0] for each in angles]
    narrow = [each[..., :4] for each in whole]

    def result_for(*args: Tensor, **kwargs: int) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception:  # For example, another library's kernel may reject CPU tensors.
            return None

    def matches(theirs: list[Tensor], ours: list[Tensor]) -> bool:
        pair = result_for(q, k, *theirs)
        is_pair = isinstance(pair, tuple) and len(pair) == 2
        return is_pair and all(map(torch.equal, pair, reference(q, k, *ours)))

    def keeps_dtype(angles: list[Tensor]) -> bool:
        return bool(function(q.bfloat16(), k.bfloat16(), *angles)[0].dtype == torch.bfloat16)

    if matches(whole, whole):
        return Rotation(may_be_partial=matches(narrow, narrow), keeps_dtype=keeps_dtype(whole))
    if matches(narrow, [torch.cat((each, each), -1) for each in narrow]):
        return Rotation(has_half_angles=True, keeps_dtype=keeps_dtype(narrow))
    # With float32 angles and a 16-bit input, this also shows that the result's dtype is promoted.
    single = result_for(q.bfloat16().transpose(1, 2), *whole, **_HEADS_AFTER_TOKENS)
    expected = reference(q.bfloat16(), k, *whole)[0].transpose(1, 2)
    return (
        SingleRotation() if isinstance(single, Tensor) and torch.equal(single, expected) else None
    )
