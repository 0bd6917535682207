"""The objects in `torch.ops`: sending their calls to C++, and replacing them safely."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from .._patches import in_torch

# Torch 2.16 has no TorchScript.
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
_overloads_by_name: dict[str, list[OpOverload]] = {}


def supersede_namesakes(overload: OpOverload) -> OpOverload:
    """Makes every earlier overload with the same name behave as `overload`, and returns it.

    The dispatcher keeps a bare pointer to the first overload that had a name, and hands that one to
    modes even after the op has been redefined. So earlier overloads are also kept alive.
    """
    earlier = _overloads_by_name.setdefault(overload._name, [])
    for old in earlier:
        # Until the new one has a native entry, only the old entry holds other threads' calls.
        if isinstance(overload._op, _Rerouted) or not isinstance(old._op, _Rerouted):
            old.__dict__ = vars(overload)
    if overload not in earlier:
        earlier.append(overload)
    return overload


def latest_namesake(overload: OpOverload) -> OpOverload:
    """The overload that now has this one's name. A mode may be handed an earlier definition's."""
    if overload.namespace in ("aten", "prim"):
        return overload
    packet = getattr(getattr(torch.ops, overload.namespace), overload._opname)
    return getattr(packet, overload._overloadname)  # type: ignore[no-any-return]


class _Rerouted:
    """Stands in for the function behind an overload or packet, and sends its calls to `entry`."""

    __slots__ = ("__weakref__", "_entry", "_original")

    def __init__(self, original: Any, entry: Callable[..., Any]) -> None:
        self._original, self._entry = original, entry

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._entry(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __hash__(self) -> int:
        return hash(self._original)

    def __copy__(self, *_: Any) -> "_Rerouted":
        return self

    __deepcopy__ = __copy__


def reroute(overload: OpOverload, make_entry: Callable[[Any, bool], Any]) -> Any:
    """Sends the calls of an overload, and of its packet, to `make_entry(torchs_entry, is_packet)`.

    Returns the function that the overload now calls. If the packet later gains another overload,
    torch gives it back a function of its own.
    """
    packet = overload._overloadpacket
    for target in (overload, packet) if packet.overloads() == ["default"] else (overload,):
        if not isinstance(target._op, _Rerouted):
            rerouted = _Rerouted(target._op, make_entry(target._op, target is packet))
            if target is packet and HAS_TORCHSCRIPT:
                # TorchScript recognises an op by the identity of this function.
                torch.jit._builtins._register_builtin(rerouted, overload._name)
            target._op = rerouted
    return supersede_namesakes(overload)._op


class OpChange:
    """One thread's change to an op, such as a redefinition.

    The new `torch.ops` objects go in a private namespace, until `publish` lets other threads call
    them.
    """

    def __init__(self, namespace: str) -> None:
        self.thread = threading.get_ident()
        self.done = threading.Event()
        self.namespace = torch._ops._OpNamespace(namespace)

    def publish(self) -> None:
        public = getattr(torch.ops, self.namespace.name)
        for name in self.namespace:
            setattr(public, name, getattr(self.namespace, name))
            public._dir.append(name)


def on_missing_op(namespace: str, change_of: Callable[[str], OpChange | None]) -> None:
    """Makes a lookup in `torch.ops.<namespace>` wait for an op that another thread is changing."""
    public = getattr(torch.ops, namespace)
    members = vars(public)

    def look_up(name: str) -> Any:
        while (found := members.get(name)) is None:
            change = change_of(f"{namespace}::{name}")
            if change is None and name not in members:
                raise AttributeError(name)  # Python then runs the namespace's own lookup.
            if change and change.thread == threading.get_ident():
                return getattr(change.namespace, name)
            if change:
                change.done.wait()
        return found

    in_torch.missing_op_lookup.install(public, look_up)
