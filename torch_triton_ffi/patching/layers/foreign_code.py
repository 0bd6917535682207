"""Stops a twin's forward before it calls code from outside the packages that we know.

Users replace functions of torch and transformers with their own. Such a function would get a twin
in place of the module that it expects, and a plan would skip its side effects. A plan guards the
functions that it has called, so a replacement always leads to a run of the twin, which ends here.
"""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from ... import _compat, _native
from ..._errors import TffRuntimeError, is_user_file
from ...kernel.arguments import leaves, tensors_in
from ..recipe import MODEL_PACKAGES
from .description import KNOWN_PACKAGES, NotPlannable

# The modules of which a layer's own code consists.
_LAYER_CODE = (
    *MODEL_PACKAGES,
    "peft",
    "torch.nn",
    "torch_triton_ffi.patching",
    "torch_triton_ffi.nn",
)


class _UserFiles(dict[str, bool]):
    def __missing__(self, path: str) -> bool:
        return self.setdefault(path, is_user_file(path))


_user_files = _UserFiles()


def _is_in(frame: FrameType | None, packages: tuple[str, ...]) -> bool:
    name = frame.f_globals.get("__name__") if frame else None
    return f"{name}.".startswith(tuple(f"{package}." for package in packages))


def _on_call(frame: FrameType, builtin: object) -> None:
    if (
        builtin is not None
        or _is_in(frame, KNOWN_PACKAGES)
        or not _is_in(frame.f_back, _LAYER_CODE)
    ):
        return
    # A finalizer or a signal handler may start at any time, but it gets no tensor or module.
    arguments = leaves(list(frame.f_locals.values()))
    if any(isinstance(value, torch.Tensor | torch.nn.Module) for value in arguments):
        raise NotPlannable(
            f"it calls {frame.f_code.co_name}, which is from outside torch, transformers and PEFT"
        )


def run_without_foreign_code(forward: Callable[[], Any], arguments: Any) -> Any:
    """Calls `forward`. After a NotPlannable, the layer can be called again on `arguments`."""
    # Only a checkpoint's recomputation gets here with such hooks, and they must not stop it.
    if _compat.has_global_hooks():
        return forward()
    tensors = tensors_in(arguments)
    with _compat.unobserved():
        versions = list(map(_compat.version_of, tensors))
    try:
        return _native.bridge().call_watched(forward, _on_call, lambda frame: None, _user_files)
    except RuntimeError as error:
        if "a debugger or a profiler hides its calls" not in str(error):
            raise
        stop = NotPlannable("a debugger has hidden its calls")
    except NotPlannable as error:
        stop = error
    with _compat.unobserved():
        if versions == list(map(_compat.version_of, tensors)):
            raise stop
    raise TffRuntimeError(
        f"tff.patch: expected a layer that can be planned or called again, but {stop}, after it "
        "has written one of its arguments in place. Call tff.unpatch on that layer."
    )
