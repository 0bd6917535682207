"""Triton host functions as torch.library ops that launch from C++.

The names in `__all__` are the whole public API. Every submodule but `nn` is private.
"""

from . import nn
from ._errors import Error, FallbackWarning
from ._switches import disabled
from .acceleration.package import accelerate
from .bundle.load import load
from .bundle.precompile import precompile
from .bundle.save import save
from .cpp.flags import include_paths
from .cpp.wrap import torch_wrap, wrap
from .direct.explicit_signatures import build_kernel, launch_kernel
from .direct.jit import jit
from .inspection.explain import explain
from .inspection.stats import reset, stats
from .kernel.frozen import frozen
from .launchers.define import launcher
from .library.define import op
from .ops.add import add
from .ops.add_rms_norm import add_rms_norm
from .ops.attention import attention
from .ops.cross_entropy import cross_entropy
from .ops.geglu import geglu
from .ops.layer_norm import layer_norm
from .ops.linear_cross_entropy import linear_cross_entropy
from .ops.rms_norm import rms_norm
from .ops.rope import rope
from .ops.softmax import softmax
from .ops.swiglu import swiglu
from .patching.patch import patch, unpatch

__version__ = "0.1.0"
__all__ = [
    "Error",
    "FallbackWarning",
    "accelerate",
    "add",
    "add_rms_norm",
    "attention",
    "build_kernel",
    "cross_entropy",
    "disabled",
    "explain",
    "frozen",
    "geglu",
    "include_paths",
    "jit",
    "launch_kernel",
    "launcher",
    "layer_norm",
    "linear_cross_entropy",
    "load",
    "nn",
    "op",
    "patch",
    "precompile",
    "reset",
    "rms_norm",
    "rope",
    "save",
    "softmax",
    "stats",
    "swiglu",
    "torch_wrap",
    "unpatch",
    "wrap",
]
