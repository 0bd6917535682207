"""Triton host functions as torch.library ops that launch from C++.

The names in `__all__` are the whole public API. Every submodule is private.
"""

from .library.define import op
from .library.introspect import explain, reset, stats
from .library.jit import jit
from .library.launcher.define import launcher
from .ops.add import add
from .ops.softmax import softmax

__version__ = "0.1.0"
__all__ = ["add", "explain", "jit", "launcher", "op", "reset", "softmax", "stats"]
