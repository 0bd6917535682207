"""Finds the op or launcher that a user passes to one of our functions."""

from .. import _compat
from .._errors import TffTypeError
from ..launchers.define import Launcher
from ..library.op import Op


def resolve(caller: str, fn: object) -> Op | Launcher:
    """`fn` may also be an op's `torch.ops` entry. `caller` is our function's name, for errors."""
    found = fn if isinstance(fn, Launcher) else _compat.find_custom_op(_compat.op_name_of(fn))
    if not isinstance(found, Op | Launcher):
        raise TffTypeError(
            f"tff.{caller}: expected an op made by tff.op, its torch.ops entry or a tff.launcher, "
            f"but got {fn!r}."
        )
    return found
