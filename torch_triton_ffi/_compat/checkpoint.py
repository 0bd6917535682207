"""The state of `torch.utils.checkpoint` with `use_reentrant=False`."""

import inspect
from typing import Any

import torch


def current_checkpoint() -> tuple[Any, Any] | None:
    """Identifies the checkpoint that is now receiving saved tensors, or returns None.

    The first object stands for the checkpoint, and is shared by its forward and each recomputation.
    The second stands for this run of its function: it is None in the forward, and new for each
    recomputation. Attributes can be set on both. Torch keeps them only in the closure of its pack
    hook.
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
