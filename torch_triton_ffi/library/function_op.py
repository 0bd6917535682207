"""An op that is one TVM-FFI function, such as a host function in C++."""

import collections
from collections.abc import Callable
from typing import Any

from .. import _native
from ..direct.function import NativeFunction
from ..dispatcher.op_misses import OpMissHandler
from ..kernel.arguments import tensors_in
from ..trace.inputs import by_name
from .op import Op


class _FunctionRunner(OpMissHandler):
    """It has no plans: the native kernel calls the function itself."""

    attach_function = "torch.attach_function"
    _fn: NativeFunction
    _function: Any = None
    _count_calls: Callable[[], int] = int

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if tensors_in(args) or self._function is None:
            return self._call_again_natively(self._read_call(args, kwargs))
        # With None for every tensor, the dispatcher has no key that leads to the native kernel.
        self._count("python_calls")
        return self._fn(*by_name(self._contract.schema, args, kwargs).values())

    def launcher(self) -> Any:
        if self._function is None:
            self._function = _native.function("torch.load_on_first_use")(self._fn.loaded)
            self._count_calls = self._function[1]
        return self._function

    def counts(self) -> collections.Counter[str]:
        counts = super().counts()
        counts.update(native_calls=self._count_calls(), compiles=self._fn.counts()["compiles"])
        return counts

    def reset(self) -> None:
        super().reset()
        self._counts["native_calls"] = -self._count_calls()


class FunctionOp(Op):
    _runner_class = _FunctionRunner

    def _call_body(self, /, *args: Any, **kwargs: Any) -> Any:
        """A trace can follow the op, which has a fake, but not the function."""
        return self._overload(*args, **kwargs)
