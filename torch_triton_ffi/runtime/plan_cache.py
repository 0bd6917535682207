"""The cache entries of one host function, kept in step with its native plan runner."""

import contextlib
import sys
import types
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from .. import _native
from .._fork import ForkSafeLock
from ..kernel import hooks
from ..plan.steps import Plan
from ..trace.inputs import Inputs
from ..trace.pattern import current_modes
from . import arenas

if TYPE_CHECKING:
    from .._native import api
    from ..plan.loaded import LoadedEntry

Key = tuple[int, ...]


@dataclass(frozen=True)
class TracedCall:
    """A call that was traced, and the entry that came of it. `tff.save` works from these."""

    loaded: "LoadedEntry"
    # A key holds the address of each constant argument, and `inputs` keeps those objects alive.
    inputs: Inputs
    modes: dict[str, str]
    # The architecture that `tff.precompile` made the entry for. It is None for a real call.
    target: str | None = None
    # Whether it was precompiled only because another host function calls this one.
    is_inner: bool = False
    # What the entry of a real call is filed under.
    key: Key = ()

    @property
    def plan(self) -> Plan:
        """The entry's plan. The caller must know that the entry is no fall-back."""
        assert self.loaded.entry.plan is not None
        return self.loaded.entry.plan


@dataclass(frozen=True)
class PrecompiledPlan:
    """A plan that was made ahead of any call. See csrc/runtime/plan/precompiled.h."""

    handle: "api.PrecompiledPlan"
    # What `tff.explain` says of it. A bundle holds no Python form of the plan to print.
    text: str


class PlanCache:
    """Python's view of a PlanRunner, the C++ object that looks up and runs a function's plans.

    Entries come from two places. Those traced from real calls are filed under their call's key.
    Precompiled plans come from `tff.precompile` or `tff.load`, and the runner tries them first.
    """

    def __init__(self, graphs: bool | None) -> None:
        self._graphs = graphs
        # It guards every change. It is never held during a trace, which runs the user's code.
        self.lock = ForkSafeLock()
        self._runner: api.PlanRunner | None = None
        self._runner_function: api.Function = None
        self._by_key: dict[Key, list[LoadedEntry]] = {}
        self._by_id: dict[int, LoadedEntry] = {}
        self._precompiled: dict[int, PrecompiledPlan] = {}
        self.traced: list[TracedCall] = []
        self.traced_ahead: list[TracedCall] = []
        self._times_cleared = 0

    def _ensure_runner(self) -> "api.PlanRunner":
        """Makes the PlanRunner on first use, because making it needs the native libraries."""
        if self._runner is None:
            if self._graphs:
                arenas.provide()
            runner = _native.plan_runner.create(self._graphs)
            function = _native.plan_runner.as_function(runner)
            with self.lock:
                if self._runner is None:
                    self._runner_function, self._runner = function, runner
        return self._runner

    @property
    def runner(self) -> "api.PlanRunner":
        return self._ensure_runner()

    @property
    def runner_function(self) -> "api.Function":
        """The runner as the TVM-FFI function that native kernels and entries call."""
        self._ensure_runner()
        return self._runner_function

    @property
    def native_calls(self) -> int:
        if self._runner is None:
            return 0
        return _native.plan_runner.native_calls(self._runner)

    @property
    def graph_calls(self) -> int:
        return 0 if self._runner is None else _native.plan_runner.graph_calls(self._runner)

    @property
    def epoch(self) -> object:
        """A value that changes whenever these entries, or any that they may inline, are dropped."""
        return self._times_cleared, hooks.sweeps.epoch()

    @contextlib.contextmanager
    def unchanged_since(self, epoch: object) -> Iterator[bool]:
        """Whether an entry begun in `epoch` may still be added. `clear` waits for the block."""
        with self.lock:
            yield epoch == self.epoch

    def find(self, entry_id: int) -> "LoadedEntry | PrecompiledPlan | None":
        return self._by_id.get(entry_id) or self._precompiled.get(entry_id)

    def entries_for(self, key: Key) -> list["LoadedEntry"]:
        return list(self._by_key.get(key, ()))

    def entries(self) -> list["LoadedEntry"]:
        """The entries that were traced from real calls, oldest first."""
        return [call.loaded for call in list(self.traced)]

    def has_plans(self) -> bool:
        return bool(self._precompiled) or any(loaded.entry.plan for loaded in self.entries())

    def outside_tensors(self) -> list[torch.Tensor]:
        """The tensors that the plans use besides their arguments."""
        plans = filter(None, (loaded.entry.plan for loaded in self.entries()))
        return list({id(t): t for plan in plans for t in plan.outside_tensors}.values())

    def has_bundled_plans(self) -> bool:
        return bool(self._precompiled.keys() - {call.loaded.id for call in self.traced_ahead})

    def add(self, key: Key, loaded: "LoadedEntry", inputs: Inputs) -> None:
        """Files an entry under `key`. The caller holds the lock."""
        self._by_key.setdefault(key, []).append(loaded)
        self.add_without_key(loaded)
        self.traced.append(TracedCall(loaded, inputs, current_modes(), key=key))
        _native.plan_runner.install(self.runner, key, loaded.record)

    def add_without_key(self, loaded: "LoadedEntry") -> None:
        """Adds a fall-back that the runner's MissFilter reports. The caller holds the lock."""
        self._by_id[loaded.id] = loaded

    def add_precompiled(self, plans_by_id: dict[int, PrecompiledPlan]) -> None:
        """Adds precompiled plans. The caller holds the lock."""
        self._precompiled = self._precompiled | plans_by_id
        handles = [plan.handle for plan in self._precompiled.values()]
        _native.plan_runner.set_precompiled(self.runner, handles)

    def drop(self, entries: Collection["LoadedEntry"]) -> None:
        """Removes some of the traced entries. The caller holds the lock."""
        self._forget_traced()
        self.traced = [call for call in self.traced if call.loaded not in entries]
        self._by_key = {}
        for call in self.traced:
            self._by_key.setdefault(call.key, []).append(call.loaded)
            _native.plan_runner.install(self.runner, call.key, call.loaded.record)
        for loaded in entries:
            self._by_id.pop(loaded.id, None)

    def _forget_traced(self) -> None:
        """C++ borrows the constants in keys and the values in state guards, so it gets a reference
        to their owners, which it keeps until the calls that are running have ended.
        """
        borrowed = types.SimpleNamespace(calls=(self.traced, self.traced_ahead))
        _native.plan_runner.forget_plans(self.runner, borrowed)

    def __del__(self) -> None:
        """An autograd node may keep the runner, which must not look at freed objects."""
        if (self.traced or self.traced_ahead) and not sys.is_finalizing():
            self.clear()

    def clear(self) -> None:
        with self.lock:
            if self._runner is not None:
                _native.plan_runner.set_precompiled(self._runner, [])
                self._forget_traced()
            self._times_cleared += 1
            self._by_key, self._by_id, self._precompiled = {}, {}, {}
            self.traced, self.traced_ahead = [], []
