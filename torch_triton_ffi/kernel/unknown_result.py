"""The placeholder for the result of a TVM-FFI call that was skipped, as during a trace."""

from collections.abc import Callable
from typing import Any

from .arguments import leaves


class UnknownResult:
    """Stands for a result whose value is unknown. Any use of that value calls `refuse`."""

    def __init__(self, refuse: Callable[[], None], slot: Any = None) -> None:
        self.refuse = refuse
        # The slot in which a plan will hold the result, if the result is a tensor.
        self.slot = slot

    def _use(self, *args: Any, **kwargs: Any) -> Any:
        self.refuse()

    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = _use
    __index__ = __float__ = __len__ = __iter__ = __getitem__ = __call__ = __getattr__ = _use
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __format__ = _use
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __str__ = _use

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        refuse_unknown((args, kwargs))


def refuse_unknown(value: Any) -> None:
    """Calls `refuse` on each UnknownResult in nested tuples, lists and dicts."""
    for leaf in leaves(value):
        if type(leaf) is UnknownResult:
            leaf.refuse()
