"""The state of `torch.utils.checkpoint` with `use_reentrant=False`."""

import inspect
from typing import Any

import torch


def current_checkpoint() -> tuple[Any, Any] | None:
    """Objects for the checkpoint that now receives saved tensors, and for this run of its function.

    The forward and each recomputation share the first object. The second is None in the forward,
    and new for each recomputation. Both take attributes. Torch has them only in its hook's closure.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    pack = inspect.unwrap(hooks[0])
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "frame" in cells:
        return cells["frame"].cell_contents, None
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), pack
    return None
