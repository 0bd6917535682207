"""Every private torch or Triton name that we touch, and every difference between versions.

Each file has one subject, and callers reach all of them as `_compat.<name>`. Triton, sympy and
torch's symbolic shapes are slow to import, so functions import them on use.
"""

# ruff: noqa: F403
from torch._ops import OpOverload as OpOverload
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from .autograd import *
from .checkpoint import *
from .compile import *
from .dispatch import *
from .effects import *
from .flops import *
from .library import *
from .op_entries import *
from .symbolic import *
from .tensors import *
from .triton_compiler import *
from .triton_runtime import *
from .triton_settings import *
