"""`tff.save`."""

import os
from collections.abc import Iterable

from ..library.introspect import resolve
from . import file


def save(path: str | os.PathLike[str], fns: object | Iterable[object]) -> None:
    """Writes one file with every plan that the functions have, and the kernels that these launch.

    The plans are those of `tff.precompile` and of ordinary calls. It also compiles a variant of
    each kernel that assumes nothing of sizes and addresses. The write is atomic.

    Args:
        path: The file. TVM-FFI knows a bundle by the extension ".tff".
        fns: Ops and launchers, or one of them.
    """
    from .manifest import manifest_of  # it imports TVM-FFI

    os.fspath(path)
    listed = fns.values() if isinstance(fns, dict) else fns
    is_many = isinstance(listed, Iterable) and not callable(listed) and not isinstance(listed, str)
    functions = [resolve("save", fn) for fn in (listed if is_many else [listed])]  # type: ignore[attr-defined]
    if not functions:
        raise ValueError("tff.save: expected 'fns' to have an op or a launcher, but it is empty.")
    file.write(path, *manifest_of(functions))
