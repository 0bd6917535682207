"""Drops a launcher's entries for an argument such as a module, once that object has died.

An entry's key has the object's address, which another object may get next. Its plan also holds the
module's weights, which must be freed with it.
"""

import collections
import weakref
from collections.abc import Callable

from ..plan.state import WeakHolder
from ..runtime.plan_cache import PlanCache
from ..trace.arguments import KindsOfTypes

# Once this many objects of one class have died, with fewer native calls than that for each, the
# class is taken to be made anew for every call. Its objects then make a call run as Python.
DEATHS_ON_TRUST = 8


class ObjectWatch:
    """Watches the objects that one launcher has been traced for."""

    def __init__(self, cache: PlanCache, kinds: KindsOfTypes) -> None:
        self._cache = cache
        self._kinds = kinds
        # By the id of each living object, a reference that reports its death.
        self._watched: dict[int, weakref.ref[object]] = {}
        self._deaths = collections.Counter[type]()

    def watch(self, objects: list[WeakHolder]) -> None:
        for value in (reference() for reference in objects):
            if id(value) not in self._watched:
                self._watched[id(value)] = weakref.ref(value, self._on_death_of(value))

    def _on_death_of(self, value: object) -> Callable[[object], object]:
        # The callback must keep neither the object nor the launcher alive.
        address, cls, forget = id(value), type(value), weakref.WeakMethod(self._forget)
        return lambda _: (method := forget()) and method(address, cls)

    def _forget(self, address: int, cls: type) -> None:
        del self._watched[address]
        cache = self._cache
        with cache.lock:
            calls = (c for c in cache.traced if any(each() is None for each in c.inputs.objects))
            if dead := {call.loaded for call in calls}:
                cache.drop(dead)
        self._deaths[cls] += 1
        deaths = self._deaths[cls]
        if deaths >= DEATHS_ON_TRUST and cache.native_calls < deaths * DEATHS_ON_TRUST:
            self._kinds[cls] = False

    def reset(self) -> None:
        self._deaths.clear()
        for cls in [cls for cls, kind in self._kinds.items() if kind is False]:
            del self._kinds[cls]
