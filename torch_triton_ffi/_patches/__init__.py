"""Everything that this package changes in Python and in other libraries.

Each `in_<library>.py` declares the patches to one library, and registry.py installs, lists and
undoes them. Declaring a patch changes nothing and imports nothing slow. The code that needs a patch
installs it, and passes in whatever the patch should call, because this package is at the bottom of
the import order.

To add a patch, declare it here and add its row to docs/reference/patches.md.
"""

from . import in_python, in_torch, in_transformers, in_triton, in_tvm_ffi  # noqa: F401
from .imports import watch_package as watch_package
from .imports import when_imported as when_imported
from .registry import declarations, installed, undo_all  # noqa: F401
from .registry import is_replacement as is_replacement
