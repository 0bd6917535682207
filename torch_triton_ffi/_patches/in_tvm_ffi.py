"""Patches to TVM-FFI."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from .registry import Lifetime, patch

_SWITCH = "TVM_FFI_DISABLE_TORCH_C_DLPACK"


@patch(f"`{_SWITCH}` in the environment", Lifetime.BLOCK)
def no_torch_addon(undo: ExitStack) -> None:
    """Turns off TVM-FFI's own patches for older torch. They start CUDA, which a forked child could
    then not use. A value that the user has set is kept.
    """
    if _SWITCH not in os.environ:
        os.environ[_SWITCH] = "1"
        undo.callback(os.environ.pop, _SWITCH, None)


@patch("The call slot of `tvm_ffi.Function`", Lifetime.PROCESS)
def function_calls(
    undo: ExitStack, watch_calls_of: Callable[[type, Any], None], on_call: Callable[..., Any]
) -> None:
    """Lets a trace record calls of TVM-FFI functions. Any other call pays for one check in C++.
    The slot is set from C++, and cannot be restored.
    """
    import tvm_ffi

    watch_calls_of(tvm_ffi.Function, on_call)
