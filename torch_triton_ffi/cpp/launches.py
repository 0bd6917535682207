"""Handles the launches of a host function in C++ that miss the cache in host_launch.cc.

It converts their arguments for Triton, and leaves the rest to direct/launch.py.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat, _native
from .._errors import TffRuntimeError, TffTypeError, TffValueError, our_class_of
from ..direct.arrays import ReadOnlyView, on_stream
from ..direct.jit import direct_kernel_of
from ..direct.launch import GridOfOptions, KnownLaunch
from ..kernel import dlpack, hooks
from ..kernel.arguments import is_number, map_leaves, tensors_in, without_constexpr
from ..kernel.intercept import intercept
from ..kernel.parameters import Record


def _scalars_of(values: dict[str, Any]) -> dict[str, Any]:
    """The values that a grid function in C++ can read: numbers, strings and None."""
    plain = {k: without_constexpr(v) for k, v in values.items()}
    return {k: v for k, v in plain.items() if is_number(v) or v is None or type(v) is str}


class KernelForCpp:
    """One kernel that a host function in C++ launches, by calling the TVM-FFI function `launch`.

    `kernel` is from `tff.jit`. It may be a wrapper in Python, such as `triton.heuristics`.
    """

    def __init__(self, name: str, kernel: Any) -> None:
        direct = direct_kernel_of(kernel)
        if direct is None:
            raise TffRuntimeError(
                f"kernel {name}: expected a compiled kernel, for a host function in C++, but "
                "TRITON_INTERPRET=1 is set. Unset it: kernels run on the CPU without it."
            )
        self._kernel = kernel
        self._direct = direct
        self._kept: list[Any] = []
        fields = direct.fields()
        self._name = fields["name"]
        self._is_cacheable = direct.launches_all_of(kernel)
        self.launch, self._forget = _native.bridge().host_kernel(
            {**fields, "on_miss": self._on_miss, "is_cacheable": self._is_cacheable}
        )
        hooks.watch_triton()
        hooks.caches.add(self)

    def forget_plans(self) -> None:
        self._forget()
        self._kept.clear()

    reset = forget_plans

    @_compat.never_compiled
    def _on_miss(
        self,
        has_key: bool,
        compute_grid: Callable[[Record], tuple[int, int, int]],
        arguments: list[tuple[str, Any]],
        read_only: list[tuple[torch.Tensor, str]],
        device_id: int | None,
        stream: int | None,
    ) -> KnownLaunch | None:
        """Has Triton make a launch, and returns how C++ can repeat it, if it can.

        A positional argument has an empty name. `read_only` pairs each tensor that must not be
        written with its description for an error message.
        """
        descriptions = {id(tensor): text for tensor, text in read_only}

        def for_triton(value: Any) -> Any:
            if id(value) in descriptions:
                view = value.as_subclass(ReadOnlyView)
                view.description = descriptions[id(value)]
                return view
            return dlpack.triton_dtype(value) if isinstance(value, torch.dtype) else value

        with intercept(None), _compat.no_torch_function():
            args, kwargs = map_leaves(for_triton, self._split(arguments))
            grid = GridOfOptions(lambda values: compute_grid(_scalars_of(values)))
            with self._placed(tensors_in((args, kwargs)), device_id, stream):
                known = self._launch(has_key, grid, args, kwargs)
        if known is None:
            return None
        given = {*self._kernel.arg_names[: len(args)], *kwargs}
        values = _scalars_of(known.grid_values | grid.options)
        others = {name: value for name, value in values.items() if name not in given}
        return dataclasses.replace(known, grid_values=others)

    def _launch(
        self, has_key: bool, grid: GridOfOptions, args: Any, kwargs: Record
    ) -> KnownLaunch | None:
        try:
            if self._is_cacheable:
                return self._direct.launch_in_python(self._kept, has_key, grid, args, kwargs).known
            self._kernel[grid](*args, **kwargs)
            return None
        except (TypeError, KeyError) as error:
            if self._name in str(error):
                raise
            raise our_class_of(type(error))(
                f"kernel {self._name}: expected a launch that fits {self._kernel.arg_names} and "
                f"its configs, but Triton says: {error}. Correct the launch in C++."
            ) from error

    def _split(self, arguments: list[tuple[str, Any]]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args = tuple(value for name, value in arguments if not name)
        kwargs = {name: value for name, value in arguments if name}
        if len(args) + len(kwargs) < len(arguments) or any(n for n, _ in arguments[: len(args)]):
            raise TffTypeError(
                f"kernel {self._name}: expected positional arguments and then each name once, but "
                f"got {[name or '(positional)' for name, _ in arguments]}. Correct the launch."
            )
        return args, kwargs

    def _placed(
        self, tensors: list[torch.Tensor], device_id: int | None, stream: int | None
    ) -> contextlib.AbstractContextManager[Any]:
        """Makes the GPU and the stream of the launch current, if it is on a GPU."""
        devices = list(dict.fromkeys(t.device for t in tensors if t.is_cuda))
        if not devices and (tensors or not torch.cuda.is_available()):
            return contextlib.nullcontext()
        if device_id is not None:
            devices = list(dict.fromkeys([*devices, torch.device("cuda", device_id)]))
        if len(devices) > 1:
            raise TffValueError(
                f"kernel {self._name}: expected its tensors and its device_id to agree, but got "
                f"{devices[0]} and {devices[1]}. Move them to one device."
            )
        gpu = devices[0].index if devices else torch.cuda.current_device()
        stream = torch.cuda.current_stream(gpu).cuda_stream if stream is None else stream
        return on_stream(gpu, stream)
