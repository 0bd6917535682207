"""Gives each op a C++ entry from Python, and pauses its calls while it is being changed.

See Note [Gate] in csrc/torch/dispatch/gate.h.
"""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from .. import _compat, _native
from .._errors import TffRuntimeError

_POLL_SECONDS = 0.0002

# The changes in progress, by op name.
_changing: dict[str, _compat.OpChange] = {}
# By op name, a one-byte flag that the op's C++ entries read on every call.
_is_undefined: dict[str, bytearray] = {}


def enter_natively(overload: _compat.OpOverload) -> Callable[..., Any]:
    """Makes the op's C++ entry and returns it. Calls through `torch.ops` then use it too."""
    bridge, name = _native.bridge(), _compat.schema_of(overload).name

    def make_entry(torchs_entry: Any, is_packet: bool) -> Any:
        fields = {
            "name": name,
            "torchs_entry": torchs_entry,
            "is_undefined": _is_undefined.setdefault(name, bytearray(1)),
            "find_successor": functools.partial(successor_of, name, is_packet),
        }
        return bridge.Entry("op", fields)

    rerouted = _compat.reroute(overload, make_entry)
    bridge.route_calls_to_entry(type(rerouted))
    entry: Callable[..., Any] = rerouted._entry
    return entry


def note_undefined(overload: _compat.OpOverload) -> None:
    """Tells the op's C++ entries to pass their calls on to whichever op has the name next."""
    name = _compat.schema_of(overload).name
    if flag := _is_undefined.pop(name, None):
        flag[0] = True
        _native.bridge().note_undefined(name)


def successor_of(name: str, is_packet: bool = False) -> Any:
    """Returns the op that now has this name, for a call through an entry of the removed one."""
    if _compat.schema_named(name) is None:
        raise TffRuntimeError(
            f"{name}: expected the op to be defined, but it has been removed, as all are when the "
            "interpreter exits. Define it again, or call it earlier."
        )
    return _compat.lookup_packet(name) if is_packet else _compat.lookup_overload(name)


def _change_of(name: str) -> _compat.OpChange | None:
    """Returns the change in progress for an op. A hidden op changes together with its op."""
    return _changing.get(name) or _changing.get(name.rpartition("__")[0])


def _end_other_threads_changes() -> None:
    """Ends the changes that other threads began, since a forked child has no such threads.

    gate.cc has already opened their gates.
    """
    for name, change in list(_changing.items()):
        if change.thread != threading.get_ident():
            change.publish()
            del _changing[name]


os.register_at_fork(after_in_child=_end_other_threads_changes)


def _close_gate(name: str) -> None:
    """Waits until no call is inside the op's gate, and closes it.

    If calls overlap, the gate empties only when new calls are held back. But a running call may be
    waiting for one of those, which would deadlock. So after one second new calls are let through,
    and from then on holding and admitting alternate, each turn twice as long as the last.
    """
    start = time.monotonic()
    while True:
        turn = int(1 + time.monotonic() - start).bit_length()
        if _native.bridge().try_to_close_gate(name, turn % 2 == 1):
            return
        time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def calls_paused(name: str) -> Iterator[None]:
    """Waits for other threads' calls of the op to end, and holds new ones until the block ends.

    The block must take no lock that such a thread may hold.
    """
    outer = _changing.get(name)
    if not _native.is_loaded() or (outer and outer.thread == threading.get_ident()):
        yield
        return
    bridge, namespace = _native.bridge(), name.partition("::")[0]
    if bridge.is_inside_gate(name):
        raise TffRuntimeError(
            f"{name}: expected no change to the op from inside its own call, which is using its "
            "kernels. Make the change before or after the call."
        )
    if _compat.find_custom_op(name) is not None:  # The op will briefly be missing from torch.ops.
        _compat.on_missing_op(namespace, _change_of)
    ours = _compat.OpChange(namespace)
    try:
        while _changing.setdefault(name, ours) is not ours:
            time.sleep(_POLL_SECONDS)
        _close_gate(name)
        yield
    finally:
        if _changing.get(name) is ours:
            ours.publish()
            bridge.open_gate(name)
            del _changing[name]
            ours.done.set()
