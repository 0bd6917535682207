"""Handles the launches of a host function in C++ that miss the cache in host_launch.cc.

It converts their arguments for Triton, and leaves the rest to direct/launch.py and wrappers.py.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _compat, _native
from .._errors import TffRuntimeError, TffTypeError, TffValueError, our_class_of
from .._native.miss import Miss
from ..direct.arrays import ReadOnlyView, on_stream
from ..direct.jit import direct_kernel_of
from ..direct.launch import GridOfOptions, KnownLaunch
from ..kernel import dlpack, hooks
from ..kernel.arguments import is_number, map_leaves, tensors_in, without_constexpr
from ..kernel.intercept import intercept
from ..kernel.parameters import Record
from .wrappers import Choices, HostLaunch, planned_wrappers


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
        self._wrappers = planned_wrappers(kernel, direct)
        handlers = {
            "on_miss": self._on_miss,
            "on_wrapper_miss": None if direct.launches_all_of(kernel) else self._on_wrapper_miss,
            "wrapper_runner": self._wrappers and self._wrappers.runner,
        }
        self.launch, self._forget = _native.bridge().host_kernel({**fields, **handlers})
        hooks.watch_triton()
        hooks.caches.add(self)

    def forget_plans(self) -> None:
        self._forget()
        self._kept.clear()

    reset = forget_plans

    @_compat.never_compiled
    def _on_miss(self, has_key: bool, *described: Any) -> KnownLaunch | None:
        """Has Triton launch the kernel beneath the wrappers. Returns how C++ can repeat that."""
        with self._in_python(*described) as (grid, args, kwargs, _):
            known = self._direct.launch_in_python(self._kept, has_key, grid, args, kwargs).known
        if known is None:
            return None
        given = {*self._kernel.arg_names[: len(args)], *kwargs}
        values = _scalars_of(known.grid_values | grid.options)
        others = {name: value for name, value in values.items() if name not in given}
        return dataclasses.replace(known, grid_values=others)

    @_compat.never_compiled
    def _on_wrapper_miss(self, miss: Miss, *described: Any) -> Choices | None:
        """Runs the wrappers. Returns what they chose, or None if the launch has been made too."""
        with self._in_python(*described) as launch:
            if self._wrappers:
                return self._wrappers.serve(miss, launch)
            self._kernel[launch.grid](*launch.args, **launch.kwargs)
            return None

    @contextlib.contextmanager
    def _in_python(
        self,
        compute_grid: Callable[[Record], tuple[int, int, int]],
        arguments: list[tuple[str, Any]],
        read_only: list[tuple[torch.Tensor, str]],
        device_id: int | None,
        stream: int | None,
    ) -> Iterator[HostLaunch]:
        """Converts a launch that C++ has described, and sets the scene in which Python makes it.

        A positional argument has an empty name. `read_only` pairs each tensor that must not be
        written with its description for an error message.
        """
        descriptions = {id(tensor): text for tensor, text in read_only}

        def with_tritons_dtype(value: Any) -> Any:
            return dlpack.triton_dtype(value) if isinstance(value, torch.dtype) else value

        def protected(value: Any) -> Any:
            if id(value) not in descriptions:
                return value
            view = value.as_subclass(ReadOnlyView)
            view.description = descriptions[id(value)]
            return view

        with intercept(None), _compat.no_torch_function():
            plain = map_leaves(with_tritons_dtype, self._split(arguments))
            args, kwargs = map_leaves(protected, plain)
            grid = GridOfOptions(lambda values: compute_grid(_scalars_of(values)))
            with self._placed(tensors_in(plain), device_id, stream), self._naming_the_kernel():
                yield HostLaunch(grid, args, kwargs, plain)

    @contextlib.contextmanager
    def _naming_the_kernel(self) -> Iterator[None]:
        try:
            yield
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
