"""Plans a kernel's heuristics and hooks, so that a host function in C++ runs no Python for them.

The wrappers above a kernel are traced as a launcher's function is. Their plan does what the hooks
do, and returns the arguments that the wrappers add. It stops short of the launch, because the grid
is a function in C++ that needs those arguments. csrc/torch/ffi/wrapper_plans.cc runs the plan, and
host_launch.cc then launches the kernel as it does a plain one.
"""

import contextvars
from typing import Any, NamedTuple

import torch

from .. import _compat, _native
from .._native.miss import Miss, MissKind
from ..direct.launch import DirectKernel, Diversion, GridOfOptions
from ..kernel import dlpack
from ..kernel.arguments import is_number
from ..kernel.intercept import current_handler
from ..kernel.parameters import Record
from ..kernel.tuning import uses_tritons_run
from ..launchers.define import Launcher, launchers
from ..runtime.options import RunOptions
from ..runtime.routes import MissedCall
from ..trace import current
from ..user_code.reach import standing_for

# What the wrappers chose, in the form that AddChoices in wrapper_plans.h describes.
Choices = tuple[Any, ...]

# It holds the place of a number among the values that C++ keeps.
_NUMBER = 0


class HostLaunch(NamedTuple):
    """A launch from C++, as Triton takes it."""

    grid: GridOfOptions
    args: tuple[Any, ...]
    kwargs: Record
    # The same `args` and `kwargs`, with plain tensors in place of the read-only views.
    plain: tuple[tuple[Any, ...], Record]


# The launch that is being served, and a dict for its keywords as the wrappers leave them.
_serving = contextvars.ContextVar[tuple[HostLaunch, Record]]("serving")


def _is_number(value: Any) -> bool:
    return is_number(value) or isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)


def _for_cpp(value: Any) -> Any:
    """How C++ keeps a chosen value, or NotImplemented if it has no such argument."""
    import triton.language as tl

    if _is_number(value):
        return _NUMBER
    if type(value) is tl.dtype and (dtype := dlpack.dtype_named(value)):
        return dtype if dlpack.triton_dtype(dtype) == value else NotImplemented
    return value if value is None or type(value) is str else NotImplemented


class PlannedWrappers:
    """The plans of the wrappers above one kernel, which are Triton's heuristics and autotuner.

    `chain` lists the wrappers, outermost first, and `direct` launches what is beneath them.
    """

    def __init__(self, chain: list[Any], direct: DirectKernel) -> None:
        from triton.runtime import Heuristics

        self._outermost, self._direct = chain[0], direct
        self._kernel = _compat.innermost_kernel(chain[0])
        self._heuristics = [each for each in chain if isinstance(each, Heuristics)]
        self._has_tuner = len(self._heuristics) < len(chain)
        self._addresses: dict[tuple[Any, ...], int] = {}

        def choose(*args: Any, **kwargs: Any) -> Choices | None:
            return self._choose(args, kwargs)

        # Warnings then point at the kernel, and call the arguments by its parameters' names.
        standing_for(choose, self._kernel.fn)
        choose.__name__ = f"{self._kernel.__name__}.wrappers"
        self._launcher: Launcher = Launcher(choose, RunOptions(graphs=False))
        # `tff.save` must not find it, because its plans return addresses in this process.
        launchers.discard(self._launcher)
        self._launcher._go_native()
        self.runner = self._launcher._handler.cache.runner_function

    def serve(self, miss: Miss, launch: HostLaunch) -> Choices | None:
        """Runs the wrappers, and traces them if that is worthwhile.

        Returns what they chose, or None if the launch has been made too.
        """
        handler, keywords, result = self._launcher._handler, Record(), NotImplemented
        # A pre-run hook would see the empty launch of `_choose` as well as the real one.
        may_trace = miss.kind is MissKind.NO_ENTRY_MATCHES and not self._kernel.pre_run_hooks
        if may_trace or miss.kind is MissKind.FAILED:
            token = _serving.set((launch, keywords))
            try:
                result = handler.serve(MissedCall(miss, handler.contract, *launch.plain))
            finally:
                _serving.reset(token)
        if result is NotImplemented:
            self._outermost[launch.grid](*launch.args, **launch.kwargs)
            return None
        choices: Choices | None = result[0]
        if choices is None:
            launch.grid.note_options(self._kernel, keywords)
            self._direct.entry(launch.grid, *launch.args, **keywords)
        return choices

    def _choose(self, args: tuple[Any, ...], kwargs: Record) -> Choices | None:
        """The function that is traced. It returns None if C++ cannot take what was chosen."""
        launch, real_keywords = _serving.get()
        handler, keywords = current_handler(), Record()
        if not current.is_tracing():
            args, kwargs, keywords = launch.args, launch.kwargs, real_keywords

        def beneath(args: tuple[Any, ...], kwargs: Record) -> None:
            if current_handler() is not handler:  # An autotuner is timing a config.
                launch.grid.note_options(self._kernel, kwargs)
                self._direct.entry(launch.grid, *args, **kwargs)
                return
            keywords.update(kwargs)
            if self._has_tuner:  # A trace learns an autotuner's choice from the launch it makes.
                self._kernel.run(*args, grid=(0,), warmup=False, **kwargs)

        def grid(arguments: Record) -> Any:
            current.refuse_tracing("it calls the grid function, which is in C++; use the arguments")
            return launch.grid(arguments)

        self._outermost[Diversion(beneath, grid)](*args, **kwargs)
        replaced = {name for each in self._heuristics for name in each.values}
        return self._packed({k: v for k, v in keywords.items() if k in replaced or k not in kwargs})

    def _packed(self, chosen: Record) -> Choices | None:
        kept = {name: _for_cpp(value) for name, value in chosen.items()}
        for name in (name for name, value in kept.items() if value is NotImplemented):
            current.refuse_tracing(
                f"a heuristic or a config gives '{name}' a value that C++ cannot pass; give it a "
                "number, a string, a dtype or None"
            )
            return None
        key = tuple(kept.items())
        if key not in self._addresses:
            address = _native.torch.keep_choices(list(kept), list(kept.values()))
            self._addresses.setdefault(key, address)
        return self._addresses[key], *filter(_is_number, chosen.values())


def planned_wrappers(kernel: Any, direct: DirectKernel) -> PlannedWrappers | None:
    """The plans for the wrappers of `kernel`, or None if it has none or they must run as Python.

    A wrapper with its own `run` may do anything after a launch, or launch twice. An autotuner above
    another would make the inner one tune on an empty grid.
    """
    from triton.runtime import Autotuner, Heuristics

    chain = []
    while not direct.launches_all_of(kernel):
        chain.append(kernel)
        kernel = kernel.fn
    tuners = [each for each in (*chain, kernel) if isinstance(each, Autotuner)]
    are_tritons = all(type(each).run is Heuristics.run or uses_tritons_run(each) for each in chain)
    return PlannedWrappers(chain, direct) if chain and are_tritons and len(tuners) < 2 else None
