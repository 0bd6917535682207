"""Every private torch or Triton name that we use, and every difference between their versions.

Each file has one subject, and callers reach all of them as `_compat.<name>`. Triton, sympy and
torch's symbolic shapes are slow to import, so functions import them on use.

To support a new torch or Triton, run the tests on it and put each difference in the file for its
subject. Test for the feature, not for the version number, as `autocast_rules_of` does. A new Triton
must also be added to `CHECKED_TRITONS` in triton_runtime.py. If an attribute that we replace has
moved, the fix goes in `_patches`, the only other package that may use private names.
"""

# ruff: noqa: F403
from torch._ops import OpOverload as OpOverload
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from .autograd import *
from .compile import *
from .device_state import *
from .dispatch import *
from .dtensor import *
from .dynamo_graphs import *
from .effects import *
from .inductor import *
from .library import *
from .memory_pools import *
from .modules import *
from .op_entries import *
from .settings import *
from .symbolic import *
from .tensors import *
from .triton_compiler import *
from .triton_runtime import *
from .triton_settings import *
